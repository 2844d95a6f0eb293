"""Parsing the lines and rows of RLlib's files, without running anything that they name."""
