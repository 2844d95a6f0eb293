"""`compact`: merging datasets into large files with whole episodes together."""
