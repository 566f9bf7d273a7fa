"""From the samples of a step to tensors on a device."""
