"""Brax and Playground as their users run them: random models, a privileged critic, and Warp."""

import os
import re
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from jax.extend.core import jaxpr_as_fun
from PIL import Image, ImageSequence

import hotlap
from hotlap import UsageError
from hotlap.compute import compilers, devices
from hotlap.config.plan import Request, plan_to_train
from hotlap.envs.base import Options
from hotlap.envs.opening import open_envs
from hotlap.envs.resolving import resolve
from hotlap.launch import placing
from hotlap.runs import upgrade

from helpers import config_of, opened, same_weights, stop_at_step, train, weights

CARTPOLE = "playground/CartpoleBalance"


class State(NamedTuple):
    data: dict
    obs: dict
    reward: float
    done: float
    metrics: dict
    info: dict


def masses(model, rng):
    drawn = jax.vmap(lambda key: jax.random.uniform(key, minval=1, maxval=2))(rng)
    return model | {"mass": drawn}, {"mass": 0, "gear": None}


class Puck:
    """As in Playground. An episode has two steps, each of which pays the mass."""

    action_size = 1

    def __init__(self, randomiser=masses, is_random=True):
        self._config = {"episode_length": 2}
        self._mjx_model = {"mass": jnp.float32(3), "gear": jnp.eye(1)}
        self.domain_randomize = randomiser if is_random else None

    @property
    def mjx_model(self):
        return self._mjx_model

    def reset(self, key):
        return self._at(jax.random.uniform(key, (1,)), jnp.zeros(1))

    def step(self, state, action):
        speed = state.data["speed"] + self.mjx_model["gear"] @ action / self.mjx_model["mass"]
        return self._at(state.data["place"] + speed, speed)

    def _at(self, place, speed):
        mass = self.mjx_model["mass"]
        seen = {"state": place, "privileged_state": jnp.append(place, mass)}
        data = {"place": place, "speed": speed, "energy": speed**2, "key": jax.random.key(0)}
        return State(data, seen, mass, 0.0, {}, {})


def test_each_environment_keeps_a_model_that_follows_from_its_seed():
    with opened(Puck, 3) as envs:
        paid = np.array([envs.step(np.zeros((3, 1))).reward for _ in range(5)])
        assert (envs.observation[0][:, 1] == paid[0]).all(), "a reset has the model too"
        envs.reset([2, 7, 0])
        again = envs.step(np.zeros((3, 1))).reward
    assert (paid == paid[0]).all()
    assert len({*paid[0], again[1]}) == 4
    assert (again[0], again[2]) == (paid[0, 2], paid[0, 0])
    assert envs.batch.functions.env.mjx_model["mass"] == 3


@pytest.mark.parametrize("compiler", ["auto", pytest.param("xla", marks=pytest.mark.slow)])
def test_a_resume_keeps_the_models_and_evaluation_draws_its_own(tmp_path, compiler):
    options = {"compiler": compiler, "log_every": 32}
    whole = train(Puck, tmp_path / "whole", **options)
    part = train(Puck, tmp_path / "part", callback=stop_at_step(32), **options)
    assert part.steps == 32
    hotlap.resume(part, env=Puck, quiet=True)
    assert same_weights(weights(whole), weights(part))
    returns = hotlap.evaluate(whole, Puck, episodes=4).returns
    assert len(set(returns)) == 4
    assert all(2 <= each <= 4 for each in returns)
    assert hotlap.evaluate(whole, Puck, episodes=2, env_args={"is_random": False}).mean == 6


@pytest.mark.parametrize(
    ("env", "args", "says"),
    [
        (Puck, {"randomiser": lambda model, rng: masses(model, rng[:1])}, "each of the 2 keys"),
        (Puck, {"randomiser": lambda model, rng: (masses(model, rng)[0], None)}, "mass has the"),
        (Puck, {"randomiser": lambda model, rng: model}, "and their in_axes"),
        (CARTPOLE, {"domain_randomization": True}, "has no randomiser of its own"),
        ("brax/fast", {"domain_randomization": "mine.py:masses"}, "name a factory"),
        (CARTPOLE, {"vision": True, "impl": "jax"}, "Only Warp renders"),
    ],
)
def test_what_cannot_be_randomised_or_filmed_is_refused(out, env, args, says):
    with pytest.raises(UsageError, match=says):
        train(env, out, env_args=args)
    assert not out.exists()


def test_a_wrapper_that_randomises_is_refused_with_the_way_round():
    from brax.envs.wrappers.training import DomainRandomizationVmapWrapper

    def wrapped():
        env = Puck()
        env.sys = env.mjx_model
        return DomainRandomizationVmapWrapper(env, partial(masses, rng=np.zeros((2, 2), "uint32")))

    with pytest.raises(UsageError, match=r"DomainRandomizationVmapWrapper.* domain_randomize"):
        opened(wrapped)


