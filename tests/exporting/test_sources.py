"""C headers and NumPy files. tests/api/test_export.py plays the built-in networks in both."""

import enum
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, OneOf, Sequence, Tuple
from market import PICKS, Market, mask_of, observations

import hotlap
from hotlap import DQN, PPO, UsageError, cli
from hotlap.spaces.reading import SpaceOptions

from exported import Header, assert_same, compare_sources, compile_c, inputs_of, numpy_file
from helpers import lively
from toy_envs import AnySpaces, Doors

MIXED = Dict(
    aim=Box(-2, 3, (2,)),
    keys=Tuple([Discrete(3, start=4), MultiDiscrete([2, 5])]),
    force=Box(0, 200, (), np.int16),
)


def test_an_lstm_on_a_board_gives_mixed_actions_and_compiles_as_cpp_too():
    def make():
        seen = Dict(board=Box(0, 4, (5, 6), np.int8), on=Box(0, 1, (3,), bool), x=Box(-9, 9, ()))
        return AnySpaces(seen, MIXED)

    algo = PPO(recurrent="lstm", previous_action=True, hidden=[45], activation_fn="elu")
    actions = compare_sources(lively(algo, make), make, optimise="-O2")
    assert len({repr(action["keys"]) for action in actions}) > 1
    source = '#include "policy.h"\nvoid act(policy_context *p) { policy_act(p); }'
    compile_c(source, "-fsyntax-only", compiler=("g++", "-std=c++11", "-xc++"))


def test_gcc_vectorises_dense_layers_and_tanh_without_fast_math():
    policy = lively(PPO(), lambda: AnySpaces(Box(-1, 1, (8,)), Box(-1, 1, (8,))))
    lines = hotlap.export(policy, format="c").read_text().splitlines()
    source = '#include "policy.h"\nvoid act(policy_context *p) { policy_act(p); }'
    compile_c(source, "-O2", "-ftree-vectorize", "-c", "-oact.o", "-fopt-info-vec=report")
    vectorised = set(map(int, re.findall(r"policy.h:(\d+):", Path("report").read_text())))
    hot = {n for n, line in enumerate(lines, 1) if " += " in line or "0.00489352" in line}
    assert len(hot) == 5
    assert hot <= vectorised


@pytest.mark.parametrize("algo", [PPO(), DQN(hidden=[16], quantiles=3)], ids=["ppo", "dqn"])
def test_both_pick_as_the_policy_does_and_give_probabilities_and_values(algo):
    has_critic = isinstance(algo, PPO)
    reading = SpaceOptions(critic_only=("secret",) * has_critic, **PICKS)
    policy = lively(algo, lambda: Market(priced=has_critic), reading=reading)
    options = {"probabilities": True, "value": True, "max_entities": 8}
    header = Header(hotlap.export(policy, format="c", **options))
    step = numpy_file(policy, **options)["step"]
    for x in observations(20, most=8):
        mask, offers = mask_of(x), [*x["offers"], *[{"kind": 1, "worth": [np.nan]}] * 8][:8]
        padded = {key: np.array([offer[key] for offer in offers]) for key in ("kind", "worth")}
        given = inputs_of(x | {"offers": padded | {"length": len(x["offers"])}})
        header.act(given | {"mask": [2, 4, 0, *(padded["kind"] != 3)]})
        found, action, chances = step(x, mask), policy.act(x, mask), policy.probabilities(x, mask)
        assert_same(found["action"], action, 1e-2)
        assert_same(step(x, [*mask["lot"], *mask["offer"]])["action"], action, 1e-2)
        assert_same(step(x | {"offers": _stacked(x["offers"])}, mask)["action"], action, 1e-2)
        for name, part in inputs_of(action, "action").items():
            np.testing.assert_allclose(header[name], part, atol=1e-2)
        for outputs in found, header:
            np.testing.assert_allclose(outputs["probabilities"][: len(chances)], chances, atol=1e-4)
            np.testing.assert_allclose(outputs["value"], policy.value(x, mask), 1e-3, 1e-4)
    with pytest.raises(ValueError, match="larger max_entities"):
        step(x | {"offers": offers * 2}, mask)


