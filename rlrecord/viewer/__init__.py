"""The page of `rlrecord view`: what it shows of a dataset, the server, and the files that are made to be shared."""
