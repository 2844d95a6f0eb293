"""Gymnasium spaces: as JSON, flattened as RLlib flattens them, and the units of actions.

Values are whole columns: arrays of `[rows, ...]`, nested as their space is. No module here imports Ray, and
`tests/spaces` holds each to the RLlib function that it stands for. Only `bounds` can be imported without Gymnasium.
"""
