"""The Atari games, as `ALE/Pong-v5`, with the preprocessing of Mnih et al. (2015)."""

import dataclasses
import importlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from hotlap.core.settings import Settings, setting
from hotlap.envs import registry
from hotlap.envs.base import Step
from hotlap.envs.pool import PoolEnvs
from hotlap.envs.source import Source
from hotlap.spaces.fields import MIN_IMAGE_SIDE


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arguments(Settings):
    sticky_actions: float = setting(
        0.25, "The chance, at each frame, that the last action is repeated.", minimum=0, maximum=1
    )
    life_loss: bool = setting(True, "For learning, a lost life ends an episode.")
    clip_rewards: bool = setting(True, "For learning, a reward is its sign.")
    full_action_space: bool = setting(
        False, "All 18 actions, not only those that the game uses.", fixed=True
    )
    mode: int | None = setting(
        None, "One of the game's modes, by ALE's number.", minimum=0, maximum=255
    )
    difficulty: int | None = setting(None, "One of the game's difficulties.", minimum=0, maximum=3)
    size: int = setting(
        84, "A frame's height and width.", minimum=MIN_IMAGE_SIDE, maximum=160, fixed=True
    )


class AtariEnvs(PoolEnvs):
    """Reward clipping and life loss change only the step record. Scores are the game's own."""

    frame_rate, stacks_frames, reads_info = 15, True, True

    def step_into(self, actions: np.ndarray, record: Step) -> None:
        super().step_into(actions, record)
        if self._given.clip_rewards:
            np.sign(record.reward, out=record.reward)

    def _configure(self, args: Mapping[str, Any]) -> dict[str, Any]:
        self._given = given = Arguments(**args)
        options: dict[str, Any] = {"frame_skip": 4, "stack_num": 4, "noop_max": 30}
        options |= {"gray_scale": True, "img_height": given.size, "img_width": given.size}
        options["repeat_action_probability"] = given.sticky_actions
        variant = {"mode": given.mode, "difficulty": given.difficulty}
        options |= {name: value for name, value in variant.items() if value is not None}
        return options | {"full_action_space": given.full_action_space}

    def _send(self, actions: np.ndarray, record: Step) -> Iterator[Any]:
        for row, step in zip(self._rows, super()._send(actions, record), strict=True):
            if self._given.life_loss:
                # The game goes on as it is. Some games count no lives for a while before they end.
                record.terminated[row] = 0 < step[4]["lives"] < self._episodes[row].info["lives"]
            yield step


def find(text: str) -> Source:
    registry.envpool(text)
    roms = importlib.import_module("envpool.atari.registration").atari_game_list
    ids = [f"ALE/{''.join(map(str.capitalize, rom.split('_')))}-v5" for rom in roms]
    name = registry.choose_id(text, ids, "Atari game")
    plain = "For ale-py's own environment, with no preprocessing, put ale_py: before the id."
    task = registry.Task(name.removeprefix("ALE/"), f"{__name__}:AtariEnvs", plain)
    return Source(name, task, arguments=Arguments)
