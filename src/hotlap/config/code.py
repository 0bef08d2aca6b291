"""Algorithms and networks: as the user gives them, and as a file records them."""

import re
from collections.abc import Iterable, Iterator

from hotlap.algos.a3c import A3C
from hotlap.algos.algorithm import Algorithm
from hotlap.algos.dqn import DQN
from hotlap.algos.iql import IQL
from hotlap.algos.ppo import PPO
from hotlap.algos.pqn import PQN
from hotlap.algos.sac import SAC
from hotlap.algos.td3 import TD3
from hotlap.compute.settings import BUILT_IN
from hotlap.config import sb3_names
from hotlap.core import usercode
from hotlap.core.errors import UsageError, suggest
from hotlap.core.settings import declared
from hotlap.nets.encoders import Network
from hotlap.runs.config import Config
from hotlap.spaces.spec import Spec

AlgoLike = str | type[Algorithm] | Algorithm
NetworkLike = str | Network

FROM_SCRATCH: dict[str, type[Algorithm]] = {cls.name: cls for cls in (PPO, A3C, DQN, PQN, TD3, SAC)}
"""The algorithms that need only an environment, and no dataset."""
ALGORITHMS = FROM_SCRATCH | {IQL.name: IQL}
BUILT_IN.update(ALGORITHMS.values())


def algorithm_class(given: AlgoLike | None, recorded: str | None = None) -> type[Algorithm]:
    """The class that the user gave, else the built-in one that a file names, else PPO."""
    if given is None and recorded and ":" in recorded:
        raise _name_again("algorithm", "algo", recorded)
    algo = given or recorded or PPO
    if isinstance(algo, str) and ":" not in algo:
        if algo.lower() not in ALGORITHMS:
            choices = f"Choose from: {', '.join(ALGORITHMS)}, or give FILE.py:Class."
            hint = sb3_names.ALGORITHMS.get(re.sub("[-_ ]", "", algo.lower()))
            hint = hint or suggest(algo, ALGORITHMS, choices)
            raise UsageError(f"There is no algorithm {algo!r}. {hint}")
        return ALGORITHMS[algo.lower()]
    found = usercode.load(algo) if isinstance(algo, str) else algo
    cls = found if isinstance(found, type) else type(found)
    if not issubclass(cls, Algorithm):
        raise UsageError(f"{algo!r} is not an algorithm. Subclass hotlap.PPO or another one.")
    return cls


def recorded_class(given: AlgoLike | None, config: Config) -> type[Algorithm]:
    """The algorithm class of an existing run. `given` supplies the code, and changes no setting."""
    cls = algorithm_class(given, config.algo)
    if config.algo in ALGORITHMS and not issubclass(cls, ALGORITHMS[config.algo]):
        raise UsageError(f"The run was trained with {config.algo}, not {cls.__name__}.")
    if isinstance(given, Algorithm):
        for name in sorted(given.changed()):
            if declared(cls)[name].read(config.settings_for(cls).get(name)) != getattr(given, name):
                raise UsageError(
                    f"The run's {name} differs from that of the algorithm given. "
                    "Give the class alone, and change settings with set=."
                )
    return cls


def fitting(spec: Spec, names: Iterable[str] = FROM_SCRATCH) -> Iterator[str]:
    """The algorithms among `names` that can train on these spaces."""
    for name in names:
        try:
            ALGORITHMS[name]().fit(spec, 8, frozenset())
        except UsageError:
            continue
        yield name


def algorithm_name(cls: type[Algorithm]) -> str:
    return cls.name if cls in ALGORITHMS.values() else usercode.name_of(cls)


def network_of(given: NetworkLike | None, recorded: str | None = None) -> Network | None:
    if given is None and recorded:
        raise _name_again("network", "network", recorded)
    return usercode.load(given) if isinstance(given, str) else given


def _name_again(what: str, flag: str, recorded: str) -> UsageError:
    return UsageError(
        f"This needs your own {what}, {recorded}, and a file alone cannot have code run. "
        f"Name it again with --{flag} FILE.py:Class ({flag}= in Python)."
    )
