"""Any game that stable-retro knows, as `retro/Airstriker-Genesis-v0`."""

import dataclasses
import functools
import gzip
import json
import weakref
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from PIL import Image

from hotlap.core.errors import UsageError, choose, suggest
from hotlap.core.settings import setting
from hotlap.envs.copies import CannotBuildAnother
from hotlap.envs.source import Source
from hotlap.games.console import emulator, game, moves
from hotlap.games.console.fight import Fight
from hotlap.games.console.moves import Buttons


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arguments(game.Arguments):
    state: str | None = setting(None, "One of the game's start states, or a .state file.")
    one_life: bool = setting(False, "The first lost life ends the episode.")
    reward: Literal["scenario", "damage"] = setting(
        "scenario", "stable-retro's own for the game, or damage dealt less damage taken."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.state and Path(self.state).suffix == ".state" and Path(self.state).is_file():
            object.__setattr__(self, "state", str(Path(self.state).resolve()))


class _Integration:
    """stable-retro's files for one game: its variables, rules and start states."""

    def __init__(self, name: str) -> None:
        self.name, self._data = name, emulator.imported(name).data
        self._everywhere = self._data.Integrations.ALL

    def path(self, file: str) -> str:
        if found := self._data.get_file_path(self.name, file, self._everywhere):
            return found
        raise UsageError(f"stable-retro has no {file} for {self.name}.")

    def json(self, file: str) -> dict[str, Any]:
        found = self._data.get_file_path(self.name, file, self._everywhere)
        return json.loads(Path(found).read_bytes()) if found else {}

    def rom(self, given: str | None) -> Path:
        if given:
            console = self.name.removesuffix("-v0").rpartition("-")[2]
            digests = Path(self.path("rom.sha")).read_text().split()
            emulator.check_rom(Path(given), self.name, console, digests)
            return Path(given)
        try:
            return Path(self._data.get_original_romfile_path(self.name, self._everywhere))
        except FileNotFoundError:
            raise UsageError(
                f"The ROM of {self.name} is missing. Give yours with --env-arg rom=PATH, or import "
                "a folder of them once: python -m stable_retro.import FOLDER"
            ) from None

    def state(self, given: str | None) -> bytes | None:
        states = self._data.list_states(self.name, self._everywhere)
        about = self.json("metadata.json")
        usual = [*about.get("default_player_state", [])[:1], about.get("default_state")]
        name = given or next((name for name in usual if name in states), usual[-1])
        if name is None:
            return None
        if not Path(name).is_absolute():
            name = self.path(f"{choose(name.removesuffix('.state'), states, 'start state')}.state")
        try:
            with gzip.open(name) as file:
                return file.read(2**27)
        except (OSError, EOFError) as error:
            raise UsageError(f"Cannot read the start state {name}: {error}.") from None


class RetroGame(emulator.EmulatedGame):
    _scripted: ClassVar[weakref.WeakSet["RetroGame"]] = weakref.WeakSet()
    _state_attributes = *emulator.EmulatedGame._state_attributes, "_lives", "_fight", "_return"

    def __init__(self, name: str, render_mode: str | None = None, **arguments: Any) -> None:
        self._given = given = Arguments(**arguments)
        files = _Integration(name)
        variables = files.json("data.json").get("info", {})
        needed = {"one_life": ["lives"] * given.one_life}
        needed["reward=damage"] = ["health", "enemy_health"] * (given.reward == "damage")
        for argument, names in needed.items():
            if missing := [variable for variable in names if variable not in variables]:
                raise UsageError(
                    f"{argument} reads the variable {missing[0]!r}, and stable-retro has only "
                    f"these for {name}: {', '.join(variables)}."
                )
        start, rom = files.state(given.state), files.rom(given.rom)
        scripted = files.json("scenario.json").get("scripts")
        if scripted and self._scripted:
            raise CannotBuildAnother(f"{name} uses Lua scripts, so a process can run only one.")
        self.console = console = emulator.Console(rom)
        with console.running():
            if not console.data.load(files.path("data.json"), files.path("scenario.json")):
                raise UsageError(f"stable-retro could not read its own files for {name}.")
            self._start = start or console.save()
            console.load(self._start)
            super().__init__(given, render_mode, buttons=console.buttons, sets={"all": self._all()})
        if scripted:
            self._scripted.add(self)

    def set_state(self, state: Any) -> None:
        if self in self._scripted:
            raise UsageError("This game's rules are Lua scripts, whose state cannot be saved.")
        super().set_state(state)
        with self.console.running():  # A reward is a change from the values that were last read.
            self.console.data.reset()
            self.console.data.update_ram()

    def close(self) -> None:
        self._scripted.discard(self)
        super().close()

    def _all(self) -> list[str]:
        """The button combinations that stable-retro lists as valid for this game."""
        names = list(enumerate(self.console.layout))

        def pressed(mask: int) -> list[str]:
            return [name for bit, name in names if mask >> bit & 1]

        return moves.combinations(*(map(pressed, x) for x in self.console.data.valid_actions()))

    def _restart(self) -> None:
        console = self.console
        console.load(self._start)
        console.run_frame()
        console.data.reset()
        console.data.update_ram()
        self._lives = console.data["lives"] if self._given.one_life else 0
        self._fight = Fight(*self._fighters()) if self._given.reward == "damage" else None
        self._return = 0.0

    def _fighters(self) -> tuple[int, int, int]:
        values = self.console.data.lookup_all()
        return values["health"], values["enemy_health"], values.get("matches_won", 0)

    def _tick(self, held: Buttons) -> tuple[float, bool]:
        data = self.console.data
        self.console.run_frame(held)
        data.update_ram()
        reward, ended = data.current_reward(), data.is_done()
        if self._fight:
            reward = self._fight.follow(*self._fighters())
        if self._given.one_life:
            before, self._lives = self._lives, data["lives"]
            ended |= self._lives < before
        self._return += reward
        return reward, ended

    def _info(self) -> dict[str, Any]:
        stage = {"stage": self._fight.stage} if self._fight else {}
        blurred = np.asarray(Image.fromarray(self._stack[-1]).resize((8, 8), Image.Resampling.BOX))
        cell = (blurred // 32).tobytes(), self._return
        return self.console.data.lookup_all() | stage | {"cell": cell}


def find(text: str) -> Source:
    """The version may be left out, and so may the console, if only one has the game."""
    data, wanted = emulator.imported(text).data, text.partition("/")[2]
    games = data.list_games(data.Integrations.ALL)
    whole = [name for name in games if name.casefold() == wanted.casefold()]
    found = whole or [name for name in games if name.casefold().startswith(f"{wanted.casefold()}-")]
    if len(found) > 1:
        raise UsageError(f"{text} could be any of {', '.join(found)}. Name one.")
    if not found:
        titles = {name.partition("-")[0] for name in games}
        hint = suggest(wanted, [*titles, *games], "stable_retro.data.list_games() lists them.")
        raise UsageError(f"stable-retro has no game {wanted!r}. {hint}")
    maker = functools.partial(RetroGame, found[0])
    return Source(f"retro/{found[0]}", maker, arguments=Arguments, is_slow=True)
