"""The records that algorithms and runners exchange."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from hotlap.compute.mesh import Mesh, split

Rates = Mapping[str, Any]
"""The current value of each setting that may follow a schedule."""

Metrics = dict[str, Array]


class State(NamedTuple):
    """All that an algorithm has learned: `model` to act with, and the rest to go on training.

    `local` is per-environment state, and stays with the worker that steps those environments.
    """

    model: Any
    optimiser: Any
    extra: Any = None
    local: Any = None


class Gradients(NamedTuple):
    grads: Any
    metrics: Metrics
    errors: Array
    """The value error of each sample."""


class Updated(NamedTuple):
    """`output` goes back to the caller, flat: for prioritized replay, each sample's error."""

    state: State
    gradient_steps: Any
    metrics: Metrics
    output: Any = ()


class Across(NamedTuple):
    """Data parallelism. Each function is one exchange among all the learners. A lone one has none.

    `total` adds up a vector, and `merge` makes one pytree of `Moments` of each learner's own.
    With `by_epoch`, learners take their own gradient steps, and average their weights. Within one
    learner, the devices of a `mesh` share each minibatch.
    """

    total: Callable[[Any], Any] | None = None
    merge: Callable[[Any], Any] | None = None
    by_epoch: bool = False
    mesh: Mesh = ()

    def split(self, minibatch: Any) -> Any:
        return split(minibatch, self.mesh)

    def mean(self, tree: Any, weight: Array) -> Any:
        """The mean over all learners. This learner's `tree` is a mean of `weight` samples."""
        if self.total is None:
            return tree
        flat, unravel = ravel_pytree(tree)
        sums = self.total(jnp.append(flat, 1) * weight)
        return unravel(sums[:-1] / jnp.maximum(sums[-1], 1))

    def pool(self, tree: Any) -> Any:
        """The moments of all the learners' samples, from a pytree of each one's own."""
        return tree if self.merge is None else self.merge(tree)


ALONE = Across()


class Rollouts(NamedTuple):
    """An update learns once from `length` steps of each environment, or from whole episodes.

    With `next_masks`, a rollout says which actions were legal after each step.
    """

    length: int
    whole_episodes: bool
    next_masks: bool = False

    @property
    def warm_up(self) -> int:
        return 0

    @property
    def learning_starts(self) -> int:
        return 0

    @property
    def gamma(self) -> None:
        return None

    @property
    def keeps_steps(self) -> bool:
        """Whether a checkpoint holds observations that are still to be learned from."""
        return self.whole_episodes

    def steps_taken(self, steps: int, envs: int) -> int:
        """The steps that a run of `steps` really takes, since it ends with a whole rollout."""
        return steps if self.whole_episodes else steps + -steps % (self.length * envs)


class Replay(NamedTuple):
    """Updates learn from sampled transitions. The fields mean what the settings of their names do.

    `priorities` come from the errors of samples, and are None for uniform sampling. If
    `weighted`, a batch has importance weights, by the rate `priority_beta`. With `demonstrations`,
    it says which of its samples are those. With `masks`, it has each transition's first mask too.
    """

    buffer_size: int
    n_steps: int
    gamma: float
    batch_size: int
    learning_starts: int
    train_freq: int
    gradient_steps: int
    priorities: Callable[[Any], Any] | None
    weighted: bool
    demonstrations: bool = False
    masks: bool = False
    her: Literal["auto"] | bool = False
    starts_at_random: bool = True

    def steps_taken(self, steps: int, envs: int) -> int:
        return steps

    @property
    def next_masks(self) -> bool:
        return True

    @property
    def keeps_steps(self) -> bool:
        return True

    @property
    def warm_up(self) -> int:
        """The steps that are taken at random."""
        return self.learning_starts * self.starts_at_random

    def steps_together(self, envs: int) -> int:
        """The gradient steps of one update: those that fall due in a step of all environments."""
        return self.gradient_steps * max(envs // self.train_freq, 1)
