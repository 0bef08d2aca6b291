"""One job on Rejax, whose whole run is one compiled program. Prints a line of JSON."""

import json
import sys
import time

import jax
import numpy as np
import rejax


def ppo(job):
    return {
        "num_steps": job["n_steps"],
        "num_minibatches": job["envs"] * job["n_steps"] // job["batch_size"],
        "num_epochs": job["n_epochs"],
        "gae_lambda": job["gae_lambda"],
        "clip_eps": job["clip_range"],
        "agent_kwargs": {"activation": "tanh", "hidden_layer_sizes": job["hidden"]},
    }


def from_replay(job):
    sizes = {name: job[name] for name in ("batch_size", "buffer_size")}
    return sizes | {"fill_buffer": job["learning_starts"], "agent_kwargs": {"activation": "relu"}}


def dqn(job):
    return from_replay(job) | {"target_update_freq": job["target_update_interval"]}


def sac(job):
    return from_replay(job) | {"hidden_layer_sizes": job["hidden"], "polyak": 1 - job["tau"]}


def main():
    job = json.loads(sys.argv[1])
    steps, seeds = job["steps"], job["seeds"]
    jax.config.update("jax_default_device", jax.devices(job.get("device", "cpu"))[0])
    algo = rejax.get_algo(job["algo"]).create(
        env=job["env"].removeprefix("gymnax/"),
        total_timesteps=steps,
        eval_freq=steps,
        skip_initial_evaluation=True,
        num_envs=job["envs"],
        learning_rate=job["learning_rate"],
        gamma=job["gamma"],
        **{"ppo": ppo, "dqn": dqn, "sac": sac}[job["algo"]](job),
    )
    if job["algo"] == "dqn":  # It has no setting for its widths.
        algo = algo.replace(agent=algo.agent.clone(hidden_layer_sizes=tuple(job["hidden"])))
    algo = algo.replace(eval_callback=lambda algo, state, key: ())
    keys = jax.random.split(jax.random.PRNGKey(job["seed"]), seeds)
    train, keys = (jax.vmap(algo.train), keys) if seeds > 1 else (algo.train, keys[0])
    program = jax.jit(train).lower(keys).compile()
    compiled = time.perf_counter()
    state, _ = jax.block_until_ready(program(keys))
    seconds = time.perf_counter() - compiled
    assert (np.asarray(state.global_step) == steps).all()
    print(json.dumps({"steps_per_second": steps / seconds}))


if __name__ == "__main__":
    main()
