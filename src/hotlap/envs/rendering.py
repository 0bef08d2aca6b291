"""Rendering an environment, and checking the frames that it gives."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from hotlap.core.errors import FAILURES, UsageError, described

_USUAL_RATE = 30
_REMEDY = (
    'It has to take render_mode="rgb_array", and return an array of (height, width, 3) '
    "from render()."
)


class Clip(NamedTuple):
    """The frames since the last clip, each as (height, width, 3) bytes."""

    frames: list[np.ndarray]
    rate: float
    """Frames a second."""


def clip_of(
    env: Any,
    name: str,
    draw: Callable[[], Any] | None = None,
    rate: float = 0,
    remedy: str = _REMEDY,
) -> Clip:
    """The frames from `draw`, or else from `env.render`."""
    try:
        drawn = (draw or env.render)()
    except NotImplementedError:
        drawn = None
    except FAILURES as error:
        if re.search("mujoco|brax", str(type(getattr(env, "unwrapped", env)).__mro__)):
            remedy = "With no display, MuJoCo needs Debian's libosmesa6, and MUJOCO_GL=osmesa."
        raise UsageError(f"{name} could not render. {described(error)}\n{remedy}") from error
    rate = rate or env.metadata.get("render_fps") or _USUAL_RATE
    frames = [np.asarray(frame) for frame in (drawn if isinstance(drawn, list) else [drawn])]
    for frame in frames:
        if frame.dtype.kind not in "iu" or frame.ndim != 3 or frame.shape[2] not in (3, 4):
            found = "nothing" if drawn is None else f"{frame.dtype} of shape {frame.shape}"
            raise UsageError(f"{name} rendered {found}, not a picture in bytes. {remedy}")
    return Clip([frame[..., :3].astype(np.uint8) for frame in frames], rate)
