"""Checking, recovering and merging datasets: the work behind `verify`, `recover` and `compact`."""
