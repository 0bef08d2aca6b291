"""Environments for the learning benchmarks. Importing this registers them."""

import gymnasium as gym


def cartpole_without_velocities():
    """The cart's position and the pole's angle only, so a policy needs a memory."""
    env, seen = gym.make("CartPole-v1", max_episode_steps=-1), [0, 2]
    whole = env.observation_space
    space = gym.spaces.Box(whole.low[seen], whole.high[seen])
    return gym.wrappers.TransformObservation(env, lambda observation: observation[seen], space)


gym.register("CartPoleNoVelocity-v1", cartpole_without_velocities, max_episode_steps=500)
