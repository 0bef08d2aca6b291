"""A game's screen and controller as a Gymnasium environment, with the usual preprocessing."""

import abc
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from PIL import Image, ImageChops

from hotlap.core import paths
from hotlap.core.errors import UsageError
from hotlap.core.settings import Settings, setting
from hotlap.games.console import moves
from hotlap.games.console.moves import Buttons
from hotlap.spaces.fields import MIN_IMAGE_SIDE

_STACK = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arguments(Settings):
    """A run records the ROM's absolute path and the macros' text, so it opens from any folder."""

    rom: str | None = setting(None, "The ROM's path.")
    actions: tuple[str, ...] = setting(
        ("all",), "Sets of actions, and moves such as RIGHT+A.", shapes_policy=True
    )
    macros: Any = setting(
        None, "A TOML file of named moves, which become further actions.", shapes_policy=True
    )
    repeat: int = setting(
        4, "The frames for which a move is held.", minimum=1, maximum=60, fixed=True
    )
    random_start: int = setting(
        30,
        "An episode begins with one random action, for up to this many frames.",
        minimum=0,
        maximum=3600,
    )
    sticky_actions: float = setting(
        0.0, "The chance, at each frame, that the buttons stay as they were.", minimum=0, maximum=1
    )
    size: int = setting(
        84, "A frame's height and width.", minimum=MIN_IMAGE_SIDE, maximum=256, fixed=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "macros", moves.read_macros(self.macros) or None)
        if self.rom is not None:
            object.__setattr__(self, "rom", str(paths.anchored(self.rom).resolve()))


class Game(gym.Env, abc.ABC):
    """A step is one move. Its picture is the maximum of its last two frames, grey and square."""

    metadata = {"render_modes": ["rgb_array", "rgb_array_list"], "render_fps": 60}  # noqa: RUF012
    stacks_frames = True
    frames_in_a_tick: ClassVar[int] = 1

    def __init__(
        self,
        given: Arguments,
        render_mode: str | None,
        *,
        buttons: Sequence[str],
        sets: Mapping[str, Sequence[str]],
    ) -> None:
        named = moves.build(
            given.actions, given.macros or {}, sets=sets, buttons=buttons, repeat=given.repeat
        )
        tick = self.frames_in_a_tick
        for name, frames in named:
            if any(len(list(run)) % tick for _, run in itertools.groupby(frames)):
                raise UsageError(
                    f"This game reads its buttons every {tick} frames, so repeat and the counts of "
                    f"{name} have to be multiples of that."
                )
        self.action_names = [name for name, _ in named]
        self._moves = [frames[::tick] for _, frames in named]
        self._size, self._random_start = given.size, given.random_start // tick
        self._sticky_actions = given.sticky_actions
        self._held: Buttons = frozenset()
        self.action_space = gym.spaces.Discrete(len(named))
        self.observation_space = gym.spaces.Box(0, 255, (_STACK, given.size, given.size), np.uint8)
        self.render_mode = render_mode
        self._screens: list[np.ndarray] = []

    @abc.abstractmethod
    def _restart(self) -> None:
        """Go to the start of an episode."""

    @abc.abstractmethod
    def _tick(self, held: Buttons) -> tuple[float, bool]:
        """Run a frame. Returns its reward, and whether the game has ended."""

    @abc.abstractmethod
    def _screen(self) -> np.ndarray:
        """The frame that was just run, in colour."""

    @abc.abstractmethod
    def _info(self) -> dict[str, Any]: ...

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        # The game itself is deterministic, and a policy could memorise one episode.
        move = self._moves[self.np_random.integers(len(self._moves))]
        length = self.np_random.integers(self._random_start + 1)
        while True:
            self._restart()
            self._screens, self._held = [], frozenset()
            held = (move[index % len(move)] for index in range(length))
            picture, _, ended = self._run([frozenset(), *held])
            if not (ended and length):
                break
            length //= 2
        self._stack = np.repeat(picture, _STACK, axis=0)
        return self._stack, self._info()

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if not 0 <= action < len(self._moves):
            raise ValueError(f"The action {action} is not one of 0 to {len(self._moves) - 1}.")
        picture, reward, ended = self._run(self._moves[action])
        self._stack = np.concatenate([self._stack[1:], picture])
        return self._stack, reward, ended, False, self._info()

    def render(self) -> Any:
        if self.render_mode == "rgb_array_list":
            screens, self._screens = self._screens, []
            return screens
        return self._screens[-1] if self.render_mode == "rgb_array" else None

    def _run(self, frames: Sequence[Buttons]) -> tuple[np.ndarray, float, bool]:
        keeps_all = self.render_mode == "rgb_array_list"
        total, ended, screens = 0.0, False, []
        for index, held in enumerate(frames):
            if not (self._sticky_actions and self.np_random.random() < self._sticky_actions):
                self._held = held
            reward, ended = self._tick(self._held)
            total += reward
            if index >= len(frames) - 2 or ended or keeps_all:
                screens.append((index, self._screen()))
            if ended:
                break
        self._screens = self._screens * keeps_all + [screen for _, screen in screens]
        # The observation must not depend on the render mode.
        seen = [screen for index, screen in screens[-2:-1] if index >= len(frames) - 2]
        return self._picture(screens[-1][1], *seen), total, ended

    def _picture(self, screen: np.ndarray, before: np.ndarray | None = None) -> np.ndarray:
        grey = Image.fromarray(screen).convert("L")
        # Consoles show some sprites only in every other frame, and some change their resolution.
        if before is not None and before.shape == screen.shape:
            grey = ImageChops.lighter(grey, Image.fromarray(before).convert("L"))
        return np.asarray(grey.resize((self._size, self._size), Image.Resampling.BOX))[None]
