"""Choosing the back end for a source."""

import contextlib
import dataclasses

from hotlap.core import terminal, usercode
from hotlap.core.errors import UsageError
from hotlap.envs import copies
from hotlap.envs.base import Envs, Options
from hotlap.envs.copies import CannotBuild, CannotBuildAnother, SameObject
from hotlap.envs.kinds import kind_of
from hotlap.envs.source import Source
from hotlap.envs.workers import NO_WORKERS, NotGymnasium, WorkerEnvs
from hotlap.spaces.spec import Spec

_BACKENDS = {
    "gymnasium": "hotlap.envs.local:LocalEnvs",
    "vector": "hotlap.envs.vector:VectorEnvs",
    "jax": "hotlap.jaxenvs.turns:open_in_jax",
    "pettingzoo": "hotlap.multiagent.envs:MultiAgentEnvs",
}
"""They are imported only by a process that uses them, since one of them imports JAX."""


def stacking(source: Source, options: Options) -> Source:
    """The source, with the `frame_stack` of these options."""
    return dataclasses.replace(source, frame_stack=options.reading.frame_stack, mask=options.mask)


def open_envs(source: Source, size: int, options: Options, workers: int = 0) -> Envs:
    """Build `size` environments, here or in workers. A vector environment has its own size."""
    envs = _opened(stacking(source, options), size, options, workers)
    if source.wrappers and source.wrappers.names:
        envs.facts = {"wrappers": ", ".join(source.wrappers.labels), **envs.facts}
    return envs


def _opened(source: Source, size: int, options: Options, workers: int) -> Envs:
    kind: str = "vector" if source.is_instance else source.backend
    source.require_wrappable(kind)
    if workers and kind in NO_WORKERS:
        raise UsageError(NO_WORKERS[kind])
    if kind == "envpool":
        return usercode.load(source.maker.backend)(source, size, options)
    if kind == "jax":
        return usercode.load(_BACKENDS[kind])(source, size, options)
    try:
        if workers:
            return WorkerEnvs(source, size, workers, options)
        first = source.build()
        return usercode.load(_BACKENDS[kind_of(first)])(source, size, options, first)
    except NotGymnasium as found:
        return usercode.load(_BACKENDS[str(found)])(source, size, options, workers=workers)
    except CannotBuildAnother as error:
        terminal.say(f"{error}\nIt may allow one instance in a process, so each gets a worker.")
    return WorkerEnvs(source, size, size, options)


def spaces_of(source: Source, options: Options) -> Spec:
    """The spec of a temporary copy. If the factory has only one object, that stays open."""
    with contextlib.ExitStack() as stack:
        envs = stack.enter_context(open_envs(source, 1, options))
        envs.with_room(lambda: envs.reset(list(range(envs.size))))
        if isinstance(source.maker, type) or not callable(source.maker) or envs.backend == "jax":
            return envs.spec
        try:
            copies.close(source, copies.build(source, source.build, 1))
        except SameObject:
            stack.pop_all()
            copies.release(envs)
        except CannotBuild:
            pass
        return envs.spec
