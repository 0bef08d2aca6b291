"""The workloads: the same network, batch size, cadence and gradient steps for every library."""

from typing import NamedTuple


class Workload(NamedTuple):
    """`settings` have the same names everywhere. `ours` and `theirs` make the rest equal."""

    about: str
    env: str
    algo: str
    envs: int
    settings: dict
    ours: dict
    theirs: dict
    steps: int
    peer_steps: int
    warm_up: int
    target: float
    whole_command: bool = False


_PPO = {"learning_rate": 3e-4, "gamma": 0.99, "gae_lambda": 0.95, "clip_range": 0.2}
# Hotlap keeps its normalisation on, which is work that the peers are spared.
_OUR_PPO = {"hidden": [64, 64], "activation_fn": "tanh", "shared": False}
_THEIR_PPO = {"policy_kwargs": {"net_arch": [64, 64]}}

_W1 = Workload(
    "PPO CartPole: 8 envs x 32 steps, batch 256, 20 epochs, 64x64",
    "CartPole-v1",
    "ppo",
    envs=8,
    settings=_PPO | {"n_steps": 32, "batch_size": 256, "n_epochs": 20},
    ours=_OUR_PPO,
    theirs=_THEIR_PPO,
    steps=102_400,
    peer_steps=20_480,
    warm_up=1024,
    target=4,
)

WORKLOADS = {
    "W1": _W1,
    "W2": Workload(
        "PPO HalfCheetah: 1 env x 2,048 steps, batch 64, 10 epochs, 64x64",
        "HalfCheetah-v5",
        "ppo",
        envs=1,
        settings=_PPO | {"n_steps": 2048, "batch_size": 64, "n_epochs": 10},
        ours=_OUR_PPO,
        theirs=_THEIR_PPO,
        steps=40_960,
        peer_steps=6144,
        warm_up=2048,
        target=5,
    ),
    "W9": _W1._replace(
        about="W1 as a whole command, 100,000 steps, with no compilation cache",
        steps=100_000,
        peer_steps=100_000,
        warm_up=0,
        target=3,
        whole_command=True,
    ),
}
