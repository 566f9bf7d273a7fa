"""Commands on a whole cache that need neither its source nor its VAE."""
