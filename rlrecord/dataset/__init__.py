"""Reading recordings: one scan, and the tables, trajectories and samplers on top of it."""
