"""What stays on the device with environments in JAX, and that the figures mean what they did."""

import jax
import numpy as np
import pytest

import hotlap
from hotlap import DQN, PPO, SAC, RunError
from hotlap.envs.episodes import parse_metrics
from hotlap.jaxenvs.batch import Report
from hotlap.monitor import monitor
from hotlap.monitor.history import History
from hotlap.monitor.runner import Progress, Tally
from hotlap.nets.noise import KeyedGenerator
from hotlap.policy.episodes import Cuts, PolicyPlayer, play
from hotlap.roles import playthrough
from hotlap.runners import compiled
from hotlap.runners.loop import EpisodeLog

from helpers import lively, opened, rows
from jax_envs import Corridor, Shop, Slider
from traffic import Traffic

METRICS = parse_metrics(["cell:max", "never:sum", "never:last"])


@pytest.mark.parametrize(
    ("algo", "envs", "rows_of_a_plan"),
    [
        (PPO(n_steps=32, n_epochs=1, batch_size=2**17, hidden=[2]), 4096, 128),
        (DQN(train_freq=128, batch_size=8, hidden=[2], n_steps=1, buffer_size=1024), 128, 4096),
    ],
    ids=["ppo", "dqn"],
)
def test_half_a_million_steps_are_one_call_and_under_a_byte_each_however_many_episodes_end(
    algo, envs, rows_of_a_plan, out, monkeypatch
):
    monkeypatch.setattr(compiled, "SECONDS_A_CALL", 1000)
    monkeypatch.setattr(monitor, "_SECONDS_BETWEEN_REPORTS", 1000)
    traffic, half = Traffic(), 2**19
    options = {"eval_episodes": 0, "checkpoint_every": 0, "compiler": "xla", "quiet": True}
    options |= {"envs": envs, "steps": 2 * half, "log_every": half}
    hotlap.train(Corridor, algo, out=out, callback=traffic.between(half, 2 * half), **options)
    before, after = rows(out)
    assert after["episodes"] - before["episodes"] > half / 8
    assert len(traffic.calls) == 1
    # A cycle's step and counts go up, with the rates of two updates.
    rates = len(algo.rates()) + len(algo.elapsed(0, 0))
    assert sum(traffic.up) == (13 + 8 * rates) * rows_of_a_plan + 4
    # Its sums and metrics come down, and 121 episodes for the whole call.
    assert 0 < sum(traffic.down) <= 80 * rows_of_a_plan + 2000
    assert sum(traffic.up + traffic.down) < half


@pytest.mark.parametrize(("ending", "faulty"), [(0.01, 0), (0.2, 0.03), (1, 0.03)])
def test_a_log_on_the_device_tells_the_history_what_every_episode_would(ending, faulty):
    rng, shape = np.random.default_rng(0), (5, 4, 64)
    ended = rng.random(shape) < ending
    fault = (ended & (rng.random(shape) < faulty)).astype(np.int32)
    scores, totals = rng.normal(size=(2, *shape)).astype(np.float32)
    reports = Report(ended, rng.integers(1, 99, shape, np.int32), scores, [totals], fault)
    with opened(Corridor, 64, metrics=METRICS) as envs:
        log, few = EpisodeLog.blank(envs.batch, 8), Progress()
        add = jax.jit(lambda log, *rest: log.add(envs.batch, *rest))
        for cycle in range(5):
            log = add(log, cycle, jax.tree.map(lambda x, cycle=cycle: x[cycle], reports))
        jax.device_get(log).read(envs, 5, few)
        every = Progress(episodes=envs.episodes(reports))
    every.tally, found = Tally.of(every.episodes, METRICS), []
    for progress in every, few:
        history, first = History(), next((x.blow_up for x in progress.episodes if x.blow_up), "")
        history.count_blow_ups(progress.tally, first, 1000)
        history.add(progress, METRICS, 0)
        row = history.take_row()
        found.append((row.pop("episode/blow_up_rate", 0), row, first, history.recent_returns))
    assert found[1][0] == pytest.approx(found[0][0], rel=0.2)
    assert found[1][1] == pytest.approx(found[0][1], abs=1e-5)
    assert found[1][2:] == found[0][2:]
    sound = [[x for x in each.episodes if not x.blow_up] for each in (every, few)]
    assert sound[1][:20] == sound[0][:20]
    assert few.tally.extreme_returns == every.tally.extreme_returns
    assert len(few.episodes) <= 121


