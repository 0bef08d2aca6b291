"""Whole native programs: their state, what they leave to XLA, and training with them."""

import gc

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

from hotlap.compute.devices import Placement
from hotlap.compute.native.ir import Unsupported
from hotlap.compute.native.lowering import Lowering
from hotlap.compute.native.program import NativeCode
from hotlap.compute.programs import CompiledCall
from hotlap.core.settings import Settings

from helpers import normal, run_script, train, train_from_replay, weights
from toy_envs import Film, Masked

STEPS = [
    lambda a, b: a,
    lambda a, b: a / 2 + b,
    lambda a, b: jnp.tanh(a) * b.T,
    lambda a, b: a - b[::-1],
    lambda a, b: a - b[0],
    lambda a, b: a @ b / 4,
    lambda a, b: jnp.concatenate([jnp.tanh(a[2:]), b[:2] + 1]),
    lambda a, b: jnp.concatenate([a.ravel(), b.ravel()])[8:24].reshape(4, 4),
    lambda a, b: a.at[(b[0] > 0) * 3].get(mode="clip"),
    lambda a, b: a.at[(b[0] > 0) * 3].add(b),
    lambda a, b: jnp.take_along_axis(a, (b > 0) * 5 - 1, 0, fill_value=1),
    lambda a, b: a.cumsum(1) / 4,
    lambda a, b: jnp.einsum("ij,ij->i", a, b) + a,
    lambda a, b: lax.cond(a.sum() > 0, lambda: jnp.tanh(b), lambda: a),
    lambda a, b: lax.cond(b.sum() > 0, lambda: a.T + a[0], lambda: a) - b,
    lambda a, b: jnp.subtract(*lax.cond(b[0, 0] > 0, lambda: (b, a), lambda: (a, b + a))),
    lambda a, b: jnp.concatenate([lax.cond(b[0, 0] > 0, jnp.cos, lambda x: x, a[:2]), a[2:]]),
    lambda a, b: jnp.concatenate([lax.cond(b[0, 0] > 0, jnp.cos, lambda x: x, a[:3]), a[2:3]]),
    lambda a, b: jnp.concatenate(jnp.split(jnp.tanh(a.ravel()) * 2, [4])[::-1]).reshape(4, 4) + b,
    lambda a, b: (a.T + b[0]).reshape(2, 8).reshape(4, 4),
    lambda a, b: lax.scan(lambda _, row: (None, row + a.sum(0)), None, b)[1],
    lambda a, b: lax.scan(lambda x, _: (jnp.tanh(x) + b, None), a, length=3)[0],
    lambda a, b: lax.scan(lambda x, _: ((x[1] * 2, x[0] - x[1]), None), (a, b), length=3)[0][0],
    lambda a, b: a.at[(b[0, 0] > 0) * 3].set(b[1]),
    lambda a, b: a.T.at[1].set(b[:, 2]) + b,
    lambda a, b: b * 2 + a.at[2].set(0),
    lambda a, b: jnp.asarray(normal(4, 4)).at[1].add(a[0]),
    lambda a, b: lax.dynamic_update_slice(a, b[::-1, :2], [0, (b[0, 0] > 0) * 2]),
    lambda a, b: lax.scan(lambda x, _: (x + b.at[0].add(1), None), a, length=3)[0],
    lambda a, b: lax.scan(lambda x, row: (x.at[0].add(row), None), a, b[:1])[0],
    lambda a, b: lax.scan(lambda x, _: ((x[1].at[0].add(1), x[0]), None), (a, b), length=3)[0][0],
    lambda a, b: lax.cond(b.sum() > 0, lambda: a.at[0].add(1), lambda: a + a.at[1].set(2)),
    lambda a, b: lax.fori_loop(0, (b[0] > 0).sum(), lambda i, x: x.at[i].add(b[0] + x[0]), a),
    lambda a, b: lax.while_loop(lambda x: x.at[0].add(1)[0, 0] < 3, lambda x: x + abs(b) + 1, a),
]
picks = st.integers(0, 11)


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.tuples(st.sampled_from(STEPS), picks, picks), min_size=1, max_size=4),
    st.tuples(picks, picks, picks),
)
def test_a_state_that_is_written_in_place_is_not_lost_while_it_is_needed(steps, results):
    def function(*state):
        values = list(state)
        for step, a, b in steps:
            values.append(step(values[a % len(values)], values[b % len(values)]))
        return [values[-1 - pick % len(values)] for pick in results]

    state = list(jnp.asarray(normal(2, 4, 4)))
    program = NativeCode(jax.make_jaxpr(function)(*state), 2, [0, 1])(state)
    for _ in range(2):
        found, wanted = program.run([]), function(*state)
        np.testing.assert_allclose([*program.state, *found], wanted, 1e-3, 1e-3)
        state = list(map(jnp.array, program.state))


