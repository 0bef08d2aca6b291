"""From an observation to a vector of features, by the built-in networks or the user's own."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from hotlap.compute import traces
from hotlap.core.errors import FAILURES, UsageError, described
from hotlap.envs.observations import Categories, Field, Image, Observations
from hotlap.nets.images import Architecture, ImageEncoder
from hotlap.nets.layers import one_hot

Network = Callable[..., Any]
"""`network(shape, key=key)` builds an Equinox module from one observation to its features."""

_FLAT = 1e-4
"""Added to an image's variance, so that one of a single colour stays finite."""


def _as_floats(field: Field, x: Array) -> Array:
    """Numbers as they are, categories one-hot, and images from 0 to 1 with their channels last."""
    if isinstance(field, Categories):
        return one_hot(x, field.choices)
    if isinstance(field, Image):
        low, high = field.limits
        return (field.channels_last(x).astype(jnp.float32) - low) / (high - low)
    return x.astype(jnp.float32)


def _standardised(images: Array) -> Array:
    """Each by its own mean and deviation, over all its pixels and channels."""
    axes = tuple(range(1, images.ndim))
    centred = images - images.mean(axes, keepdims=True)
    return centred * jax.lax.rsqrt((centred * centred).mean(axes, keepdims=True) + _FLAT)


def _float_shape(field: Field) -> tuple[int, ...]:
    if isinstance(field, Image):
        return field.channels_last(np.broadcast_to(0, field.stored_shape)).shape
    return (sum(field.choices),) if isinstance(field, Categories) else field.stored_shape


class StandardEncoder(eqx.Module):
    """Each image through its own convolutions, everything else flat, and all of it joined."""

    images: tuple[ImageEncoder | None, ...]
    size: int = eqx.field(static=True)

    def __init__(
        self, rng: np.random.Generator, fields: Sequence[Field], cnn: Architecture, **options: bool
    ) -> None:
        self.images = tuple(
            ImageEncoder(rng, _float_shape(field), cnn, **options)
            if isinstance(field, Image)
            else None
            for field in fields
        )
        self.size = sum(
            image.dense.bias.size if image else math.prod(_float_shape(field))
            for field, image in zip(fields, self.images, strict=True)
        )

    @property
    def noise_size(self) -> int:
        return sum(image.noise_size for image in self.images if image)

    def __call__(self, leaves: Sequence[Array], noise: Any) -> Float[Array, "batch size"]:
        features = []
        for net, x in zip(self.images, leaves, strict=True):
            own = None
            if net and net.noise_size and noise is not None:
                own, noise = noise[:, : net.noise_size], noise[:, net.noise_size :]
            features.append(net(x, own) if net else x.reshape(len(x), -1))
        return jnp.concatenate(features, -1)


@dataclasses.dataclass(frozen=True)
class _Forward:
    """The user's module without its arrays. Two that trace alike share their compiled code."""

    function: Callable[[Any, Sequence[Array]], Array] = dataclasses.field(compare=False)
    identity: Any


class UserEncoder(eqx.Module):
    """The user's module. Only its arrays are leaves, so that it compiles like any other."""

    arrays: Any
    run: _Forward = eqx.field(static=True)
    size: int = eqx.field(static=True)
    noise_size: ClassVar[int] = 0

    def __init__(self, rng: np.random.Generator, fields: Sequence[Field], network: Network) -> None:
        shapes = [_float_shape(field) for field in fields]
        key = jax.random.key(rng.integers(2**31))
        try:
            module = network(_nest(fields, shapes), key=key)
            self.arrays, rest = eqx.partition(module, eqx.is_array)
            run = functools.partial(_run_module, fields, rest)
            example = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
            features = jax.eval_shape(run, self.arrays, example)
            both_ways = eqx.filter_value_and_grad(lambda *given: run(*given).astype(float).sum())
            traced = jax.make_jaxpr(lambda *a: (run(*a), both_ways(*a)))(self.arrays, example)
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
    """The leaves, to be indexed as the environment's own observation is."""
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
    """From a stored observation to features, through the standard encoder or the user's."""

    network: StandardEncoder | UserEncoder
    fields: tuple[Field, ...] = eqx.field(static=True)
    norm_images: bool = eqx.field(static=True)

    def __init__(
        self,
        rng: np.random.Generator,
        observations: Observations,
        network: Network | None,
        cnn: Architecture,
        norm_images: bool = False,
        noisy: bool = False,
        layer_norm: bool = False,
    ) -> None:
        self.fields = fields = observations.fields
        self.norm_images = norm_images
        if cnn != "nature" and (network or not any(self.convolves)):
            why = "your own network reads the images" if network else "there is no image"
            raise UsageError(f"cnn={cnn} has no effect, because {why}. Leave it out.")
        self.network = (
            UserEncoder(rng, fields, network)
            if network
            else StandardEncoder(rng, fields, cnn, noisy=noisy, layer_norm=layer_norm)
        )

    @property
    def size(self) -> int:
        return self.network.size

    @property
    def convolves(self) -> list[bool]:
        return [isinstance(field, Image) for field in self.fields]

    def __call__(
        self, observation: Sequence[Array], noise: Any = None
    ) -> Float[Array, "batch size"]:
        leaves = [_as_floats(*pair) for pair in zip(self.fields, observation, strict=True)]
        if self.norm_images:
            pairs = zip(self.fields, leaves, strict=True)
            leaves = [_standardised(x) if isinstance(field, Image) else x for field, x in pairs]
        return self.network(leaves, noise)
