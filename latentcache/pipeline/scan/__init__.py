"""Step 1: what the sources hold."""
