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
    peers: tuple[str, ...] = ("SB3", "SB3, 1 thread", "SBX")
    on_our_backend: tuple[str, ...] = ()
    """Peers that get a ratio of their own, which leaves out what the environment gains."""
    peer_class: str | None = None
    whole_command: bool = False
    variant: dict | None = None
    """Settings whose effect is measured against Hotlap without them, in place of the peers."""
    waits: bool = False
    """Whether the environment takes a `pause`, to be set to the time of a step without one."""


_PPO = {"learning_rate": 3e-4, "gamma": 0.99, "gae_lambda": 0.95, "clip_range": 0.2}
PLAIN_EXPLORATION = {"sparse_noise_repeat": "none", "ent_coef": 0}
# Hotlap keeps its normalisation on, which is work that the peers are spared.
_OUR_NETWORK = {"hidden": [64, 64], "activation_fn": "tanh", "shared": False}
_OUR_PPO = _OUR_NETWORK | PLAIN_EXPLORATION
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
    target=8,
)

_REPLAY = {"learning_rate": 3e-4, "learning_starts": 1024, "buffer_size": 1_000_000}

_W10 = Workload(
    "A3C CartPole on the sync runner, against A2C: 8 envs x 5 steps, 64x64",
    "CartPole-v1",
    "a3c",
    envs=8,
    settings={"n_steps": 5, "learning_rate": 7e-4, "gae_lambda": 1.0, "ent_coef": 0.01},
    ours=_OUR_NETWORK | {"runner": "sync"},
    theirs=_THEIR_PPO,
    steps=320_000,
    peer_steps=24_000,
    warm_up=400,
    target=9,
    peers=("SB3", "SB3, 1 thread"),
    peer_class="A2C",
)

_W4 = Workload(
    "TD3 HalfCheetah: one layer of 300, batch 100, 32 updates every 32 steps",
    "HalfCheetah-v5",
    "td3",
    envs=1,
    settings=_REPLAY | {"batch_size": 100, "train_freq": 32, "gradient_steps": 32},
    ours={"hidden": [300]},
    theirs={"policy_kwargs": {"net_arch": [300]}},
    steps=19_200,
    peer_steps=1600,
    warm_up=1152,
    target=3.5,
)

_W3 = Workload(
    "DQN CartPole: 1 env, 64x64, batch 64, an update every 4 steps",
    "CartPole-v1",
    "dqn",
    envs=1,
    settings=_REPLAY | {"batch_size": 64, "train_freq": 4, "target_update_interval": 500},
    ours={"hidden": [64, 64], "double": False, "n_steps": 1, "epsilon": 0.05},
    theirs={"policy_kwargs": {"net_arch": [64, 64]}, "exploration_initial_eps": 0.05},
    steps=80_000,
    peer_steps=5000,
    warm_up=1200,
    target=10,
)


