import importlib.util
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence

import hotlap
from hotlap import UsageError
from hotlap.config import plan
from hotlap.config.warm_start import Origin
from hotlap.games import MARIO_STAGES, mario
from hotlap.runs.config import Config

from helpers import config_of, opened, rows, same_weights, train, weights

NOOP, RIGHT, JUMP_RIGHT, RUN = range(4)
Y, FALLING, AREA_KIND, AREA_NUMBER = 0xCE, 0x9F, 0x74E, 0x74F
OUTCOMES = ("flag", "death", "timeout", "warp", "loop")

# The game's own number for each stage's map, in order.
MAPS = bytes.fromhex("25402660 28012762 24352063 22412c61 2a312662 2e232d60 33012764 30322165")


@pytest.fixture
def make():
    made = []

    def make(stage="1-1", **arguments):
        arguments = {"random_start": 0, "disable_env_checker": True} | arguments
        made.append(gym.make(f"mario/{stage}", **arguments).unwrapped)
        made[-1].reset(seed=0)
        return made[-1]

    yield make
    for env in made:
        env.close()


@pytest.fixture
def rom():
    package = Path(importlib.util.find_spec("gym_super_mario_bros").origin)
    return package.with_name("_roms") / "super-mario-bros.nes"


def poke(env, values):
    with env.console.running() as console:
        for address, value in values.items():
            console.data.memory.assign(address, "|u1", value)


def finish(env, action, before_step=lambda info: None):
    """The last step's reward, outcomes and info."""
    info = env._info()
    for _ in range(900):
        before_step(info)
        _, reward, terminated, truncated, info = env.step(action)
        if terminated or truncated:
            assert terminated != truncated == info["stuck"]
            return reward, [name for name in OUTCOMES if info[name]], info
    raise AssertionError(f"the episode did not end: {info}")


def fly(env, until, low):
    """Carry Mario above the screen, where nothing touches him, and from `until` at `low`."""

    def before_step(info):
        screen, y = (0, 200) if info["x"] < until else (1, low)
        poke(env, {mario.HEIGHT: screen, Y: y, FALLING: 0})

    return before_step


def test_every_stage_starts_in_its_own_place(make):
    for stage, expected in zip(MARIO_STAGES, MAPS, strict=True):
        env = make(stage)
        ram = env._ram
        assert f"{ram[mario.WORLD] + 1}-{ram[mario.STAGE] + 1}" == stage
        assert ram[AREA_KIND] << 5 | ram[AREA_NUMBER] == expected, stage
        _, _, terminated, _, info = env.step(RIGHT)
        assert (terminated, info["x"], info["time"] in (300, 400)) == (False, 40, True), stage


@pytest.mark.parametrize(
    ("stage", "drop_at", "given"), [("1-1", 3125, {}), ("1-4", 2250, {"flag_reward": 50})]
)
def test_the_flagpole_and_a_castles_axe_clear_the_stage(stage, drop_at, given, make):
    env = make(stage, **given)
    reward, outcomes, info = finish(env, RUN, fly(env, drop_at, low=100))
    assert outcomes == ["flag"]
    assert 0 < reward - given.get("flag_reward", 5) < 5
    assert drop_at < info["distance"] == info["x"]


def test_an_enemy_and_a_pit_are_deaths(make):
    env = make()
    reward, outcomes, info = finish(env, RIGHT)
    assert (outcomes, info["distance"]) == (["death"], pytest.approx(300, abs=10))
    assert reward < -5
    env = make("1-3")
    assert finish(env, RIGHT)[1] == ["death"]
    assert env._ram[mario.HEIGHT] > 1


def test_running_out_of_time_is_told_from_a_death(make):
    env = make()
    poke(env, {mario.CLOCK: 0, mario.CLOCK + 2: 3})
    reward, outcomes, info = finish(env, NOOP)
    assert (outcomes, info["time"], reward) == (["timeout"], 0, -6.5)


def test_a_pipe_is_passed_in_one_step_and_earns_no_distance(make):
    env = make(actions="NOOP,RIGHT,DOWN")
    info = env._info()
    while info["x"] < 918:
        poke(env, {mario.HEIGHT: 0, Y: 200, FALLING: 0})
        info = env.step(RIGHT)[4]
    poke(env, {0x57: 0, mario.X: 920 % 256})
    steps = [env.step(2) for _ in range(16)]
    assert env._ram[AREA_KIND] == 2, "under ground"
    assert steps[-1][4]["x"] < 50 < 915 < steps[-1][4]["distance"] < 930
    assert not any(step[2] or abs(step[1]) > 1 for step in steps)


