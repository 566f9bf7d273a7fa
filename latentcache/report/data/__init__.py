"""What there is to show of a source or a cache."""
