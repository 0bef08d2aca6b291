"""Each run's curve.png, drawn with Pillow because Matplotlib is slow to import."""

import io
import itertools
import math
from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from hotlap.core.terminal import printable
from hotlap.runs.curves import Band

_SIZE, _LEFT, _RIGHT, _TOP, _BOTTOM = (1056, 693), 110, 1016, 90, 613
_COLOURS = (31, 119, 180), (255, 127, 14), (44, 160, 44), (214, 39, 40), (148, 103, 189), (99,) * 3
_MOST_MARKERS = 20


def draw(title: str, bands: Mapping[str, Band]) -> bytes:
    """Return against steps, as a PNG file."""
    xs = _ticks(np.concatenate([[0], *(band.x for band in bands.values())]))
    ys = _ticks(np.concatenate([[], *(y for band in bands.values() for y in band[1:])]))

    def points(x: np.ndarray, y: np.ndarray) -> list[tuple[float, float]]:
        across = np.interp(x, xs[[0, -1]], [_LEFT, _RIGHT])
        down = np.interp(y, ys[[0, -1]], [_BOTTOM, _TOP])
        return [point for point in zip(across, down, strict=True) if math.isfinite(point[1])]

    picture = Image.new("RGB", _SIZE, "white")
    pen, font = ImageDraw.Draw(picture, "RGBA"), ImageFont.load_default(20)
    for step, (x, _) in zip(xs, points(xs, np.zeros_like(xs)), strict=True):
        pen.line([x, _TOP, x, _BOTTOM], "gainsboro")
        pen.text((x, _BOTTOM + 10), f"{step:,.10g}", "black", font, "mt")
    for value, (_, y) in zip(ys, points(np.zeros_like(ys), ys), strict=True):
        pen.line([_LEFT, y, _RIGHT, y], "gainsboro")
        pen.text((_LEFT - 10, y), f"{value:,.6g}", "black", font, "rm")
    pen.text((_SIZE[0] / 2, 30), " ".join(printable(title).split())[:90], "black", font, "mm")
    pen.text((_LEFT - 10, _TOP - 28), "return", "black", font, "rm")
    pen.text(((_LEFT + _RIGHT) / 2, _BOTTOM + 45), "steps", "black", font, "mt")
    right, row = float(_RIGHT), _TOP - 28
    for (label, band), colour in zip(bands.items(), itertools.cycle(_COLOURS)):
        if len(outline := points(band.x, band.low) + points(band.x, band.high)[::-1]) > 2:
            pen.polygon(outline, (*colour, 50))
        pen.line(line := points(band.x, band.middle), colour, 3, "curve")
        for point in line if len(line) <= _MOST_MARKERS else ():
            pen.circle(point, 5, colour)
        if right - (width := pen.textlength(label, font) + 30) < _LEFT:
            right, row = _RIGHT, row + 28
        pen.text((right, row), label, colour, font, "rm")
        right -= width
    picture.save(file := io.BytesIO(), "png", compress_level=3)
    return file.getvalue()


def _ticks(values: np.ndarray) -> np.ndarray:
    """A few round numbers, which span the finite values."""
    values = values[np.isfinite(values)]
    low, high = (values.min(), values.max()) if values.size else (0, 1)
    if high - low <= 1e-5 * abs(high):
        low, high = low - (margin := abs(high) / 10 or 1), high + margin
    unit = 10.0 ** math.floor(math.log10((high - low) / 7))
    gap = next(unit * n for n in (1, 2, 5, 10, 20) if unit * n * 7 >= high - low)
    return gap * np.arange(math.floor(low / gap), math.ceil(high / gap) + 1)
