"""Paths, URLs and whole files, on any file system."""
