"""What Hotlap learns: the last checkpoint's mean return on fresh episodes, for every seed.

python benchmarks/learning.py defaults    # no preset, beside Stable-Baselines3's defaults
python benchmarks/learning.py presets
"""

import argparse
import hashlib
import json
import statistics

import harness
from scoring import score

import hotlap
from hotlap import presets

DEFAULTS_STEPS = {
    "CartPole-v1": 100_000,
    "Acrobot-v1": 100_000,
    "Pendulum-v1": 200_000,
    "LunarLander-v3": 200_000,
    "HalfCheetah-v5": 200_000,
}
MUJOCO = ("HalfCheetah", "Hopper", "InvertedPendulum")


def episodes_for(env):
    return 20 if env.startswith(MUJOCO) else 100


def hotlap_score(env, seed, *flags):
    with harness.train_hotlap(env, {"seed": seed, "eval_episodes": 0}, *flags) as result:
        policy = hotlap.load(result["out"], "last")
    return score(
        lambda seen, info: policy.act(seen, info.get("action_mask")), env, episodes_for(env)
    )


def peer_score(env, seed, steps):
    """It takes minutes and depends only on the job, so it is kept with the peers."""
    job = {"algo": "ppo", "env": env, "envs": 1, "seed": seed, "steps": steps, "settings": {}}
    job["eval_episodes"] = episodes_for(env)
    harness.peers_python()
    digest = hashlib.sha256(json.dumps(job, sort_keys=True).encode()).hexdigest()[:16]
    kept = harness.PEERS_FOLDER / f"score-{digest}.json"
    if not kept.exists():
        kept.write_text(json.dumps(harness.run_peer("SB3, 1 thread", job)))
    return json.loads(kept.read_text())["eval_mean"]


def show(label, scores):
    each = ", ".join(f"{value:,.1f}" for value in scores)
    print(f"  {label:<10}mean {statistics.mean(scores):>9,.1f}   seeds: {each}", flush=True)


def defaults(seeds, wanted):
    for env, steps in DEFAULTS_STEPS.items():
        if wanted(env):
            print(f"{env}, PPO, {steps:,} steps")
            flags = "--preset=none", f"--steps={steps}"
            show("Hotlap", [hotlap_score(env, seed, *flags) for seed in seeds])
            show("SB3", [peer_score(env, seed, steps) for seed in seeds])


def tuned(seeds, wanted):
    for preset in presets.every():
        for algo, settings in preset.algorithms.items():
            if wanted(f"{preset.env} {algo}"):
                print(f"{preset.env}, {settings['steps']:,} steps")
                flags = f"--preset={preset.name}", f"--algo={algo}"
                show(algo, [hotlap_score(preset.env, seed, *flags) for seed in seeds])


def main():
    suites = {"defaults": defaults, "presets": tuned}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suite", choices=suites)
    parser.add_argument("--seeds", type=int, default=3, help="use seeds 0 to this less one")
    parser.add_argument("--only", default="", help="part of an environment's or algorithm's name")
    arguments = parser.parse_args()
    print(harness.describe_machine())
    only = arguments.only.casefold()
    suites[arguments.suite](range(arguments.seeds), lambda name: only in name.casefold())


if __name__ == "__main__":
    main()
