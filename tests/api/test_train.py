import dataclasses
import random
from pathlib import Path

import equinox as eqx
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tomli_w
from gymnasium.spaces import Box, Dict, Discrete, Tuple

import hotlap
from hotlap import PPO, RunError, UsageError, presets
from hotlap.config.code import ALGORITHMS
from hotlap.config.resolver import split_settings
from hotlap.envs.episodes import Episode
from hotlap.envs.resolving import resolve
from hotlap.monitor.history import History
from hotlap.monitor.runner import Progress

from helpers import (
    config_of,
    contents,
    learning_rows,
    rows,
    same_weights,
    train,
    train_from_replay,
    weights,
)
from toy_envs import AnySpaces, Counter, Faulty, Guess, Lonely, make_counter


def test_cartpole_is_solved_with_no_settings():
    run = hotlap.train("CartPole-v1", quiet=True)
    assert run.out == Path("runs/cartpole-v1-ppo-1")
    assert hotlap.evaluate(run, episodes=100, checkpoint="last").mean >= 475


@pytest.mark.parametrize("preset", [x for x in presets.every() if x.env], ids=lambda x: x.name)
def test_every_preset_is_valid_for_a_registered_id(preset):
    members = {"ALE/*": "ALE/Pong", "mario/*": "mario/1-1", "football/*": "football/5_vs_5"}
    members |= {
        "gymnax/*-MinAtar": "gymnax/Breakout-MinAtar",
        "mpe*simple_spread*": "mpe2.simple_spread_v4:parallel_env",
        "mpe*simple_tag*": "mpe/simple_tag",
        "mpe*simple_speaker_listener*": "mpe/simple_speaker_listener",
        "*classic?connect_four*": "pettingzoo.classic.connect_four_v3:env",
        "*classic?tictactoe*": "pettingzoo.classic.tictactoe_v3:env",
    }
    source = resolve(members.get(preset.env, preset.env))
    assert preset.is_for(source.name)
    for name in preset.algorithms:
        source.with_args(preset.env_args(name))
        settings = preset.settings(name) | preset.for_gpu(name)
        assert split_settings(ALGORITHMS[name], settings)[1].steps == settings["steps"]


def test_the_seed_alone_decides_the_weights(tmp_path):
    first = train("CartPole-v1", tmp_path / "a", steps=256, seed=1)
    in_workers = train("CartPole-v1", tmp_path / "b", steps=256, seed=1, workers=2)
    unwatched = train("CartPole-v1", tmp_path / "c", steps=256, seed=1, eval_episodes=0)
    other = train("CartPole-v1", tmp_path / "d", steps=256, seed=2)
    assert same_weights(weights(first), weights(in_workers))
    assert learning_rows(first) == learning_rows(in_workers)
    assert same_weights(weights(first), weights(unwatched))
    assert not same_weights(weights(first), weights(other))
    assert unwatched.eval_mean is None


def test_neighbouring_runs_and_evaluations_give_environments_different_seeds(tmp_path):
    given = []

    class Notes(Counter):
        def reset(self, *, seed=None, options=None):
            given[-1].add(seed)
            return super().reset(seed=seed)

    for seed in (0, 1):
        given.append(set())
        train(Notes, tmp_path / str(seed), seed=seed)
    given.append(set())
    hotlap.evaluate(lambda _: 0, Notes, episodes=2)
    first, second, reported = (seeds - {None} for seeds in given)
    assert len(first) == len(second) == 6
    assert first & second == reported


def test_a_run_stops_at_the_first_update_at_or_after_its_steps(out):
    run = train(Counter, out, steps=65)
    assert (run.steps, run.updates) == (96, 6)
    assert [row["step"] for row in rows(out)] == [32, 64, 96]
    assert run.steps_per_second > run.steps / run.seconds


def test_an_environment_that_draws_from_the_global_generators_is_seeded_too(tmp_path):
    class Careless(Guess):
        def _draw(self):
            self.number = np.random.uniform(-1, 1) * random.random()  # noqa: NPY002
            return np.array([self.number])

    before = random.getstate()
    first = train(Careless, tmp_path / "a")
    assert random.getstate() == before
    random.random()
    assert same_weights(weights(first), weights(train(Careless, tmp_path / "b")))


