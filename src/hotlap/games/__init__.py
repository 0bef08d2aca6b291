"""The environments that come with Hotlap. `import hotlap` registers them."""

import gymnasium as gym

from hotlap.envs import registry

registry.FAMILIES["ALE/"] = "hotlap.games.atari:find"
gym.register("hotlap/JobScheduling-v0", "hotlap.games.scheduling:JobScheduling")
