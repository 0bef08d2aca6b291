"""Generated cases, the same ones at every run, against versions too simple to be wrong."""

import dataclasses
from pathlib import Path

import jax
import numpy as np
from gymnasium import spaces
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hotlap.algos import losses
from hotlap.config.code import ALGORITHMS
from hotlap.config.resolver import split_settings
from hotlap.core.errors import UsageError
from hotlap.core.settings import declared
from hotlap.envs.base import Step
from hotlap.replay.layout import Layout
from hotlap.replay.memory import ReplayMemory, Shape
from hotlap.runs import config, stored
from hotlap.runs.settings import RunSettings
from hotlap.spaces.actions import Actions
from hotlap.spaces.observations import Observations
from hotlap.spaces.spec import Spec

seeded = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)

seeds, starts = st.integers(0, 2**31), st.integers(-5, 5)
shapes = st.lists(st.integers(1, 3), max_size=3).map(tuple)


@st.composite
def boxes(draw):
    shape, rng = draw(shapes), np.random.default_rng(draw(seeds))
    dtype = draw(st.sampled_from([np.float32, np.float64, np.float16, np.int8, np.uint8, np.int64]))
    low = rng.integers(0 if dtype is np.uint8 else -20, 20, shape)
    high = low + rng.integers(0, draw(st.sampled_from([3, 100])), shape)
    scale = 0.1 if np.dtype(dtype).kind == "f" else 1
    return spaces.Box(*(np.asarray(x * scale, dtype) for x in (low, high)), shape, dtype)


leaves = st.one_of(
    boxes(),
    st.builds(spaces.Discrete, st.integers(1, 6), start=starts),
    st.builds(spaces.MultiBinary, shapes.filter(len)),
    st.builds(
        lambda size, n, start: spaces.MultiDiscrete(np.full(size, n), start=np.full(size, start)),
        shapes.filter(len), st.integers(1, 4), starts,
    ),
)  # fmt: skip
trees = st.recursive(
    leaves,
    lambda parts: (
        st.lists(parts, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from("abc"), parts, min_size=1).map(spaces.Dict)
    ),
    max_leaves=4,
)


