"""The setting `precision`, on a CPU and in what would be handed to CUDA."""

import collections
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from jax.extend.core import jaxpr_as_fun

import hotlap
from hotlap import PPO, UsageError, testing
from hotlap.compute import compilers, devices, precision, programs
from hotlap.config import resolver
from hotlap.config.resolver import Facts, SetBy
from hotlap.nets.greedy import Greedy
from hotlap.spaces.reading import USUAL
from hotlap.spaces.spec import Spec

from helpers import config_of, rows, same_weights, train, weights
from toy_envs import Counter, Film

MARKS = {"float32": "[HIGHEST, HIGHEST]", "tf32": "[HIGH, HIGH]", "bfloat16": "xbf16>, tensor"}
IN_CONVOLUTIONS = {"#stablehlo<precision HIGHEST>": "HIGHEST", "#stablehlo<precision HIGH>": "HIGH"}


def products_for_cuda(traced):
    """Each product's line, with its precision and its operands' shapes and types."""
    program = jax.jit(jaxpr_as_fun(traced)).trace(*traced.in_avals)
    text = program.lower(lowering_platforms=("cuda",)).as_text()
    for long, short in IN_CONVOLUTIONS.items():
        text = text.replace(long, short)
    return re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)


def as_bfloat16(x):
    return np.asarray(x).astype(jnp.bfloat16).astype(np.float64)


@pytest.mark.parametrize("name", MARKS)
def test_every_product_of_anyones_network_and_its_gradient_has_the_precision(name):
    key = jax.random.key(0)
    layers = eqx.nn.Conv2d(1, 2, 3, key=key), eqx.nn.GRUCell(8, 4, key=key)

    def loss(layers, images):
        features = jax.vmap(jax.checkpoint(lambda x: layers[0](x)))(images).reshape(len(images), -1)
        return jax.lax.scan(lambda h, x: (layers[1](x, h), None), jnp.zeros(4), features)[0].sum()

    traced, _ = precision.trace(jax.grad(loss), name, layers, np.zeros((5, 1, 4, 4), np.float32))
    lines = products_for_cuda(traced)
    assert sum("convolution" in line for line in lines) >= 2
    assert len(lines) > 4
    assert all(MARKS[name] in line for line in lines)
    assert {str(x.dtype) for x in traced.out_avals} == {"float32"}


def test_bfloat16_rounds_the_operands_alone_and_neither_integers_nor_what_asks_for_more():
    x = np.random.default_rng(0).standard_normal((32, 32), np.float32)
    counts = np.int32([[1001, 3]])

    def products(x, counts):
        return x @ x, jnp.matmul(x, x, precision="highest"), counts @ counts.T

    traced, _ = precision.trace(products, "bfloat16", x, counts)
    rounded, exact, whole = jax.jit(jaxpr_as_fun(traced))(x, counts)
    np.testing.assert_allclose(rounded, as_bfloat16(x) @ as_bfloat16(x), atol=1e-5)
    np.testing.assert_allclose(exact, x @ x, atol=1e-5)
    assert abs(rounded - exact).max() > 1e-2
    assert whole == 1001**2 + 9


def test_the_choice_of_an_action_is_not_rounded():
    actions = Spec.of(Box(-1, 1, (1,)), MultiDiscrete([2, 400]), USUAL).actions
    q = np.float32(np.arange(800) == 799)[None]
    traced, _ = precision.trace(lambda q: Greedy.of(q, None, actions).mode(), "bfloat16", q)
    assert jaxpr_as_fun(traced)(q)[0].tolist() == [[1, 399]]


@pytest.fixture
def traces(monkeypatch):
    """Each that is compiled, with the placement that it is compiled for."""
    found, build = [], compilers.build
    monkeypatch.setattr(programs, "_recent", collections.deque())
    monkeypatch.setattr(compilers, "build", lambda *given: found.append(given) or build(*given))
    return found


