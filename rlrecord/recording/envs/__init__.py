"""`record_env`: wrappers that record a Gymnasium or PettingZoo env, whoever steps it."""
