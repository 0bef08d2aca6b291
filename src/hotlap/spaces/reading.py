"""From an observation space to the fields that a run reads."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

import numpy as np
from gymnasium import spaces
from msgspec import Meta

from hotlap.core.errors import UsageError, suggest
from hotlap.spaces import fields as kinds
from hotlap.spaces.entities import Entities
from hotlap.spaces.fields import MIN_IMAGE_SIDE, Count, Field, Path, dotted, name_of, sides

REVISION = 4
"""The version of the rules that turn spaces into a network. A run keeps its first one.

In 1, pictures of four axes, and of two unless they are bytes, are numbers; and `noisy` leaves out
the layer after the convolutions. In 1 and 2, grids and flags are numbers too. Up to 3, so are
pictures with no limits, and those of Brax's interface.
"""

UNMEASURED = 1024
"""A list's room, which is the length that it is padded to, until its lengths are measured."""

MOST_FRAMES = 64

FRAME = "stacked_frame"
"""The attribute in which a space that `frame_stack` made keeps the space of one frame."""

FIRST_ROLE = ""
"""Stands for whichever role of a game comes first."""

_WHOLE = "observation"
"""The name that settings use for an observation that has no keys."""

_REMEDIES = {
    spaces.Graph: "Dict(nodes=Sequence(a node), edges=Sequence(an edge with its two ends))",
    spaces.Sequence: "one Sequence of all the items, each with the number of its list",
    spaces.OneOf: "a Sequence for each of the options",
}

MIN_GRID_SIDE, _MOST_CODES, _CODES_OF_BYTES = 3, 32, 16


class Board(spaces.Box):
    """A Box that is known to be a grid, with any channels last."""


@dataclasses.dataclass(frozen=True)
class GameRules:
    """What random play has shown about a game of several agents.

    If `rivals` is None, two agents that take turns are rivals. `waits`: an agent has no move in
    some steps. `returns`: an agent can join after one has left, and with `respawns` it does so in
    the same step. `players` is the most agents at once, if the game does not list them. Several
    `roles` are grouped into `teams`. The agents of a role in `rivals_within` also play against one
    another.
    """

    rivals: bool | None = None
    waits: bool = False
    returns: bool = False
    respawns: bool = False
    players: Count | None = None
    roles: tuple[str, ...] = ()
    teams: tuple[tuple[str, ...], ...] = ()
    rivals_within: tuple[str, ...] = ()

    def team_of(self, role: str) -> tuple[str, ...]:
        return next((team for team in self.teams if role in team), (role,))


@dataclasses.dataclass(frozen=True)
class SpaceOptions:
    """How a run reads its spaces. A field with a setting's name holds that setting's value.

    `room` is the length that `max_entities=auto` chose. `role` is the role that learns, in a game
    with several. `logged` holds the `Observations` and `Actions` that were inferred from a dataset,
    which replace those of any environment that they fit.
    """

    revision: int = REVISION
    own_network: bool = False
    ignore: tuple[str, ...] = ()
    critic_only: tuple[str, ...] = ()
    grids: tuple[str, ...] = ()
    picks: str | None = None
    max_entities: Count | None = None
    room: Count | None = None
    self_play: Literal["auto"] | bool = "auto"
    game: GameRules | None = None
    roles: tuple[str, ...] = ("shared",)
    teams: tuple[str, ...] = ()
    role: str | None = None
    frame_stack: Annotated[int, Meta(ge=1, le=MOST_FRAMES)] = 1
    logged: Any = None

    @property
    def shapes(self) -> int:
        """The revision that decides the fields' shapes. With a user's network it is always 1."""
        return 1 if self.own_network else self.revision


USUAL = SpaceOptions()


def is_under(path: Path, keys: Iterable[str]) -> bool:
    """Whether `path` is one of the keys, or inside one. A key is written as a.b or a/b."""
    whole = f"{dotted(path)}.".replace("/", ".")
    return any(whole.startswith(f"{key}.".replace("/", ".")) for key in keys)


def require_keys(keys: Iterable[str], paths: Iterable[Path], setting: str, what: str) -> None:
    paths = list(paths)
    names = {dotted(path[:end]): None for path in paths for end in range(1, len(path) + 1)}
    for key in keys:
        if not any(is_under(path, [key]) for path in paths):
            hint = suggest(key, names) if names else "There is none, so leave it out."
            raise UsageError(f"{setting} names {key!r}, which is not {what}. {hint}")


