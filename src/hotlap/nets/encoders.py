"""From an observation to a vector of features, by the built-in networks or the user's own."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from hotlap.compute import traces
from hotlap.core.errors import FAILURES, UsageError, described
from hotlap.nets.entities import ListEncoder
from hotlap.nets.images import Cnn, ImageEncoder
from hotlap.nets.inputs import as_floats, float_shape, standardised
from hotlap.nets.layers import share_noise
from hotlap.spaces.fields import Field, Image, Planes
from hotlap.spaces.observations import Observations

Network = Callable[..., Any]
"""`network(shape, key=key)` builds an Equinox module from one observation to its features."""


class StandardEncoder(eqx.Module):
    """A CNN for each image and grid. Other fields are flattened, and all are concatenated."""

    images: tuple[ImageEncoder | None, ...]
    size: int = eqx.field(static=True)

    def __init__(
        self, rng: np.random.Generator, fields: Sequence[Field], cnn: Cnn, **options: bool
    ) -> None:
        self.images = tuple(
            ImageEncoder(
                rng, float_shape(field), cnn if isinstance(field, Image) else None, **options
            )
            if isinstance(field, Planes)
            else None
            for field in fields
        )
        self.size = sum(
            image.dense.bias.size if image else math.prod(float_shape(field))
            for field, image in zip(fields, self.images, strict=True)
        )

    def __call__(self, leaves: Sequence[Array], noise: Any) -> Float[Array, "batch size"]:
        parts = zip(self.images, leaves, share_noise(noise, self.images), strict=True)
        features = [net(x, own) if net else x.reshape(len(x), -1) for net, x, own in parts]
        return jnp.concatenate(features, -1)


@dataclasses.dataclass(frozen=True)
class _Forward:
    """The user's module without its arrays. Two with the same trace share their compiled code."""

    function: Callable[[Any, Sequence[Array]], Array] = dataclasses.field(compare=False)
    identity: Any


class UserEncoder(eqx.Module):
    """The user's module. Only its arrays are leaves, so that it compiles like any other."""

    arrays: Any
    run: _Forward = eqx.field(static=True)
    size: int = eqx.field(static=True)

    def __init__(self, rng: np.random.Generator, fields: Sequence[Field], network: Network) -> None:
        shapes = [float_shape(field) for field in fields]
        key = jax.random.key(rng.integers(2**31))
        try:
            module = network(_nest(fields, shapes), key=key)
            self.arrays, rest = eqx.partition(module, eqx.is_array)
            run = functools.partial(_run_module, fields, rest)
            example = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
            features = jax.eval_shape(run, self.arrays, example)
            with_gradient = eqx.filter_value_and_grad(
                lambda *given: run(*given).astype(float).sum()
            )
            traced = jax.make_jaxpr(lambda *a: (run(*a), with_gradient(*a)))(self.arrays, example)
        except FAILURES as error:
            raise UsageError(
                "The network must be built as network(shape, key=key), and map one observation "
                f"of shape {_nest(fields, shapes)} to an array of features. "
                f"It raised {described(error)}"
            ) from error
        self.run, self.size = _Forward(run, traces.fingerprint(traced)), features.size

    def __call__(self, leaves: Sequence[Array], noise: Any) -> Float[Array, "batch size"]:
        return jax.vmap(self.run.function, in_axes=(None, 0))(self.arrays, leaves)


def _run_module(fields: Sequence[Field], rest: Any, arrays: Any, leaves: Sequence[Array]) -> Array:
    return jnp.ravel(eqx.combine(arrays, rest)(_nest(fields, leaves)))


def _nest(fields: Sequence[Field], leaves: Sequence[Any]) -> Any:
    """Nest the leaves as the environment's own observation is nested."""
    root: dict[Any, Any] = {}
    for field, leaf in zip(fields, leaves, strict=True):
        *branch, last = ("root", *field.path)
        functools.reduce(lambda node, key: node.setdefault(key, {}), branch, root)[last] = leaf
    return _with_tuples(root["root"])


def _with_tuples(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    parts = {key: _with_tuples(part) for key, part in node.items()}
    return tuple(parts.values()) if list(parts) == list(range(len(parts))) else parts


class Encoder(eqx.Module):
    """From a stored observation to features, through the standard encoder or the user's.

    Lists of entities always go through a `ListEncoder`. Only a `critic` reads `critic_only` fields.
    """

    network: StandardEncoder | UserEncoder | None
    lists: ListEncoder | None
    fields: tuple[Field, ...] = eqx.field(static=True)
    places: tuple[tuple[int, ...], ...] = eqx.field(static=True)
    """The indices of the fields that `network` reads, and of those that `lists` reads."""
    norm_images: bool = eqx.field(static=True)

    def __init__(
        self,
        rng: np.random.Generator,
        observations: Observations,
        network: Network | None,
        cnn: Cnn,
        norm_images: bool = False,
        noisy: bool = False,
        layer_norm: bool = False,
        critic: bool = False,
    ) -> None:
        self.fields, self.norm_images = observations.fields, norm_images
        if cnn != "nature" and (network or not any(self.convolves)):
            why = "your own network reads the images" if network else "there is no image"
            raise UsageError(f"cnn={cnn} has no effect, because {why}. Leave it out.")
        read = {i: field for i, field in enumerate(self.fields) if critic or not field.critic_only}
        lists = {i: field for i, field in observations.lists.items() if i in read}
        plain = {i: field for i, field in read.items() if i not in lists}
        self.places, fields = (tuple(plain), tuple(lists)), tuple(plain.values())
        if network and not fields:
            raise UsageError(
                "Your own network cannot read lists, and the observation has only lists."
            )
        if network:
            self.network = UserEncoder(rng, fields, network)
        else:
            options = {"noisy": noisy, "layer_norm": layer_norm}
            self.network = StandardEncoder(rng, fields, cnn, **options) if fields else None
        rest = self.network.size if self.network else 0
        self.lists = ListEncoder(rng, [*lists.values()], rest) if lists else None

    @property
    def size(self) -> int:
        return sum(part.size for part in (self.network, self.lists) if part)

    @property
    def convolves(self) -> list[bool]:
        return [isinstance(field, Image) for field in self.fields]

    def __call__(self, observation: Any, noise: Any = None) -> tuple[Array, Any]:
        """Returns the features, and the features of each entity that an action can pick."""
        plain, listed = self.places
        leaves = [self._as_floats(self.fields[i], observation[i]) for i in plain]
        rest = [self.network(leaves, noise)] if self.network else []
        if not self.lists:
            return rest[0], None
        summaries, items = self.lists([observation[i] for i in listed], rest)
        return jnp.concatenate([*rest, *summaries], -1), items

    def _as_floats(self, field: Field, x: Array) -> Array:
        x = as_floats(field, x)
        return standardised(x) if self.norm_images and isinstance(field, Image) else x
