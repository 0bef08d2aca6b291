"""Hotlap: from a Gymnasium environment to a trained policy.

The names here, and those of `hotlap.testing`, are the public interface. They are imported on
first use, so that a worker process or `hotlap --help` never waits for JAX.
"""

from hotlap import _startup  # noqa: F401  # isort: skip

import importlib
from typing import TYPE_CHECKING, Any

from hotlap import games as _games  # noqa: F401  (registers the built-in environments)
from hotlap.core import seeds as _seeds
from hotlap.core.errors import HotlapError as HotlapError
from hotlap.core.errors import Interrupted as Interrupted
from hotlap.core.errors import RunError as RunError
from hotlap.core.errors import UsageError as UsageError
from hotlap.core.settings import setting as setting
from hotlap.core.values import Rate as Rate

if TYPE_CHECKING:
    from hotlap.algos.a3c import A3C as A3C
    from hotlap.algos.dqn import DQN as DQN
    from hotlap.algos.iql import IQL as IQL
    from hotlap.algos.off_policy import OffPolicy as OffPolicy
    from hotlap.algos.on_policy import OnPolicy as OnPolicy
    from hotlap.algos.ppo import PPO as PPO
    from hotlap.algos.pqn import PQN as PQN
    from hotlap.algos.records import Gradients as Gradients
    from hotlap.algos.records import Replay as Replay
    from hotlap.algos.records import Rollouts as Rollouts
    from hotlap.algos.records import State as State
    from hotlap.algos.records import Updated as Updated
    from hotlap.algos.sac import SAC as SAC
    from hotlap.algos.td3 import TD3 as TD3
    from hotlap.api.agent import Agent as Agent
    from hotlap.api.check import check as check
    from hotlap.api.evaluate import evaluate as evaluate
    from hotlap.api.export import export as export
    from hotlap.api.load import load as load
    from hotlap.api.play import play as play
    from hotlap.api.plot import plot as plot
    from hotlap.api.resume import resume as resume
    from hotlap.api.train import train as train
    from hotlap.api.tune import tune as tune
    from hotlap.launch.session import Run as Run
    from hotlap.monitor.events import Event as Event
    from hotlap.nets.noise import library_of as library_of
    from hotlap.policy.comparison import Comparison as Comparison
    from hotlap.policy.policy import Policy as Policy
    from hotlap.policy.scores import Scores as Scores
    from hotlap.tuning.report import Tuning as Tuning

__version__ = "0.1.0"

_HOMES = {
    **{name: f"algos.{name.lower()}" for name in ("A3C", "DQN", "IQL", "PPO", "PQN", "SAC", "TD3")},
    **{name: f"api.{name}" for name in ("check", "evaluate", "export", "load", "play", "plot")},
    **{"resume": "api.resume", "train": "api.train", "Agent": "api.agent", "Run": "launch.session"},
    **{"OffPolicy": "algos.off_policy", "OnPolicy": "algos.on_policy", "Event": "monitor.events"},
    **dict.fromkeys(("Gradients", "Replay", "Rollouts", "State", "Updated"), "algos.records"),
    **{"Policy": "policy.policy", "Scores": "policy.scores", "library_of": "nets.noise"},
    **{"tune": "api.tune", "Tuning": "tuning.report", "Comparison": "policy.comparison"},
}

if not TYPE_CHECKING:
    __all__ = [*_HOMES, "HotlapError", "Interrupted", "Rate", "RunError", "UsageError", "setting"]


def __getattr__(name: str) -> Any:
    if name == "testing":
        return importlib.import_module("hotlap.testing")
    if name not in _HOMES:
        raise AttributeError(f"module 'hotlap' has no attribute {name!r}")
    state = _seeds.save_global_generators()  # Some libraries draw from them as they are imported.
    globals()[name] = getattr(importlib.import_module(f"hotlap.{_HOMES[name]}"), name)
    _seeds.restore_global_generators(state)
    return globals()[name]


def __dir__() -> list[str]:
    return [*globals()["__all__"], "__version__", "testing"]