def leaves(space: spaces.Space, path: Path = (), inside: bool = False) -> Iterator[Any]:
    """Each leaf's path and space. With `inside`, a list gives the leaves of one entity."""
    match space:
        case spaces.Dict():
            for key in sorted(space.spaces, key=str):
                yield from leaves(space[key], (*path, key), inside)
        case spaces.Tuple():
            for index, part in enumerate(space.spaces):
                yield from leaves(part, (*path, index), inside)
        case spaces.OneOf():
            yield (*path, 0), spaces.Discrete(len(space))
            for index, part in enumerate(space.spaces):
                yield from leaves(part, (*path, f"{kinds.OPTION}{index}"), inside)
        case spaces.Sequence() if inside:
            yield from leaves(space.feature_space, path, inside)
        case _:
            yield path, space


def is_text(space: spaces.Space) -> bool:
    return space.dtype is not None and np.dtype(space.dtype).kind == "U"


def fields_of(space: spaces.Space, stacked: bool, reading: SpaceOptions) -> tuple[Field, ...]:
    paths = [path for path, _ in leaves(space, inside=True)]
    require_keys(reading.ignore, paths, "ignore", "a key of the observation")
    outer = (path or (_WHOLE,) for path, _ in leaves(space))
    require_keys(reading.grids, outer, "grids", "a key of the observation, outside any list")
    fields: list[Field] = []
    for path, leaf in _kept(space, (), reading):
        if isinstance(leaf, spaces.Sequence):
            fields.append(_entities(leaf, path, reading))
        else:
            fields.append(_planes(leaf, path, stacked, reading) or _plain(leaf, path, reading))
    if not fields:
        raise UsageError(
            f"The observation space {space} is empty, apart from any text and ignored keys. "
            "Give it at least one value."
        )
    what = "a key of the observation that is read, outside any list"
    require_keys(reading.critic_only, (field.path for field in fields), "critic_only", what)
    is_critic_only = [is_under(field.path, reading.critic_only) for field in fields]
    if all(is_critic_only):
        raise UsageError("critic_only leaves the actor nothing to read. Take a key out of it.")
    pairs = zip(fields, is_critic_only, strict=True)
    return tuple(dataclasses.replace(field, critic_only=only) for field, only in pairs)


def _kept(space: spaces.Space, root: Path, reading: SpaceOptions) -> Iterator[Any]:
    for path, leaf in leaves(space, root):
        is_empty = isinstance(leaf, spaces.Box) and not math.prod(leaf.shape)
        if not (is_empty or is_text(leaf) or is_under(path, reading.ignore)):
            yield path, leaf


def _entities(space: spaces.Sequence, path: Path, reading: SpaceOptions) -> Entities:
    inner = list(_kept(space.feature_space, path, reading))
    if any(kinds.is_option(key) for whole, _ in inner for key in whole):
        raise _unreadable(space, spaces.OneOf, path)
    parts = tuple(_plain(leaf, whole, reading) for whole, leaf in inner)
    if not parts:
        raise UsageError(
            f"The entities of {name_of('observation', path)} have nothing to read. "
            "Give them a number, or ignore the whole list."
        )
    room = reading.max_entities or reading.room or UNMEASURED
    width = 1 + sum(math.prod(part.shape) for part in parts)
    grows = not reading.max_entities
    return Entities(path, (room, width), "float32", parts, bool(space.stack), grows=grows)


def _plain(space: spaces.Space, path: Path, reading: SpaceOptions) -> Field:
    flags = kinds.Flags if reading.revision > 2 else kinds.Numbers
    match space:
        case spaces.Discrete():
            return kinds.Categories(path, (), "int32", (int(space.n),), (int(space.start),))
        case spaces.MultiDiscrete():
            choices, start = space.nvec.ravel().tolist(), space.start.ravel().tolist()
            return kinds.Categories(path, space.shape, "int32", tuple(choices), tuple(start))
        case spaces.MultiBinary():
            return flags(path, space.shape, "int8")
        case spaces.Box():
            is_binary = space.low.dtype.kind != "f" and _limits(space) == (0, 1)
            return (flags if is_binary else kinds.Numbers)(path, space.shape, _stored(space))
    raise _unreadable(space, type(space), path)


def _unreadable(space: spaces.Space, kind: type, path: Path) -> UsageError:
    remedy = f"Leave it out with --set ignore={dotted(path)}, or wrap" if path else "Wrap"
    usual = "Box, Discrete, MultiDiscrete or MultiBinary, alone or nested"
    return UsageError(
        f"Hotlap cannot read observations of {space} there. {remedy} the environment in "
        f"gymnasium.wrappers.TransformObservation, so that it gives {_REMEDIES.get(kind, usual)}."
    )