def test_only_the_critic_reads_the_privileged_state_unless_a_run_says_otherwise(tmp_path):
    def inputs(run):
        return [x.name for x in onnxruntime.InferenceSession(hotlap.export(run)).get_inputs()]

    run = train(Puck, tmp_path / "usual")
    assert config_of(run)["critic_only"] == ["privileged_state"]
    assert inputs(run) == ["observation.state"]
    teacher = train(Puck, tmp_path / "teacher", critic_only=[], steps=32)
    hotlap.resume(teacher, env=Puck, steps=64, quiet=True)
    assert config_of(teacher)["critic_only"] == []
    assert len(inputs(teacher)) == 2


def test_a_state_keeps_what_later_steps_read_and_an_older_one_still_fits():
    with opened(Puck, 2) as envs:
        envs.step(np.ones((2, 1)))
        saved, expected = envs.save(), envs.step(np.zeros((2, 1))).next_observation
        kept = {name for name in saved[0]["arrays"] if name.startswith("episode.state.")}
        assert kept == {"episode.state.data.place", "episode.state.data.speed"}
        saved[0]["arrays"]["episode.state.data.energy"] = np.zeros((2, 1), np.float32)
        assert envs.restore(saved, [5, 6]) == [True, True]
        assert (envs.step(np.zeros((2, 1))).next_observation[0] == expected[0]).all()


def for_cuda(env, size, seeds=1, **args):
    """A step with its resets, as a GPU would get it, while the networks have TF32."""
    batch = open_envs(resolve(env).with_args(args), size, Options()).batch

    def step(keys):
        return batch.step(batch.reset(keys)[0], jnp.zeros((size, 1)), branching=False)

    step, shape = (jax.vmap(step), (seeds, size, 2)) if seeds > 1 else (step, (size, 2))
    with jax.default_matmul_precision("tensorfloat32"):
        traced = jax.jit(step).trace(jax.ShapeDtypeStruct(shape, np.uint32))
    return traced.lower(lowering_platforms=("cuda",)).as_text()


def test_an_environments_products_are_exact_unless_the_user_has_asked_for_less():
    assert set(re.findall(r"precision = \[(\w+)", for_cuda(Puck, 2))) == {"HIGHEST"}
    with jax.default_matmul_precision("bfloat16"):
        assert set(re.findall(r"precision = \[(\w+)", for_cuda(Puck, 2))) == {"DEFAULT"}


@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_in_a_loop_in_bfloat16_only_the_environments_product_is_exact(algo, out, monkeypatch):
    def lower_the_loop(traced, held, updated, placement, build=compilers.build):
        if not updated:
            return build(traced, held, updated, placement)
        program = jax.jit(jaxpr_as_fun(traced)).trace(*traced.in_avals)
        raise InterruptedError(program.lower(lowering_platforms=("cuda",)).as_text())

    monkeypatch.setattr(compilers, "build", lower_the_loop)
    options = {"precision": "bfloat16", "compiler": "xla", "hidden": [8], "eval_episodes": 0}
    with pytest.raises(InterruptedError) as text:
        hotlap.train(Puck, algo, out=out, **options)
    products = re.findall(r"stablehlo.dot_general.*", str(text.value))
    exact = [line for line in products if "xbf16>, tensor" not in line]
    assert len(products) > 10
    assert len(exact) == 1
    assert "HIGHEST" in exact[0]
    assert "tensor<1x1xf32>" in exact[0]


@pytest.mark.parametrize("seeds", [1, 3])
def test_a_gpu_works_out_an_engines_reset_only_if_an_episode_has_ended(seeds):
    assert "stablehlo.case" in for_cuda(Puck, 2, seeds)


def test_a_gpu_gets_warp_and_a_cpu_jax_and_earlier_runs_keep_jax(monkeypatch):
    def impl(**request):
        plan = placing.before_opening(plan_to_train(Request(CARTPOLE, **request)))
        return plan.as_config().env_args["impl"], plan.run.device

    assert (impl(), impl(env_args={"vision": True})) == (("jax", "cpu"), ("warp", "cpu"))
    monkeypatch.setattr(devices, "gpus", lambda: 2)
    short = {"steps": 1000}
    assert impl() == impl(set=short, env_args={"vision": True}) == ("warp", "gpu")
    assert impl(set={"devices": 2}) == impl(env_args={"impl": "jax"}) == ("jax", "gpu")
    assert impl(set=short) == impl(set={"threads": 2}) == ("jax", "cpu")
    assert upgrade.of_arguments(CARTPOLE, {}) == {"impl": "jax"}


