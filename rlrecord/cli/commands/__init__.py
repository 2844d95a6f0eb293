"""The commands. Each is a function `run_NAME` in one of these modules, and has its name in the table of `main.py`.

A command holds only its arguments and its printing. `--help` imports them all, so each imports what is slow inside
its function.
"""
