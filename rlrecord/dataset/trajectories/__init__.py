"""Which rows make one trajectory, and the queries that need to know."""
