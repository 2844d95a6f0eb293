"""Other programs' formats: the sources that `convert` reads, and those that `export` writes."""
