"""Giving parsed values their types and nesting, and deriving the columns that RLlib leaves out.

`gather` joins records into batches, `derive` adds `t` and infos to those, and `column_types` settles one type for each
column. This package imports nothing from `parsing`.
"""
