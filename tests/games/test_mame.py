"""The ROM is commercial. The toolkit and MAME are real; the game behind them is scripted."""

import importlib
import types
from pathlib import Path

import numpy as np
import pytest

from hotlap import UsageError, presets
from hotlap.games import mame

from helpers import train


class Arcade:
    """Stands for the toolkit's emulator. A hard punch wins a round, and a hard kick loses one."""

    def __init__(self, env_id, *_, **__):
        pipes = [types.SimpleNamespace(path=Path(name + env_id)) for name in ("action", "data")]
        for pipe in pipes:
            pipe.path.touch()
        self.actionPipe, self.dataPipe = pipes[0], types.SimpleNamespace(pipe=pipes[1])
        self.pressed, self.closed, self.pause = [], False, 0
        self.health, self.wins = [160, 160], [0, 0]

    def step(self, actions):
        self.pressed.append({action.field for action in actions})
        if self.pause:
            self.pause -= 1
            if not self.pause:
                self.health, self.wins = [160, 160], [0, 0] if 2 in self.wins else self.wins
        for winner, button in enumerate(("P1 Fierce Punch", "P1 Roundhouse Kick")):
            if button in self.pressed[-1] and not self.pause:
                self.health[1 - winner], self.pause = -1, 3
                self.wins[winner] += 1
        values = {"fighting": not self.pause, "frame": np.zeros((224, 384, 3), np.uint8)}
        for player in range(2):
            values[f"healthP{player + 1}"] = self.health[player]
            values[f"winsP{player + 1}"] = self.wins[player]
        return values

    def close(self):
        self.closed = True


@pytest.fixture
def make(monkeypatch):
    module = importlib.import_module(f"{mame._imported().__name__}.Environment")
    monkeypatch.setattr(module, "Emulator", Arcade)
    monkeypatch.setattr(mame, "_rom_folder", lambda *_: Path())
    return lambda **arguments: mame.StreetFighter(random_start=0, **arguments)


def test_a_game_goes_through_rounds_and_stages_until_a_match_is_lost(make):
    env = make(repeat=3)
    assert env.action_space.n == 9 * 10
    assert env.reset(seed=0)[0].shape == (4, 84, 84)
    assert not list(Path().iterdir()), "the named pipes are gone"
    steps = [env.step(env.action_names.index(name)) for name in ["HP", "LP", "HP", "HK", "HK"]]
    assert [step[1] for step in steps] == [160, 0, 160, -160, -160]
    assert [step[4]["stage"] for step in steps] == [1, 1, 2, 2, 2]
    assert [step[2] for step in steps] == [False] * 4 + [True]
    arcade = env._arcade.emu
    assert env.reset()[1] == {"stage": 1}
    assert not arcade.closed
    env.reset()
    assert arcade.closed, "a game under way can only be left by starting MAME again"


def test_a_blow_that_lands_as_the_round_ends_counts(make, monkeypatch):
    env = make(repeat=3)
    env.reset(seed=0)
    arcade = env._arcade.emu
    frames = iter([([160, 40], [0, 0]), ([160, -1], [1, 0])])

    def step(actions):
        arcade.health, arcade.wins = next(frames)
        return Arcade.step(arcade, []) | {"fighting": 0}

    monkeypatch.setattr(arcade, "step", step)
    assert env.step(0)[1] == 160


def test_a_start_that_fails_closes_the_emulator(make, monkeypatch):
    failed = []
    monkeypatch.setattr(Arcade, "step", lambda self, _: failed.append(self) or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        make().reset(seed=0)
    assert failed[0].closed


def test_the_presets_macros_and_the_difficulty_reach_the_emulator(make):
    def rights_in_the_menus(difficulty):
        env = make(difficulty=difficulty, **presets.named("street-fighter-3").env_args("ppo"))
        env.reset(seed=0)
        return env, env._arcade.emu.pressed.count({"P1 Right"})

    (env, easy), (_, hard) = map(rights_in_the_menus, (3, 7))
    assert hard - easy == 4
    env.step(env.action_names.index("fireball_right"))
    expected = [{"P1 Down"}, {"P1 Down", "P1 Right"}, {"P1 Right", "P1 Fierce Punch"}]
    assert env._arcade.emu.pressed[-3:] == expected


def test_a_press_that_the_toolkit_would_miss_is_refused(make):
    with pytest.raises(UsageError, match="every 3 frames"):
        make(macros={"quick": "DOWN:2 RIGHT:2 HP:2"})


@pytest.mark.parametrize(
    ("rom", "says"),
    [
        (None, "needs your copy of sfiii3n.zip"),
        ("roms", "MAME does not accept.*sfiii3n"),
        ("it's", "Move the ROM"),
    ],
)
def test_a_missing_or_wrong_rom_is_refused(rom, says, out):
    for folder in ("roms", "it's"):
        Path(folder).mkdir()
        Path(folder, "sfiii3n.zip").write_bytes(b"something else")
    with pytest.raises(UsageError, match=says):
        train("mame/StreetFighterIII", out, env_args={"rom": rom}, workers=0)
    assert not out.exists()
