"""Small tools that know nothing of RL or of the format."""
