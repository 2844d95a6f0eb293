"""Python objects, such as infos, as JSON text with type notes."""
