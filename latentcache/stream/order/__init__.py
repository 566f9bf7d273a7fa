"""Which sample comes when. Nothing here reads a file."""
