"""Probe environments with known answers, for people who add an algorithm or a runner.

for probe in hotlap.testing.PROBES:
    hotlap.testing.check(MyAlgorithm(), probe)
"""

from hotlap.testing.checking import check
from hotlap.testing.probes import (
    PROBES,
    ActionAndObservationReward,
    ActionReward,
    ConstantReward,
    Discounting,
    ObservationReward,
    Probe,
    TimeLimit,
)

__all__ = [
    "PROBES",
    "ActionAndObservationReward",
    "ActionReward",
    "ConstantReward",
    "Discounting",
    "ObservationReward",
    "Probe",
    "TimeLimit",
    "check",
]
