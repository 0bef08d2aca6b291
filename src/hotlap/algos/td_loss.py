"""DQN's setting `td_loss` has the name of a method, which released variants call and override."""

from collections.abc import Callable, Iterator
from typing import Any


class _CallableText(str):
    method: Callable[..., Any]

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.method(*arguments, **keywords)

    def __reduce__(self) -> Any:
        return str, (str(self),)


class _SettingAndMethod:
    """On an instance it is the setting's value, and can be called. On a class it is the method."""

    def __init__(self, method: Any) -> None:
        self.method = method

    def __set__(self, algo: Any, value: Any) -> None:
        vars(algo)["td_loss"] = value

    def __get__(self, algo: Any, owner: type) -> Any:
        if algo is None:
            return self.method.__get__(None, owner)
        value = _CallableText(vars(algo)["td_loss"])
        value.method = self.method.__get__(algo, owner)
        return value


def share_the_name(cls: Any) -> None:
    """For DQN, and for each subclass, which may bring a method of its own."""
    found = next(_definitions(cls))
    if not isinstance(found, _SettingAndMethod):
        cls.td_loss = _SettingAndMethod(found)


def method_of(algo: Any) -> Callable[..., Any]:
    """While an update is traced, the attribute is only the setting's value."""
    return next(_definitions(type(algo))).method.__get__(algo, type(algo))


def _definitions(cls: type) -> Iterator[Any]:
    """In the order of inheritance, and without the setting's defaults."""
    found = (vars(each).get("td_loss", "") for each in cls.__mro__)
    return (each for each in found if not isinstance(each, str))
