"""Probe environments with known answers, for people who add an algorithm or a runner.

for probe in hotlap.testing.PROBES:
    hotlap.testing.check(MyAlgorithm(), probe)
"""

import tempfile
from typing import Any

import numpy as np

import hotlap
from hotlap.testing.probes import *  # noqa: F403
from hotlap.testing.probes import GAMMA, Probe


def check(
    algo: Any,
    probe: type[Probe],
    *,
    continuous: bool = False,
    steps: int = 30_000,
    tolerance: float = 0.05,
    **options: Any,
) -> None:
    """Raise AssertionError unless `algo` learns the probe's values and best actions.

    `tolerance` is a fraction of the true value. `options` go to `hotlap.train`: the runner, the
    seed, any setting. The discount is always 0.9.
    """
    with tempfile.TemporaryDirectory() as folder:
        hotlap.train(
            probe,
            algo,
            env_args={"continuous": continuous},
            steps=steps,
            gamma=GAMMA,
            eval_episodes=0,
            checkpoint_every=0,
            out=folder,
            quiet=True,
            **options,
        )
        code = algo if isinstance(algo, str | type) else type(algo)
        policy = hotlap.load(folder, algo=code, network=options.get("network"))

    faults = []
    for seen, expected in probe.values.items():
        value = policy.value(np.array([seen], np.float32))
        if not abs(value - expected) <= tolerance * abs(expected):
            faults.append(f"the value of {seen:g} is {value:.3f}, not {expected:.3f}")
    for seen, best in probe.best_sides.items():
        policy.reset()
        side = probe(continuous).side(policy.act(np.array([seen], np.float32)))
        if not side * best >= 0.9:
            faults.append(f"the action for {seen:g} is on side {side:.2f}, not {best}")
    if faults:
        raise AssertionError(f"{probe.__name__}: {'; '.join(faults)}. {probe.__doc__}")
