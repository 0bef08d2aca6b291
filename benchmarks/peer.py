"""Run one job on a peer library, inside the peers' own virtual environment.

The job is one JSON argument, and the result is one JSON line on standard output.
"""

import importlib
import json
import sys
import time

import numpy as np
from scoring import score
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize, sync_envs_normalization


def open_envs(job, count, seed, training=True):
    if job.get("envpool"):
        return importlib.import_module("peer_pool").Pool(job["env"], count, seed)
    if job["env"].startswith("ALE/"):
        importlib.import_module("ale_py")
        frames = {"frameskip": 1}  # Its own wrapper skips them.
        return VecFrameStack(make_atari_env(job["env"], count, seed, env_kwargs=frames), 4)
    # With SB3's default render mode, LunarLander simulates its exhaust, and steps far more slowly.
    envs = make_vec_env(job["env"], count, seed, env_kwargs={"render_mode": None})
    if job.get("normalize"):
        gamma = job["settings"].get("gamma", 0.99)
        return VecNormalize(envs, training=training, norm_reward=training, gamma=gamma)
    return envs


def build(job):
    if job.get("threads"):
        importlib.import_module("torch").set_num_threads(job["threads"])
    algorithm = getattr(importlib.import_module(job["library"]), job["class"])
    envs = open_envs(job, job["envs"], job["seed"])
    settings = {
        name: LinearSchedule(value[0], 0, 1) if isinstance(value, list) else value
        for name, value in job["settings"].items()
    }
    if noise := job.get("noise"):
        shape = envs.action_space.shape
        settings["action_noise"] = NormalActionNoise(np.zeros(shape), np.full(shape, noise))
    network = settings.get("policy_kwargs", {})
    if network.get("activation_fn") == "relu":
        module, name = ("jax.nn", "relu") if job["library"] == "sbx" else ("torch.nn", "ReLU")
        network["activation_fn"] = getattr(importlib.import_module(module), name)
    policy = "MlpLstmPolicy" if job["class"] == "RecurrentPPO" else "MlpPolicy"
    policy = "CnnPolicy" if job["env"].startswith("ALE/") else policy
    device = job.get("device", "cpu")
    if device == "cuda" and not importlib.import_module("torch").cuda.is_available():
        sys.exit("This PyTorch finds no GPU, and SB3 would use the CPU without a word.")
    return algorithm(policy, envs, seed=job["seed"], device=device, **settings)


def race(model, job):
    """When an evaluation first reached the goal, unless the steps or the time ran out."""
    goal, reached = job["goal"], {}
    envs = open_envs(job, goal["episodes"], job["seed"] + 1000, training=False)
    deadline = time.time() + goal["seconds"]

    def goes_on(*_):
        step = model.num_timesteps
        if step // goal["every"] > (step - job["envs"]) // goal["every"]:
            if job.get("normalize"):
                sync_envs_normalization(model.get_env(), envs)
            if evaluate_policy(model, envs, goal["episodes"])[0] >= goal["score"]:
                reached.update(reached_at=time.time(), steps=step)
        return not reached and time.time() < deadline

    model.learn(job["steps"], callback=goes_on)
    return reached


def measure(model, job):
    if job.get("warm_up"):
        # Compilation and first allocations stay out of the peer's rate, as they do in ours.
        model.learn(job["warm_up"])
    first_step, start = model.num_timesteps, time.perf_counter()
    model.learn(job["steps"], reset_num_timesteps=False)
    rate = (model.num_timesteps - first_step) / (time.perf_counter() - start)
    eval_mean = None
    if episodes := job.get("eval_episodes"):
        eval_mean = score(
            lambda o, _: model.predict(o, deterministic=True)[0][()],
            job["env"],
            episodes,
            masked=False,
        )
    return {"steps_per_second": rate, "eval_mean": eval_mean}


def main():
    job = json.loads(sys.argv[1])
    print(json.dumps((race if "goal" in job else measure)(build(job), job)))


if __name__ == "__main__":
    main()