def _stacked(offers):
    return {key: np.array([offer[key] for offer in offers]) for key in ("kind", "worth")}


def test_the_numpy_file_takes_one_ofs_lists_and_any_mask_that_the_policy_does():
    option = OneOf([Discrete(3, start=5), Box(-1, 1, (2,))])
    seen = Tuple([option, Sequence(Tuple([Box(0, 1, (2,)), Discrete(2)]), stack=True)])
    actions = Tuple([Discrete(4), Box(0, 1, (0,)), option, MultiDiscrete([2, 3])])
    policy = lively(PPO(), lambda: AnySpaces(seen, actions), reading=SpaceOptions(max_entities=32))
    act, _ = numpy_file(policy)["act"], seen.seed(0)
    nested = np.array([0, 0, 1, 1]), None, None, ([0, 1], [1, 1, 0])
    for mask in [None, nested, {3: nested[3]}, np.arange(14) % 2] * 5:
        observation = seen.sample()
        assert_same(act(observation, mask), policy.act(observation, mask))


class Unusual(eqx.Module):
    """What people put in networks of their own."""

    layers: list

    def __init__(self, shape, *, key):
        self.layers = [
            eqx.nn.Conv2d(shape[0], 4, 3, padding=((1, 2), (0, 1)), dilation=(1, 2), key=key),
            eqx.nn.GroupNorm(2, 4),
            eqx.nn.MaxPool2d(2, 2, padding=1),
            eqx.nn.AvgPool2d(2),
            eqx.nn.MultiheadAttention(2, 6, key=key),
        ]

    def __call__(self, x):
        for layer in self.layers[:-1]:
            x = jax.nn.gelu(layer(x))
        x = jnp.pad(x[:, ::-1, :2].reshape(4, -1)[:, np.array([0, 3, 1, 1])], ((0, 0), (1, 1)))
        x = self.layers[-1](x, x, x) + jax.nn.softplus(x) + jax.nn.gelu(x, approximate=False)
        first, second = jnp.split(jnp.tile(x, 2), [5], axis=1)
        return jnp.stack([jnp.sin(first).min(1), jax.nn.silu(second).prod(1) % 0.7])


def test_a_network_of_ones_own_exports():
    def make():
        return AnySpaces(Box(-1, 1, (2, 6, 7)), Box(-np.inf, np.inf, (3,)))

    policy = lively(PPO(hidden=[]), make, Unusual, reading=SpaceOptions(own_network=True))
    assert np.ptp(compare_sources(policy, make, episodes=1), axis=0).min() > 0.01


@pytest.mark.parametrize("format", ["c", "numpy"])
def test_an_unknown_operation_is_refused_by_name(format):
    policy = lively(PPO(), AnySpaces, lambda shape, key: eqx.nn.Lambda(jnp.sort))
    with pytest.raises(UsageError, match="uses sort, which"):
        hotlap.export(policy, format=format)
    assert not list(Path().iterdir())


def test_choices_that_would_overflow_are_refused():
    policy = lively(PPO(), lambda: AnySpaces(actions=Discrete(3, start=2**31 - 2)))
    with pytest.raises(UsageError, match="32 bits"):
        hotlap.export(policy, format="c")


def test_weights_are_exact_to_the_bit():
    free = Box(-np.inf, np.inf, (45,))
    policy = lively(PPO(hidden=[], norm_obs=False), lambda: AnySpaces(Box(-1, 1, (12,)), free))
    rng = np.random.default_rng(0)
    weight = np.float32(rng.normal(size=(12, 45)) * 10 ** rng.uniform(-44, 13, (12, 45)))
    model = eqx.tree_at(
        lambda model: jax.tree.leaves(model.networks.actor.head.linear),
        policy._model,
        [weight, np.zeros(45, np.float32)],
    )
    policy = hotlap.Policy(policy.algo, policy.spec, model)
    header, act = Header(hotlap.export(policy, format="c")), numpy_file(policy)["act"]
    for observation, row in zip(np.eye(12), weight, strict=True):
        header.act({"observation": observation})
        assert header["action"].tolist() == act(observation).tolist() == row.tolist()