def test_warp_lowers_for_a_gpu_with_room_for_the_contacts_of_its_batch():
    """Playground has room for 10,000 contacts among the 2,048 environments that it trains on."""
    envs = open_envs(resolve("playground/BallInCup").with_args({"impl": "warp"}), 4096, Options())
    assert envs.batch.functions.env._config.naconmax == 5 * 4096
    with pytest.raises(UsageError, match="Warp steps its batch on one device"):
        envs.refuse_unused({"devices": 2})
    shapes = jax.eval_shape(envs.batch.reset, jnp.zeros((4096, 2), np.uint32))
    assert {x.shape[0] for x in jax.tree.leaves(shapes)} == {4096}


def heavier(model, rng):
    scales = jax.vmap(lambda key: jax.random.uniform(key, minval=1, maxval=3))(rng)
    axes = jax.tree.map(lambda _: None, model).tree_replace({"body_mass": 0})
    return model.tree_replace({"body_mass": scales[:, None] * model.body_mass}), axes


@pytest.mark.slow
@pytest.mark.parametrize(("task", "impl"), [("BallInCup", "warp"), ("CartpoleBalance", "jax")])
def test_an_engine_steps_random_models_as_under_playgrounds_own_wrapper(task, impl):
    """Across a reset too. The ball is soon in contact with the cup."""
    from mujoco_playground import registry, wrapper

    args = {"impl": impl, "episode_length": 40, "domain_randomization": heavier}
    own, keys = registry.load(task, config_overrides={"impl": impl}), np.arange(3)
    keys = jax.vmap(jax.random.PRNGKey)(keys)
    folded = partial(jax.vmap(jax.random.fold_in, (0, None)), keys)
    randomiser = partial(heavier, rng=folded(np.uint32(2**32 - 1)))
    own = wrapper.BraxDomainRandomizationVmapWrapper(own, randomiser)
    reset, step = jax.jit(own.reset), jax.jit(own.step)
    with opened(f"playground/{task}", 3, args=args) as envs:
        for first in (keys, folded(2 * 39 + 1)):
            state = reset(first)
            for number in range(40):
                action = np.full((3, own.action_size), np.cos(number / 3), np.float32)
                state, ours = step(state, action), envs.step(action)
                np.testing.assert_allclose(ours.next_observation[0], state.obs, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["auto", "xla"])
def test_warp_trains_resumes_and_evaluates(tmp_path, compiler):
    env, args = "playground/BallInCup", {"impl": "warp", "episode_length": 10}
    options = {"env_args": args, "compiler": compiler, "log_every": 32}
    whole = train(env, tmp_path / "whole", **options)
    part = train(env, tmp_path / "part", callback=stop_at_step(32), **options)
    assert part.steps == 32
    hotlap.resume(part, quiet=True)
    assert same_weights(weights(whole), weights(part))
    assert config_of(part)["env_args"]["impl"] == "warp"
    assert list(hotlap.evaluate(part, episodes=3).lengths) == [10] * 3
    if compiler == "xla":
        seeds = train(env, tmp_path / "seeds", seeds=2, **options)
        assert same_weights(weights(whole), weights(seeds.runs[0]))


@pytest.mark.slow
@pytest.mark.skipif("MUJOCO_GL" not in os.environ, reason="It needs MUJOCO_GL=egl or osmesa.")
def test_play_draws_warps_state(tmp_path):
    args = {"impl": "warp", "episode_length": 12}
    hotlap.play(lambda _: [1], CARTPOLE, env_args=args, video=tmp_path / "a.gif", episodes=1)
    first, *_, last = ImageSequence.all_frames(Image.open(tmp_path / "a.gif"))
    assert not np.array_equal(first.convert("RGB"), last.convert("RGB"))


@pytest.mark.slow
def test_cameras_show_each_environment_its_own_world_and_train(out):
    from mujoco_playground import registry

    given = {"vision": True, "vision_config.nworld": 3}
    own = registry.load("CartpoleBalance", config_overrides=given)
    state = jax.jit(jax.vmap(own.reset))(jax.vmap(jax.random.PRNGKey)(np.arange(3)))
    pictures = jax.jit(jax.vmap(own.step))(state, jnp.ones((3, 1))).obs["pixels/view_0"]
    assert not np.array_equal(pictures[0], pictures[1])
    for size, config in ((3, {}), (2, {"nworld": 3})):
        with opened(CARTPOLE, size, args={"vision": True, "vision_config": config}) as envs:
            seen = envs.step(np.ones((size, 1))).next_observation[0]
        np.testing.assert_allclose(seen, pictures[:size], atol=1e-6)
    with pytest.raises(UsageError, match="nworld=3, so they cannot film 4"):
        opened(CARTPOLE, 4, args={"vision": True, "vision_config": {"nworld": 3}})
    run = train(CARTPOLE, out, env_args={"vision": True}, max_episode_steps=5, eval_episodes=1)
    assert "image" in str(hotlap.load(run).spec.observations)
    assert list(hotlap.evaluate(run, episodes=2).lengths) == [5, 5]
