"""The work behind the commands `convert`, `compact`, `verify` and `recover`."""
