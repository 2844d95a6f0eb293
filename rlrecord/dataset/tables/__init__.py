"""A scan's rows as Arrow tables, NumPy arrays, and pandas and polars frames."""
