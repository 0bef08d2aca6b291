"""Each of the native compiler's operations gives what XLA gives."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jax import lax, nn

from hotlap.compute.native import kernels, products
from hotlap.compute.native.ir import Unsupported
from hotlap.compute.native.lowering import Lowering
from hotlap.compute.native.program import NativeCode

from helpers import normal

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
            for name, value in {"_LARGE": 0, "_ROWS": 20, "_DEPTH": 24, "_CACHED": 0}.items():
                patch.setattr(products, name, value)
        yield patch


def assert_as_in_xla(function, *arguments, rtol=1e-5, atol=1e-5, reference=None):
    program = NativeCode(jax.make_jaxpr(function)(*arguments), 0, [], threads=3)([])
    expected = jax.tree.leaves(jax.jit(reference or function)(*arguments))
    for _ in range(2):  # The first call leaves its values in the memory that the second uses.
        for found, wanted in zip(program.run(arguments), expected, strict=True):
            np.testing.assert_allclose(found, np.asarray(wanted), rtol, atol, strict=True)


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


@settings(seeded, max_examples=8)
@given(sides, st.sampled_from([1, 7, 33]), st.sampled_from([16, 17, 100]), st.booleans())
@example(100, 7, 100, True)
def test_what_follows_a_product_is_done_with_it(rows, depth, columns, shared):
    def function(a, b, bias, other):
        kept = a @ (b + 1)
        picked = jnp.where(other.T > 0, a @ (b * 2) - a @ (b / 3), kept)
        return nn.relu(a @ b + bias), jnp.tanh(picked * bias), kept, (a @ -b + 1)[None] * 2

    given = normal(rows, depth), normal(depth, columns), normal(columns), normal(columns, rows)
    with in_tasks(shared) as patch:
        patch.setattr(products, "_CACHED", 0)
        assert_as_in_xla(function, *given, atol=1e-4)


def test_a_large_layer_is_one_kernel():
    lowering, given = Lowering(), (normal(100, 20), normal(20, 300), normal(300))
    traced = jax.make_jaxpr(lambda a, b, bias: nn.relu(a @ b + bias))(*given)
    (out,) = lowering.run(traced, [lowering.kernels.memory.constant(x, x.dtype) for x in given])
    lowering.view(out)
    assert len(lowering.kernels.names) == 1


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
        return out, back(jnp.tanh(out)), nn.relu(convolve(x, -kernel) + out[:1])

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
