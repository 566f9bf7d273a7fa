"""`latentcache bench`: our encoding beside the usual loops, from JPEG files to latents on disk."""
