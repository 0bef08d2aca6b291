"""An Atari game on envpool, as a vector environment of Stable-Baselines3."""

import envpool
import numpy as np
from stable_baselines3.common.vec_env import VecEnv


class Pool(VecEnv):
    def __init__(self, name, count, seed):
        self._pool = pool = envpool.make_gymnasium(
            name.removeprefix("ALE/"),
            num_envs=count,
            seed=seed,
            episodic_life=True,
            reward_clip=True,
            repeat_action_probability=0.25,
        )
        super().__init__(count, pool.observation_space, pool.action_space)

    def reset(self):
        return self._pool.reset()[0]

    def step_async(self, actions):
        self._actions = actions

    def step_wait(self):
        observations, rewards, terminated, truncated, _ = self._pool.step(self._actions)
        infos = [{"TimeLimit.truncated": cut} for cut in truncated & ~terminated]
        for row in np.flatnonzero(done := terminated | truncated):
            infos[row]["terminal_observation"] = observations[row].copy()
            observations[row] = self._pool.reset(np.array([row], np.int32))[0][0]
        return observations, rewards, done, infos

    def close(self):
        self._pool.close()

    def get_attr(self, attr_name, indices=None):
        return [getattr(self._pool, attr_name, None)] * self.num_envs

    def env_is_wrapped(self, wrapper_class, indices=None):
        return [False] * self.num_envs

    def set_attr(self, attr_name, value, indices=None):
        raise AttributeError("The games of a pool are not Python objects.")

    def env_method(self, method_name, *arguments, indices=None, **keywords):
        raise AttributeError("The games of a pool are not Python objects.")
