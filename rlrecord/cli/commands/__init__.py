"""One module for each command, named as the command is, with a function `run`.

All are imported at every start, so each imports what is slow inside `run`.
"""
