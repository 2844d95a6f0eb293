"""Steps under D4RL's names, with all episodes end to end: in HDF5, in `.npz`, and in tables."""
