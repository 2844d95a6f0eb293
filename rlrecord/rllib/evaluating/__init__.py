"""RLlib's algorithms and modules as policies that `evaluate` can judge."""
