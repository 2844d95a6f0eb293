"""Adapters to RLlib. Ray's private names and version quirks stay in this package."""
