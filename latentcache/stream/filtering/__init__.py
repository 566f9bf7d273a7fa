"""From `where` or a stored selection to a bit for each sample."""
