"""DQN's setting `td_loss` has the name of a method, which released variants call and override."""

from collections.abc import Callable
from typing import Any


class _CallableText(str):
    method: Callable[..., Any]

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.method(*arguments, **keywords)

    def __reduce__(self) -> Any:
        return str, (str(self),)


class SettingAndMethod:
    """On an instance it is the setting's value, and can be called. On a class it is the method."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __set__(self, algo: Any, value: Any) -> None:
        vars(algo)["td_loss"] = value

    def __get__(self, algo: Any, owner: type) -> Any:
        if algo is None:
            return self._method
        value = _CallableText(vars(algo)["td_loss"])
        value.method = self._method.__get__(algo)
        return value


def method_of(cls: type) -> Callable[..., Any]:
    """A variant that gives the setting another default has its parent's method."""
    return next(filter(callable, (getattr(each, "td_loss", None) for each in cls.__mro__)))
