"""Other trainers' dataset files."""
