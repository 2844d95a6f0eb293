"""Giving parsed values their types and nesting, and deriving the columns that RLlib leaves out."""
