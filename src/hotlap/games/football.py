"""Google Research Football, as `football/academy_empty_goal_close`, through envpool."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from PIL import Image, ImageDraw

from hotlap.core.errors import UsageError, choose
from hotlap.core.settings import Settings, setting
from hotlap.envs import registry
from hotlap.envs.pool import PoolEnvs
from hotlap.envs.rendering import Clip
from hotlap.envs.source import Source

_ACTIONS = (
    *("idle", "left", "top_left", "top", "top_right", "right", "bottom_right", "bottom"),
    *("bottom_left", "long_pass", "high_pass", "short_pass", "shot", "sprint"),
    *("release_direction", "release_sprint", "sliding", "dribble", "release_dribble"),
)

_TICKS_A_SECOND, _SCALE = 10, 6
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
    actions: tuple[str, ...] = setting(("all",), "The actions, by name.", shapes_policy=True)
    repeat: int = setting(1, "Ticks of the game in a step.", minimum=1, maximum=100, fixed=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.numbers:
            raise UsageError("actions is empty. Name some, or give all.")

    @property
    def numbers(self) -> list[int]:
        names = _ACTIONS if self.actions == ("all",) else self.actions
        return [_ACTIONS.index(choose(name, _ACTIONS, "football action")) for name in names]


class FootballEnvs(PoolEnvs):
    """Football with a subset of the game's actions, each held for `repeat` ticks."""

    def _configure(self, args: Mapping[str, Any]) -> dict[str, Any]:
        given = Arguments(**args)
        self._numbers, self._repeat = np.array(given.numbers), given.repeat
        return {}

    def _make(self, seeds: Sequence[int], limit: int | None) -> tuple[Any, Any, int]:
        self._pool_options.clear()  # It takes no render_mode.
        observations, _, ticks = super()._make(seeds, limit and limit * self._repeat)
        return observations, spaces.Discrete(len(self._numbers)), -(-ticks // self._repeat)

    def _step_pool(self, actions: np.ndarray, rows: np.ndarray) -> Any:
        actions = self._numbers[actions]
        seen, scores, over, cut, info = self._pool.step(actions, rows)
        for _ in range(self._repeat - 1):
            if not len(on := np.flatnonzero(~(over | cut))):
                break
            seen[on], more, over[on], cut[on], later = self._pool.step(actions[on], rows[on])
            scores[on] += more
            for key in info.keys() - {"players"}:
                info[key][on] = later[key]
        return seen, scores, over, cut, info

    def render(self) -> Clip:
        """envpool's football cannot render, so this is its minimap."""
        observation = self.observation[0][0]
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
        return Clip([np.asarray(pitch)], _TICKS_A_SECOND / self._repeat)


def find(text: str) -> Source:
    ids = registry.envpool(text).list_all_envs()
    names = {i[1:].rpartition("-v")[0]: i for i in ids if i.startswith("gfootball/")}
    name = choose(text, names, "football scenario")
    return Source(name, registry.Task(names[name], f"{__name__}:FootballEnvs"), arguments=Arguments)
