"""RLlib's own recordings into datasets, and datasets back into RLlib's JSON."""