def _full_replay(size):
    return {"buffer_size": size, "learning_starts": size, "checkpoint_every": 0}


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
        steps=102_400,
        peer_steps=102_400,
        warm_up=2048,
        target=1.05,
        peers=("RLtools",),
    ),
    "W3": _W3,
    "W3-large": _W3._replace(
        about="W3 with a full prioritized replay of a million transitions, against one of 100,000",
        ours=_W3.ours | _full_replay(100_000) | {"replay": "per", "log_every": 10_000},
        steps=130_000,
        target=1 / 1.2,
        variant=_full_replay(1_000_000) | {"steps": 1_030_000},
    ),
    "W4": _W4,
    "W4-per": _W4._replace(
        about="W4 with prioritized replay, against Hotlap's own uniform replay",
        steps=11_200,
        target=1 / 1.15,
        variant={"replay": "per"},
    ),
    "W5": _W4._replace(
        about="TD3 HalfCheetah: 256x256, batch 256, an update a step",
        settings=_REPLAY | {"batch_size": 256, "train_freq": 1, "gradient_steps": 1},
        ours={"hidden": [256, 256]},
        theirs={"policy_kwargs": {"net_arch": [256, 256]}},
        steps=2200,
        peer_steps=500,
        target=2,
        peers=(*_W4.peers, "RLtools"),
    ),
    "W6": _W1._replace(
        about="W1 with an LSTM of 64 and a head of 64, each for actor and critic",
        ours=_OUR_PPO | {"recurrent": "lstm", "recurrent_size": 64, "hidden": [64]},
        theirs={"policy_kwargs": {"net_arch": [64], "lstm_hidden_size": 64}},
        steps=20_480,
        peer_steps=2048,
        warm_up=256,
        target=25,
        peers=("sb3-contrib", "sb3-contrib, 1 thread"),
        peer_class="RecurrentPPO",
    ),
    "W7": Workload(
        "PPO Pong: 8 envs x 128 steps, batch 256, 4 epochs, Nature CNN",
        "ALE/Pong-v5",
        "ppo",
        envs=8,
        settings=_PPO | {"n_steps": 128, "batch_size": 256, "n_epochs": 4},
        ours=PLAIN_EXPLORATION,
        theirs={},
        steps=4096,
        peer_steps=2048,
        warm_up=1024,
        target=2.1,
        peers=("SB3",),
        on_our_backend=("SB3 on envpool",),
    ),
    "W8": Workload(
        "DQN Pong: not double, batch 32, an update every 4 steps, Nature CNN",
        "ALE/Pong-v5",
        "dqn",
        envs=1,
        settings=_REPLAY | {"batch_size": 32, "train_freq": 4, "buffer_size": 10_000},
        ours={"hidden": [], "double": False, "n_steps": 1, "epsilon": 0.05},
        theirs={"exploration_initial_eps": 0.05},
        steps=2224,
        peer_steps=800,
        warm_up=1064,
        target=2.2,
        peers=("SB3",),
        on_our_backend=("SB3 on envpool",),
    ),
    "W9": _W1._replace(
        about="W1 as a whole command, 100,000 steps, with no compilation cache",
        steps=100_000,
        peer_steps=100_000,
        warm_up=0,
        target=5,
        whole_command=True,
    ),
    "W10": _W10,
    "W11": _W4._replace(
        about="TD3 Pendulum: 64x64, batch 100, an update a step",
        env="Pendulum-v1",
        settings=_REPLAY | {"batch_size": 100, "train_freq": 1, "gradient_steps": 1},
        ours={"hidden": [64, 64]},
        theirs={"policy_kwargs": {"net_arch": [64, 64]}},
        steps=31_024,
        peer_steps=30_000,
        target=1.2,
        peers=("RLtools",),
    ),
    "hogwild": _W10._replace(
        about="W10 on two hogwild workers, against one; each has 8 envs",
        ours=_OUR_NETWORK | {"runner": "hogwild", "workers": 1},
        steps=480_000,
        target=1.5,
        variant={"workers": 2, "envs": 16},
    ),
    "asl": _W4._replace(
        about="The asl runner against sync, where a step waits as long as its updates take",
        env="tasks:WaitingPendulum",
        settings={"learning_starts": 100, "batch_size": 256, "gradient_steps": 4, "threads": 1},
        ours={"hidden": [128, 128]},
        steps=700,
        target=1.7,
        variant={"runner": "asl"},
        waits=True,
    ),
    "lag": _W1._replace(
        about="PPO with policy_lag=1 against 0, where a rollout waits as long as its update takes",
        env="tasks:WaitingPendulum",
        envs=1,
        settings={"n_steps": 256, "batch_size": 256, "n_epochs": 160, "threads": 1},
        ours={"hidden": [256, 256]} | PLAIN_EXPLORATION,
        steps=7680,
        target=1.7,
        variant={"policy_lag": 1},
        waits=True,
    ),
}
