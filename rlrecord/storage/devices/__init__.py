"""Bringing a batch's tensors from a GPU to the host while the caller goes on."""
