"""The settings that shape an algorithm's networks, and the parts that are built from them."""

import dataclasses
import itertools
from collections.abc import Set
from typing import Any, ClassVar, Literal, Self

import numpy as np

from hotlap.core import limits
from hotlap.core.errors import UsageError
from hotlap.core.settings import Settings, setting
from hotlap.nets import sizing
from hotlap.nets.cells import CELLS, Cell
from hotlap.nets.encoders import Encoder, Network
from hotlap.nets.heads import PolicyHead
from hotlap.nets.images import Cnn
from hotlap.nets.layers import RELU_GAIN, Activation, Layers, Linear
from hotlap.nets.networks import Branch, Networks, Torso
from hotlap.nets.statistics import Normaliser
from hotlap.spaces.fields import Categories, Grid, Image, Planes
from hotlap.spaces.spec import Spec


def _has(spec: Spec, kind: type) -> bool:
    return any(isinstance(field, kind) for field in spec.observations.fields)


def _has_only(spec: Spec, *kinds: type) -> bool:
    return all(isinstance(field, kinds) for field in spec.observations.fields)


def has_images(spec: Spec) -> bool:
    return _has(spec, Image)


def has_grids(spec: Spec) -> bool:
    return _has(spec, Grid)


def has_only_choices(spec: Spec) -> bool:
    return spec.actions.discrete


