"""Street Fighter III: 3rd Strike, as `mame/StreetFighterIII`, through MAMEToolkit.

An episode is a game in story mode, until a match is lost or the last is won.
"""

import contextlib
import dataclasses
import importlib
import secrets
import subprocess
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from hotlap.core import extras
from hotlap.core.errors import UsageError, choose
from hotlap.core.settings import redefault, setting
from hotlap.envs.source import Source
from hotlap.games.console import game, moves
from hotlap.games.console.fight import net_damage
from hotlap.games.console.moves import Buttons

_NAME, _ROM_SET = "mame/StreetFighterIII", "sfiii3n"
_STAGES = 10

_BUTTONS = {name: f"P1_{name}" for name in ("UP", "DOWN", "LEFT", "RIGHT")} | {
    **{"LP": "P1_JPUNCH", "MP": "P1_SPUNCH", "HP": "P1_FPUNCH"},
    **{"LK": "P1_SKICK", "MK": "P1_FKICK", "HK": "P1_RKICK"},
}
_ATTACKS = ["", "LP", "MP", "HP", "LK", "MK", "HK", "LP MP", "LK MK", "LP LK"]
_ALL = moves.combinations(
    [[], ["UP"], ["DOWN"]], [[], ["LEFT"], ["RIGHT"]], [attack.split() for attack in _ATTACKS]
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arguments(game.Arguments):
    repeat: int = redefault(game.Arguments, "repeat", 6)
    difficulty: int = setting(3, "The game's difficulty setting.", minimum=0, maximum=7)


class StreetFighter(game.Game):
    metadata = game.Game.metadata | {"render_fps": 20}
    frames_in_a_tick = 3  # The toolkit's way through the menus is timed for this.

    def __init__(self, render_mode: str | None = None, **arguments: Any) -> None:
        given = Arguments(**arguments)
        super().__init__(given, render_mode, buttons=list(_BUTTONS), sets={"all": _ALL})
        self._toolkit = _imported()
        self._roms, self._difficulty = _rom_folder(given.rom, self._toolkit), given.difficulty
        self._arcade: Any = None

    def close(self) -> None:
        if self._arcade is not None:
            self._arcade.close()
            self._arcade = None

    def _restart(self) -> None:
        if self._arcade is not None and self._arcade.game_done:
            self._arcade.reset()
            return
        # The toolkit starts a new game only after a lost one, and cannot load a state.
        self.close()
        self._arcade = self._toolkit.Environment(
            secrets.token_hex(8),
            str(self._roms),
            difficulty=self._difficulty,
            frame_ratio=self.frames_in_a_tick,
            frames_per_step=1,
            render=False,
        )
        with contextlib.ExitStack() as unless_started:
            unless_started.callback(self.close)
            # It makes two named pipes in its own package, and would leave them there.
            for pipe in (self._arcade.emu.actionPipe, self._arcade.emu.dataPipe.pipe):
                pipe.path.unlink()
            self._arcade.start()
            unless_started.pop_all()

    def _tick(self, held: Buttons) -> tuple[float, bool]:
        arcade = self._arcade
        if arcade.round_done:
            arcade.reset()
        # The toolkit's `step` takes only its own list of moves. This does the same for any buttons.
        pressed = [self._toolkit.Actions[_BUTTONS[name]] for name in sorted(held)]
        before = arcade.expected_health["P1"], arcade.expected_health["P2"]
        seen = arcade.gather_frames(pressed)
        self._frame, health = seen["frame"], _health(seen)
        # When a round has ended this runs on to its result, and the last blow may land meanwhile.
        final = _health(arcade.check_done(seen))
        reward = net_damage(before, health) + net_damage(health, final)
        return reward, arcade.game_done or arcade.stage > _STAGES

    def _screen(self) -> np.ndarray:
        return self._frame[..., :3]

    def _info(self) -> dict[str, Any]:
        return {"stage": self._arcade.stage}


def _health(seen: dict[str, Any]) -> tuple[int, int]:
    return seen["healthP1"], seen["healthP2"]


def _imported() -> Any:
    extras.require("mame", _NAME, "MAMEToolkit")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SyntaxWarning)
        return importlib.import_module("MAMEToolkit.sf_environment")


def _rom_folder(given: str | None, toolkit: Any) -> Path:
    """MAME verifies the ROM first, since the toolkit would hang on one that MAME refuses."""
    if given is None or not Path(given).exists():
        raise UsageError(
            f"{_NAME} needs your copy of {_ROM_SET}.zip. Give its path with --env-arg rom=PATH."
        )
    folder = Path(given) if Path(given).is_dir() else Path(given).parent
    if set(str(folder)) & set("';"):
        raise UsageError(
            f"MAMEToolkit cannot use {folder}, whose name has a ' or a ;. Move the ROM."
        )
    home = Path(toolkit.__file__).parents[1] / "emulator" / "mame"
    command = [str(home / "mame"), "-rompath", str(folder), "-verifyroms", _ROM_SET]
    done = subprocess.run(command, cwd=home, capture_output=True, text=True, errors="replace")
    if done.returncode:
        lines = (done.stdout + done.stderr).splitlines()
        said = [line for line in lines if line and not line.startswith("Fontconfig")]
        raise UsageError(f"MAME does not accept the ROM in {folder}: {' '.join(said[-2:])}")
    return folder


def find(text: str) -> Source:
    name = choose(text, [_NAME], "game")
    defaults = {"best_by": "stage"}
    return Source(
        name,
        StreetFighter,
        arguments=Arguments,
        metrics=("stage:max",),
        defaults=defaults,
        is_slow=True,
    )
