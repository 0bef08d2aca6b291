"""Every random number in a run comes from its one seed."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any, Literal, get_args

import numpy as np

Purpose = Literal["train", "select", "test", "restart"]
Stream = Literal["weights", "explore", "shuffle", "evaluate", "baseline", "clone"]

# Each purpose has a range, and four fit in the 31 bits that every simulator accepts. The size is
# prime, so that run seeds such as powers of two do not collide.
_RANGE = 2**29 - 3
_STRIDE = 100_003


def env_seeds(seed: int, purpose: Purpose, count: int, skip: int = 0) -> list[int]:
    """Consecutive seeds, as a Gymnasium vector environment derives them from the first.

    Two purposes never share a seed. Runs whose seeds differ by less than 5,000 share none
    among their first 100,000.
    """
    base = get_args(Purpose).index(purpose) * _RANGE
    return [base + (seed * _STRIDE + index) % _RANGE for index in range(skip, skip + count)]


def generator(seed: int, stream: Stream, *branch: int) -> np.random.Generator:
    """A generator independent of other streams, branches and seeds, and of the environments."""
    key = (get_args(Stream).index(stream), *branch)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))


@contextlib.contextmanager
def global_generators(seed: int) -> Iterator[None]:
    """Seed `random` and `np.random`, which many environments draw from, and then put them back."""
    before = save_global_generators()
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    try:
        yield
    finally:
        restore_global_generators(before)


def save_global_generators() -> dict[str, Any]:
    return {"python": state_of(random), "numpy": state_of(np.random)}


def restore_global_generators(saved: dict[str, Any]) -> None:
    set_state(random, saved["python"])
    set_state(np.random, saved["numpy"])


def state_of(generator: Any) -> Any:
    """A NumPy or Python generator's state, in a form that a checkpoint can hold; else None."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if generator is random or type(generator) is random.Random:
        version, words, gauss = generator.getstate()
        return [version, np.array(words, np.uint32), gauss]
    return None


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(state, dict):
        generator.set_state(state)
    elif state is not None:
        version, words, gauss = state
        generator.setstate((version, tuple(words.tolist()), gauss))
