"""Run one job on a peer library, inside the peers' own virtual environment.

The job is one JSON argument, and the result is one JSON line on standard output.
"""

import importlib
import json
import sys
import time

from scoring import score
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack


def build(job):
    if job.get("threads"):
        importlib.import_module("torch").set_num_threads(job["threads"])
    algorithm = getattr(importlib.import_module(job["library"]), job["class"])
    if job["env"].startswith("ALE/"):
        importlib.import_module("ale_py")
        frames = {"frameskip": 1}  # Its own wrapper skips them.
        games = make_atari_env(job["env"], job["envs"], job["seed"], env_kwargs=frames)
        envs, policy = VecFrameStack(games, 4), "CnnPolicy"
    else:
        envs = make_vec_env(job["env"], n_envs=job["envs"], seed=job["seed"])
        policy = "MlpLstmPolicy" if job["class"] == "RecurrentPPO" else "MlpPolicy"
    return algorithm(policy, envs, seed=job["seed"], device="cpu", **job["settings"])


def main():
    job = json.loads(sys.argv[1])
    model = build(job)
    if job.get("warm_up"):
        # Compilation and first allocations stay out of the peer's rate, as they do in ours.
        model.learn(job["warm_up"])
    first_step, start = model.num_timesteps, time.perf_counter()
    model.learn(job["steps"], reset_num_timesteps=False)
    rate = (model.num_timesteps - first_step) / (time.perf_counter() - start)
    eval_mean = None
    if episodes := job.get("eval_episodes"):
        eval_mean = score(
            lambda o, _: model.predict(o, deterministic=True)[0], job["env"], episodes
        )
    print(json.dumps({"steps_per_second": rate, "eval_mean": eval_mean}))


if __name__ == "__main__":
    main()
