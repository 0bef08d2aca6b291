"""Warnings about an environment that would train without error, but not as its author meant."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from gymnasium import Space

from hotlap.envs import kinds
from hotlap.spaces import reading
from hotlap.spaces.fields import MIN_IMAGE_SIDE, Flags, Numbers, dotted, name_of
from hotlap.spaces.spec import Spec

_MASK = re.compile(
    r"(action|(?<![a-z])act|legal|valid|avail)\w*mask|mask\w*action"
    r"|(?<![a-z])((il)?legal|(in)?valid|avail[a-z]*|allowed|possible)_?(act|move)",
    re.IGNORECASE,
)
_STATISTICS = {"obs_rms": ("observations", "norm_obs"), "return_rms": ("rewards", "norm_reward")}


class Notice(NamedTuple):
    text: str
    remedy: str


def find(
    envs: Sequence[Any], space: Space, spec: Spec, mask: str, info: Mapping[str, Any]
) -> list[Notice]:
    """`envs` has an environment, or a vector environment and one member. `space` is observed."""
    layers = [layer for env in envs for layer in kinds.layers(env)]
    unused = _unused_masks(layers, spec, info) if mask == "auto" and not spec.mask else ()
    found = *unused, *running_statistics(layers), *_flat_pictures(spec), *_texts(space, spec)
    return list(dict.fromkeys(found))


def fitting_picks(spec: Spec, longest: Mapping[int, int]) -> list[str]:
    """The values of `picks` with enough choices for the `longest` lists, most choices first."""
    choices, known = spec.actions.choices, spec.possible_picks()
    fitting = (text for text, (i, place) in known.items() if choices[i] >= max(longest[place], 2))
    return sorted(fitting, key=lambda text: -choices[known[text][0]])


def unused_picks(fitting: Sequence[str]) -> list[Notice]:
    text = "The order of a list is hidden from the policy, so it cannot choose an entity by index."
    ways = " or ".join(f"--set picks={name}" for name in fitting)
    remedy = f"If an action is such an index, train with {ways}. picks=none ends this warning."
    return [Notice(text, remedy)] if fitting else []


def _texts(space: Space, spec: Spec) -> Iterator[Notice]:
    for path, leaf in reading.leaves(space, inside=True):
        if reading.is_text(leaf) and not reading.is_under(path, spec.reading.ignore):
            yield Notice(
                f"{name_of('observation', path)} is text, and is left out.",
                f"If it matters, give it as a Discrete. ignore={dotted(path)} ends this warning.",
            )


def _unused_masks(layers: Sequence[Any], spec: Spec, info: Mapping[str, Any]) -> Iterator[Notice]:
    def is_mask(key: Any) -> bool:
        return bool(_MASK.search(str(key))) or bool(
            spec.actions.choices and key in ("mask", "masks")
        )

    places: dict[str, Any] = {f"info[{key!r}]": key for key in info if is_mask(key)}
    places |= {f.name: f.path[0] for f in spec.observations.fields if any(map(is_mask, f.path))}
    methods = (name for layer in layers for name in dir(type(layer)) if name[0] != "_")
    places |= {f"{name}()": name for name in methods if _MASK.search(name)}
    attributes = (name for layer in layers for name in getattr(layer, "__dict__", ()))
    places |= {f"self.{name}": name for name in attributes if _MASK.match(name)}
    keys = [getattr(getattr(x, "observation_space", None), "spaces", ()) for x in layers[1:]]
    hidden = {k for own in keys if isinstance(own, Mapping) for k in own if is_mask(k)}
    for key in sorted(hidden - set(places.values()) - set(spec.reading.ignore)):
        yield Notice(
            f"A wrapper hides observation[{key!r}], which looks like an action mask.",
            "Keep that key, or give the mask as info['action_mask']. mask=none ends this warning.",
        )
    for place, key in places.items():
        remedy = "Masks are for discrete actions."
        if spec.actions.choices:
            remedy = (
                f"If it has a 0 or 1 for each of the {sum(spec.actions.choices)} choices, train "
                f"with --set mask={key}. Otherwise give such a mask as info['action_mask']."
            )
        text = f"{place} looks like an action mask, but is not used as one."
        yield Notice(text, f"{remedy} mask=none ends this warning.")


def running_statistics(layers: Sequence[Any]) -> Iterator[Notice]:
    for layer in layers:
        for attribute, (what, own) in _STATISTICS.items():
            has_them = attribute in getattr(layer, "__dict__", ())
            if has_them and getattr(layer, "update_running_mean", True):
                yield Notice(
                    f"{type(layer).__name__} scales {what} by running statistics, which are not "
                    "saved. Evaluation, a resumed run and the trained policy will have others.",
                    f"Remove the wrapper. Hotlap's own {own} saves its statistics.",
                )


def _flat_pictures(spec: Spec) -> Iterator[Notice]:
    for field in spec.observations.fields:
        sides = [side for side in field.shape if side >= MIN_IMAGE_SIDE]
        is_flat = isinstance(field, Numbers | Flags) and spec.reading.shapes > 3
        if is_flat and len(field.shape) > 2 <= len(sides):
            yield Notice(
                f"{field.name} of shape {field.shape} is flattened, and not read as an image.",
                "For convolutions, give it as a Box of at most four axes.",
            )
