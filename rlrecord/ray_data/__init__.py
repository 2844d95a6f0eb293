"""The adapter to Ray: a scan as a Ray Data dataset, and running tasks on a cluster."""
