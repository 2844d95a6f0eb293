"""One module for each command, named as the command is, with a function `run`.

A command holds only its arguments and its printing. `--help` imports them all, so each imports what is slow inside
`run`.
"""
