"""Fields: a cache's small values, as parquet beside its shards. pyarrow and DuckDB are imported only when needed."""
