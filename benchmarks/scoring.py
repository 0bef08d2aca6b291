"""One loop scores every library, on the same episodes, which none has trained or selected on."""

import gymnasium as gym
import numpy as np

FIRST_SEED = 1_000_000
LONGEST = 1000
"""Where there is no time limit, since a greedy policy may walk in a circle."""
_MUJOCO = "HalfCheetah", "Hopper", "Inverted", "Reacher", "Walker2d"


def episodes_for(env_id):
    return 20 if env_id.startswith(_MUJOCO) else 100


def score(act, env_id, episodes, begin=lambda: None, masked=True):
    """The mean return of `act(observation, mask)`, which if `masked` may choose nothing illegal."""
    returns = np.zeros(episodes)
    with gym.make(env_id) as made:
        env = made if made.spec.max_episode_steps else gym.wrappers.TimeLimit(made, LONGEST)
        for episode in range(episodes):
            observation, info = env.reset(seed=FIRST_SEED + episode)
            begin()
            done = False
            while not done:
                mask = info.get("action_mask") if masked else None
                action = act(observation, mask)
                if mask is not None and not mask[action]:
                    raise ValueError(f"Action {action} is illegal in episode {episode}.")
                observation, reward, terminated, truncated, info = env.step(action)
                returns[episode] += reward
                done = terminated or truncated
    return float(returns.mean())
