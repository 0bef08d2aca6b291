"""Frozen dataclasses whose fields are the settings, their limits and their help text."""

import dataclasses
import functools
import reprlib
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import Any, Literal, NamedTuple

from hotlap.core import limits, schedules, values
from hotlap.core.errors import UsageError, suggest

COUNT: dict[str, Any] = {"minimum": 1, "maximum": limits.COUNT}
FRACTION: dict[str, Any] = {"minimum": 0, "maximum": 1}
"""The usual limits, as arguments of `setting`."""
IMITATION: dict[str, Any] = FRACTION | {
    "help": "With `--imitate`, how closely to keep to the clone: 1 to 0 in a fifth of the run.",
    "tags": ["imitation"],
}

Predicate = Callable[[Any, Any], Any]
"""A condition on the settings and a context, such as the run's plan."""

Tag = Literal["inputs", "encoder", "imitation", "score", "upkeep"]
"""Groups of settings that are treated alike.

`--init-from` copies the `inputs` settings, which say how observations are read. A preset's
`encoder` settings are dropped if the user gives a network. `imitation` settings need `--imitate`.
Two evaluations are comparable if their `score` settings are equal. `upkeep` settings, such as
logging, do not distinguish one configuration from another.
"""


def setting(default: Any, help: str, **about: Any) -> Any:
    """Declare a setting. The keywords are the fields of `Declared`, such as `minimum`."""
    Declared("", None, default, help, **about)  # A misspelt keyword fails where it is written.
    about["fixed"] = about.get("fixed") or about.get("shapes_policy", False)
    return dataclasses.field(default=default, metadata={"help": help, **about})


def redefault(cls: Any, name: str, default: Any) -> Any:
    """A setting of a base class, with another default."""
    return dataclasses.field(default=default, metadata=cls.__dataclass_fields__[name].metadata)


class Declared(NamedTuple):
    """The declaration of one setting: its type, default, help and limits."""

    name: str
    kind: Any
    default: Any
    help: str = ""
    minimum: float | None = None
    maximum: float | None = None
    positive: bool = False
    """The value must be above zero, though a schedule may reach zero at its last step."""
    fixed: bool = False
    """It cannot change on resume. A policy keeps a game's fixed arguments in similar games."""
    fixed_if: Predicate | None = None
    """If given, it decides in place of `fixed`, from the old settings and the new plan."""
    shapes_policy: bool = False
    """It changes what the same weights compute, so neither resume nor `init_from` may change it."""
    unused: Mapping[str, Predicate] = types.MappingProxyType({})
    """When it has no effect, such as "with gamma=0". A value that the user chose is refused."""
    tags: Sequence[Tag] = ()

    @property
    def is_rate(self) -> bool:
        return values.Rate in (self.kind, *typing.get_args(self.kind))

    def read(self, given: Any) -> Any:
        """Convert `given` to this setting's type, and check its limits."""
        try:
            value = values.convert(given, self.kind)
            self._check_limits(value)
        except ValueError as wanted:
            is_choice = typing.get_origin(self.kind) is Literal
            hint = suggest(str(given), typing.get_args(self.kind), " ") if is_choice else ""
            message = f"{self.name} must be {wanted}, but it is {reprlib.repr(given)}. {hint}"
            raise UsageError(message.strip()) from None
        return value

    def _check_limits(self, value: Any) -> None:
        if self.maximum is not None and isinstance(value, tuple) and len(value) > limits.LAYERS:
            raise ValueError(f"a list of at most {limits.LAYERS}")
        for number, may_be_zero in self._numbers(value):
            if self.positive and (number < 0 or (number == 0 and not may_be_zero)):
                raise ValueError("above 0")
            if self.minimum is not None and number < self.minimum:
                raise ValueError(f"at least {self.minimum}")
            if self.maximum is not None and number > self.maximum:
                raise ValueError(f"at most {self.maximum:,}")

    def _numbers(self, value: Any) -> Iterator[tuple[float, bool]]:
        if self.is_rate and value is not None:
            schedule = schedules.parse(value)
            yield schedule.start, schedule.end > 0
            yield schedule.end, schedule.lasts_its_span
        else:
            items = value if isinstance(value, tuple) else (value,)
            yield from ((item, False) for item in items if isinstance(item, int | float))


def counted(name: str, given: Any, most: int = limits.WIDTH) -> int:
    """Read an argument that is a count from 1 to `most`, as a setting would be read."""
    return Declared(name, int, None, minimum=1, maximum=most).read(given)


def declared(cls: type) -> dict[str, Declared]:
    """The settings of a class: every field that takes part in comparing two instances."""
    return _declared(cls)


@functools.lru_cache(64)
def _declared(cls: type) -> dict[str, Declared]:
    kinds = typing.get_type_hints(cls, include_extras=True)
    return {
        field.name: Declared(field.name, kinds[field.name], field.default, **field.metadata)
        for field in dataclasses.fields(cls)
        if field.compare
    }


def tagged(tag: Tag, *classes: type) -> set[str]:
    return {name for cls in classes for name, about in declared(cls).items() if tag in about.tags}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """Checks each field against its type and limits. Any field may be given as text."""

    def __post_init__(self) -> None:
        for name, about in declared(type(self)).items():
            object.__setattr__(self, name, about.read(getattr(self, name)))

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Those of a function's arguments that are settings, and were given."""
        return {k: v for k, v in arguments.items() if k in declared(cls) and v is not None}

    def as_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in declared(type(self))}

    def rates(self) -> dict[str, float | str]:
        """The settings in use that may follow a schedule."""
        return {
            name: getattr(self, name)
            for name, about in declared(type(self)).items()
            if about.is_rate and getattr(self, name) is not None
        }

    def ending_at_zero(self) -> list[str]:
        """The schedules that end at zero, after which nothing would be learned."""
        about, rates = declared(type(self)), self.rates()
        return [n for n in rates if about[n].positive and schedules.parse(rates[n]).reaches_zero]

    def changed(self) -> set[str]:
        """The names of the settings that differ from their defaults."""
        return {
            name
            for name, about in declared(type(self)).items()
            if about.default is dataclasses.MISSING
            or getattr(self, name) != about.read(about.default)
        }

    def unused(self, given: Set[str], context: Any) -> list[tuple[str, str]]:
        """The `given` settings that differ from their defaults but have no effect, and when."""
        return [
            (name, phrase)
            for name in sorted(given & self.changed())
            for phrase, holds in declared(type(self))[name].unused.items()
            if holds(self, context)
        ]

    def refuse_unused(self, given: Set[str], context: Any) -> None:
        for name, phrase in self.unused(given, context):
            raise UsageError(f"{name} has no effect {phrase}. Leave it out.")