def test_a_mazes_wrong_path_ends_the_episode_and_is_paid_once(make):
    env = make("4-4", repeat=8)
    _, outcomes, info = finish(env, RUN, fly(env, 10**6, 0))
    assert outcomes == ["loop"]
    assert 1024 <= info["distance"] + 5 - info["x"] <= 1034


def test_all_has_each_stage_in_32_seeds_and_a_state_brings_its_stage(make):
    env = make("all", actions="right")
    assert len({env.reset(seed=seed)[1]["cell"][:2] for seed in range(7, 39)}) == 32
    state = env.get_state()
    first = [env.step(RUN) for _ in range(9)]
    assert len({env.reset()[1]["cell"][:2] for _ in range(4)}) > 1
    env.set_state(state)
    assert data_equivalence(first, [env.step(RUN) for _ in range(9)], exact=True)


def test_the_preset_searches_unless_it_has_weights_for_the_stage():
    older = Origin.of(Path(__file__).parents[2] / "examples" / "mario-1-1").config

    def searches(env, origin=None, file=None, **more):
        return bool(
            plan.make_plan(file or Config(), plan.Request(env, "ppo", **more), origin).teacher
        )

    assert searches("mario/1-1")
    assert searches("mario/1-2", older)
    assert not searches("mario/1-1", older)
    assert not searches("mario/1-1", file=older)
    assert not searches("mario/1-1", imitate="none")


def test_an_episode_that_gets_no_further_is_cut(make):
    _, outcomes, info = finish(make(stuck_after=5), NOOP)
    assert (outcomes, info["stuck"], info["distance"]) == ([], True, 40)
    scores = hotlap.evaluate(
        lambda seen: NOOP, "mario/1-1", episodes=1, env_args={"random_start": 0}
    )
    assert (scores.lengths, scores.metrics) == ([200], {"flag": [0], "distance": [40]})


@pytest.mark.parametrize(
    ("moved", "ticks", "points", "outcome", "expected"),
    [
        (3, 1, 0, None, 0.2),
        (2, 0, 200, None, 0.7),
        (1, 0, 0, "flag", 0.1),
        (3, 0, 0, "death", -6.5),
    ],
)
def test_the_reward_of_a_frame(moved, ticks, points, outcome, expected):
    reward = mario.shaped_reward(moved=moved, ticks=ticks, points=points, outcome=outcome)
    assert reward == pytest.approx(expected)


def test_the_reward_for_progress_ignores_points_and_deaths(make):
    assert mario.progress_reward(moved=3, ticks=1, points=200, outcome=None) == pytest.approx(0.2)
    assert mario.progress_reward(moved=1, ticks=0, points=0, outcome="flag") == pytest.approx(0.1)
    env, ended = make(reward="progress"), False
    while not ended:
        _, reward, ended, _, info = env.step(RUN)
    assert info["death"]
    assert reward >= 0


def test_a_step_sums_its_frames_and_shows_the_brighter_of_the_last_two(make):
    single, fourfold = make(repeat=1, size=240), make(size=240)
    for _ in range(20):
        frames = [single.step(RUN) for _ in range(4)]
        before = fourfold._stack
        stack, reward, *_ = fourfold.step(RUN)
    assert reward == pytest.approx(sum(frame[1] for frame in frames))
    assert reward > 0.5
    third, fourth = frames[-1][0][2:]
    assert not np.array_equal(third, fourth)
    assert np.array_equal(stack[3], np.maximum(third, fourth))
    assert np.array_equal(stack[:3], before[1:])


def test_the_action_sets_and_the_observation_are_the_usual_ones(make):
    sizes = [make(actions=name).action_space.n for name in ("right", "simple", "complex")]
    assert sizes == [5, 7, 12]
    with opened("mario/1-1") as envs:
        assert str(envs.spec.observations) == "image (4, 84, 84), stacked frames"


def test_starts_vary_with_the_seed_and_filming_changes_nothing(make):
    plain, filmed = make(random_start=30), make(random_start=30, render_mode="rgb_array_list")
    assert len({plain.reset(seed=seed)[0].tobytes() for seed in range(6)}) == 6
    assert np.array_equal(plain.reset(seed=3)[0], filmed.reset(seed=3)[0])
    filmed.render()
    assert np.array_equal(plain.step(JUMP_RIGHT)[0], filmed.step(JUMP_RIGHT)[0])
    assert [frame.shape for frame in filmed.render()] == [(224, 240, 3)] * 4
    assert "gym_super_mario_bros" not in sys.modules


