"""Shuffled batches for learners, within a budget of memory."""
