import contextlib
import gzip
import json
import shutil
from pathlib import Path
from unittest.mock import ANY

import numpy as np
import pytest
import stable_retro
from gymnasium.utils.env_checker import data_equivalence

import hotlap
from hotlap import UsageError, presets
from hotlap.envs.source import CannotBuildAnother
from hotlap.games import retro
from hotlap.games.console import moves
from hotlap.games.console.fight import Fight
from hotlap.games.mario import Mario
from hotlap.games.retro import RetroGame

from helpers import config_of, train

GAME = "Airstriker-Genesis-v0"
FILES = Path(stable_retro.data.get_romfile_path(GAME)).parent
FIRE = {"actions": "NOOP,B", "macros": {"burst": "B:2 NOOP:2"}, "random_start": 0}


def game(name=GAME, **arguments):
    return contextlib.closing(RetroGame(name, **arguments))


def episode(env, choose, most=250, between=lambda: None):
    env.reset(seed=0)
    steps = []
    while len(steps) < most and not (steps and steps[-1][2]):
        between()
        steps.append(env.step(choose(len(steps))))
    return steps


@pytest.fixture
def integration(tmp_path):
    """Airstriker's ROM under other rules, as a user's own integration."""
    folder = Path(shutil.copytree(FILES, tmp_path / "Mine-Genesis"))
    stable_retro.data.Integrations.add_custom_path(str(tmp_path))
    yield folder
    stable_retro.data.Integrations.clear_custom_paths()


def test_a_saved_state_gives_the_same_pictures_and_rewards_again():
    with game(**FIRE, one_life=True) as env:
        paid = next(i for i, step in enumerate(episode(env, lambda _: 2)) if step[1])
        episode(env, lambda _: 2, paid)
        state = env.get_state()
        first = [env.step(2) for _ in range(5)]
        env.set_state(state)
        assert data_equivalence(first, [env.step(2) for _ in range(5)], exact=True)
    assert first[0][1] == first[0][4]["cell"][1] > 0


def test_the_score_is_that_of_stable_retros_own_environment():
    with game(**FIRE) as env:
        ours = episode(env, lambda _: 2, most=120)
    with contextlib.closing(stable_retro.make(GAME, render_mode=None)) as own:
        own.reset()
        presses = [0, *[1, 1, 0, 0] * 120]
        theirs = [own.step(np.eye(12, dtype=int)[0] * press) for press in presses]
    assert sum(step[1] for step in ours) == sum(step[1] for step in theirs) > 0
    assert ours[-1][4] == theirs[-1][4] | {"cell": ANY}


def test_a_macro_is_its_presses_one_frame_at_a_time():
    with game(**FIRE) as whole, game(**FIRE, repeat=2) as halves:
        burst, held = episode(whole, lambda _: 2, 60), episode(whole, lambda _: 1, 60)
        pressed = episode(halves, lambda step: 1 - step % 2, 120)
        assert whole.action_names == ["NOOP", "B", "burst"]
    assert np.array_equal(burst[-1][0][3], pressed[-1][0][3])
    assert not np.array_equal(burst[-1][0][3], held[-1][0][3])


def test_games_that_share_the_emulator_do_not_touch_one_another():
    with game() as env, game() as other, contextlib.closing(Mario("1-1")) as mario:
        alone = episode(env, lambda step: step * 7 % 126, 20)
        other.reset(seed=1)
        mario.reset(seed=1)
        shared = episode(
            env, lambda step: step * 7 % 126, 20, lambda: (mario.step(1), other.step(5))
        )
    assert all(np.array_equal(a[0], b[0]) for a, b in zip(alone, shared, strict=True))
    assert alone[-1][4] == shared[-1][4]


def test_one_life_ends_at_the_first_that_is_lost():
    with game(one_life=True, **FIRE) as one, game(**FIRE) as three:
        short = episode(one, lambda _: 0, 600)
        longer = episode(three, lambda _: 0, len(short))
    assert [step[4]["lives"] for step in short[-2:]] == [3, 2]
    assert (short[-1][2], longer[-1][2]) == (True, False)


def test_a_start_state_may_be_a_file():
    with game(**FIRE) as env:
        score = episode(env, lambda _: 2, 120)[-1][4]["score"]
        with env.console.running() as console:
            Path("later.state").write_bytes(gzip.compress(console.save()))
    with game(state="later.state") as later, game(state="level1") as first:
        assert (later.reset()[1]["score"], first.reset()[1]["score"]) == (score, 0)
    assert score


def test_damage_is_rewarded_from_the_games_variables(integration):
    names = ("health", "enemy_health", "matches_won")
    unused = {name: {"address": 0xFFA000 + 2 * i, "type": ">i2"} for i, name in enumerate(names)}
    variables = json.loads((FILES / "data.json").read_text())["info"] | unused
    (integration / "data.json").write_text(json.dumps({"info": variables}))
    with game("Mine-Genesis", reward="damage", **FIRE) as env:
        env.reset()
        results = []
        for values in [(176, 176, 0), (170, 150, 0), (170, -1, 2)]:
            with env.console.running() as console:
                for name, value in zip(names, values, strict=True):
                    console.data[name] = value
            _, reward, _, _, info = env.step(0)
            results.append((reward, info["stage"]))
    assert results == [(0, 1), (20, 1), (150, 2)]


