"""Native code gives what XLA gives, or leaves the program to XLA."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

from hotlap.compute.devices import Placement
from hotlap.compute.native import kernels
from hotlap.compute.native.ir import Unsupported
from hotlap.compute.native.program import NativeCode
from hotlap.compute.programs import CompiledCall
from hotlap.core.settings import Settings

from helpers import train, train_from_replay, weights
from toy_envs import Masked

seeded = settings(max_examples=25, deadline=None, derandomize=True, database=None)
sides = st.sampled_from([1, 2, 3, 7, 8, 16, 17, 33, 64, 100])
EDGES = [0, -0.0, 1e-30, 1e-6, 0.3, 0.5, 1, 2.5, 9, 20, 87, 89, 1e6, 3e38, np.inf, np.nan]
EDGES = np.float32([*EDGES, *np.negative(EDGES)])


def assert_as_in_xla(function, *arguments, rtol=1e-5, atol=1e-5):
    program = NativeCode(jax.make_jaxpr(function)(*arguments), 0, [])([])
    expected = jax.tree.leaves(jax.jit(function)(*arguments))
    for _ in range(2):  # The first call leaves its values in the memory that the second uses.
        for found, wanted in zip(program.run(arguments), expected, strict=True):
            np.testing.assert_allclose(found, np.asarray(wanted), rtol, atol, strict=True)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.mark.parametrize(
    "name",
    [
        "tanh",
        "exp",
        "expm1",
        "log",
        "log1p",
        "sqrt",
        "rsqrt",
        "logistic",
        "sign",
        "abs",
        "neg",
        "square",
        "is_finite",
    ],
)
def test_a_function_is_right_to_the_last_digits_and_at_its_edges(name):
    x = np.concatenate([EDGES, np.linspace(-12, 12, 999, dtype=np.float32)])
    assert_as_in_xla(getattr(lax, name), x, rtol=1e-6, atol=1e-37)


@pytest.mark.parametrize("dtype", ["float32", "int32", "uint8", "int8", "bool"])
def test_comparisons_conversions_and_reductions_of_every_type(dtype):
    whole = np.int32([0, 1, 2, 127, 128, 255, -1, -128, 2**31 - 1]).astype(dtype)
    x = EDGES if dtype == "float32" else whole

    def function(a, b):
        compared = [f(a, b) for f in (lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge)]
        converted = [a.astype(other) for other in ("float32", "int32", "uint8", "int8", "bool")]
        larger, smaller = jnp.maximum(a, b), jnp.minimum(a, b)
        reduced = larger.max(0), smaller.min(1), smaller.any(0), larger.all(1), larger.argmax(1)
        return compared, converted, larger, smaller, reduced, jnp.where(a < b, a, b)

    assert_as_in_xla(function, x[:, None], x[None], atol=0)


@seeded
@given(sides, sides, sides, st.booleans(), st.booleans(), st.sampled_from([(64, 384), (16, 96)]))
def test_products_of_any_shape_and_order_on_any_registers(rows, depth, columns, left, right, tile):
    a = normal(depth, rows) if left else normal(rows, depth)
    b = normal(columns, depth) if right else normal(depth, columns)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "_COLUMNS", tile[0])
        patch.setattr(kernels, "_SUMS", tile[1])
        assert_as_in_xla(lambda a, b: (a.T if left else a) @ (b.T if right else b), a, b, atol=1e-4)


MOVES = [
    lambda x: x.swapaxes(0, -1),
    lambda x: x.reshape(x.shape[::-1]),
    lambda x: x[::2],
    lambda x: x[..., x.shape[-1] // 2 :],
    lambda x: x.sum(0, keepdims=True) - x / x.size,
    lambda x: x.max(-1, keepdims=True) * x,
    lambda x: x.mean((0, 2), keepdims=True),
    lambda x: jnp.concatenate([x, jnp.tanh(x)], 1),
    lambda x: jnp.stack([x[0], x[-1] + 1], 1),
    lambda x: jnp.pad(x, [(1, 0), (0, 2), (0, 0)]),
    lambda x: x.at[np.int32([9, 0, -1, 1])].get(mode="clip"),
    lambda x: jnp.broadcast_to(x[:, :1], x.shape) + jnp.arange(x.shape[-1]),
    lambda x: lax.cond(x.sum() > 0, lambda: x * 2, lambda: x),
    lambda x: lax.scan(lambda a, b: (a / 2 + b, a), x[0], x, reverse=True)[1],
    lambda x: lax.scan(lambda pair, b: ((pair[1], pair[0] + b), pair[0]), (x[0], x[-1]), x)[1],
]


@settings(seeded, max_examples=60)
@given(sides, sides, st.integers(1, 20), st.lists(st.sampled_from(MOVES), min_size=1, max_size=4))
def test_any_chain_of_views_loops_and_branches(a, b, c, moves):
    def function(x):
        return [x := move(x) for move in moves]

    assert_as_in_xla(function, normal(c, a, b), rtol=1e-4, atol=1e-3)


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
    "function",
    [
        jnp.sort,
        lambda x: x @ x,
        lambda x: x[:0].sum(),
        lambda x: x.astype(jnp.float16),
        lambda x: jax.debug.print("{}", x),
    ],
)
def test_a_large_or_unusual_trace_is_left_to_xla(function):
    with pytest.raises(Unsupported):
        NativeCode(jax.make_jaxpr(function)(np.zeros((300, 300), np.float32)), 0, [])


@pytest.mark.parametrize(
    ("algo", "env", "options"),
    [
        (
            "ppo",
            Masked,
            {"recurrent": "lstm", "recurrent_size": 5, "noisy": True, "batch_size": 12},
        ),
        ("ppo", "Pendulum-v1", {"target_kl": 1e-4, "batch_size": 10}),
        ("dqn", "CartPole-v1", {"replay": "per", "dueling": True, "gradient_steps": 2}),
        ("pqn", Masked, {"hidden": [20, 5]}),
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
