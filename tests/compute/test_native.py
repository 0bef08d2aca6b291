"""Native code gives what XLA gives, or leaves the program to XLA."""

import contextlib
import functools
import gc

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jax import lax, nn

from hotlap.compute.devices import Placement
from hotlap.compute.native import kernels, products
from hotlap.compute.native.ir import Unsupported
from hotlap.compute.native.lowering import Lowering
from hotlap.compute.native.program import NativeCode
from hotlap.compute.programs import CompiledCall
from hotlap.core.settings import Settings

from helpers import run_script, train, train_from_replay, weights
from toy_envs import Film, Masked

seeded = settings(max_examples=25, deadline=None, derandomize=True, database=None)
sides = st.sampled_from([1, 2, 3, 7, 8, 16, 17, 33, 64, 100])
EDGES = [0, -0.0, 1e-30, 1e-6, 0.3, 0.5, 1, 2.5, 9, 20, 87, 89, 1e6, 3e38, np.inf, np.nan]
EDGES = np.float32([*EDGES, *np.negative(EDGES)])


@contextlib.contextmanager
def in_tasks(wanted=True):
    """Small arrays are cut up and shared, as large ones are."""
    with pytest.MonkeyPatch.context() as patch:
        if wanted:
            for name, value in {"LARGE": 20, "_TASK": 40}.items():
                patch.setattr(kernels, name, value)
            for name, value in {"_LARGE": 0, "_ROWS": 20, "_DEPTH": 24}.items():
                patch.setattr(products, name, value)
        yield patch


def assert_as_in_xla(function, *arguments, rtol=1e-5, atol=1e-5, reference=None):
    program = NativeCode(jax.make_jaxpr(function)(*arguments), 0, [], threads=3)([])
    expected = jax.tree.leaves(jax.jit(reference or function)(*arguments))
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
        "sin",
        "cos",
        "erf",
        "floor",
        "ceil",
        "round",
    ],
)
def test_a_function_is_right_to_the_last_digits_and_at_its_edges(name):
    x = np.concatenate([EDGES, np.linspace(-12, 12, 999, dtype=np.float32)])
    assert_as_in_xla(getattr(lax, name), x, rtol=1e-6, atol=1e-37)


def test_the_inverse_of_erf_in_its_middle_and_its_tails():
    x = np.concatenate([EDGES, np.linspace(-1, 1, 999), 1 - 2.0 ** -np.arange(25)], dtype="float32")
    assert_as_in_xla(lax.erf_inv, x, rtol=2e-6, atol=1e-37)


def test_rounding_to_even_and_a_search_among_whole_numbers():
    assert_as_in_xla(jnp.round, EDGES, atol=0)
    for side in "left", "right":
        search = functools.partial(jnp.searchsorted, side=side)
        assert_as_in_xla(search, np.sort(indices(30)), indices(7, 5))


DTYPES = ["float32", "int32", "uint32", "uint8", "int8", "bool"]


@pytest.mark.parametrize("dtype", DTYPES[:-1])
def test_division_and_shifts_by_anything(dtype):
    whole = np.int32([0, 1, 2, 7, 8, 31, 32, 127, -1, -7, -128, -(2**31)]).astype(dtype)
    x, operations = np.tile(whole, 2), [lax.div, lax.rem]
    if dtype != "float32":
        operations += [lax.shift_left, lax.shift_right_logical, lax.bitwise_xor]

    def function(a, b):
        return [f(a, b) for f in operations], lax.div(a + b, b[0, 3])

    assert_as_in_xla(function, x[:, None], x[None], rtol=2e-7 * (dtype == "float32"), atol=0)


