"""`prefill`: recorded steps in the replay buffer of an algorithm that goes on in the env."""
