"""A variant of PPO in one file: a KL penalty in place of clipping.

python examples/own_algorithm.py    # the probes
hotlap train CartPole-v1 --algo examples/own_algorithm.py:Penalised --seeds 5 --out runs/penalised
hotlap train CartPole-v1 --algo ppo --seeds 5 --out runs/clipped
hotlap eval runs/penalised/seed-0 --algo examples/own_algorithm.py:Penalised
hotlap plot runs/penalised runs/clipped
"""

import dataclasses

import jax.numpy as jnp

import hotlap


@dataclasses.dataclass(frozen=True, kw_only=True)
class Penalised(hotlap.PPO):
    beta: float = 1.0
    """A new field is a setting: --set beta=3."""

    def policy_loss(self, log_prob, batch, rates):
        _, metrics = super().policy_loss(log_prob, batch, rates)
        ratio = jnp.exp(jnp.where(batch.valid, log_prob - batch.log_prob, 0))
        return self.beta * metrics["approx_kl"] - ratio * batch.advantage, metrics


if __name__ == "__main__":
    for probe in hotlap.testing.PROBES:
        hotlap.testing.check(Penalised, probe)
        print(f"{probe.__name__} passed")