def test_random_numbers_are_those_of_jax():
    def function(seed):
        keys = jax.random.split(jax.random.key(seed), (3, 2))
        first, second = jax.lax.scan(lambda a, b: (b[0], a), keys[2, 1], keys)[1][1:]
        chosen = jnp.where(seed > 0, jax.random.fold_in(first, seed), second)
        raw = jax.random.PRNGKey(seed), jax.random.key_data(keys.T)
        draws = jax.random.bits(chosen, (5, 7)), jax.random.bits(raw[0], (3,), "uint8")
        return raw, draws, jax.random.randint(chosen, (9,), -3, seed), jax.random.bernoulli(second)

    assert_as_in_xla(jax.vmap(function), np.int32([0, 1, -1, 77, 2**31 - 1]), rtol=0, atol=0)
    assert_as_in_xla(lambda key: jax.random.normal(key, (999,)), np.uint32([5, 2**32 - 1]))
    with jax.threefry_partitionable(False), pytest.raises(Unsupported, match="partitionable"):
        assert_as_in_xla(jax.random.uniform, np.uint32([5, 6]))


@pytest.mark.parametrize("dtype", DTYPES)
def test_comparisons_conversions_and_reductions_of_every_type(dtype):
    whole = np.int32([0, 1, 2, 127, 128, 255, -1, -128, 2**31 - 1]).astype(dtype)
    x = EDGES if dtype == "float32" else whole

    def function(a, b):
        compared = [f(a, b) for f in (lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge)]
        converted = [a.astype(other) for other in DTYPES]
        larger, smaller = jnp.maximum(a, b), jnp.minimum(a, b)
        reduced = larger.max(0), smaller.min(1), smaller.any(0), larger.all(1), larger.argmax(1)
        return compared, converted, larger, smaller, reduced, jnp.where(a < b, a, b)

    assert_as_in_xla(function, x[:, None], x[None], atol=0)


@settings(seeded, max_examples=50)
@given(sides, sides, sides, st.tuples(*[st.booleans()] * 3), st.sampled_from([(64, 384), (16, 96)]))
@example(17, 100, 3, (False, False, True), (16, 96))
@example(17, 1, 33, (True, False, False), (16, 96))
def test_products_of_any_shape_and_order_on_any_registers(rows, depth, columns, choices, tile):
    left, right, shared = choices
    a = normal(depth, rows) if left else normal(rows, depth)
    b = normal(columns, depth) if right else normal(depth, columns)
    with in_tasks(shared) as patch:
        patch.setattr(products, "_COLUMNS", tile[0])
        patch.setattr(products, "_SUMS", tile[1])
        assert_as_in_xla(lambda a, b: (a.T if left else a) @ (b.T if right else b), a, b, atol=1e-4)


@seeded
@given(st.data(), st.sampled_from([("NHWC", "HWIO", "NHWC"), ("NCHW", "OIHW", "CWNH")]))
def test_a_convolution_and_its_gradients_in_any_geometry(data, layouts):
    def pair(least, most):
        return data.draw(st.tuples(*[st.integers(least, most)] * 2))

    channels, filters = (data.draw(st.sampled_from([1, 3, 8, 16, 72])) for _ in range(2))
    image = dict(zip("NCHW", [pair(1, 5)[0], channels, *pair(9, 12)], strict=True))
    taps = dict(zip("OIHW", [filters, channels, *pair(1, 4)], strict=True))
    strides, padding, gaps, spacing = pair(1, 3), [pair(-1, 2), pair(-1, 2)], pair(1, 2), pair(1, 2)

    def whole(x, kernel):
        return lax.conv_general_dilated(x, kernel, strides, padding, gaps, spacing, layouts)

    def tap_by_tap(x, kernel):
        """XLA's own convolution is wrong in some of these geometries."""
        x, kernel = jnp.einsum(f"{layouts[0]}->HWNC", x), jnp.einsum(f"{layouts[1]}->HWIO", kernel)
        for axis in (0, 1):  # Each in turn is at the front, and leaves its taps at the back.
            x = lax.pad(x, 0.0, [(*padding[axis], gaps[axis] - 1), *[(0, 0, 0)] * (x.ndim - 1)])
            offsets = spacing[axis] * np.arange(kernel.shape[axis])
            starts = np.arange(0, len(x) - offsets[-1], strides[axis])
            x = jnp.stack([x[starts + offset] for offset in offsets], -1).swapaxes(0, 1)
        return jnp.einsum(f"HWNIyx,yxIC->{layouts[2]}", x, kernel)

    def with_gradients(convolve, x, kernel):
        out, back = jax.vjp(convolve, x, kernel)
        return out, back(jnp.tanh(out))

    ours, theirs = (functools.partial(with_gradients, f) for f in (whole, tap_by_tap))
    x, kernel = normal(*map(image.get, layouts[0])), normal(*map(taps.get, layouts[1])) / 8
    with in_tasks(data.draw(st.booleans())):
        assert_as_in_xla(ours, x, kernel, rtol=1e-4, atol=1e-3, reference=theirs)


