"""Judging a policy on recorded steps, without playing it."""
