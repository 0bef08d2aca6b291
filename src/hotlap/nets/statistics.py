"""Running statistics, normalisation by them, and averages over the valid samples."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from hotlap.spaces import reading
from hotlap.spaces.entities import Entities
from hotlap.spaces.fields import Field, Image, Numbers
from hotlap.spaces.observations import Observations

Values = Float[Array, "batch"]
Keys = tuple[str, ...]
Valid = Bool[Array, "batch"]

_CLIP = 10.0
_TINY = 1e-36
"""Only prevents division by zero. Anything larger would make results depend on units."""

_MIN_RELATIVE_DEVIATION = 1e-6
"""As a share of the mean. It keeps a constant's rounding noise from being amplified."""

_IMAGE_EPSILON = 0.02
"""Added to an image's deviation, as a share of its range, so that a static image stays finite."""

_BACKGROUND_STRIDE = 17
"""The background is measured on one image in this many. A prime reaches most environments."""

_BATCHES_OF_REWARDS, _LONGEST_HORIZON = 1000, 1000


class Moments(NamedTuple):
    """The mean and standard deviation of all the samples so far.

    Samples are scaled before they are squared, since a square may overflow float32.
    """

    mean: Any
    deviation: Any
    samples: Any

    @classmethod
    def of_nothing(cls, shape: tuple[int, ...] = ()) -> "Moments":
        return cls(*(np.asarray(x, np.float32) for x in (np.zeros(shape), np.ones(shape), 0)))

    @classmethod
    def of(cls, x: Float[Array, "batch ..."], valid: Bool[Array, "batch"]) -> "Moments":
        count = valid.sum().astype(jnp.float32)
        weight = (valid / jnp.maximum(count, 1)).reshape(-1, *[1] * (x.ndim - 1))
        # Measuring from one of the samples keeps float32's digits when the mean is far from 0.
        origin = x[0].astype(jnp.float32)
        offset = (weight * (x - origin)).sum(0)
        centred = jnp.sqrt(weight) * (x - origin - offset)
        unit = jnp.abs(centred).max(0) + _TINY
        mean, deviation = origin + offset, unit * jnp.sqrt(((centred / unit) ** 2).sum(0))
        return cls(mean, jnp.maximum(deviation, _MIN_RELATIVE_DEVIATION * jnp.abs(mean)), count)

    def merge(self, other: "Moments") -> "Moments":
        """The moments of both sets of samples together (Chan, Golub and LeVeque, 1979)."""
        share = other.samples / jnp.maximum(self.samples + other.samples, 1)
        own, new, shift = jnp.sqrt(1 - share), jnp.sqrt(share), other.mean - self.mean
        deviation = _norm(own * self.deviation, new * other.deviation, own * new * shift)
        return Moments(self.mean + share * shift, deviation, self.samples + other.samples)

    def follow(self, other: "Moments", window: float) -> "Moments":
        """Like `merge`, but a moving average once there have been `window` samples."""
        return self._replace(samples=jnp.minimum(self.samples, window)).merge(other)

    def standardise(self, x: Array) -> Array:
        return jnp.clip((x - self.mean) / (self.deviation + _TINY), -_CLIP, _CLIP)

    @property
    def variance(self) -> Array:
        return self.deviation**2

    @property
    def root_mean_square(self) -> Array:
        """It is 1 while every sample has been 0."""
        size = _norm(self.deviation, self.mean)
        return jnp.where(size > 0, size, 1)


class ReturnSize(NamedTuple):
    """The size of returns, estimated from single transitions. With no `discount`, of rewards."""

    reward: Moments
    discount: Moments | None
    largest_reward: Any

    @classmethod
    def of_nothing(cls, discounted: bool = True) -> "ReturnSize":
        discount = Moments.of_nothing() if discounted else None
        return cls(Moments.of_nothing(), discount, np.zeros((), np.float32))

    def having_seen(self, reward: Values, discount: Values) -> "ReturnSize":
        """A moving average, since the latest batches are sampled from all the steps so far."""
        every, window = jnp.ones(len(reward), bool), _BATCHES_OF_REWARDS * len(reward)
        return ReturnSize(
            self.reward.follow(Moments.of(reward, every), window),
            self.discount and self.discount.follow(Moments.of(discount, every), window),
            jnp.maximum(self.largest_reward, jnp.abs(reward).max()),
        )

    @property
    def root_mean_square(self) -> Array:
        """A reward's root mean square times the horizon. A rare, large reward sets a floor."""
        if self.discount is None:
            return jnp.maximum(self.reward.root_mean_square, self.largest_reward / 100)
        horizon = 1 / jnp.maximum(1 - self.discount.mean, 1 / _LONGEST_HORIZON)
        return jnp.maximum(self.reward.root_mean_square * horizon, self.largest_reward / 2)


def _norm(*terms: Array) -> Array:
    unit = sum(map(jnp.abs, terms)) + _TINY
    return unit * jnp.sqrt(sum((term / unit) ** 2 for term in terms))


