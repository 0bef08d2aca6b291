import importlib.util
import sys
from pathlib import Path

import equinox as eqx
import gymnasium as gym
import jax
import numpy as np
import onnx
import onnxruntime
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from market import PICKS, Market, mask_of, observations
from onnxruntime.quantization import quantize_dynamic

import hotlap
from hotlap import A3C, DQN, PPO, PQN, SAC, TD3, UsageError, cli
from hotlap.spaces.reading import SpaceOptions

from exported import compare_sources, inputs_of, numpy_file
from helpers import MODERN_DQN, MODERN_SAC, lively
from toy_envs import AnySpaces, Doors, Masked

NESTED = Dict(
    {
        "camera": Box(0, 255, (36, 40, 3), np.uint8),
        "parts": Tuple([Discrete(3, start=-1), MultiDiscrete([2, 4], start=[5, 0])]),
        "place": Box(900, 1100, (2, 2), np.float64),
        "switches": MultiBinary(3),
    }
)
UNEVEN = Box(np.array([0, -0.1]), np.array([5, 0.1]), dtype=np.float64)
STACK = Box(0, 255, (4, 41, 74), np.uint8)


class Features(eqx.Module):
    layer: eqx.nn.MLP

    def __init__(self, shape, *, key):
        self.layer = eqx.nn.MLP(shape[0], 5, 6, 1, key=key)

    def __call__(self, observation):
        return self.layer(observation)


def compare(policy, path, make, episodes=4):
    """The actions of whole episodes. Each step is the second row of a batch."""
    session, env, actions = onnxruntime.InferenceSession(path), make(), []
    names = [port.name for port in session.get_inputs()]
    env.observation_space.seed(0)
    first = None
    for seed in range(episodes):
        (observation, info), done, state = env.reset(seed=seed), False, policy.initial_state(1)[0]
        policy.reset()
        while not done:
            mask = info.get("action_mask")
            given = inputs_of(observation) | {"mask": mask, "state": state}
            first = first or given
            batch = {name: np.stack([first[name], given[name]]) for name in names}
            action, *after = session.run(None, batch)
            assert env.action_space.contains(action[1])
            expected = policy.act(observation, mask)
            np.testing.assert_allclose(action[1], expected, atol=1e-4, strict=True)
            if after:
                np.testing.assert_allclose(state := after[0][1], policy._actor.carry[0], atol=1e-4)
            actions.append(action[1].tobytes())
            observation, _, terminated, truncated, info = env.step(expected)
            done = terminated or truncated
    return actions


@pytest.mark.parametrize(
    ("algo", "env", "network"),
    [
        (PPO(recurrent="lstm", previous_action=True, noisy=True), Doors, None),
        (PPO(cnn="small"), lambda: AnySpaces(NESTED, MultiDiscrete([3, 2], start=[-1, 4])), None),
        (PPO(cnn="slim", subtract_background=True), lambda: AnySpaces(STACK, UNEVEN), None),
        (
            A3C(recurrent="gru", cnn="coarse", norm_images=True),
            lambda: AnySpaces(STACK, UNEVEN),
            None,
        ),
        (PPO(), lambda: AnySpaces(actions=MultiBinary((2, 2))), Features),
        (DQN(dueling=True, noisy=True, **MODERN_DQN), lambda: Masked("obs:mask", "float32"), None),
        (DQN(), lambda: AnySpaces(Box(0, 255, (36, 36), np.uint8), Discrete(9, start=2)), None),
        (PQN(recurrent="gru", previous_action=True), Doors, None),
        (PQN(cnn="small"), lambda: AnySpaces(NESTED, Discrete(40)), None),
        (TD3(hidden=[8]), lambda: AnySpaces(actions=UNEVEN), None),
        (
            SAC(hidden=[8], **MODERN_SAC),
            lambda: gym.make("Pendulum-v1", max_episode_steps=30),
            None,
        ),
    ],
    ids=[
        *("memory", "nested", "background", "stack", "own", "mask key", "grey"),
        *("pqn", "pqn pixels", "td3", "sac"),
    ],
)
def test_every_format_plays_whole_episodes_as_the_policy_does(algo, env, network):
    policy = lively(algo, env, network)
    path = hotlap.export(policy)
    assert len(set(compare(policy, path, env))) > 1
    assert "Einsum" not in {node.op_type for node in onnx.load(path).graph.node}
    compare_sources(policy, env)


