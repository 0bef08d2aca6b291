"""What an environment does that would let a run go on, and mean something else than it seems to."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from hotlap.envs.observations import MIN_IMAGE_SIDE, Numbers
from hotlap.envs.spec import Spec

_MASK = re.compile(
    r"(action|(?<![a-z])act|legal|valid|avail)\w*mask|mask\w*action"
    r"|(?<![a-z])((il)?legal|(in)?valid|avail[a-z]*|allowed|possible)_?(act|move)",
    re.IGNORECASE,
)
_STATISTICS = {"obs_rms": ("observations", "norm_obs"), "return_rms": ("rewards", "norm_reward")}


class Notice(NamedTuple):
    text: str
    remedy: str


def find(envs: Sequence[Any], spec: Spec, mask: str, info: Mapping[str, Any]) -> list[Notice]:
    """`envs` are an environment, or a vector environment and a member of it."""
    layers = [layer for env in envs for layer in _layers(env)]
    unused = _unused_masks(layers, spec, info) if mask == "auto" and not spec.mask else ()
    return list(dict.fromkeys([*unused, *_running_statistics(layers), *_flat_pictures(spec)]))


def _layers(env: Any) -> list[Any]:
    return [env] if env is env.unwrapped or not hasattr(env, "env") else [env, *_layers(env.env)]


def _unused_masks(layers: Sequence[Any], spec: Spec, info: Mapping[str, Any]) -> Iterator[Notice]:
    def is_mask(key: Any) -> bool:
        return bool(_MASK.search(str(key))) or (spec.actions.discrete and key in ("mask", "masks"))

    places: dict[str, Any] = {f"info[{key!r}]": key for key in info if is_mask(key)}
    places |= {f.name: f.path[0] for f in spec.observations.fields if any(map(is_mask, f.path))}
    methods = (name for layer in layers for name in dir(type(layer)) if name[0] != "_")
    places |= {f"{name}()": name for name in methods if _MASK.search(name)}
    attributes = (name for layer in layers for name in getattr(layer, "__dict__", ()))
    places |= {f"self.{name}": name for name in attributes if _MASK.match(name)}
    for place, key in places.items():
        remedy = "Masks are for discrete actions."
        if spec.actions.discrete:
            remedy = (
                f"If it has a 0 or 1 for each of the {spec.actions.width} choices, train with "
                f"--set mask={key}. Otherwise give such a one as info['action_mask']."
            )
        text = f"{place} looks like an action mask, but is not used as one."
        yield Notice(text, f"{remedy} mask=none ends this warning.")


def _running_statistics(layers: Sequence[Any]) -> Iterator[Notice]:
    for layer in layers:
        for attribute, (what, own) in _STATISTICS.items():
            has_them = attribute in getattr(layer, "__dict__", ())
            if has_them and getattr(layer, "update_running_mean", True):
                yield Notice(
                    f"{type(layer).__name__} scales {what} by running statistics, which are not "
                    "saved. Evaluation, a resumed run and the trained policy will have others.",
                    f"Remove the wrapper. PPO, A3C and PQN have {own} on, and save its statistics.",
                )


def _flat_pictures(spec: Spec) -> Iterator[Notice]:
    for field in spec.observations.fields:
        sides = [side for side in field.shape if side >= MIN_IMAGE_SIDE]
        if isinstance(field, Numbers) and len(field.shape) > 2 <= len(sides) and spec.revision > 1:
            yield Notice(
                f"{field.name} of shape {field.shape} is flattened, and not read as an image.",
                "For convolutions, give its Box at most four axes, and limits such as 0 to 255.",
            )