@pytest.mark.parametrize(
    ("broken", "said"), [("reward", "the reward is not finite"), ("cell", "is outside its space")]
)
def test_a_fault_in_a_loop_stops_the_run_with_its_place(broken, said, out):
    algo = PPO(n_steps=4, n_epochs=1, hidden=[2])
    with pytest.raises(RunError, match=f"environment 0 of .*at step 2 of its episode, .*{said}"):
        hotlap.train(
            Corridor, algo, env_args={"broken": broken}, out=out, compiler="xla", eval_episodes=0
        )


@pytest.mark.parametrize(
    ("env", "algo", "sample", "cuts"),
    [
        (Corridor, PPO(hidden=[8], recurrent="gru"), False, Cuts(None, None)),
        (Corridor, PPO(hidden=[8], noise_repeat=4), True, Cuts(5, 2)),
        (Slider, SAC(hidden=[8]), True, Cuts(None, None)),
        (Shop, PPO(hidden=[8]), False, Cuts(None, 2)),
    ],
    ids=["recurrent", "cut", "long", "nested"],
)
def test_a_compiled_evaluation_scores_as_one_stepped_from_python(
    env, algo, sample, cuts, monkeypatch
):
    monkeypatch.setattr(playthrough, "_STEPS_A_CALL_WITH_NOISE", 4)
    policy, metrics = lively(algo, env), parse_metrics(["cell:mean", "far:max"])
    with opened(env, 4, metrics=metrics, autoreset=False) as envs:
        stepped, at_once = (
            play(PolicyPlayer(policy, 0, sample), envs, range(10), metrics, cuts, watch)
            for watch in (lambda envs: None, None)
        )
    assert (at_once.lengths, at_once.cut) == (stepped.lengths, stepped.cut)
    np.testing.assert_allclose(at_once.returns, stepped.returns, rtol=1e-3)
    for name, column in stepped.metrics.items():
        np.testing.assert_allclose(at_once.metrics[name], column, rtol=1e-3)
    assert bool(stepped.cut) == (cuts.steps == 5)
    assert len(set(stepped.lengths)) > 1 or env is Shop


def test_an_evaluation_is_a_reset_and_one_call_whatever_its_length(without_native_code):
    policy = lively(PPO(hidden=[8], recurrent="gru"), Corridor)
    with opened(
        Corridor, 4, metrics=parse_metrics(["cell:mean", "far:max"]), autoreset=False
    ) as envs:
        seen = []
        for steps in 1, 1, 6:
            with Traffic() as traffic:
                scores = play(PolicyPlayer(policy, 0, False), envs, range(4), (), Cuts(steps, None))
            seen.append((len(traffic.calls), sum(traffic.up), sum(traffic.down)))
    assert max(scores.lengths) > 2
    assert seen[1] == seen[2]
    assert seen[2][0] == 2


@pytest.mark.parametrize("count", [1, 2, 7, 96])
def test_a_key_shuffles_evenly_without_a_sort(count):
    def shuffle(key):
        return KeyedGenerator(key).permuted(np.tile(np.arange(count), (8000, 1)).T, axis=0).T

    assert "sort" not in jax.jit(shuffle).lower(jax.random.key(0)).as_text().replace("sorted", "")
    orders = np.asarray(jax.jit(shuffle)(jax.random.key(0)))
    assert (np.sort(orders) == np.arange(count)).all()
    # Any sample may come first, and may follow any other.
    for values, low in (orders[:, 0], 0), (np.diff(orders[:, :2]).ravel() % count, 1):
        counts = np.bincount(values, minlength=count)[low:]
        assert (abs(counts - 8000 / max(len(counts), 1)) <= 4.5 * np.sqrt(counts)).all()