def test_a_time_limit_beyond_a_factorys_own_is_refused():
    with pytest.raises(UsageError, match="already cuts its episodes at 200"):
        train(lambda: gym.make("Pendulum-v1"), None, max_episode_steps=300)


def test_recorded_arguments_that_another_environment_does_not_take_are_left_out(out, capsys):
    train(Counter, out, env_args={"length": 2, "truncate": True})
    assert hotlap.evaluate(out, make_counter).mean == 3
    assert "does not take truncate" in capsys.readouterr().err


def test_init_from_refuses_a_first_spread_that_it_would_overwrite(tmp_path):
    parent = train("Pendulum-v1", tmp_path / "a", eval_episodes=0)
    with pytest.raises(UsageError, match="log_std_init has no effect on weights"):
        train("Pendulum-v1", None, init_from=parent, log_std_init=-2)


def test_a_runs_own_config_makes_the_same_run(tmp_path):
    first = train(Guess, tmp_path / "a", env_args={"centre": 3}, seed=5, metrics="wrong:max")
    second = hotlap.train(config=first.out / "config.toml", out=tmp_path / "b", quiet=True)
    assert config_of(first) == config_of(second)
    assert same_weights(weights(first), weights(second))


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"learning_rat": 1}, "Did you mean learning_rate"),
        ({"algo": "ppoo"}, "Did you mean ppo"),
        ({"algo": "toy_envs:Counter"}, "not an algorithm"),
        ({"preset": "cartpol"}, "Did you mean cartpole"),
        ({"algo": PPO(), "preset": "cartpole"}, "from_preset"),
        ({"runner": "fast"}, "runner must be sync"),
        ({"runner": "hogwild"}, "cannot train PPO. Use --runner sync or ray"),
        ({"address": "127.0.0.1:1", "runner": "sync"}, "is for the ray runner"),
        ({"runner": "ray", "envs": 3, "workers": 2}, "cannot share 3 environments equally"),
        ({"gradients_per_update": 2}, "is for A3C on the ray runner"),
        ({"recurrent_size": 8}, "no effect without recurrent"),
        ({"sequence_length": 8}, "no effect without a memory"),
        ({"recurrent": "gru", "sequence_length": 17}, "must fit in n_steps"),
        ({"device": "tpu"}, "auto or cpu or gpu"),
        ({"workers": 3}, "3 workers cannot share 2"),
        ({"batch_size": 33}, "more than a rollout holds"),
        ({"log_std_init": -1}, "no effect on discrete actions"),
        ({"algo": PPO.from_preset("cartpole", batch_size=33)}, "more than a rollout holds"),
        ({"hidden": [], "activation_fn": "relu"}, "no effect without hidden layers"),
        ({"learning_rate": "linear(1e-3, 0, fraction=0.1)"}, "must be above 0"),
        ({"metrics": "count"}, "success:last"),
        ({"best_by": "count"}, "--metric count:last"),
        ({"best_by": "length", "eval_every": 0}, "no effect"),
        ({"eval_every": 10, "eval_episodes": 0}, "no effect"),
        ({"eval_env_args": {"length": 2}, "eval_episodes": 0}, "no effect"),
        ({"eval_env_args": {"lenght": 2}}, "Did you mean length"),
        ({"set": {"steps": 1}}, "given twice"),
        ({"config": "absent.toml"}, "Cannot read absent.toml"),
        ({"init_from": "absent"}, "not a run folder"),
        ({"network": lambda shape, key: jnp.sum, "hidden": "x"}, "hidden must be"),
        ({"network": lambda shape, key: eqx.nn.Linear(7, 2, key=key)}, r"shape \(1,\)"),
    ],
)
def test_bad_input_is_refused_before_a_folder_is_made(options, says):
    with pytest.raises(UsageError, match=says):
        train(Counter, None, **options)
    assert list(Path.cwd().iterdir()) == []