def test_a_table_that_loops_write_to_is_never_copied_and_an_input_that_stays_is_not_written():
    def function(table, kept, count):
        def add(row, table):
            return lax.scan(lambda x, i: (x.at[row + i].add(x[i - i]), None), table, jnp.arange(2))[
                0
            ]

        return lax.fori_loop(1, count, add, table), kept.at[0].add(1)

    state = [np.ones((9999, 4), np.float32), np.zeros(2, np.float32)]
    code = NativeCode(jax.make_jaxpr(function)(*state, 3), 2, [0])
    program = code(state)
    assert [program.run([3])[0].tolist() for _ in range(2)] == [[1, 0]] * 2
    assert program.state[0][:5, 0].tolist() == [1, 3, 5, 3, 1]
    assert code.host_bytes < 1.1 * state[0].nbytes


def swap(settings, state, step):
    return {0: state[1] + step, 1: jnp.concatenate([state[0][1:], state[0][:1]])}, state[0].sum()


def test_a_new_state_is_worked_out_from_the_old_one_alone_and_each_user_has_its_own():
    state, where = np.float32([[1, 2, 3], [4, 5, 6]]), Placement(jax.devices("cpu")[0])
    first, second = (
        CompiledCall(swap, Settings(), state, [np.float32(0)], where) for _ in range(2)
    )
    assert [first(10), first(0), second(0)] == [6, 45, 6]
    assert np.array(first.state[:2]).tolist() == [[2, 3, 1], [15, 16, 14]]
    assert state.tolist() == [[1, 2, 3], [4, 5, 6]]


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (jnp.sort, "sort"),
        (
            lambda x: lax.conv_general_dilated(
                x[None], x[:, :1, None], [1], "SAME", None, None, None, 300
            ),
            "conv_general_dilated in groups",
        ),
        (lambda x: x[:0].sum(), r"slice with an array of float32\[0, 300\]"),
        (lambda x: x.astype(jnp.float16), "convert_element_type with an array of float16"),
        (lambda x: lax.bitcast_convert_type(x, jnp.uint8), "bitcast_convert_type to another size"),
        (jax.vmap(lambda x: lax.while_loop(jnp.all, jnp.floor, x)), "a condition for each row"),
        (lambda x: jax.random.uniform(jax.random.key(0, impl="rbg")), "key<rbg>"),
        (lambda x: jnp.asarray(x).at[0].apply(jnp.negative), "a function to apply"),
        (lambda x: jax.debug.print("{}", x), "debug_"),
        (lambda x: lax.scan(lambda *_: (jax.debug.print("."),) * 2, None, x), "debug_"),
        (lambda x: lax.exp(x, accuracy=lax.Tolerance(ulps=1)), "exp with the parameter accuracy"),
    ],
)
def test_an_unusual_trace_is_refused_by_the_name_of_its_operation(function, named):
    with pytest.raises(Unsupported, match=named):
        NativeCode(jax.make_jaxpr(function)(np.zeros((300, 300), np.float32)), 0, [])


