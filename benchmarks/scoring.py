"""One loop scores every library, on the same episodes, which none has trained or selected on."""

import gymnasium as gym
import numpy as np

FIRST_SEED = 1_000_000


def score(act, env_id, episodes, begin=lambda: None):
    """The mean return of `act(observation, mask)`, which may choose no illegal action."""
    returns = np.zeros(episodes)
    with gym.make(env_id) as env:
        for episode in range(episodes):
            observation, info = env.reset(seed=FIRST_SEED + episode)
            begin()
            done = False
            while not done:
                mask = info.get("action_mask")
                action = act(observation, mask)
                if mask is not None and not mask[action]:
                    raise ValueError(f"Action {action} is illegal in episode {episode}.")
                observation, reward, terminated, truncated, info = env.step(action)
                returns[episode] += reward
                done = terminated or truncated
    return float(returns.mean())
