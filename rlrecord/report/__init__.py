"""The facts and series that `info`, `schema` and `plot` show, as plain values that know nothing of the command line.

`overview` and `schema` are quick to import. `panels` needs pandas, and `drawing` matplotlib.
"""
