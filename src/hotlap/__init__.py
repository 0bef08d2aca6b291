"""Hotlap: from a Gymnasium environment to a trained policy.

The names here, and those of `hotlap.testing`, are the public interface. They are imported on
first use, so that a worker process or `hotlap --help` never waits for JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

from hotlap import games as _games  # noqa: F401  (registers the built-in environments)
from hotlap.core import garbage as _garbage
from hotlap.core.errors import HotlapError, Interrupted, RunError, UsageError

if TYPE_CHECKING:
    from hotlap.agents.policy import Policy
    from hotlap.agents.scores import Scores
    from hotlap.algos.a3c import A3C
    from hotlap.algos.dqn import DQN
    from hotlap.algos.ppo import PPO
    from hotlap.algos.sac import SAC
    from hotlap.algos.td3 import TD3
    from hotlap.api.agent import Agent
    from hotlap.api.checking import check
    from hotlap.api.evaluating import evaluate
    from hotlap.api.exporting import export
    from hotlap.api.loading import load
    from hotlap.api.playing import play
    from hotlap.api.plotting import plot
    from hotlap.api.resuming import resume
    from hotlap.api.session import Run
    from hotlap.api.training import train
    from hotlap.runners.events import Event

__version__ = "0.1.0"

__all__ = [
    "A3C",
    "DQN",
    "PPO",
    "SAC",
    "TD3",
    "Agent",
    "Event",
    "HotlapError",
    "Interrupted",
    "Policy",
    "Run",
    "RunError",
    "Scores",
    "UsageError",
    "check",
    "evaluate",
    "export",
    "load",
    "play",
    "plot",
    "resume",
    "train",
]

_HOMES = {
    "A3C": "algos.a3c",
    "DQN": "algos.dqn",
    "PPO": "algos.ppo",
    "SAC": "algos.sac",
    "TD3": "algos.td3",
    "Agent": "api.agent",
    "Event": "runners.events",
    "Policy": "agents.policy",
    "Run": "api.session",
    "Scores": "agents.scores",
    "check": "api.checking",
    "evaluate": "api.evaluating",
    "export": "api.exporting",
    "load": "api.loading",
    "play": "api.playing",
    "plot": "api.plotting",
    "resume": "api.resuming",
    "train": "api.training",
}


def __getattr__(name: str) -> Any:
    if name == "testing":
        return importlib.import_module("hotlap.testing")
    if name not in _HOMES:
        raise AttributeError(f"module 'hotlap' has no attribute {name!r}")
    globals()[name] = getattr(_garbage.import_module(f"hotlap.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__", "testing"]
