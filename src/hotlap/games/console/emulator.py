"""Any number of consoles on stable-retro's emulator, of which a process can have only one."""

import contextlib
import copy
import hashlib
import importlib
import threading
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from hotlap.core import extras
from hotlap.core.errors import UsageError
from hotlap.games.console.game import Game
from hotlap.games.console.moves import Buttons

_LARGEST_ROM = 2**28
_NES_HEADER = 16


def imported(needed_by: str) -> Any:
    extras.require("retro", needed_by, "stable_retro")
    return importlib.import_module("stable_retro")


def check_rom(path: Path, game: str, console: str, digests: Collection[str]) -> None:
    """Another revision of a game keeps its variables elsewhere, and would be silently misread."""
    if not path.is_file():
        raise UsageError(f"There is no ROM {path}. Give its path with --env-arg rom=PATH.")
    # The suffix chooses the emulator, and another console's may crash on the ROM.
    known = imported(game).data.EMU_EXTENSIONS
    suffixes = [suffix for suffix in known if known[suffix] == console] or list(known)
    if path.suffix not in suffixes:
        raise UsageError(
            f"The name of the ROM {path} has to end in {' or '.join(suffixes)}. "
            "Unpack or rename it."
        )
    with path.open("rb") as file:
        file.seek(_NES_HEADER if path.suffix == ".nes" else 0)
        digest = hashlib.sha1(file.read(_LARGEST_ROM), usedforsecurity=False).hexdigest()
    if digest not in digests:
        raise UsageError(
            f"{path} is not the ROM of {game}: its SHA-1 is {digest}, and "
            f"{' or '.join(sorted(digests))} is expected."
        )


class Console:
    """A saved emulator state, which is loaded into the process's emulator while it is `running`.

    Loading and saving take microseconds, and happen each time. So a game runs the same whether or
    not another shares its process.
    """

    _lock: ClassVar = threading.Lock()
    _emulator: ClassVar[Any] = None
    _last: ClassVar["Console | None"] = None
    """The console that ran last. The emulator holds its ROM, and points into its `data`."""

    def __init__(self, rom: Path) -> None:
        self._retro = retro = imported(rom.name)
        self._rom, self.data = rom, retro.data.GameData()
        self.layout = retro.get_system_info(retro.get_romfile_system(str(rom)))["buttons"]
        self.buttons = [name for name in self.layout if name]
        self._masks: dict[Buttons, np.ndarray] = {}
        with self._lock:
            self._insert_rom()
            self._emulator.step()
            self.state = self._emulator.get_state()

    @contextlib.contextmanager
    def running(self) -> Iterator[Self]:
        """Hold the emulator. A failure releases it, so that the process can make another."""
        with self._lock:
            try:
                if Console._last is None or Console._last._rom != self._rom:
                    self._insert_rom()
                elif Console._last is not self:
                    self._connect()
                self.load(self.state)
                yield self
                self.state = self.save()
            except BaseException:
                Console._emulator = Console._last = None
                raise

    def close(self) -> None:
        with self._lock:
            if Console._last is self:
                Console._emulator = Console._last = None

    # The methods below work only while the console is `running`.

    def save(self) -> bytes:
        return self._emulator.get_state()

    def load(self, state: bytes) -> None:
        if not self._emulator.set_state(state):
            raise UsageError(f"The emulator of {self._rom.name} rejects this start state.")

    def run_frame(self, held: Buttons = frozenset()) -> None:
        if held not in self._masks:
            self._masks[held] = np.array([name in held for name in self.layout], np.uint8)
        self._emulator.set_button_mask(self._masks[held], 0)
        self._emulator.step()

    def screen(self) -> np.ndarray:
        screen = self._emulator.get_screen()
        x, y, width, height = self.data.crop_info(0)
        screen = screen[y : y + height if height else None, x : x + width if width else None]
        return np.rot90(screen, self._emulator.get_rotation())

    def _insert_rom(self) -> None:
        Console._emulator = Console._last = None
        try:
            Console._emulator = self._retro.RetroEmulator(str(self._rom))
        except RuntimeError as error:
            raise UsageError(
                f"stable-retro could not start {self._rom}: {error}. "
                "If this program has an environment of stable-retro's own open, close it first."
            ) from None
        self._connect()

    def _connect(self) -> None:
        self._emulator.configure_data(self.data)
        Console._last = self


class EmulatedGame(Game):
    console: Console
    _state_attributes: ClassVar[tuple[str, ...]] = "_held", "_stack"
    """The attributes that change from step to step."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        with self.console.running():
            return super().reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        with self.console.running():
            return super().step(action)

    def get_state(self) -> Any:
        return self.console.state, {x: copy.copy(getattr(self, x)) for x in self._state_attributes}

    def set_state(self, state: Any) -> None:
        self.console.state, own = state
        vars(self).update({name: copy.copy(value) for name, value in own.items()})

    def close(self) -> None:
        self.console.close()

    def _screen(self) -> np.ndarray:
        return self.console.screen()
