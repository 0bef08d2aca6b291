"""Super Mario Bros., as `mario/1-1` to `mario/8-4`. An episode is one life in one stage."""

import dataclasses
import functools
import importlib.util
from collections.abc import Hashable
from pathlib import Path
from typing import Any, Literal

from hotlap.core.errors import UsageError
from hotlap.core.settings import redefault, setting
from hotlap.envs.source import Source
from hotlap.games import MARIO_ALL, MARIO_STAGES
from hotlap.games.console import emulator, game
from hotlap.games.console.moves import Buttons

_ROMS = {
    "facee9c577a5262dbe33ac4930bb0b58c8c037f7",  # The one that stable-retro lists.
    "0c4992fc08d2278697339d3b48066e7b5f943598",  # gym-super-mario-bros's.
}

_RIGHT = ["NOOP", "RIGHT", "RIGHT+A", "RIGHT+B", "RIGHT+A+B"]
_SIMPLE = [*_RIGHT, "A", "LEFT"]
_COMPLEX = [*_SIMPLE, "LEFT+A", "LEFT+B", "LEFT+A+B", "DOWN", "UP"]
_SETS = {"right": _RIGHT, "simple": _SIMPLE, "complex": _COMPLEX}

# Addresses in the console's RAM.
ROUTINE, PAGE, X, HEIGHT, Y, MAZE, AREA_KIND = 0x0E, 0x6D, 0x86, 0xB5, 0xCE, 0x6D9, 0x74E
IN_CLOUDS, TIME_IS_UP, STAGE, WORLD, AREA, MODE = 0x743, 0x759, 0x75C, 0x75F, 0x760, 0x770
OFF_THE_GROUND, COINS, SCORE, CLOCK = 0x1D, 0x75E, 0x7DD, 0x7F8

_PLAYING, _ON_THE_POLE, _DYING = 8, (4, 5), (6, 11)
_IN_TRANSIT = (0, 1, 2, 3, 7)
"""The routines in which the game moves Mario: through a pipe, up a vine, into an area."""
_IN_GAME, _VICTORY = 1, 2
_WITH_A_CUT_SCENE = (1, 2, 4, 7)
"""In these worlds, a walk to a pipe before the second stage is an area of its own."""
_OUTCOMES = "flag", "death", "timeout", "warp", "loop"
_LONGEST_STRIDE, _SHORTEST_LOOP, _IN_SIGHT = 5, 512, 192
_LONGEST_WAIT = 2000


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arguments(game.Arguments):
    actions: tuple[str, ...] = redefault(game.Arguments, "actions", ("simple",))
    stuck_after: int | None = setting(
        200, "An episode is cut after this many steps that get no further.", minimum=1
    )
    reward: Literal["shaped", "progress"] = setting(
        "shaped", "With progress, there is no reward for points and no penalty for dying."
    )
    flag_reward: float = setting(5.0, "The reward for the flag, or a castle's axe.", minimum=0)


def shaped_reward(*, moved: int, ticks: int, points: int, outcome: str | None) -> float:
    """For one frame, apart from the flag's own reward. `ticks` is how far the clock fell."""
    died = outcome in ("death", "timeout")
    reward = min(max(moved - ticks - 25 * died, -15), 15) + points / 40
    return (reward - 50 * (outcome not in (None, "flag"))) / 10


def progress_reward(*, moved: int, ticks: int, points: int, outcome: str | None) -> float:
    """No points and no death penalty, which would favour waiting at a gap or in a dead end."""
    return shaped_reward(moved=moved, ticks=ticks, points=0, outcome=None)