@pytest.mark.parametrize("function", [jnp.tanh, jnp.sum, jnp.transpose, jnp.flip, lambda x: x @ x])
def test_a_parameter_that_a_later_jax_adds_is_refused(function):
    with jax.disable_jit():
        traced = jax.make_jaxpr(function)(normal(3, 3))
    traced.eqns[-1].params["novelty"] = None
    with pytest.raises(Unsupported, match="with the parameter novelty"):
        NativeCode(traced, 0, [])


def test_code_that_is_caught_in_a_cycle_is_freed_without_a_crash(tmp_path):
    script = """
import gc, jax
from hotlap.compute.native.program import NativeCode
for _ in range(5):
    code = NativeCode(jax.make_jaxpr(jax.lax.tanh)(1.0), 0, [])
    code.itself = code
    del code
    gc.collect()
"""
    done = run_script(script, tmp_path)
    assert done.returncode == 0, done.stderr


def test_the_code_is_the_same_whenever_garbage_is_collected():
    def function(x, kernel):
        x = lax.conv_general_dilated(jnp.tanh(x), kernel, (2, 2), "SAME").reshape(40, -1)
        x = lax.scan(lambda x, _: (jnp.tanh(x @ x.T) @ x, None), x, length=2)[0]
        x = lax.cond(x.max() > 0, jnp.negative, jnp.exp, jnp.concatenate([x, x[::-1]]))
        return x.sum()

    def text(threshold):
        traced = jax.make_jaxpr(jax.grad(function, 1))(normal(40, 3, 9, 9), normal(8, 3, 3, 3))
        lowering, usual = Lowering(), gc.get_threshold()
        inputs = [lowering.kernels.memory.allocate(x.shape, x.dtype) for x in traced.in_avals]
        gc.set_threshold(threshold)
        try:
            lowering.run(traced, inputs)
        finally:
            gc.set_threshold(*usual)
        return lowering.kernels.main.text()

    assert text(0) == text(100)


def test_beside_a_gpu_only_a_small_program_is_native():
    small, large = (jax.make_jaxpr(lambda x: x @ x)(normal(side, side)) for side in (64, 300))
    assert NativeCode(small, 0, [], threads=0).threads is None
    with pytest.raises(Unsupported):
        NativeCode(large, 0, [], threads=0)


def own_convolutions(shape, key):
    layers = [lambda x: x.transpose(2, 0, 1), eqx.nn.Conv2d(shape[-1], 4, 5, 3, key=key), jnp.tanh]
    return eqx.nn.Sequential([eqx.nn.Lambda(layer) for layer in layers])


@pytest.mark.parametrize(
    ("algo", "env", "options"),
    [
        (
            "ppo",
            Masked,
            {
                "recurrent": "lstm",
                "recurrent_size": 5,
                "noisy": True,
                "batch_size": 12,
                "threads": 1,
            },
        ),
        ("ppo", "Pendulum-v1", {"target_kl": 1e-4, "batch_size": 10}),
        ("dqn", "CartPole-v1", {"replay": "per", "dueling": True, "gradient_steps": 2}),
        ("pqn", Masked, {"hidden": [20, 5]}),
        ("pqn", Film, {"cnn": "slim", "learning_rate": 1e-4}),
        ("ppo", Film, {"network": own_convolutions}),
        ("td3", "Pendulum-v1", {"hidden": [200, 200], "batch_size": 64, "adam_epsilon": 1e-4}),
        ("td3", "Pendulum-v1", {"hidden": [20, 20]}),
        ("sac", "Pendulum-v1", {"activation_fn": "silu"}),
    ],
)
def test_training_ends_where_it_would_in_xla(algo, env, options, tmp_path, request):
    start = train if algo in ("ppo", "pqn") else train_from_replay
    native = weights(start(env, tmp_path / "native", algo, eval_episodes=0, **options))
    request.getfixturevalue("without_native_code")
    for name, array in weights(
        start(env, tmp_path / "xla", algo, eval_episodes=0, **options)
    ).items():
        np.testing.assert_allclose(native[name], array, rtol=1e-4, atol=2e-5, err_msg=name)
