"""The environments that come with Hotlap. `import hotlap` registers them."""

import gymnasium as gym

gym.register("hotlap/JobScheduling-v0", "hotlap.games.scheduling:JobScheduling")
