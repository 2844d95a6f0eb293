"""Recording from env runners and learners, on both API stacks."""