def test_nothing_is_ever_overwritten(guess_run, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for out, says in ((guess_run.out, "already holds a run"), (tmp_path, "not an empty folder")):
        before = contents(out)
        with pytest.raises(UsageError, match=says):
            train(Counter, out)
        assert contents(out) == before
    assert train(Counter, None).out != train(Counter, None).out


@pytest.mark.parametrize("best_by", ["return", "-return", "-wrong"])
def test_the_best_checkpoint_holds_the_weights_that_earned_its_negative_score(best_by, out):
    options = {"env_args": {"offset": -10}, "metrics": "wrong:sum", "steps": 640}
    train(
        Guess, out, eval_every=32, eval_episodes=30, keep_checkpoints=1, best_by=best_by, **options
    )
    sign, name = (-1, best_by[1:]) if best_by[0] == "-" else (1, best_by)
    scores = {row["step"]: sign * row[f"eval/{name}"] for row in rows(out)}
    step = max(scores, key=lambda step: (scores[step], step))
    assert len(set(scores.values())) > 1
    assert {int(path.name) for path in (out / "checkpoints").iterdir()} == {step, 640}

    again = train(Guess, out.parent / "again", keep_checkpoints=99, checkpoint_every=32, **options)
    assert same_weights(weights(out, None), weights(again, step))


def test_evaluation_has_its_own_arguments_and_metrics_are_logged(out, capsys):
    metrics = ["count:max", "second:sum", "secnod:last"]
    run = train(Counter, out, eval_env_args={"length": 1}, metrics=metrics)
    row = rows(out)[-1]
    assert (row["episode/return"], row["episode/count"], row["episode/second"]) == (6, 3, 1)
    assert (row["eval/return"], row["eval/count"], row["eval/second"]) == (1, 1, 0)
    assert run.eval_mean == hotlap.evaluate(out).mean == 1
    assert "No training episode had 'secnod'" in capsys.readouterr().err


def test_the_last_hundred_returns_are_summed_up_in_each_row():
    history = History()
    assert not any("recent" in key for key in history.take_row())
    scores = [99.0] * 7 + [1.0] * 75 + [5.0] * 25
    history.add(Progress(episodes=[Episode(0, score, 1, {}) for score in scores]), (), 0)
    history.take_row()
    row = {k.removeprefix("recent/return_"): v for k, v in history.take_row().items() if "/" in k}
    assert row == pytest.approx({"mean": 2, "median": 1, "std": 3**0.5, "min": 1, "max": 5})


@pytest.mark.parametrize(("env", "limit"), [(Counter, 2), ("Pendulum-v1", 210)])
def test_max_episode_steps_truncates_and_replaces_a_registered_limit(env, limit, out):
    train(env, out, max_episode_steps=limit, steps=448)
    assert rows(out)[-1]["episode/length"] == limit
    assert hotlap.evaluate(out, episodes=1).lengths == [limit]


def test_a_vector_instance_trains_and_is_evaluated_at_the_end(out):
    vector = gym.vector.SyncVectorEnv([Counter] * 2)
    with pytest.raises(UsageError, match="give a function that builds it"):
        train(vector, out, eval_every=32)
    with pytest.raises(UsageError, match="holds 2"):
        train(vector, out, envs=3)
    assert train(vector, out).eval_mean == 6
    assert not vector.closed


def test_one_instance_a_process_is_enough_for_evaluation_too(out):
    assert train(Lonely, out, envs=1).eval_mean == 6
    assert hotlap.evaluate(out).mean == 6


def test_a_failure_leaves_the_last_good_checkpoint(out):
    with pytest.raises(RunError, match=r"(?s)reward is nan.*checkpoint, of step 64"):
        train(Faulty, out, steps=320, env_args={"fault": "nan reward", "at": 40}, eval_episodes=0)
    assert np.isfinite(hotlap.load(out, 64).value([1]))


def test_a_loss_that_is_not_finite_stops_the_run(out):
    with pytest.raises(RunError, match=r"diverged at step 32: \w+ is (nan|inf)"):
        train(Guess, out, env_args={"offset": 1e30}, norm_reward=False)
    assert np.isfinite(hotlap.load(out).value([1]))


def test_init_from_takes_weights_and_normalisation_only(guess_run, out):
    run = train(Guess, out, init_from=guess_run, steps=32, seed=9, learning_rate=1e-6)
    assert same_weights(weights(out, 0), weights(guess_run, None))
    assert (run.steps, run.updates, run.eval_mean) == (32, 2, 5)


@pytest.mark.parametrize(
    ("env", "options", "says"),
    [
        (Guess, {"hidden": [8]}, "do not fit this network"),
        (Guess, {"norm_obs": False}, "do not fit this network"),
        (Guess, {"activation_fn": "relu"}, "activation_fn=tanh"),
        ("CartPole-v1", {}, "observations of CartPole-v1"),
    ],
)
def test_init_from_refuses_weights_that_would_mean_something_else(env, options, says, guess_run):
    with pytest.raises(UsageError, match=says):
        train(env, None, init_from=guess_run, **options)


class Pooled(eqx.Module):
    """Has a function and an integer array among its leaves, and reads a nested observation."""

    mlp: eqx.nn.MLP
    order: jax.Array

    def __init__(self, shape, *, key):
        assert shape == {"units": (5, 3), "rest": ((4,),)}
        self.mlp = eqx.nn.MLP(3, 6, 8, 1, key=key)
        self.order = jax.random.permutation(key, 6)

    def __call__(self, observation):
        pooled = jax.vmap(self.mlp)(observation["units"]).mean(0)
        return jnp.concatenate([pooled[self.order], observation["rest"][0]])


def test_a_users_network_trains_and_has_to_be_named_again(out):
    space = Dict(units=Box(-1, 1, (5, 3)), rest=Tuple([Discrete(4)]))
    train(lambda: AnySpaces(space), out, network=Pooled, keep_checkpoints=9)
    first, last = weights(out, 0), weights(out)
    own = [name for name in first if ".mlp." in name]
    assert len(own) == 8
    assert not any(np.array_equal(first[name], last[name]) for name in own)
    with pytest.raises(UsageError, match="--network"):
        hotlap.load(out)
    assert hotlap.load(out, network=Pooled).act(space.sample()) in (0, 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CountsSteps(PPO):
    """Has a memory: it acts on how many steps its episode has had."""

    period: int = 2

    def carry_size(self, model):
        return 1

    def act(self, model, observation, mask, carry, noise):
        return (carry % self.period).astype(jnp.int32), carry + 1

    def prepare(self, state, rollout):
        return super().prepare(state, rollout._replace(carry=None))


def test_a_users_algorithm_has_settings_and_a_memory_that_each_episode_clears(out):
    class Checks(Counter):
        def step(self, action):
            assert action == self.count[0] % 2
            return super().step(action)

    assert train(Checks, out, CountsSteps).eval_mean == 6
    with pytest.raises(UsageError, match="--algo"):
        hotlap.load(out)
    policy = hotlap.load(out, algo=CountsSteps)
    assert [policy.act([0]), policy.value([0]) * 0, policy.act([0]), policy.act([0])] == [
        0,
        0,
        1,
        0,
    ]
    policy.reset()
    assert policy.act([0]) == 0
    actions, state = policy.act_batch(np.zeros((3, 1)), np.ones((3, 1)), reset=[False, True, False])
    assert (actions.tolist(), state.tolist()) == ([1, 0, 1], [[2], [1], [2]])


def test_a_run_opens_whose_config_leaves_its_shape_to_the_defaults(out):
    expected = hotlap.load(train(Counter, out, hidden="auto")).value([1.0])
    config = config_of(out)
    del config["hidden"], config["shared"]
    (out / "config.toml").write_text(tomli_w.dumps(config))
    assert hotlap.load(out).value([1.0]) == expected


def test_with_no_algorithm_named_it_is_that_of_the_first_weights(tmp_path):
    first = train_from_replay(Counter, tmp_path / "first", "dqn")
    second = train_from_replay(Counter, tmp_path / "second", None, init_from=first)
    assert config_of(second)["algo"] == "dqn"
