"""The facts and series that `schema` and `plot` show, as plain values that know nothing of the command line.

`schema` is quick to import. `panels` needs pandas, and `drawing` matplotlib.
"""
