"""Joining and filtering caches, with no source and no model."""