WIDTHS: dict[str, Any] = {"minimum": 1, "maximum": limits.WIDTH, "fixed": True}
_WITHOUT_IMAGES = {"without images": lambda _, spec: not has_images(spec)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture(Settings):
    _gain: ClassVar[float | None] = RELU_GAIN
    """The gain of the hidden layers' orthogonal initialisation. None means uniform."""

    norm_obs: Literal["auto"] | bool = setting(
        True,
        "Normalise observations by running statistics.",
        fixed=True,
        tags=["inputs"],
        unused={
            "on images and categories": lambda own, spec: (
                not own.norm_obs and _has_only(spec, Image, Categories)
            )
        },
    )
    norm_obs_keys: tuple[str, ...] = setting(
        (),
        "Normalise only these observation keys.",
        shapes_policy=True,
        tags=["inputs"],
        unused={"with norm_obs=false": lambda own, _: not own.norm_obs},
    )
    hidden: Literal["auto"] | tuple[int, ...] = setting(
        "auto", "Widths of the hidden layers: [64,64], or none after images.", **WIDTHS
    )
    cnn: Cnn = setting(
        "nature", "The CNN that encodes images.", shapes_policy=True, tags=["encoder"]
    )
    activation_fn: Activation = setting(
        "tanh",
        "The activation function.",
        shapes_policy=True,
        unused={"without hidden layers": lambda own, spec: not any(own._both_widths(spec))},
    )

    def _settled(self, spec: Spec, given: Set[str]) -> Self:
        """Resolve the `auto` settings for these spaces, and refuse layers too large for RAM."""
        self._normaliser(spec)
        pairs = itertools.pairwise(max(self._both_widths(spec), key=sum))
        sizing.require_room(sum(a * b for a, b in pairs), sizing.TRAINING_COPIES)
        cnn = self.cnn if "cnn" in given or has_images(spec) else "nature"
        hidden = self._both_widths(spec)[0]
        return dataclasses.replace(self, hidden=hidden, cnn=cnn)

    def _both_widths(self, spec: Spec) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The hidden layers' widths, of the actor and of the critic."""
        usual = () if _has_only(spec, Image) else (64, 64)
        actor = usual if self.hidden == "auto" else self.hidden
        critic = getattr(self, "critic_hidden", None)
        return actor, actor if critic is None else critic

    def _normaliser(self, spec: Spec, images: bool = False) -> Normaliser:
        return Normaliser.of(spec.observations, bool(self.norm_obs), images, self.norm_obs_keys)

    def _cell(self, rng: np.random.Generator, inputs: int) -> Cell | None:
        return None

    def _torso(
        self,
        spec: Spec,
        rng: np.random.Generator,
        network: Network | None,
        *,
        critic: bool = False,
        extra: int = 0,
        noisy: bool = False,
        layer_norm: bool = False,
        batch_norm: bool = False,
        norm_images: bool = False,
    ) -> Torso:
        """`extra` is the size of any input, such as an action, joined to the encoder's output."""
        reads = spec.observations, network, self.cnn, norm_images
        encoder = Encoder(rng, *reads, noisy and spec.revision > 1, layer_norm, critic)
        cell = self._cell(rng, encoder.size + extra)
        sizes = cell.size if cell else encoder.size + extra, *self._both_widths(spec)[critic]
        hidden = Layers(rng, sizes, self.activation_fn, self._gain, noisy, layer_norm, batch_norm)
        return Torso(encoder, cell, hidden)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RolloutArchitecture(Architecture):
    """Adds the settings that need consecutive steps: recurrence and background subtraction."""

    norm_images: bool = setting(
        False,
        "Normalise each image by its own mean and variance.",
        shapes_policy=True,
        unused=_WITHOUT_IMAGES,
    )
    subtract_background: bool = setting(
        False,
        "Subtract each pixel's running mean, so that what moves stands out.",
        tags=["encoder"],
        shapes_policy=True,
        unused=_WITHOUT_IMAGES,
    )
    recurrent: Literal["none", "lstm", "gru"] = setting(
        "none", "An LSTM or GRU between the encoder and the hidden layers.", fixed=True
    )
    recurrent_size: int = setting(
        64,
        "The number of units in the LSTM or GRU.",
        **WIDTHS,
        unused={"without recurrent=lstm or gru": lambda own, _: own.recurrent == "none"},
    )
    previous_action: bool = setting(False, "Make the previous action an input.", shapes_policy=True)

    @property
    def has_memory(self) -> bool:
        return self.recurrent != "none" or self.previous_action

    def _settled(self, spec: Spec, given: Set[str]) -> Self:
        if self.previous_action and not spec.actions.unpicked_width:
            raise UsageError("previous_action has no effect on a pick alone. Leave it out.")
        if cell := CELLS.get(self.recurrent):
            sizing.require_room(cell.gates * self.recurrent_size**2, sizing.TRAINING_COPIES)
        return super()._settled(spec, given)

    def _cell(self, rng: np.random.Generator, inputs: int) -> Cell | None:
        kind = CELLS.get(self.recurrent)
        return kind(rng, inputs, self.recurrent_size) if kind else None

    def _recurrent_torso(
        self, spec: Spec, rng: np.random.Generator, network: Network | None, **options: bool
    ) -> Torso:
        extra = self.previous_action * spec.actions.unpicked_width
        return self._torso(spec, rng, network, extra=extra, norm_images=self.norm_images, **options)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ActorAndCritic(RolloutArchitecture):
    """A stochastic policy and a state's value, on one torso or two."""

    shared: Literal["auto"] | bool = setting(
        "auto",
        "Whether actor and critic share all but their heads: yes for images and grids.",
        fixed=True,
    )
    critic_hidden: tuple[int, ...] | None = setting(
        None,
        "The critic's hidden layers, if they differ.",
        **WIDTHS,
        unused={"with shared=true": lambda own, _: own.shared is True},
    )
    log_std_init: float = setting(
        -0.5,
        "The initial log standard deviation of continuous actions in [-1, 1].",
        fixed=True,
        unused={"on discrete actions": lambda _, spec: spec.actions.discrete},
    )
    noisy: bool = setting(False, "Explore with a NoisyNet layer as the policy's head.", fixed=True)

    def _is_shared(self, spec: Spec) -> bool:
        """Shared by default if there are convolutions, which are costly to run twice."""
        differ = spec.observations.has_critic_only or self.critic_hidden is not None
        return _has(spec, Planes) and not differ if self.shared == "auto" else self.shared

    def _settled(self, spec: Spec, given: Set[str]) -> Self:
        if self._is_shared(spec) and spec.observations.has_critic_only:
            raise UsageError("With critic_only, the critic needs its own torso. Set shared=false.")
        return dataclasses.replace(super()._settled(spec, given), shared=self._is_shared(spec))

    def _networks(self, spec: Spec, rng: np.random.Generator, network: Network | None) -> Networks:
        first, second = self._recurrent_torso(spec, rng, network), None
        policy = PolicyHead(rng, first.hidden.size, spec.actions, self.log_std_init, self.noisy)
        if not self._is_shared(spec):
            second = self._recurrent_torso(spec, rng, network, critic=True)
        value = Linear.new(rng, (second or first).hidden.size, 1, gain=1.0)
        return Networks(Branch(first, policy), Branch(second, value))
