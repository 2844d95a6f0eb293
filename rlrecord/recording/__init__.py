"""Turning env steps into rows and storing them, whoever steps the env."""
