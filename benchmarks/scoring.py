"""One loop scores every library, on the same episodes, which none has trained or selected on."""

import gymnasium as gym
import numpy as np

FIRST_SEED = 1_000_000


def score(act, env_id, episodes):
    """The mean return of `act(observation, info)`."""
    returns = np.zeros(episodes)
    with gym.make(env_id) as env:
        for episode in range(episodes):
            observation, info = env.reset(seed=FIRST_SEED + episode)
            done = False
            while not done:
                observation, reward, terminated, truncated, info = env.step(act(observation, info))
                returns[episode] += reward
                done = terminated or truncated
    return float(returns.mean())