def test_sticky_actions_keep_the_last_frames_buttons_and_follow_the_seed(make):
    def places(chance, seed=0):
        (env := make(sticky_actions=chance)).reset(seed=seed)
        return tuple(env.step(action)[4]["x"] for action in [RUN, RUN, NOOP] * 10)

    assert set(places(1)) == {40}
    assert places(0.5) == places(0.5)
    assert len({places(0), places(0.5), places(0.5, seed=1)}) == 3


def test_an_earlier_runs_controls_come_before_the_presets():
    older = Origin.of(Path(__file__).parents[2] / "examples" / "mario-1-1").config
    request = plan.Request("mario/1-2", "a3c", None)
    new, begun = (plan.make_plan(Config(), request, origin).source.args for origin in (None, older))
    assert (new["repeat"], begun["repeat"], begun["stuck_after"]) == (8, 4, 200)
    assert plan.make_plan(older, request._replace(algo="ppo")).source.args["sticky_actions"] == 0


def test_weights_are_refused_for_as_many_other_actions(out):
    example = Path(__file__).parents[2] / "examples" / "mario-1-1"
    others = {"actions": "NOOP,LEFT,LEFT+A,LEFT+B,DOWN"}
    briefly = {"envs": 1, "workers": 0, "steps": 1, "eval_episodes": 0}
    with pytest.raises(UsageError, match="mean something else with another actions"):
        hotlap.train("mario/1-1", init_from=example, env_args=others, out=out, **briefly)


def test_a_long_random_start_never_ends_the_episode(make):
    env = make(random_start=300, actions="RIGHT,RIGHT+B")
    assert not any(env.reset(seed=seed)[1]["death"] for seed in range(3))


def test_a_run_resumes_exactly_in_mid_episode_with_any_number_of_workers(tmp_path, rom):
    shutil.copy(rom, "my rom.nes")
    options = {"cnn": "small", "learning_rate": 1e-3, "eval_episodes": 0, "max_episode_steps": 20}
    options["env_args"] = {"size": 36, "rom": "my rom.nes", "actions": "right"}
    whole = train("mario/2-1", tmp_path / "whole", **options)
    train("mario/2-1", tmp_path / "parts", steps=32, workers=0, **options)
    parts = hotlap.resume(tmp_path / "parts", steps=64, quiet=True)
    assert same_weights(weights(whole), weights(parts))
    assert rows(parts)[-1]["episode/flag"] == 0 < rows(parts)[-1]["episode/distance"]
    scores = hotlap.evaluate(hotlap.load(parts), "mario/1-2", episodes=1, eval_max_steps=2)
    assert scores.lengths == [2], "the policy brings its actions and size"
    assert config_of(parts)["env_args"]["rom"] == str(Path("my rom.nes").resolve())


@pytest.mark.parametrize(
    ("env", "arguments", "says"),
    [
        ("mario/9-1", {}, "a world from 1 to 8"),
        ("mario/1-1", {"rom": "absent.nes"}, "There is no ROM"),
        ("mario/1-1", {"rom": "other.nes"}, "not the ROM of Super Mario Bros"),
        ("mario/1-1", {"rom": "mario.7z"}, "Unpack or rename it"),
        ("mario/1-1", {"actions": "RIGHT+JUMP,A"}, "no button 'JUMP'. Choose from: B,"),
        ("mario/1-1", {"actions": "simpel"}, "sets of actions are: right, simple, complex"),
        ("mario/1-1", {"action": "right"}, "Did you mean actions"),
    ],
)
def test_bad_input_is_refused(env, arguments, says, out, rom):
    Path("other.nes").write_bytes(rom.read_bytes()[:-1] + b"?")
    shutil.copy(rom, "mario.7z")
    with pytest.raises(UsageError, match=says):
        train(env, out, env_args=arguments, workers=0)
    assert not out.exists()


@pytest.mark.parametrize(
    ("absent", "says"),
    [("gym_super_mario_bros", "--no-deps gym-super"), ("stable_retro", "retro]")],
)
def test_what_is_missing_is_named(absent, says, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda n: None if n == absent else find(n))
    with pytest.raises(UsageError, match=says):
        opened("mario/1-1")
