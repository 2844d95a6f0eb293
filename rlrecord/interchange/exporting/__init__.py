"""A dataset's episodes for other libraries. `episodes` gives them to each target; Minari's is in `minari_files`."""
