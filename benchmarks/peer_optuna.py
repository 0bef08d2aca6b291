"""A search over SB3's PPO with Optuna, inside the peers' own virtual environment.

The job is one JSON argument. It follows `hotlap tune`: the same ranges, sizes, sampler and stops.
"""

import json
import multiprocessing
import sys

import numpy as np
import optuna
import torch
from optuna.storages import JournalStorage, journal
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.utils import LinearSchedule

RUNGS = 0.2, 0.4, 0.7


def suggest(trial, name, text):
    kind, _, items = text.rstrip(")").partition("(")
    values = json.loads(f"[{items}]")
    if kind == "choice":
        return values[trial.suggest_int(name, 0, len(values) - 1)]
    return trial.suggest_float(name, *values, log=kind == "log")


def objective(trial, job):
    settings = {name: suggest(trial, name, text) for name, text in job["ranges"].items()}
    rate, envs = settings.pop("learning_rate"), make_vec_env(job["env"], 8, seed=trial.number)
    settings |= {"learning_rate": LinearSchedule(rate, rate / 10, 1), "batch_size": 128}
    model, passed = PPO("MlpPolicy", envs, seed=trial.number, device="cpu", **settings), []

    def goes_on(*_):
        if len(passed) < len(RUNGS) and model.num_timesteps >= RUNGS[len(passed)] * job["steps"]:
            passed.append(np.mean([episode["r"] for episode in model.ep_info_buffer]))
            trial.report(passed[-1], len(passed))
            if trial.should_prune():
                print(f"Trial {trial.number}: stopped early", file=sys.stderr, flush=True)
                raise optuna.TrialPruned
        return True

    model.learn(job["steps"], callback=goes_on)
    score = evaluate_policy(model, make_vec_env(job["env"], 10, seed=10**6), 10)[0]
    print(f"Trial {trial.number}: {score}", file=sys.stderr, flush=True)
    return score


def open_study(job, seed=0):
    return optuna.create_study(
        storage=JournalStorage(journal.JournalFileBackend(job["file"])),
        study_name="peer",
        direction="maximize",
        sampler=optuna.samplers.TPESampler(seed=seed, multivariate=True, constant_liar=True),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=5),
        load_if_exists=True,
    )


def work(job, number, tickets):
    torch.set_num_threads(1)
    study = open_study(job, number)
    while tickets.acquire(block=False):
        study.optimize(lambda trial: objective(trial, job), n_trials=1)


def main():
    job, context = json.loads(sys.argv[1]), multiprocessing.get_context("fork")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    open_study(job)
    tickets = context.Semaphore(job["trials"])
    workers = [context.Process(target=work, args=(job, n, tickets)) for n in range(job["jobs"])]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()


if __name__ == "__main__":
    main()