def with_gradient(function):
    def both(x, *rest):
        out, back = jax.vjp(lambda x: function(x, *rest), x)
        return out, back(normal(*out.shape))

    return both


def indices(*shape, dtype="int32"):
    """For axes of 5 to 7: many are negative, out of range, or the same."""
    return np.random.default_rng(shape).integers(-9, 10, shape).astype(dtype)


WINDOWS = lax.GatherDimensionNumbers((0, 3), (1,), (2, 0, 1))
INDEXINGS = {
    "along the last axis": lambda x, i, mode: jnp.take_along_axis(x, i[..., :2], 2, mode),
    "along the first axis": lambda x, i, mode: jnp.take_along_axis(x, i[:3, :, :1], 0, mode),
    "columns": lambda x, i, mode: x.at[:, i[0]].get(mode=mode),
    "two axes apart": lambda x, i, mode: x.at[i[0, 0], 1:4, i[0, 1]].get(mode=mode),
    "elements": lambda x, i, mode: x.at[i[0], i[1], i[2]].get(mode=mode),
    "one": lambda x, i, mode: x.at[i[1, 1, :1]].get(mode=mode),
    "windows": lambda x, i, mode: lax.gather(x, i[..., :3], WINDOWS, (2, 1, 3), mode=mode),
    "added": lambda x, i, mode: x.at[i[0, 0], :, i[0, 1]].add(jnp.sin(x[0].T), mode=mode),
    "added in a batch": lambda x, i, mode: jax.vmap(lambda a, b: a.at[b].add(a[0], mode=mode))(
        x, i
    ),
}


@pytest.mark.parametrize("mode", [None, "clip", "fill"])
@pytest.mark.parametrize("name", INDEXINGS)
def test_gather_and_scatter_add_with_any_indices(name, mode):
    function = functools.partial(INDEXINGS[name], mode=mode)
    assert_as_in_xla(with_gradient(function), normal(5, 6, 7), indices(5, 6, 7))


@pytest.mark.parametrize("mode", [None, "clip"])
def test_writing_and_slicing_at_any_indices(mode):
    def function(x, i):
        rows = x.at[i[:2], :, i[2:]].set(x[0, :, :2].T, mode=mode), x.at[i[0]].set(1, mode=mode)
        part = lax.dynamic_slice(x, i[:3], (2, 3, 7))
        return rows, part, lax.dynamic_update_slice(x, -part, i[1:])

    assert_as_in_xla(jax.vmap(function, (None, 0)), normal(5, 6, 7), indices(9, 4))
    for i in [1, 2, 3, 0], [9, -1, -9, 4]:
        assert_as_in_xla(function, normal(5, 6, 7), np.int32(i))


@pytest.mark.parametrize("index", ["int8", "uint8"])
@pytest.mark.parametrize("dtype", ["int32", "uint8", "bool"])
def test_gather_and_scatter_add_of_other_types(dtype, index):
    taking = lax.GatherDimensionNumbers((1,), (0,), (0,))
    adding = lax.ScatterDimensionNumbers((1,), (0,), (0,))

    def function(x, i):
        rows = lax.gather(x, i, taking, (1, 3), mode="fill")
        return rows if dtype == "bool" else (rows, lax.scatter_add(x, i, rows, adding))

    assert_as_in_xla(function, indices(6, 3, dtype=dtype), indices(40, 1, dtype=index))


