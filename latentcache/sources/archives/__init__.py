"""Datasets inside tars and zips."""
