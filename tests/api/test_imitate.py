import sys
from pathlib import Path

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
from market import PICKS, Market, best_offer
from minari.data_collector import EpisodeBuffer

import hotlap
from hotlap import UsageError, cli
from hotlap.datasets import npz
from hotlap.runs.folder import RunFolder
from hotlap.spaces.reading import SpaceOptions

from helpers import (
    TOYS,
    config_of,
    opened,
    rows,
    same_weights,
    stop_at_step,
    train,
    train_from_replay,
    weights,
)
from toy_envs import AnySpaces, Doors, Guess, name_the_sign

QUICK = {"imitate_steps": 400, "imitate_updates": 200}


class Aim(Guess):
    """Pays for repeating the number, in other units."""

    def __init__(self):
        super().__init__()
        self.action_space = gym.spaces.Box(0, 20, (1,))

    def step(self, action):
        miss = abs(action[0] - aim([self.number])[0]) / 10
        observation, _, over, _, _ = super().step(0)
        return observation, 1 - miss, over, False, {}


def aim(observation):
    return np.float32([10 + 8 * observation[0]])


def logged(episodes=30):
    """The arrays of a perfect player of Guess."""
    env, steps = Guess(), []
    for seed in range(episodes):
        (seen, _), over = env.reset(seed=seed), False
        while not over:
            after, reward, over, _, _ = env.step(action := name_the_sign(seen))
            steps.append((seen, action, reward, over))
            seen = after
    columns = map(np.array, zip(*steps, strict=True))
    return dict(zip(("observations", "actions", "rewards", "terminations"), columns, strict=True))


@pytest.mark.parametrize(
    ("start", "algo", "env", "teacher"),
    [
        (train, "ppo", Guess, name_the_sign),
        (train, "pqn", Guess, name_the_sign),
        (train_from_replay, "dqn", Guess, name_the_sign),
        (train_from_replay, "td3", Aim, aim),
        (train_from_replay, "sac", Aim, aim),
    ],
)
def test_each_algorithm_clones_and_keeps_what_it_cloned(start, algo, env, teacher, out):
    wider = {"hidden": [32, 32], "imitate_updates": 1000} if start is train_from_replay else {}
    run = start(env, out, algo, imitate=teacher, eval_episodes=10, **QUICK | wider)
    first = rows(out)[0]
    assert (first["step"], first["imitation/teacher_return"]) == (0, pytest.approx(5))
    assert first["imitation/error"] < 0.1 if env is Aim else first["imitation/agreement"] == 1
    assert run.eval_mean > 4.5


def test_a_rule_that_picks_and_prices_is_cloned_alone_and_trained_later(out):
    options = {"imitate_steps": 1000, "imitate_updates": 600, "steps": 0, **PICKS}
    train(Market, out, imitate=best_offer, **options)
    first = rows(out)[0]
    assert first["imitation/agreement"] > 0.85
    assert first["imitation/error"] < 0.15
    assert hotlap.load(out, "best")
    assert hotlap.resume(out, env=Market, steps=64, quiet=True).steps == 64
    scores = hotlap.evaluate(out, Market, episodes=30, baseline=best_offer)
    assert scores.mean > 0.85 * scores.baseline.mean


def test_a_teacher_plays_in_the_only_copy_and_with_no_limits(out):
    class Licensed(AnySpaces):
        def close(self):
            self.observation_space = None

    seen = gym.spaces.Dict(x=gym.spaces.Sequence(gym.spaces.Box(0, 1, (1,))))
    env = Licensed(seen, gym.spaces.Box(0, np.inf, (1,)))
    options = {"envs": 1, "steps": 0, "eval_episodes": 0, "imitate_steps": 40}
    train(lambda: env, out, imitate=lambda _: [1.5], **QUICK | options)
    assert rows(out)[0]["imitation/error"] < 0.2


def test_logged_lists_and_masks_are_read_by_key():
    with opened(Market, reading=SpaceOptions(**PICKS)) as envs:
        spec = envs.spec
    arrays = {
        **{f"observations.{key}": [[0.5]] for key in ("day", "secret")},
        "observations.offers.kind": [[3, 2, 9, 9, 9, 9]],
        "observations.offers.worth": np.arange(6).reshape(1, 6, 1),
        "observations.offers.length": [2],
        "action_masks.offer": [[0, 1, 1, 1, 1, 1]],
        **{"actions.lot": [2], "actions.offer": [1], "actions.price": [[3.0]]},
    }
    np.savez("log.npz", rewards=[1], terminals=[True], **arrays)
    (shown,) = (episode.as_demonstration(spec) for episode in npz.read(Path("log.npz"), spec, None))
    assert shown.observation[1][0].tolist() == [[1, 2, 0], [1, 1, 1], [0, 0, 0], [0, 0, 0]]
    assert shown.mask[0].tolist() == [1, 1, 1, 0, 1, 0, 0]
    assert shown.action.tolist() == [[2, 1, 0.5]]


