"""Training from a dataset: what both API stacks share, and a package for each."""
