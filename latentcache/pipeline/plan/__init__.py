"""Step 2: which samples are called for, and where their tensors can come from."""
