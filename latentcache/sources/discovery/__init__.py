"""Which files of a tree are inputs, and what belongs to each."""
