"""Users' tables, into a cache and out of it."""