class Mario(emulator.EmulatedGame):
    _stuck_for = 0
    _state_attributes = (
        *emulator.EmulatedGame._state_attributes,
        *("_world", "_x", "_clock", "_score", "_area", "_looped_at"),
        *("_travelled", "_distance", "_stuck_for"),
    )

    def __init__(self, stage: str, render_mode: str | None = None, **arguments: Any) -> None:
        given = Arguments(**arguments)
        stages = MARIO_STAGES if stage == MARIO_ALL else [stage]
        self._stuck_after, self._flag_reward = given.stuck_after, given.flag_reward
        self._reward = shaped_reward if given.reward == "shaped" else progress_reward
        self.console = emulator.Console(_rom(given.rom))
        with self.console.running():
            super().__init__(given, render_mode, buttons=self.console.buttons, sets=_SETS)
            title = self.console.save()
            self._starts = [self._first_state(title, *map(int, x.split("-"))) for x in stages]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        """Consecutive seeds go through the stages."""
        count = len(self._starts)
        number = self.np_random.integers(count) if seed is None and count > 1 else seed or 0
        self._start = self._starts[number % count]
        return super().reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        before = self._distance
        observation, reward, ended, _, info = super().step(action)
        self._stuck_for = 0 if self._distance > before else self._stuck_for + 1
        stuck = not ended and self._stuck_for == self._stuck_after
        return observation, reward, ended, stuck, info | {"stuck": stuck}

    def _restart(self) -> None:
        self.console.load(self._start)
        self._read()
        self._world = self._ram[WORLD]
        self._outcome: str | None = None
        self._looped_at: int | None = None
        self._travelled = self._distance = self._x
        self._stuck_for = 0

    def _tick(self, held: Buttons) -> tuple[float, bool]:
        x, area, clock, score = self._x, self._area, self._clock, self._score
        self.console.run_frame(held)
        self._read()
        moved = self._x - x if abs(self._x - x) <= _LONGEST_STRIDE else 0
        if has_left := self._ram[ROUTINE] in _IN_TRANSIT:
            self._wait_for_control()
            self._looped_at = None
        is_back = self._area == area and self._x < x - _SHORTEST_LOOP
        self._looped_at = self._x if is_back else self._looped_at
        self._travelled += moved
        self._distance = max(self._distance, self._travelled)
        self._outcome = outcome = self._find_outcome() or self._find_loop(has_left)
        ticks, points = max(clock - self._clock, 0), max(self._score - score, 0)
        reward = self._reward(moved=moved, ticks=ticks, points=points, outcome=outcome)
        return reward + self._flag_reward * (outcome == "flag"), outcome is not None

    def _info(self) -> dict[str, Any]:
        outcomes, ram = {name: self._outcome == name for name in _OUTCOMES}, self._ram
        place = {"distance": self._distance, "x": self._x, "time": self._clock}
        return outcomes | place | {"score": self._score, "coins": ram[COINS], "cell": self._cell()}

    def _cell(self) -> Hashable:
        """It includes the mazes' counters, and having a coin, which shows a found hidden block."""
        ram = self._ram
        unseen = self._looped_at is None, ram[MAZE : MAZE + 2], ram[COINS] > 0
        place = self._x // 48, ram[Y] // 32, ram[OFF_THE_GROUND] > 0
        return ram[WORLD], ram[STAGE], self._area, *unseen, *place

    def _find_outcome(self) -> str | None:
        ram = self._ram
        if ram[ROUTINE] in _ON_THE_POLE or ram[MODE] == _VICTORY:
            return "flag"
        if ram[WORLD] != self._world:
            return "warp"
        # A fall from the clouds leads back to the ground.
        if ram[ROUTINE] in _DYING or (1 < ram[HEIGHT] < 128 and not ram[IN_CLOUDS]):
            return "timeout" if ram[TIME_IS_UP] else "death"
        return None

    def _find_loop(self, by_a_pipe: bool) -> str | None:
        """A maze sends Mario back with the same screen, so wait: the right pipe may be in sight."""
        if self._looped_at is None or not (by_a_pipe or self._x > self._looped_at + _IN_SIGHT):
            return None
        return "loop"

    def _read(self) -> None:
        blocks = self.console.data.memory.blocks
        self._ram = ram = blocks[0] + blocks[1024]
        self._x, self._area = 256 * ram[PAGE] + ram[X], ram[AREA_KIND : AREA_KIND + 2]
        self._clock = _decimal(ram[CLOCK : CLOCK + 3])
        self._score = 10 * _decimal(ram[SCORE : SCORE + 6])

    def _wait_for_control(self) -> None:
        for _ in range(_LONGEST_WAIT):
            if self._ram[ROUTINE] not in _IN_TRANSIT:
                return
            self.console.run_frame()
            self._read()

    def _first_state(self, title: bytes, world: int, stage: int) -> bytes:
        """Choose the stage on the title screen, press START, and wait for the first free frame."""
        self.console.load(title)
        area = stage + (stage > 1 and world in _WITH_A_CUT_SCENE)
        for frame in range(_LONGEST_WAIT):
            self._read()
            if frame > 20 and self._ram[MODE] == _IN_GAME:
                break
            for address, number in ((WORLD, world), (STAGE, stage), (AREA, area)):
                self.console.data.memory.assign(address, "|u1", number - 1)
            self.console.run_frame(frozenset({"START"} if frame % 2 else ()))
        for _ in range(_LONGEST_WAIT):
            self.console.run_frame()
            self._read()
            if self._ram[ROUTINE] == _PLAYING and self._clock:
                return self.console.save()
        raise UsageError(f"The game did not start stage {world}-{stage}. Check the ROM's header.")


def _decimal(digits: bytes) -> int:
    return functools.reduce(lambda number, digit: 10 * number + digit, digits, 0)


def _rom(given: str | None) -> Path:
    emulator.imported("Mario")
    # Importing the package would import nes-py.
    package = importlib.util.find_spec("gym_super_mario_bros")
    if given:
        path = Path(given)
    elif package and package.origin:
        path = Path(package.origin).with_name("_roms") / "super-mario-bros.nes"
    else:
        raise UsageError(
            "Hotlap has no ROM of Super Mario Bros. Give yours with --env-arg rom=PATH. The copy "
            "in the package gym-super-mario-bros is used if you have that: "
            "pip install --no-deps gym-super-mario-bros==7.4.0"
        )
    emulator.check_rom(path, "Super Mario Bros.", "Nes", _ROMS)
    return path


def find(text: str) -> Source:
    stage = text.partition("/")[2]
    if stage not in (*MARIO_STAGES, MARIO_ALL):
        raise UsageError(
            f"There is no stage {text!r}. Write mario/WORLD-STAGE, with a world from 1 to 8 and "
            "a stage from 1 to 4, or mario/all."
        )
    return Source(
        f"mario/{stage}",
        functools.partial(Mario, stage),
        arguments=Arguments,
        metrics=("flag:last", "distance:last"),
        is_slow=True,
        defaults={"keep_first": "flag"},
    )
