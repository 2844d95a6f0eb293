"""Reading recordings: one scan, and the frames, episodes and samplers on top of it."""
