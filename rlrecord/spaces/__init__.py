"""Gymnasium spaces: as JSON, flattened as RLlib flattens them, and the units of actions."""
