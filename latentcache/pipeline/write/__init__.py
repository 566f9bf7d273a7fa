"""Steps 3 and 4: encode what no donor has, and pack it into shards."""
