"""What a subclass of `OnPolicy` or `OffPolicy` is written with."""

from hotlap.algos.algorithm import Algorithm, Gradients, Metrics, Rates, State
from hotlap.algos.on_policy import OnPolicy
from hotlap.envs.base import Rollout

__all__ = ["Algorithm", "Gradients", "Metrics", "OnPolicy", "Rates", "Rollout", "State"]
