"""Datasets that rows describe or hold: CSV, JSON, parquet and Arrow."""
