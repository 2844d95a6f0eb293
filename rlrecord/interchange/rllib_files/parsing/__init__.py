"""Parsing the lines and rows of RLlib's files, without running anything that they name.

`reading` walks a file with `json_lines` or `ray_tables`. Each line or row goes through `leaves`, or many go through
`short_lines` at once, and come out as a `SourceRecord`.
"""
