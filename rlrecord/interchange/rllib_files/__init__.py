"""RLlib's own JSON and Parquet recordings."""
