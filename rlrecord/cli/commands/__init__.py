"""The commands. Each is a function `run_NAME` in any module here, where `main.py` finds it.

A command holds only its arguments and its printing. Every start imports them all, so each imports what is slow
inside its function.
"""