def test_two_policies_and_two_episodes_share_a_program(guess_run):
    hotlap.export(guess_run, "2 guess-it.h")
    hotlap.export(lively(PPO(recurrent="gru"), Doors), "doors.h")
    program = """
        #include "2 guess-it.h"
        #include "doors.h"
        #include "doors.h"
        #include <string.h>
        int main(void) {
            static policy_2_guess_it_context guess;
            static doors_context a, b;
            a.observation[0] = b.observation[0] = guess.observation[0] = 1;
            a.mask[3] = b.mask[3] = 1;
            doors_act(&a), doors_act(&a), doors_act(&b), policy_2_guess_it_act(&guess);
            if (!memcmp(a.state, b.state, sizeof a.state)) return 1;
            doors_act(&b);
            return memcmp(a.state, b.state, sizeof a.state) || a.action != 3 || guess.action != 1;
        }"""
    compile_c(program, "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-oprogram")
    assert subprocess.run("./program", env={"ASAN_OPTIONS": "detect_leaks=0"}).returncode == 0
    hotlap.export(guess_run, "other/doors.h")
    with pytest.raises(AssertionError, match="doors_act"):
        compile_c('#include "doors.h"\n#include "other/doors.h"', "-fsyntax-only")


def test_keys_stay_text():
    kind = enum.StrEnum("Kind", ["hand"])
    keys = ["*/ #error", '"""\n\'\\', "a.b", "a_b", "ünï", "{0}", kind.hand]
    space = Dict({key: Box(-1, 1, (1,)) for key in keys})
    policy = lively(PPO(), lambda: AnySpaces(space, space))
    observation = space.sample()
    assert_same(numpy_file(policy)["act"](observation), policy.act(observation))
    members = Header(hotlap.export(policy, format="c")).context.dtype.names
    assert {"observation_a_b", "observation_a_b_2", "action_error", "action_hand"} < set(members)


def test_the_numpy_file_refuses_bad_input():
    act, fine = numpy_file(lively(PPO(), Doors))["act"], np.ones(4)
    for observation, mask, cause in [
        (np.zeros(3), fine, r"shape \(3,\), but \(2,\)"),
        ([0, np.nan], fine, "not finite"),
        ([0, 0], None, "needs one"),
        ([0, 0], fine[:3], "does not fit"),
        ([0, 0], np.ones(5), "does not fit"),
        ([0, 0], 0 * fine, "allows no action"),
    ]:
        with pytest.raises(ValueError, match=cause):
            act(observation, mask)


def test_the_format_follows_the_name_and_needs_no_extra(guess_run, monkeypatch, capfd):
    monkeypatch.setitem(sys.modules, "jax2onnx", None)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    for flags in ["--out", "guess.py"], ["--out", "guess.py"], ["--format", "C", "--out", "a.h"]:
        with pytest.raises(SystemExit, match="0"):
            cli.main(["export", str(guess_run.out), *flags])
    assert "action: one of 2" in capfd.readouterr().err
    assert "a_act" in Path("a.h").read_text()
    script = "import sys, guess; print(guess.act([-1]), guess.act([1]), *sys.modules)"
    words = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert words[:2] == ["0", "1"]
    assert not {"hotlap", "jax", "gymnasium"} & set(words)


def test_a_wrong_format_is_refused_and_no_source_file_is_overwritten(guess_run):
    with pytest.raises(UsageError, match=r"has to end in \.h for the format c\.$"):
        hotlap.export(guess_run, "policy.py", format="c")
    with pytest.raises(UsageError, match="Did you mean numpy"):
        hotlap.export(guess_run, format="nmpy")
    Path("mine.py").write_text("import this")
    with pytest.raises(UsageError, match="is not an exported policy"):
        hotlap.export(guess_run, "mine.py")
    assert [path.read_text() for path in Path().iterdir()] == ["import this"]
