"""The journal: appending batches to it, reading it back, sealing it, and recovering a dead writer's."""
