"""Making a new dataset that appears whole or not at all."""
