"""A user's program, written against the first release. Only upgrade steps have changed it.

It prints what it computes as JSON. `released_program.json` is what the first release printed.
"""

import dataclasses
import json
from typing import NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import optax

import hotlap
from hotlap import Gradients, OnPolicy, State
from hotlap.algos.off_policy import OffPolicy
from hotlap.core.settings import setting
from hotlap.core.values import Rate
from hotlap.games.scheduling import first_free, random_legal


class Steps(NamedTuple):
    observation: jax.Array
    action: jax.Array
    reward: jax.Array
    valid: jax.Array


class Linear:
    """A score for each action, linear in the observation, and plain gradient descent."""

    def build(self, spec, rng, network):
        assert spec.actions.discrete
        shape = spec.observations.fields[0].shape[0], spec.actions.choices[0]
        return {"weight": rng.normal(0, 0.1, shape).astype(np.float32)}

    def init(self, model, envs):
        return State(model, optimiser=jnp.int32(0))

    def noise(self, rng, model, rates, *batch):
        return rng.gumbel(size=(*batch, model["weight"].shape[1])).astype(np.float32)

    def act(self, model, observation, mask, carry, noise):
        scores = observation[0] @ model["weight"] + (0 if noise is None else noise)
        return jnp.argmax(scores, -1)[:, None].astype(jnp.int32), carry

    def value(self, model, observation, mask, carry):
        return (observation[0] @ model["weight"]).max(-1)

    def apply(self, state, grads, rates):
        model = jax.tree.map(lambda w, g: w - rates["learning_rate"] * g, state.model, grads)
        return state._replace(model=model, optimiser=state.optimiser + 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reinforce(Linear, OnPolicy):
    name = "reinforce"

    learning_rate: Rate = setting("linear(0.1, 0.01)", "The step size.", positive=True)

    @property
    def rollout_length(self):
        return 8

    def minibatches(self, rng, envs):
        return np.append(rng.permutation(8 * envs), [-1, -1]).astype(np.int32).reshape(2, -1)

    def prepare(self, state, rollout):
        reward = rollout.reward * rollout.goes_on - rollout.terminated
        parts = rollout.observation[0], rollout.action[..., 0], reward, rollout.valid
        return Steps(*(x.reshape(-1, *x.shape[2:]) for x in parts)), {"reward": reward.mean()}

    def gradients(self, state, batch, rates):
        def loss(model):
            log_p = jax.nn.log_softmax(batch.observation @ model["weight"])
            chosen = jnp.take_along_axis(log_p, batch.action[:, None], 1)[:, 0]
            return -(chosen * batch.reward * batch.valid).sum() / batch.valid.sum()

        value, grads = jax.value_and_grad(loss)(state.model)
        return Gradients(grads, {"loss": value}, batch.reward)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LinearQ(Linear, OffPolicy):
    name = "linear_q"

    def q_values(self, model, observation, action):
        q = observation[0] @ model["weight"]
        return q if action is None else jnp.take_along_axis(q, action, 1)[:, 0]

    def update_noise(self, rng, model, steps):
        return rng.normal(0, 0.01, (steps, self.batch_size)).astype(np.float32)

    def elapsed(self, before, now):
        return {"decay": 0.999 ** (now - before)}

    def prepare(self, state, rates):
        return state._replace(model={"weight": state.model["weight"] * rates["decay"]})

    def gradients(self, state, batch, rates):
        steps = batch.transitions
        later = self.value(state.model, steps.next_observation, steps.next_mask, None)
        target = steps.reward + steps.discount * later + batch.noise
        weight = 1 if batch.weight is None else batch.weight

        def loss(model):
            errors = target - self.q_values(model, steps.observation, steps.action)
            return (weight * optax.huber_loss(errors)).mean(), errors

        (value, errors), grads = jax.value_and_grad(loss, has_aux=True)(state.model)
        return Gradients(grads, {"loss": value}, errors)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClippedTD3(hotlap.TD3):
    """A variant that wraps both halves of a gradient step."""

    def gradients(self, state, batch, rates):
        steps = batch.transitions
        scaled = batch._replace(transitions=steps._replace(reward=steps.reward / 10))
        return super().gradients(state, scaled, rates)

    def apply(self, state, grads, rates):
        return super().apply(state, jax.tree.map(lambda g: g.clip(-0.01, 0.01), grads), rates)


PLAIN = {"sparse_noise_repeat": "none", "ent_coef": 0}
"""The changelog's step for training as the release did."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class CautiousPPO(hotlap.PPO):
    def should_stop(self, metrics):
        return metrics["approx_kl"] > 1e-3

    def finish(self, state, statistics):
        networks = jax.tree.map(lambda w: 0.99 * w, state.model.networks)
        shrunk = state._replace(model=state.model._replace(networks=networks))
        return super().finish(shrunk, statistics)


def trained(out, env, algo, **settings):
    kinds = set()
    options = {"eval_episodes": 2, "eval_max_steps": 20, "quiet": True, "hidden": [4]} | settings
    options = {name: value for name, value in options.items() if value is not None}
    hotlap.train(env, algo, steps=64, envs=2, preset="none", out=out, **options)
    run = hotlap.resume(out, steps=128, algo=algo, quiet=True, callback=lambda e: kinds.add(e.kind))
    kinds.discard("end")  # The changelog's step for a callback that takes every kind alike.
    policy = hotlap.load(run, "last", algo=algo)
    seen = np.linspace(-1, 1, gym.make(env).observation_space.shape[0])
    actions, state = policy.act_batch([seen, -seen], policy.initial_state(2))
    answers = [policy.value(seen), *actions.ravel().tolist(), *state.shape]
    return [run.steps, run.updates, run.eval_mean, len(kinds), *answers]


def own_loop():
    env = gym.make("CartPole-v1")
    algo = LinearQ(batch_size=4, learning_starts=8, learning_rate=0.1, buffer_size=100)
    agent = hotlap.Agent(algo, env.observation_space, env.action_space, seed=1)
    seen, _ = env.reset(seed=0)
    for _ in range(40):
        action = agent.act(seen)
        after, reward, terminated, truncated, _ = env.step(action)
        agent.observe(seen, action, reward, after, terminated=terminated, truncated=truncated)
        metrics = agent.learn()
        seen = env.reset()[0] if terminated or truncated else after
    agent.save("agent.safetensors")
    agent = hotlap.Agent.load("agent.safetensors", algo=LinearQ)
    return [agent.steps, metrics["loss"], *agent.q_values(seen).tolist()]


def main():
    replay = {"batch_size": 8, "learning_starts": 16, "learning_rate": 0.01}
    # At a higher rate, TD3 magnifies the differences in rounding between processors.
    gentle = replay | {"learning_rate": 0.001}
    scores = hotlap.evaluate(first_free, "hotlap/JobScheduling-v0", episodes=2, baseline="random")
    assert callable(random_legal)
    results = {
        "on policy": trained("a", "CartPole-v1", Reinforce, hidden=None),
        "off policy": trained("b", "CartPole-v1", LinearQ, replay="per", **replay),
        "td3": trained("c", "Pendulum-v1", ClippedTD3, gradient_steps=3, norm_obs=False, **gentle),
        "ppo": trained("d", "CartPole-v1", CautiousPPO, n_steps=8, learning_rate=0.01, **PLAIN),
        "agent": own_loop(),
        "scores": [scores.mean, scores.std, scores.baseline.mean, scores.difference.mean],
    }
    print(json.dumps(results))


if __name__ == "__main__":
    main()