def flat(space, value):
    """Each leaf as numbers, with categories counted from zero. A grid is as it came."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        keys = sorted(space.spaces) if isinstance(space, spaces.Dict) else range(len(space))
        return [leaf for key in keys for leaf in flat(space[key], value[key])]
    is_grid = len(space.shape) > 1 and "grid" in str(Observations.of(space))
    return [np.ravel(value - (0 if is_grid else getattr(space, "start", 0))).astype(np.float32)]


@seeded
@given(trees, seeds)
def test_any_observation_is_stored_as_it_came(space, seed):
    space.seed(seed)
    samples = [space.sample() for _ in range(3)]
    batch = Observations.of(space).stack(samples)
    for row, sample in enumerate(samples):
        np.testing.assert_equal([array[row].ravel() for array in batch], flat(space, sample))


@seeded
@given(leaves, seeds)
def test_any_action_is_in_its_space_and_comes_back_from_the_algorithms_form(space, seed):
    actions, rng = Actions.of(space), np.random.default_rng(seed)
    chosen = actions.random(rng, 4, None) * (1 if actions.discrete else 3)
    assert all(space.contains(actions.first(row[None])) for row in actions.decode(chosen))
    space.seed(seed)
    sample = np.asarray(space.sample())[None]
    np.testing.assert_allclose(actions.decode(actions.encode(sample[0])), sample, atol=1e-5)


def endings(rng, *shape):
    return rng.random(shape) < 0.15, rng.random(shape) < 0.15


@seeded
@given(
    seeds,
    st.integers(1, 3),
    st.integers(1, 4),
    st.integers(3, 40),
    st.integers(1, 30),
    st.integers(0, 30),
)
def test_replay_holds_the_newest_n_step_transitions_through_a_save(
    seed, envs, n, size, length, saved_at
):
    rng = np.random.default_rng(seed)
    spec = Spec(Observations.of(spaces.Box(0, 1e4, (1,))), Actions.of(spaces.Discrete(9)))
    shape = Shape(Layout(spec), size, False, envs, n)
    reward, action = rng.integers(9, size=(2, length, envs))
    (terminated, truncated), replay = endings(rng, length, envs), ReplayMemory(shape, 0.5)
    seen = np.arange(length * envs, dtype=np.float32).reshape(length, envs, 1)
    for t in range(length):
        if t == saved_at:
            arrays, saved, replay = {}, replay.save(), ReplayMemory(shape, 0.5)
            replay.restore(stored.insert_arrays(stored.extract_arrays(saved, arrays), arrays))
        ends, valid = (terminated[t], truncated[t]), np.ones(envs, bool)
        step = Step(
            (seen[t],), None, np.float32(reward[t]), *ends, (seen[t] + 0.5,), None, valid, []
        )
        replay.add(step, action[t][:, None])

    expected = []
    for start, env in np.ndindex(length, envs):
        for last in range(start, length):
            if last - start + 1 == n or terminated[last, env] or truncated[last, env]:
                total = sum(reward[t, env] * 0.5 ** (t - start) for t in range(start, last + 1))
                discount = 0 if terminated[last, env] else 0.5 ** (last - start + 1)
                row = (
                    seen[start, env, 0],
                    action[start, env],
                    total,
                    discount,
                    seen[last, env, 0] + 0.5,
                )
                expected.append(((last, -start, env), row))
                break
    kept = shape.layout.unpack(replay.storage.take(np.arange(len(replay.storage))))
    columns = *kept.observation, kept.action, kept.reward, kept.discount, *kept.next_observation
    assert set(zip(*map(np.ravel, columns), strict=True)) == {
        row for _, row in sorted(expected)[-size:]
    }


@seeded
@given(seeds, st.floats(0, 1), st.floats(0, 1))
def test_advantages_are_the_discounted_sums_of_errors_within_an_episode(seed, gamma, gae_lambda):
    rng = np.random.default_rng(seed)
    reward, value, after = rng.standard_normal((3, 9, 2)).astype(np.float32)
    terminated, truncated = endings(rng, 9, 2)
    expected = np.zeros((9, 2))
    for start, env in np.ndindex(9, 2):
        for t in range(start, 9):
            error = (
                reward[t, env] + gamma * after[t, env] * (not terminated[t, env]) - value[t, env]
            )
            expected[start, env] += (gamma * gae_lambda) ** (t - start) * error
            if terminated[t, env] or truncated[t, env]:
                break
    ends = {"terminated": terminated, "truncated": truncated}
    found = jax.jit(losses.generalised_advantage)(
        reward, value=value, next_value=after, gamma=gamma, gae_lambda=gae_lambda, **ends
    )
    np.testing.assert_allclose(found, expected, atol=1e-4)


scalars = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text()
)
literals = st.recursive(
    scalars,
    lambda parts: st.lists(parts) | st.lists(parts).map(tuple) | st.dictionaries(scalars, parts),
    max_leaves=6,
)
candidates = st.sampled_from(
    [
        0,
        1,
        7,
        "3k",
        0.25,
        1e-7,
        True,
        False,
        None,
        "auto",
        [],
        [5, 6],
        "lstm",
        "per",
        "relu",
        "linear(0.5, 0.125, steps=9)",
        "exponential(1e-3,1e-5,0.3)",
    ]
)


@seeded
@given(
    st.sampled_from(list(ALGORITHMS.values())),
    st.dictionaries(st.text(), literals, max_size=3),
    trees,
    leaves,
    st.data(),
)
def test_a_config_comes_back_as_it_was_written(cls, arguments, observations, actions, data):
    algo, run = cls(), RunSettings()
    for name in data.draw(
        st.lists(st.sampled_from([*declared(cls), *declared(RunSettings)]), max_size=20)
    ):
        change = {name: data.draw(candidates)}
        try:
            algo, run = (
                dataclasses.replace(part, **change) if name in declared(type(part)) else part
                for part in (algo, run)
            )
        except UsageError:
            continue
    record = config.Record(
        spec=Spec(Observations.of(observations), Actions.of(actions)),
        spans={"a": (0, 9)},
        platform={},
    )
    written = config.Config(settings=algo.as_dict() | run.as_dict(), env_args=arguments)
    config.write_run(Path("config.toml"), written, record)
    read, read_record = config.read_run(Path("config.toml"))
    assert (split_settings(cls, read.settings), read_record) == ((algo, run), record)
    assert repr(sorted(read.env_args.items())) == repr(sorted(arguments.items()))
