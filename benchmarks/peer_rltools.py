"""Run one job of `peer.py`'s on RLtools, which compiles a C++ program for it. That is not timed."""

import json
import sys
import time

import gymnasium as gym
import rltools


class UnitActions(gym.Wrapper):
    """RLtools needs actions from -1 to 1. Gymnasium's RescaleAction would cost it more time."""

    def __init__(self, env):
        super().__init__(env)
        self.scale = env.action_space.high
        self.action_space = gym.spaces.Box(-1, 1, self.scale.shape)

    def step(self, action):
        return self.env.step(action * self.scale)


def make_env(name):
    env = gym.make(name, disable_env_checker=True)
    return env if (env.action_space.high == 1).all() else UnitActions(env)


def build(job):
    """The compiled module, and the steps of the environments in each `step()` of its state."""
    settings = job["settings"]
    widths = settings["policy_kwargs"]["net_arch"]
    activation = "TANH" if job["class"] == "PPO" else "RELU"
    layers = {"HIDDEN_DIM": widths[0], "NUM_LAYERS": len(widths) + 1}
    layers["ACTIVATION_FUNCTION"] = activation
    shared = {f"{net}_{name}": v for net in ("ACTOR", "CRITIC") for name, v in layers.items()}
    shared |= {"N_ENVIRONMENTS": job["envs"], "OPTIMIZER_ALPHA": settings["learning_rate"]}
    shared |= {"interface_name": f"hotlap_{widths[0]}", "enable_evaluation": False}
    if job["class"] == "PPO":
        return rltools.PPO(
            lambda: make_env(job["env"]),
            ON_POLICY_RUNNER_STEPS_PER_ENV=settings["n_steps"],
            BATCH_SIZE=settings["batch_size"],
            N_EPOCHS=settings["n_epochs"],
            TOTAL_STEP_LIMIT=10**6,
            **shared,
        ), job["envs"] * settings["n_steps"]
    assert settings["train_freq"] == settings["gradient_steps"] == 1
    return rltools.TD3(
        lambda: make_env(job["env"]),
        ACTOR_BATCH_SIZE=settings["batch_size"],
        CRITIC_BATCH_SIZE=settings["batch_size"],
        N_WARMUP_STEPS=settings["learning_starts"],
        STEP_LIMIT=settings["buffer_size"],
        **shared,
    ), job["envs"]


def main():
    job = json.loads(sys.argv[1])
    module, each = build(job)
    state, calls = module.State(job["seed"]), job["steps"] // each
    for _ in range(job["warm_up"] // each):
        state.step()
    start = time.perf_counter()
    for _ in range(calls):
        state.step()
    print(json.dumps({"steps_per_second": calls * each / (time.perf_counter() - start)}))


if __name__ == "__main__":
    main()
