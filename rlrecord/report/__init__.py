"""The facts and series that `info` and `plot` show."""
