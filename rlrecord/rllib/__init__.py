"""The adapter to RLlib. It reaches Ray's private names only through `ray_compat`."""