@pytest.mark.parametrize("network", [None, Features])
def test_onnxruntimes_quantiser_turns_every_dense_layer_into_bytes(network):
    space = Box(-1, 1, (16,))
    policy = lively(DQN(), lambda: AnySpaces(space, MultiDiscrete([3, 7])), network)
    quantize_dynamic(path := hotlap.export(policy), "small.onnx")
    kinds = [node.op_type for node in onnx.load("small.onnx").graph.node]
    assert kinds.count("MatMulInteger") == (5 if network else 3)
    assert not {"MatMul", "Gemm", "Einsum"} & set(kinds)
    given = {"observation": np.random.default_rng(0).uniform(-1, 1, (200, 16)).astype("f")}
    exact, rough = (
        onnxruntime.InferenceSession(x).run(None, given)[0] for x in (path, "small.onnx")
    )
    assert len(np.unique(exact, axis=0)) > 1
    assert (exact == rough).all(axis=1).mean() > 0.9


@pytest.mark.parametrize("algo", [PPO(), DQN(hidden=[16], quantiles=3)], ids=["ppo", "dqn"])
def test_onnx_picks_as_the_policy_does_and_gives_probabilities_and_values(algo):
    has_critic = isinstance(algo, PPO)
    reading = SpaceOptions(critic_only=("secret",) * has_critic, **PICKS)
    policy = lively(algo, lambda: Market(priced=has_critic), reading=reading)
    if has_critic:
        ports = onnxruntime.InferenceSession(hotlap.export(policy)).get_inputs()
        assert "observation.secret" not in {port.name for port in ports}
    path = hotlap.export(policy, probabilities=True, value=True, max_entities=8)
    session, seen = onnxruntime.InferenceSession(path), observations(20, most=8)

    def padded(rows, dtype):
        return np.array([[*row, *[1] * (8 - len(row))] for row in rows], dtype)

    def each(key):
        return [[np.ravel(offer[key])[0] for offer in x["offers"]] for x in seen]

    given = {
        **{f"observation.{key}": np.stack([x[key] for x in seen]) for key in ("day", "secret")},
        "observation.offers.kind": padded(each("kind"), np.int64),
        "observation.offers.worth": padded(each("worth"), np.float32)[..., None],
        "observation.offers.length": np.array([len(x["offers"]) for x in seen]),
        "mask": np.hstack([[[1, 1, 0]] * 20, padded(each("kind"), int) != 3]).astype(bool),
    }
    names = [port.name for port in session.get_outputs()]
    found = dict(zip(names, session.run(None, given), strict=True))
    for row, x in enumerate(seen):
        for key, part in policy.act(x, mask_of(x)).items():
            np.testing.assert_allclose(found[f"action.{key}"][row], part, atol=1e-2, strict=True)
        chances = policy.probabilities(x, mask_of(x))
        np.testing.assert_allclose(found["probabilities"][row, : len(chances)], chances, atol=1e-4)
        assert found["value"][row] == pytest.approx(policy.value(x, mask_of(x)), 1e-3, 1e-4)


def test_the_command_writes_a_runs_policy_and_lists_its_inputs(guess_run, capfd):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["export", str(guess_run.out), "--out", "new/my policy.onnx"])
    assert "observation: float32 [batch, 1]" in capfd.readouterr().err
    session = onnxruntime.InferenceSession("new/my policy.onnx")
    assert session.run(None, {"observation": np.float32([[-1], [1], [1]])})[0].tolist() == [0, 1, 1]


def test_an_agent_and_its_file_export_with_the_masks_that_it_has_had(capfd):
    env = Doors()
    agent = hotlap.Agent(DQN(hidden=[8]), env.observation_space, env.action_space)
    observation, info = env.reset(seed=0)
    best = agent.act(observation, mask=(mask := info["action_mask"]), deterministic=True)
    assert numpy_file(agent)["act"](observation, mask) == best
    agent.save("saved/door.v1.safetensors")
    with pytest.raises(SystemExit, match="0"):
        cli.main(["export", "saved/door.v1.safetensors"])
    assert "mask: bool [batch, 4]" in capfd.readouterr().err
    assert len(set(compare(agent.policy, "saved/door.v1.onnx", Doors))) > 1
    assert hotlap.export("saved/door.v1.safetensors", format="c") == Path("saved/door.v1.h")


def test_bad_input_is_refused(guess_run, monkeypatch):
    with pytest.raises(UsageError, match=r"end in \.onnx"):
        hotlap.export(guess_run, guess_run.out / "config.toml")
    monkeypatch.setitem(sys.modules, "flax.nnx", None)
    with pytest.raises(UsageError, match="do not work with this JAX"):
        hotlap.export(guess_run)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UsageError, match=r"\[onnx\]"):
        hotlap.export(guess_run)
    assert not list(Path().iterdir())


def test_exporting_leaves_jaxs_functions_as_they_were(guess_run):
    hotlap.export(guess_run, out="policy.onnx")
    assert jax.numpy.cumsum(np.ones((1, 2)), 1).tolist() == [[1, 2]]
