"""Minari's datasets, read and written directly, so that Minari need not be installed."""
