"""The writer, its journal, and the files that it publishes, on any file system."""
