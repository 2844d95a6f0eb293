"""Tables of pandas, polars and Arrow as batches. Neither pandas nor polars is imported."""