def test_a_memory_is_cloned(out):
    cue = []

    def remember(observation, mask):
        cue[:] = [observation[0] > 0] if observation[0] else cue
        return np.flatnonzero(mask)[int(cue[0])]

    options = {"recurrent": "gru", "steps": 0, "eval_episodes": 20}
    assert train(Doors, out, imitate=remember, **QUICK | options).eval_mean == 1


def test_replay_starts_with_the_logged_steps_and_resumes_exactly(tmp_path):
    np.savez("log.npz", **logged())
    options = {"imitate": "log.npz", "imitate_updates": 200, "hidden": [32, 32]}
    whole = train_from_replay(Guess, tmp_path / "whole", "dqn", **options)
    part = train_from_replay(Guess, tmp_path / "part", "dqn", callback=stop_at_step(32), **options)
    assert part.steps < 64
    hotlap.resume(part, env=Guess, quiet=True)
    assert same_weights(weights(whole), weights(part))
    assert whole.eval_mean == 5


def test_the_command_clones_a_minari_dataset(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    parts = {name: x.reshape(30, 5, *x.shape[1:]) for name, x in logged().items()}
    parts["observations"] = np.pad(parts["observations"], [(0, 0), (0, 1), (0, 0)])
    episodes = [
        EpisodeBuffer(**{k: x[n] for k, x in parts.items()}, truncations=np.zeros(5, bool))
        for n in range(30)
    ]
    spaces = {"observation_space": Guess().observation_space, "action_space": Guess().action_space}
    with pytest.warns(UserWarning, match="is set to None|not provided|is None"):
        minari.create_dataset_from_buffers("guess/best-v0", episodes, **spaces)
    words = ["train", f"{TOYS}:Guess", "--steps", "0", "--set", "imitate_updates=200", "--imitate"]
    with pytest.raises(SystemExit, match=r"^0$"):
        cli.main([*words, "minari:guess/best-v0"])
    assert "chooses the same in 100.0% of steps" in capfd.readouterr().err
    with pytest.raises(UsageError, match=r"In episode 0 of minari:guess/best-v0, observation has"):
        hotlap.train("CartPole-v1", imitate="minari:guess/best-v0", quiet=True)

    data = tmp_path / "datasets/guess/best-v0/data"
    with h5py.File(data / "main_data.hdf5", "a") as file:
        del file["episode_7/actions"]
    clone("minari:guess/best-v0", tmp_path / "most")
    assert "1 of 30 episodes are damaged, and left out. In episode 7" in capfd.readouterr().err
    (data / "main_data.hdf5").write_bytes((data / "main_data.hdf5").read_bytes()[:2000])
    with pytest.raises(UsageError, match="the data cannot be read"):
        clone("minari:guess/best-v0", tmp_path / "none")
    about = data / "metadata.json"
    about.write_text(about.read_text().replace('"hdf5"', '"parquet"'))
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(UsageError, match=r"pip install .minari\[arrow\]"):
        clone("minari:guess/best-v0", tmp_path / "none")


def clone(teacher, out, env=Guess, **options):
    """The demonstrations' mean return."""
    train(env, out, imitate=teacher, imitate_updates=2, steps=0, eval_episodes=0, **options)
    return rows(out)[0]["imitation/teacher_return"]


def three_episodes():
    """Of 6, 4 and 6 steps. The second terminates, and a time limit ends the others."""
    times = np.array([*range(6), *range(4), *range(6)])
    seen, ids = np.arange(16.0)[:, None] / 20, np.cumsum(times == 0)
    ended, cut = np.arange(16) == 9, times == 5
    steps = {"observations": seen, "actions": times % 2, "rewards": np.ones(16)}
    after = np.where((ended | cut)[:, None], -1, seen + 0.05)
    return steps, times, ids, ended, cut, after


STEPS, TIMES, IDS, ENDED, CUT, AFTER = three_episodes()


@pytest.mark.parametrize(
    "marks",
    [
        {"terminateds": ENDED, "truncateds": CUT},
        {"Terminal": ENDED[:, None], "truncation": CUT * 1.0},
        {"terminations": ENDED, "dones": ENDED | CUT},
        {"terminations": ENDED, "next_obs": AFTER},
        {"terminations": ENDED},
        {"done": ENDED | CUT},
        {"episode_starts": TIMES == 0},
        {"episode_starts": [0, 6, 10]},
        {"episode_ends": [6, 10, 16]},
        {"episode_lengths": [6, 4, 6]},
        {"episode_id": IDS},
        {"timestep": TIMES},
    ],
    ids="+".join,
)
def test_the_ends_of_logged_episodes_are_found_however_they_are_marked(marks, capfd):
    np.savez("log.npz", **STEPS, **marks, qpos=TIMES)
    with opened(Guess) as envs:
        episodes = list(npz.read(Path("log.npz"), envs.spec, 6))
    whole = 5 + ("next_obs" in marks)
    assert [len(episode.rewards) for episode in episodes] == [whole, 4, whole]
    assert [episode.terminated for episode in episodes] == [False, True, False]
    assert "are not read: qpos." in capfd.readouterr().err


def shuffled(**marks):
    order = np.random.default_rng(0).permutation(16)
    return {name: x[order] for name, x in (STEPS | {"terminations": ENDED} | marks).items()}


def test_a_few_damaged_or_short_episodes_are_left_out_and_counted(out, capfd):
    arrays = logged(10) | {"truncations": np.arange(50) == 20}
    arrays["observations"][7], arrays["actions"][12] = np.nan, 9
    np.savez("log.npz", **arrays)
    assert clone("log.npz", out) == (7 * 5 + 4) / 8
    said = capfd.readouterr().err
    assert "2 of 11 episodes are damaged" in said
    assert "1 of 11 episodes have no whole step" in said


@pytest.mark.parametrize("teacher", ["log.npz", lambda _: [25.0]])
def test_actions_beyond_the_box_are_cloned_as_clipped(teacher, out, capfd):
    np.savez("log.npz", **logged(4) | {"actions": np.full((20, 1), 25.0)})
    options = {"imitate_steps": 20} if callable(teacher) else {}
    train_from_replay(Aim, out, "td3", imitate=teacher, imitate_updates=2, steps=0, **options)
    assert "20 of 20 actions were beyond the limits" in capfd.readouterr().err
    saved = RunFolder(out).checkpoints.open("last").state()["runner"]["buffer"]["replay"]["storage"]
    ((_, table),) = saved["tables"][0]
    assert table[:, 0].tolist() == [1] * 20


def test_the_config_of_a_run_that_imitated_is_the_same_recipe(tmp_path):
    np.savez("log.npz", **logged(4) | {"actions": np.full((20, 1), 5.0)})
    first = train(Aim, tmp_path / "first", imitate="log.npz", imitate_updates=2)
    config = first.out / "config.toml"
    assert same_weights(weights(first), weights(hotlap.train(config=config, quiet=True)))
    alone = hotlap.train(config=config, imitate="none", quiet=True)
    assert same_weights(weights(alone), weights(train(Aim, tmp_path / "plain")))
    assert "imitate" not in config_of(alone)["record"]
    config.write_text(config.read_text().replace("log.npz", "rules.py:aim"))
    with pytest.raises(UsageError, match="Name it again with --imitate"):
        hotlap.train(config=config)


def spoilt(name, value):
    arrays = logged(3)
    arrays[name] = arrays[name].astype(float)
    arrays[name][7] = value
    return arrays


@pytest.mark.parametrize(
    ("arrays", "says"),
    [
        (spoilt("actions", 2), "In episode 1 of .*, at step 2, the action .* is outside"),
        (spoilt("observations", np.nan), r"episode 1 of .*, at step 2, observation\[0\] is nan"),
        (spoilt("rewards", np.inf), "episode 1 of .*, at step 2, the reward"),
        (spoilt("terminations", 0.5), "terminations must hold a 0 or a 1"),
        (logged(3) | {"observations": np.zeros((15, 2))}, "episode 0 of .*, observation has shape"),
        (logged(3) | {"actions": np.zeros(14)}, r"actions has shape \(14,\), for 15 rewards"),
        (logged(3) | {"actions": np.array([{}] * 15)}, "Save plain arrays"),
        (shuffled(next_observations=AFTER), "seem shuffled"),
        (shuffled(episode_ids=IDS), "seem shuffled"),
        (shuffled(timesteps=TIMES), "seem shuffled"),
        (STEPS | {"terminations": ENDED, "over": CUT}, "over may mark the ends"),
        (STEPS | {"terminations": ENDED, "masks": 1.0 - CUT}, ", masks may mark the ends"),
        (logged(3) | {"rewards": np.zeros((3, 5))}, "episodes end to end"),
        (STEPS, "Nothing in .* marks where its episodes end"),
        (logged(1), "two episodes or more"),
        ({"x": np.zeros(3)}, "needs the arrays observations"),
    ],
)
def test_data_that_does_not_fit_is_refused_before_a_run_is_made(arrays, says, out):
    np.savez("log.npz", **arrays)
    with pytest.raises(UsageError, match=says):
        train(Guess, out, imitate="log.npz")
    assert not out.exists()


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"imitate": lambda _: 0}, "In episode .*(masked|mask)"),
        ({"imitate": "log.csv"}, "Give FILE.py:function, minari:ID, FILE.npz or search"),
        ({"imitate": lambda _: 0, "imitate_steps": "1e12"}, "Lower imitate_steps to"),
        ({"steps": 0}, "With --imitate, 0 only clones"),
        ({"imitation": 0.5}, "no effect without --imitate"),
    ],
)
def test_a_teacher_that_does_not_fit_is_refused(options, says, out):
    with pytest.raises(UsageError, match=says):
        train(Doors, out, **options)