@seeded
@given(sides, sides, st.integers(0, 1), st.booleans(), st.booleans())
def test_cumulative_sums(rows, columns, axis, reverse, shared):
    function = functools.partial(lax.cumsum, axis=axis, reverse=reverse)
    with in_tasks(shared):
        assert_as_in_xla(with_gradient(function), normal(rows, columns), atol=1e-4)


@seeded
@given(
    st.sampled_from(["bij,bjk->bik", "ibj,kjb->kib", "bj,bj->b", "bi,bk->bik", "bcij,cbj->bci"]),
    st.fixed_dictionaries({axis: st.sampled_from([1, 2, 5, 17]) for axis in "bcijk"}),
    st.booleans(),
)
def test_batched_products(formula, sizes, shared):
    a, b = (normal(*map(sizes.get, axes)) for axes in formula.partition("-")[0].split(","))
    with in_tasks(shared):
        assert_as_in_xla(with_gradient(functools.partial(jnp.einsum, formula)), a, b, atol=1e-4)


LOSSES = {
    "erf, cos and floor": lambda x: lax.erf(x) * jnp.cos(x) + jnp.floor(x),
    "activations": lambda x: nn.gelu(x) + nn.elu(x) + nn.silu(x) + nn.softplus(x) + nn.relu(x),
    "log-probabilities": lambda x: nn.log_softmax(x) + nn.logsumexp(x) + nn.log_sigmoid(x),
    "cross-entropy": lambda x: optax.softmax_cross_entropy_with_integer_labels(x, x.argmax(1)),
    "huber and norm": lambda x: optax.huber_loss(x, x.std()) + jnp.linalg.norm(x, axis=0),
}


@pytest.mark.parametrize("name", LOSSES)
def test_the_parts_of_ordinary_losses_are_native_with_their_gradients(name):
    assert_as_in_xla(with_gradient(LOSSES[name]), normal(9, 11))


def test_bits_are_read_as_another_type_of_their_size():
    assert_as_in_xla(lambda x: (x.view(jnp.int32) & -4096).view(jnp.float32), normal(9, 11), atol=0)


MOVES = [
    lambda x: x.swapaxes(0, -1),
    lambda x: x.reshape(x.shape[::-1]),
    lambda x: x[::2],
    lambda x: x[:, ::-1],
    lambda x: lax.pad(x, 1.0, [(0, 0, 0), (2, -1, 1), (-1, 1, 0)]),
    lambda x: x[..., x.shape[-1] // 2 :],
    lambda x: x.sum(0, keepdims=True) - x / x.size,
    lambda x: x.max(-1, keepdims=True) * x,
    lambda x: x.mean((0, 2), keepdims=True),
    lambda x: jnp.concatenate([x, jnp.tanh(x)], 1),
    lambda x: jnp.stack([x[0], x[-1] + 1], 1),
    lambda x: jnp.pad(x, [(1, 0), (0, 2), (0, 0)]),
    lambda x: x.at[np.int32([9, 0, -1, 1])].get(mode="clip"),
    lambda x: x.at[:, np.int32([9, 0, -1, 0])].add(x[:, :1]),
    lambda x: lax.cumsum(x, 2, reverse=True),
    lambda x: jnp.broadcast_to(x[:, :1], x.shape) + jnp.arange(x.shape[-1]),
    lambda x: lax.cond(x.sum() > 0, lambda: x * 2, lambda: x),
    lambda x: lax.scan(lambda a, b: (a / 2 + b, a), x[0], x, reverse=True)[1],
    lambda x: lax.scan(lambda pair, b: ((pair[1], pair[0] + b), pair[0]), (x[0], x[-1]), x)[1],
]


@settings(seeded, max_examples=60)
@given(
    sides, sides, st.integers(1, 20), st.lists(st.sampled_from(MOVES), max_size=4), st.booleans()
)
def test_any_chain_of_views_loops_and_branches(a, b, c, moves, shared):
    def function(x):
        return [x := move(x) for move in [jnp.negative, *moves]]

    with in_tasks(shared):
        assert_as_in_xla(function, normal(c, a, b), rtol=1e-4, atol=1e-3)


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


@settings(seeded, max_examples=250)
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
