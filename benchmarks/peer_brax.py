"""Brax's PPO on a task of Playground, until it reaches a return. Prints a line of JSON.

A job has `env`, `seed`, `device` (cpu or gpu), and a `goal`: its `score`, the steps between
evaluations (`every`), their `episodes`, and the `seconds` after which to give up. Its `settings`
change Playground's own tuned ones, and its `env_args` the task's config. It may have `xla_flags`.
The result has `reached_at`, a time of day, only if the score was reached.
"""

import contextlib
import functools
import importlib
import json
import os
import sys
import time


class Finished(Exception):
    pass


def replicated(tree, devices):
    """Brax 0.14 calls jax.device_put_replicated, which JAX 0.10 has dropped."""
    import jax

    rows = jax.NamedSharding(jax.sharding.Mesh(devices, ("i",)), jax.P("i"))
    return jax.tree.map(lambda x: jax.device_put(jax.numpy.stack([x] * len(devices)), rows), tree)


def settings_for(name, job):
    """An evaluation every so many steps, with Playground's resets as far apart as they were."""
    import mujoco_playground

    suites = "dm_control_suite", "locomotion", "manipulation"
    suite = next(x for x in suites if name in getattr(mujoco_playground, x).ALL_ENVS)
    tuned = importlib.import_module(f"mujoco_playground.config.{suite}_params")
    settings = tuned.brax_ppo_config(name).to_dict() | job.get("settings", {})
    evaluations = -(-settings["num_timesteps"] // job["goal"]["every"])
    resets = settings.get("num_resets_per_eval", 0) * (settings["num_evals"] - 1)
    return settings | {
        "num_timesteps": evaluations * job["goal"]["every"],
        "num_evals": evaluations + 1,
        "num_resets_per_eval": -(-resets // evaluations),
        "num_eval_envs": job["goal"]["episodes"],
    }


def main():
    job, start = json.loads(sys.argv[1]), time.perf_counter()
    name, goal, on_cpu = job["env"].removeprefix("playground/"), job["goal"], job["device"] == "cpu"
    os.environ["JAX_PLATFORMS"] = "cpu" if on_cpu else "cuda,cpu"
    os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"  # As Playground advises.
    if flags := job.get("xla_flags"):
        os.environ["XLA_FLAGS"] = flags
    import jax
    from brax.training.agents.ppo import networks, train
    from mujoco_playground import registry, wrapper

    if not hasattr(jax, "device_put_replicated"):
        jax.device_put_replicated = replicated
    # Weights that still name their mesh make this JAX compile Brax's evaluation several times.
    unpmap = train._unpmap
    train._unpmap = lambda tree: jax.device_get(unpmap(tree))
    settings, result = settings_for(name, job), {"curve": []}
    network = functools.partial(networks.make_ppo_networks, **settings.pop("network_factory", {}))
    env_args = ({"impl": "jax"} if on_cpu else {}) | job.get("env_args", {})

    def evaluated(steps, metrics):
        score, seconds = float(metrics["eval/episode_reward"]), time.perf_counter() - start
        result.update(steps=int(steps), score=score)
        result["curve"].append([int(steps), round(score, 1), round(seconds, 1)])
        if score >= goal["score"]:
            result["reached_at"] = time.time()
        if score >= goal["score"] or seconds > goal["seconds"]:
            raise Finished

    with contextlib.suppress(Finished):
        train.train(
            registry.load(name, config_overrides=env_args),
            wrap_env_fn=wrapper.wrap_for_brax_training,
            network_factory=network,
            max_devices_per_host=1,
            deterministic_eval=True,
            seed=job["seed"],
            progress_fn=evaluated,
            **settings,
        )
    print(json.dumps(result))


if __name__ == "__main__":
    main()
