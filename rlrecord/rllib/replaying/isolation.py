"""Lets a loss be computed without leaving a trace.

A loss is code that expects to be trained on: it moves averages, counts its calls, keeps tensors for the gradients and
draws random numbers. It may be the user's, so whatever it can reach is put back, rather than a list of known names.
"""

import contextlib
import operator
import random
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

#: An object's attributes are put back, with what their containers hold, and what the containers in those hold.
_DEPTH = 3


@contextlib.contextmanager
def unchanged(holders: Iterable[Any]) -> Iterator[None]:
    """Put back these objects' attributes afterwards, also the contents of their containers, arrays and tensors."""
    undoings = [undo for holder in holders for undo in _undoings(vars(holder), _DEPTH)]
    try:
        yield
    finally:
        for undo in undoings:
            undo()


@contextlib.contextmanager
def evaluating(networks: Iterable[Any]) -> Iterator[None]:
    """Keep torch modules `unchanged`, without gradients, and in the mode that turns dropout off."""
    networks = [network for network in networks if isinstance(network, torch.nn.Module)]
    with unchanged(layer for network in networks for layer in network.modules()), torch.no_grad():
        for network in networks:
            network.eval()
        for network in networks:  # An RLModule's `forward_train` would switch back.
            vars(network)["train"] = lambda mode=True, network=network: network
        yield


@contextlib.contextmanager
def fixed_randomness(device: Any) -> Iterator[None]:
    """Give Python, NumPy and torch the same random numbers each time, and afterwards go on where each had been."""
    gpus = [device] if torch.device(device).type == "cuda" else []
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(gpus):
            random.seed(0)
            np.random.seed(0)
            torch.default_generator.manual_seed(0)
            for gpu in gpus:
                with torch.cuda.device(gpu):
                    torch.cuda.manual_seed(0)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _undoings(value: Any, depth: int) -> Iterator[Callable[[], None]]:
    if isinstance(value, dict | list | set):
        yield partial(_refill, value, _contents(value))
        for inner in (value.values() if isinstance(value, dict) else value) if depth else ():
            yield from _undoings(inner, depth - 1)
    elif isinstance(value, np.ndarray) and value.flags.writeable:
        yield partial(np.copyto, value, value.copy())
    elif torch.is_tensor(value) and not value.requires_grad:  # Only an optimiser changes the others.
        yield partial(_overwrite, value, value.clone())


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, contents: list[Any]) -> None:
    now = _contents(container)
    if len(now) == len(contents) and all(map(operator.is_, now, contents)):
        return
    container.clear()
    if isinstance(container, dict):
        half = len(contents) // 2
        container.update(zip(contents[:half], contents[half:], strict=True))
    else:
        (container.extend if isinstance(container, list) else container.update)(contents)


def _overwrite(tensor: Any, values: Any) -> None:
    if not torch.equal(tensor, values):
        with torch.no_grad():
            tensor.copy_(values)