def test_refilling_and_emptying_the_bars_between_rounds_is_not_damage():
    fight = Fight(176, 176, 0)
    bars = [(176, 176), (100, 160), (-1, 160), (0, 0), (176, 176), (50, 90), (0, 0), (176, 176)]
    assert [fight.follow(*pair, 0) for pair in bars] == [0, -60, -100, 0, 0, -40, 0, 0]


def test_a_fighter_with_no_health_left_can_still_deal_damage():
    assert Fight(100, 0, 0).follow(60, 0, 0) == -40


def test_the_start_state_for_one_player_comes_first(integration):
    (integration / "Solo.state").write_bytes(gzip.compress(b"solo"))
    about = {"default_state": "Level1", "default_player_state": ["Solo", "Level1"]}
    (integration / "metadata.json").write_text(json.dumps(about))
    assert retro._Integration("Mine-Genesis").state(None) == b"solo"


def test_a_game_whose_rules_are_lua_gets_a_process_to_itself(integration):
    (integration / "rules.lua").write_text("n = 0 function count() n = n + 1 return n end")
    rules = {"scripts": ["rules.lua"], "reward": {"script": "lua:count"}}
    (integration / "scenario.json").write_text(json.dumps(rules))
    with game("Mine-Genesis", repeat=1, **FIRE) as env:
        first, again = ([step[1] for step in episode(env, lambda _: 0, 3)] for _ in range(2))
        with pytest.raises(CannotBuildAnother):
            game("Mine-Genesis")
    assert first == again == [first[0], first[0] + 1, first[0] + 2]


def test_a_run_holds_its_macros_so_the_file_can_go(out):
    Path("moves.toml").write_text('dodge = "left + b:3 RIGHT:3"')
    arguments = {"macros": "moves.toml", "actions": ["B"], "size": 36}
    options = {"cnn": "small", "eval_episodes": 0, "max_episode_steps": 20, "learning_rate": 1e-3}
    train("retro/airstriker", out, env_args=arguments, workers=0, **options)
    Path("moves.toml").unlink()
    assert config_of(out)["env"] == f"retro/{GAME}"
    assert hotlap.evaluate(out, episodes=1).lengths == [20]


def test_the_street_fighter_preset_uses_only_the_consoles_buttons():
    arguments = presets.named("street-fighter-2").env_args("ppo")
    with game(actions=arguments["actions"], macros=arguments["macros"]) as env:
        move = env._moves[env.action_names.index("fireball_left")]
    assert move[::3] == ({"DOWN"}, {"DOWN", "LEFT"}, {"LEFT", "Z"})


@pytest.mark.parametrize("text", ["A:0", "A:x", "A:-1", "A:", "A:400 A:400"])
def test_a_bad_count_of_frames_is_refused(text):
    with pytest.raises(UsageError, match="number of frames"):
        moves.build(["A", text], {}, sets={}, buttons=["A"], repeat=4)


@pytest.mark.parametrize(
    ("env", "arguments", "says"),
    [
        ("retro/Airstrikr", {}, "Did you mean Airstriker"),
        ("retro/PitFighter", {}, "any of PitFighter-Genesis-v0, PitFighter-Sms-v0"),
        ("retro/StreetFighterIISpecialChampionEdition", {}, "ROM of StreetF.* is missing"),
        ("retro/SonicTheHedgehog-Genesis", {"rom": FILES / "rom.md"}, "is not the ROM of Sonic"),
        (f"retro/{GAME}", {"state": "Level9"}, "no start state 'Level9'. Did you mean Level1"),
        (f"retro/{GAME}", {"state": "junk.state"}, "rejects this start state"),
        (f"retro/{GAME}", {"rom": "game.bin"}, "has to end in .md"),
        (f"retro/{GAME}", {"actions": "B,FIRE"}, "no button 'FIRE'"),
        (f"retro/{GAME}", {"actions": "B"}, "at least two actions"),
        (f"retro/{GAME}", {"macros": "absent.toml"}, "Cannot read absent.toml"),
        (f"retro/{GAME}", {"macros": {"a": [1]}}, "a line for each"),
        (f"retro/{GAME}", {"reward": "damage"}, "variable 'health'"),
    ],
)
def test_bad_input_is_refused(env, arguments, says, out):
    Path("junk.state").write_bytes(gzip.compress(b"junk" * 99))
    shutil.copy(FILES / "rom.md", "game.bin")
    with pytest.raises(UsageError, match=says):
        train(env, out, env_args=arguments, workers=0)
    assert not out.exists()
