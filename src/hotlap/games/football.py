"""Google Research Football, as `football/academy_empty_goal_close`, through envpool."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from hotlap.core.errors import choose
from hotlap.core.settings import Settings
from hotlap.envs import pool_task
from hotlap.envs.pool_task import Task
from hotlap.envs.source import Source

_SCALE = 6
_GRASS, _LINES = (38, 110, 58), (120, 170, 130)
_MARKS = (
    # In the order of drawing: the minimap's channel, a colour and a radius.
    (3, (255, 235, 90), 9),  # The player under control.
    (0, (225, 60, 50), 6),  # His team.
    (1, (60, 110, 235), 6),  # The other.
    (2, (255, 255, 255), 3),  # The ball.
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arguments(Settings):
    """A scenario has none."""


class Scenario(Task):
    steps_a_second = 10
    drawing: ClassVar[Mapping[str, Any]] = {}

    def draw(self, pool: Any, observation: np.ndarray) -> np.ndarray:
        """envpool's football cannot render, so this is its minimap."""
        from PIL import Image, ImageDraw

        height, width = (size * _SCALE for size in observation.shape[:2])
        pitch = Image.new("RGB", (width, height), _GRASS)
        pen = ImageDraw.Draw(pitch)
        pen.line([(width / 2, 0), (width / 2, height)], _LINES, 2)
        pen.circle((width / 2, height / 2), height / 8, outline=_LINES, width=2)
        for x in (0, width):
            pen.line([(x, height * 0.45), (x, height * 0.55)], _LINES, 10)
        for channel, colour, radius in _MARKS:
            for y, x in (np.argwhere(observation[..., channel]) + 0.5) * _SCALE:
                pen.circle((x, y), radius, colour)
        return np.asarray(pitch)


def find(text: str) -> Source:
    ids = pool_task.imported(text).list_all_envs()
    names = {i[1:].rpartition("-v")[0]: i for i in ids if i.startswith("gfootball/")}
    name = choose(text, names, "football scenario")
    return Source(name, Scenario(names[name]), arguments=Arguments)
