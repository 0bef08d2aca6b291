"""A game that stable-retro emulates."""

from typing import Any

import numpy as np

from hotlap.games.console.emulator import Console
from hotlap.games.console.game import Game


class EmulatedGame(Game):
    console: Console

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        with self.console:
            return super().reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        with self.console:
            return super().step(action)

    def close(self) -> None:
        self.console.close()

    def _screen(self) -> np.ndarray:
        return self.console.screen()
