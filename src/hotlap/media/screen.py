"""The base class of windows and videos, which show an episode's frames."""

import abc
import math
from typing import Self

import numpy as np
from PIL import Image

from hotlap.core.errors import UsageError
from hotlap.envs.base import Envs

_COMFORTABLE_HEIGHT = 400


class Closed(Exception):
    """The user has closed the window."""


class Screen(abc.ABC):
    """With `show_observation`, the images that the policy reads are shown beside the game."""

    def __init__(self, show_observation: bool) -> None:
        self._show_observation = show_observation

    def watch(self, envs: Envs) -> None:
        """Show what the first environment has done since the last call."""
        frames, rate = envs.render()
        seen = _observed(envs) if self._show_observation else None
        for frame in frames:
            self._show(Image.fromarray(frame) if seen is None else _beside(frame, seen), rate)

    @abc.abstractmethod
    def _show(self, picture: Image.Image, rate: float) -> None: ...

    def __enter__(self) -> Self:
        return self

    @abc.abstractmethod
    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None: ...


def enlarged_size(picture: Image.Image) -> tuple[int, int]:
    """The size times an integer, which keeps a console's pixels sharp."""
    times = max(round(_COMFORTABLE_HEIGHT / picture.height), 1)
    return picture.width * times, picture.height * times


def _observed(envs: Envs) -> Image.Image:
    """A tile for each frame of a stack, or for each channel of an image that is not in colour."""
    pairs = zip(envs.spec.observations.fields, envs.observation, strict=True)
    tiles = [Image.fromarray(x) for field, batch in pairs for x in field.pictures(batch[0])]
    if not tiles:
        raise UsageError(
            f"The observations of {envs.name} are not images. Leave out --show-observation."
        )
    columns, (width, height) = math.ceil(math.sqrt(len(tiles))), tiles[0].size
    grid = Image.new("RGB", (columns * width, math.ceil(len(tiles) / columns) * height))
    for index, tile in enumerate(tiles):
        row, column = divmod(index, columns)
        grid.paste(tile.resize((width, height)), (column * width, row * height))
    return grid


def _beside(frame: np.ndarray, seen: Image.Image) -> Image.Image:
    height = len(frame)
    seen = seen.resize((seen.width * height // seen.height, height), Image.Resampling.NEAREST)
    return Image.fromarray(np.concatenate([frame, np.asarray(seen)], axis=1))
