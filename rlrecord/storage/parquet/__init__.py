"""Sealed files: writing and reading Parquet, with checksums and limits."""