class Normaliser(eqx.Module):
    """Standardises the numbers in an observation, and may subtract its images' background."""

    moments: tuple[Moments | None, ...]
    limits: tuple[Any, ...] = eqx.field(static=True)
    """The pixel range of each image whose background is subtracted. None for other fields."""
    columns: tuple[tuple[bool, ...], ...] = eqx.field(static=True)
    """For each list of entities, which of its table's columns are standardised."""

    @classmethod
    def of(
        cls, observations: Observations, numbers: bool, images: bool = False, keys: Keys = ()
    ) -> "Normaliser":
        """With `keys`, only the numbers under those keys are standardised."""

        def wanted(field: Field) -> bool:
            is_chosen = not keys or reading.is_under(field.path, keys)
            return numbers and isinstance(field, Numbers) and is_chosen

        def blank(field: Field) -> tuple[Moments | None, Any, tuple[bool, ...]]:
            if images and isinstance(field, Image):
                (low, high), nothing = field.limits, Moments.of_nothing(field.stored_shape)
                return nothing._replace(deviation=nothing.deviation * (high - low)), (low, high), ()
            if isinstance(field, Entities) and any(map(wanted, field.parts)):
                each = (wanted(part) for part in field.parts for _ in np.ndindex(part.shape))
                return Moments.of_nothing(field.shape[1:]), None, (False, *each)
            return Moments.of_nothing(field.shape) if wanted(field) else None, None, ()

        leaves = (leaf for field in observations.fields for leaf in field.leaves())
        paths = [leaf.path for leaf in leaves if isinstance(leaf, Numbers)]
        reading.require_keys(keys, paths, "norm_obs_keys", "a key of numbers")
        return cls(*zip(*map(blank, observations.fields), strict=True))

    def __call__(self, observation: tuple[Array, ...]) -> tuple[Array, ...]:
        """Categories and images pass unchanged, so that pixels can stay bytes for longer."""

        def scaled(moments: Moments | None, limits: Any, columns: Any, x: Array) -> Array:
            if moments is None or limits:
                return x
            standard = moments.standardise(x)
            return jnp.where(np.array(columns), standard, x) if columns else standard

        return tuple(map(scaled, self.moments, self.limits, self.columns, observation))

    def foreground(self, observation: tuple[Array, ...]) -> tuple[Array, ...]:
        """Subtract each pixel's mean, and divide by one deviation for the whole image.

        The result is in pixel units, because the encoder scales by the pixel range afterwards.
        """

        def subtract(moments: Moments, limits: tuple[float, float], x: Array) -> Array:
            low, high = limits
            deviation = jnp.sqrt((moments.deviation**2).mean()) / (high - low)
            return (x - moments.mean) / (deviation + _IMAGE_EPSILON) + low

        fields = zip(self.moments, self.limits, observation, strict=True)
        return tuple(subtract(m, limits, x) if m and limits else x for m, limits, x in fields)

    def measure(self, observation: tuple[Array, ...], valid: Bool[Array, "batch"]) -> "Normaliser":
        """A normaliser with the statistics of these observations alone."""

        def seen(old: Moments | None, limits: Any, columns: Any, x: Array) -> Moments | None:
            if columns:
                present = (x[..., 0] > 0) & valid[:, None]
                rows = jnp.where(present[..., None], x, 0).reshape(-1, len(columns))
                return Moments.of(rows, present.ravel())
            every = _BACKGROUND_STRIDE if limits else 1
            return old and Moments.of(x[::every], valid[::every])

        moments = map(seen, self.moments, self.limits, self.columns, observation)
        return Normaliser(tuple(moments), self.limits, self.columns)


def trainable(networks: Any) -> Any:
    """The networks without their batch-norm statistics, which gradients do not train."""
    return map_moments(lambda node: None if isinstance(node, Moments) else node, networks)


def map_moments(function: Callable[..., Any], *trees: Any) -> Any:
    return jax.tree.map(function, *trees, is_leaf=lambda node: isinstance(node, Moments))


def merge(first: Any, second: Any) -> Any:
    """Merge two pytrees of moments."""
    return map_moments(Moments.merge, first, second)


def pooled(tree: Any, total: Callable[[Any], Any]) -> Any:
    """The moments of several learners' samples, on the host. `total` sums a pytree over them.

    float64 holds the square of any float32, with enough digits for a deviation beside its mean.
    """

    def sums(own: Moments) -> Moments:
        mean, deviation, samples = (np.asarray(x, np.float64) for x in own)
        return Moments(samples * mean, samples * (mean**2 + deviation**2), samples)

    def moments(sums: Moments) -> Moments:
        mean, square = (x / max(sums.samples, 1) for x in sums[:2])
        found = mean, np.sqrt(np.maximum(square - mean**2, 0)), sums.samples
        return Moments(*(np.asarray(x, np.float32) for x in found))

    return map_moments(moments, total(map_moments(sums, tree)))


def mean(x: Values, valid: Valid) -> Float[Array, ""]:
    return jnp.where(valid, x, 0).sum() / jnp.maximum(valid.sum(), 1)


def variance(x: Values, valid: Valid) -> Float[Array, ""]:
    return mean((x - mean(x, valid)) ** 2, valid)


def standardise(x: Values, valid: Valid) -> Values:
    """To mean 0 and variance 1. A lone sample has no spread, and stays as it is."""
    standard = (x - mean(x, valid)) / (jnp.sqrt(variance(x, valid)) + 1e-8)
    return jnp.where(valid.sum() > 1, standard, x)


def explained_variance(prediction: Values, *, target: Values, valid: Valid) -> Float[Array, ""]:
    """1 for a perfect prediction, 0 for one no better than a constant."""
    spread = variance(target, valid)
    return jnp.where(spread > 1e-12, 1 - variance(target - prediction, valid) / spread, 0)
