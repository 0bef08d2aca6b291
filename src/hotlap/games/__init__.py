"""The environments that come with Hotlap. `import hotlap` registers them."""

import gymnasium as gym

from hotlap.envs import registry

MARIO_STAGES = [f"{world}-{stage}" for world in range(1, 9) for stage in range(1, 5)]
MARIO_ALL = "all"

registry.FAMILIES |= {
    "ALE/": "hotlap.games.atari:find",
    **{f"{name}/": f"hotlap.games.{name}:find" for name in ("football", "mame", "mario", "retro")},
    **dict.fromkeys(("brax/", "gymnax/", "pgx/", "playground/"), "hotlap.jaxenvs.libraries:find"),
}
gym.register("hotlap/JobScheduling-v0", "hotlap.games.scheduling:JobScheduling")
for _stage in (*MARIO_STAGES, MARIO_ALL):
    gym.register(f"mario/{_stage}", "hotlap.games.mario:Mario", kwargs={"stage": _stage})
