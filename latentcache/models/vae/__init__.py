"""Finding, loading and identifying a VAE."""