def _planes(space: Any, path: Path, stacked: bool, reading: SpaceOptions) -> Field | None:
    if hasattr(space, FRAME):
        return _frame_stack(_planes(getattr(space, FRAME), path, stacked, reading), space.shape)
    is_named, shape = is_under(path or (_WHOLE,), reading.grids), space.shape or ()
    if is_named and not 2 <= len(shape) <= 3:
        raise UsageError(
            f"grids names {name_of('observation', path)}, which has shape {shape}. "
            "A grid has a height and a width, and may have channels."
        )
    if not isinstance(space, spaces.Box | spaces.MultiBinary | spaces.MultiDiscrete):
        return None
    # Brax's and Playground's cameras are pixels/NAME.
    is_named |= reading.shapes > 3 and dotted(path).startswith("pixels/") and 2 <= len(shape) <= 3
    low, high = _limits(space)
    values = high - low + 1 if np.dtype(space.dtype).kind != "f" else 0
    codes = 0 if values < 3 else int(values) if values <= _MOST_CODES else _CODES_OF_BYTES
    if unbounded := not -256 <= low < high < 2**16:
        low = low if -256 <= low <= 256 else 0.0
        high = low + 1
    layout: Any = _image_layout(space, reading.shapes) if isinstance(space, spaces.Box) else ""
    if layout and (not unbounded or is_named or (reading.shapes > 3 and len(shape) > 2)):
        is_stack = stacked and layout[0] in "CF"
        limits = low, high
        return kinds.Image(
            path, shape, _stored(space), layout, limits, is_stack, unbounded=unbounded
        )
    if isinstance(space, Board):
        layout = "HWC"[: len(shape)]
    elif is_named:
        layout = _axes_of_grid(shape, stacked)
    elif unbounded or reading.shapes < 3 or not (layout := _grid_layout(space, stacked)):
        return None
    return kinds.Grid(path, shape, _stored(space), layout, (low, high), codes, unbounded=unbounded)


def _frame_stack(one: Any, shape: tuple[int, ...]) -> Field | None:
    """A stack is read as one of its frames is, with more channels."""
    if one is None or "F" in one.layout:
        return None
    shared = {"stacked": True} if isinstance(one, kinds.Image) else {}
    layout = "CHW" if one.layout == "HW" else f"F{one.layout}"
    return dataclasses.replace(one, shape=shape, layout=layout, **shared)


def _image_layout(space: spaces.Box, revision: int) -> Any:
    shape, layout = space.shape, ""
    if len(shape) == 2:
        has_pixel_range = revision > 1 and _limits(space) in ((0, 1), (0, 255), (-1, 1))
        layout = "HW" if space.dtype == np.uint8 or has_pixel_range else ""
    elif len(shape) == 3 or (len(shape) == 4 and revision > 1):
        layout = "F" * (len(shape) - 3) + ("CHW" if shape[-3] < shape[-1] else "HWC")
    return layout if layout and min(sides(shape, layout)) >= MIN_IMAGE_SIDE else ""


def _grid_layout(space: Any, stacked: bool) -> Any:
    """Empty if it is no grid. A 2-D float array is usually features or a history, not a board."""
    shape, (low, high) = space.shape, _limits(space)
    is_board = len(shape) == 2 and np.dtype(space.dtype).kind != "f" and not stacked
    layout = _axes_of_grid(shape, stacked) if is_board or len(shape) == 3 else ""
    most = _MOST_CODES if isinstance(space, spaces.MultiDiscrete) else 256
    fits = all(MIN_GRID_SIDE <= side < MIN_IMAGE_SIDE for side in sides(shape, layout))
    return layout if fits and high - low < most else ""


def _axes_of_grid(shape: tuple[int, ...], stacked: bool) -> Any:
    if len(shape) == 2:
        return "HW"
    is_last = not stacked and (shape[0] == shape[1] or shape[1] != shape[2] <= shape[0])
    return "HWC" if is_last else "CHW"


def _limits(space: Any) -> tuple[float, float]:
    if isinstance(space, spaces.MultiDiscrete):
        return float(space.start.min()), float((space.start + (space.nvec - 1)).max())
    if isinstance(space, spaces.MultiBinary):
        return 0.0, 1.0
    return float(space.low.min()), float(space.high.max())


def _stored(space: spaces.Space) -> Any:
    dtype = np.dtype(space.dtype)
    return dtype.name if dtype.itemsize == 1 else "float32"
