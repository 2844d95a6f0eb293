"""Checking that a dataset fits a learner, and giving its steps in that learner's form."""
