"""Columns and infos to and from Arrow, and the footer. `docs/format.md` is the specification."""
