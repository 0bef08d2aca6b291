"""`--wrapper`: loading the user's wrappers, routing their arguments, and applying them."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import gymnasium as gym

from hotlap.core import terminal, usercode
from hotlap.core.errors import FAILURES, UsageError, described, suggest
from hotlap.envs.arguments import own_containers, typed
from hotlap.envs.check import notices
from hotlap.envs.kinds import HOW_TO_WRAP, kind_of, layers

WrapperLike = str | Callable[..., Any] | Sequence[str | Callable[..., Any]]

GYMNASIUM = "gymnasium.wrappers"


@dataclasses.dataclass(frozen=True)
class Wrappers:
    """The wrappers, innermost first. Those that a stored run names have no `code` until trusted.

    After `routed`, the keys of `args` are NAME.KEY.
    """

    names: tuple[str, ...] = ()
    args: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    code: tuple[Any, ...] = dataclasses.field(default=(), compare=False)

    @classmethod
    def of(cls, given: WrapperLike) -> Self:
        listed = [given] if isinstance(given, str) or not isinstance(given, Sequence) else given
        code = [each.strip() if isinstance(each, str) else each for each in listed]
        code = [] if [str(each).lower() for each in code] == ["none"] else code
        for each in code:
            if not callable(found := _loaded(each)):
                raise UsageError(
                    f"The wrapper {each} is a {type(found).__name__}. Give a class or a function "
                    "that takes an environment."
                )
        names = tuple(map(_name_of, code))
        pairs = zip(names, code, strict=True)
        return cls(names, {}, tuple(name if isinstance(x, str) else x for name, x in pairs))

    @property
    def labels(self) -> list[str]:
        return [name.rpartition(":")[2].rpartition(".")[2].strip("<>") for name in self.names]

    def loaded(self) -> Self:
        """With the code itself, for a machine that lacks the user's file."""
        return dataclasses.replace(self, code=tuple(map(_loaded, self.code)))

    def routed(self, args: Mapping[str, Any], may_drop: bool = False) -> dict[str, Any]:
        """The arguments as NAME.KEY. A plain KEY goes to the wrapper that has such a parameter."""
        routed, labels = dict[str, Any](), self.labels
        for key, value in self._flat(args):
            name, receivers = key.rpartition(".")[2], self._receivers(key)
            if len(keys := {f"{labels[i]}.{name}": x for i, x in receivers.items()}) > 1:
                raise UsageError(f"Several wrappers take {key}. Write {' or '.join(keys)}.")
            if not (keys or may_drop):
                known = [f"{x}.{k}" for i, x in enumerate(labels) for k in self._parameters(i)]
                hint = suggest(key, known) if known else "Add --wrapper, or leave it out."
                raise UsageError(f"No wrapper has an argument {key!r}. {hint}")
            if not keys:
                terminal.say(f"No wrapper takes {key}: left out.")
            routed |= {whole: typed(value, parameter) for whole, parameter in keys.items()}
        return routed

    def around(self, env: Any, name: str) -> Any:
        kind, inner = kind_of(env), len(layers(env))
        for index, (label, code) in enumerate(zip(self.labels, self.code, strict=True)):
            own = {
                k.rpartition(".")[2]: x for k, x in self.args.items() if index in self._receivers(k)
            }
            try:
                env = _loaded(code)(env, **own_containers(own))
            except FAILURES as error:
                raise UsageError(
                    f"{label} could not wrap {name}. {HOW_TO_WRAP[kind]} {described(error)}"
                ) from error
            if isinstance(env, type) or kind_of(env) != kind:
                raise UsageError(
                    f"The wrapper {label} gave a {type(env).__name__}. It has to return an "
                    "environment of the kind that it is given."
                )
        for notice in notices.running_statistics(layers(env)[:-inner]):
            raise UsageError(" ".join(notice))
        return env

    def _flat(self, args: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        for key, value in args.items():
            if key in self.labels and isinstance(value, Mapping):
                yield from ((f"{key}.{name}", own) for name, own in value.items())
            else:
                yield str(key), value

    def _receivers(self, key: str) -> dict[int, inspect.Parameter]:
        """The wrappers, by index, with a parameter `key`, or else those that take any keyword."""
        label, _, name = key.rpartition(".")
        among = {i: self._parameters(i) for i, own in enumerate(self.labels) if label in ("", own)}
        named = {i: own[name] for i, own in among.items() if name in own}
        return named or {
            i: x for i, own in among.items() for x in own.values() if x.kind is x.VAR_KEYWORD
        }

    def _parameters(self, index: int) -> dict[str, inspect.Parameter]:
        """A wrapper's parameters after the first, which is the environment."""
        with contextlib.suppress(TypeError, ValueError):
            return dict(list(inspect.signature(_loaded(self.code[index])).parameters.items())[1:])
        return {}


def _loaded(code: Any) -> Any:
    return usercode.load(code) if isinstance(code, str) else code


def _name_of(code: Any) -> str:
    """The name to record. It has a "<" if it cannot be imported, as for a partial or a method."""
    place, target = usercode.split(name := usercode.name_of(code))
    if vars(gym.wrappers).get(target) is _loaded(code):
        return f"{GYMNASIUM}:{target}"
    with contextlib.suppress(UsageError):
        if "<" in target or usercode.load(name) == _loaded(code):
            return name
    return f"{place}:<{target}>"
