"""Episodes to look at without a server: one HTML file, a GIF, and the player in a notebook."""