def test_a_run_in_bfloat16_acts_learns_and_is_evaluated_in_it_and_stores_float32(
    out, traces, capsys
):
    """On images, the one gradient step takes its ratio to what was noted while acting."""
    once = {"n_epochs": 1, "batch_size": 32, "steps": 32}
    train(Film, out, precision="bfloat16", quiet=False, **once)
    assert re.search(r"precision +bfloat16", capsys.readouterr().err)
    assert config_of(out)["precision"] == "bfloat16"
    assert rows(out)[-1]["train/approx_kl"] < 1e-9
    lines = [line for traced, *_ in traces for line in products_for_cuda(traced)]
    assert len(lines) > 20
    assert all(MARKS["bfloat16"] in line for line in lines)
    assert {str(array.dtype) for array in weights(out).values()} == {"float32"}
    traces.clear()
    hotlap.load(out).value(Film().reset()[0])
    assert [given[-1].precision for given in traces] == ["bfloat16"]


def test_runs_and_policies_that_share_a_device_keep_their_own_precisions(out, traces, monkeypatch):
    """A CPU has a device for each precision, and a GPU only the one."""
    shared = devices.cpu(1, "shared")
    monkeypatch.setattr(devices, "cpu", lambda *_: shared)
    train(Counter, "exact")
    traces.clear()
    programs._recent.clear()
    train(Counter, out, precision="bfloat16", callback=lambda _: hotlap.load("exact") and None)
    rounded, exact = hotlap.load(out), hotlap.load("exact")
    rounded.value([0.0])
    hotlap.evaluate(rounded, Counter, episodes=3)
    assert {given[-1].precision for given in traces} == {"bfloat16"}
    exact.value([0.0])
    assert traces[-1][-1].precision == "float32"


def test_bfloat16_learns_a_probe():
    testing.check("ppo", testing.ActionAndObservationReward, precision="bfloat16")


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"precision": "tf32"}, "no effect as tf32 on a CPU"),
        ({"precision": "bfloat16", "compiler": "native"}, "not support precision=bfloat16"),
    ],
)
def test_what_does_not_exist_is_refused(options, says, out):
    with pytest.raises(UsageError, match=says):
        train(Counter, out, **options)
    assert not out.exists()


@pytest.mark.parametrize(
    ("device", "backend", "shape", "chosen"),
    [
        ("cpu", "jax", (36, 36, 1), "float32"),
        ("gpu", "gymnasium", (4,), "float32"),
        ("gpu", "gymnasium", (36, 36, 1), "tf32"),
        ("gpu", "jax", (4,), "tf32"),
    ],
)
def test_auto_is_tf32_where_a_gpu_gains_by_it(device, backend, shape, chosen):
    spec = Spec.of(Box(0, 255, shape, np.uint8), Discrete(2), USUAL)
    facts = Facts(backend=backend, device=device, spec=spec)
    assert resolver.resolve(PPO, [], facts).run.precision == chosen
    asked = [(SetBy.FLAGS, {"precision": "float32"})]
    assert resolver.resolve(PPO, asked, facts).run.precision == "float32"


def test_a_run_that_asked_for_tf32_on_a_gpu_loads_and_resumes_on_a_cpu(out):
    whole = train(Counter, "whole", steps=96, learning_rate=1e-3)
    train(Counter, out, precision="float32", learning_rate=1e-3)
    text = (out / "config.toml").read_text().replace('"float32"', '"tf32"', 1)
    (out / "config.toml").write_text(text.replace('= "cpu"', '= "gpu"'))
    assert (config_of(out)["precision"], config_of(out)["device"]) == ("tf32", "gpu")
    assert hotlap.load(out).act([0.0]) in (0, 1)
    hotlap.resume(out, steps=96, quiet=True)
    assert (config_of(out)["precision"], config_of(out)["device"]) == ("float32", "cpu")
    assert config_of(out)["record"]["automatic"]["precision"]["asked"] == "tf32"
    assert same_weights(weights(out), weights(whole))
