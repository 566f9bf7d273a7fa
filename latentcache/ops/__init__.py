"""Commands on a cache that need no source."""
