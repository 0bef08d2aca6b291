"""Learning curves, and the scores of a search, as pictures."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hotlap.core.errors import UsageError
from hotlap.core.terminal import printable
from hotlap.runs import files
from hotlap.runs.curves import Band

Panels = Mapping[str, Mapping[str, Band]]
"""For each title, the curve of each label."""

_MOST_COLUMNS, _MOST_MARKERS = 3, 20
_DASHES = ("-", "--", ":", "-.")


class Scatter(NamedTuple):
    """A point whose y is NaN is marked on the axis. With `labels`, x is an index into them."""

    title: str
    x: Sequence[float]
    y: Sequence[float]
    labels: Sequence[str]
    is_log: bool


def require_kind(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg"):
        raise UsageError(f"The picture {path} has to end in .png or .svg.")


def draw(panels: Panels, path: Path, x: str, y: str) -> None:
    from matplotlib.ticker import EngFormatter

    figure, all_axes = _figure(len(panels), 6.4, 4.2)
    # A label has the same colour and dashes in every panel.
    labels = list(dict.fromkeys(label for bands in panels.values() for label in bands))
    for axes, (title, bands) in zip(all_axes, panels.items(), strict=True):
        lines = []
        for label, band in bands.items():
            dashes, shade = divmod(labels.index(label), 10)
            marker = "." if len(band.x) <= _MOST_MARKERS else ""
            look = {"color": f"C{shade}", "linestyle": _DASHES[dashes % 4], "marker": marker}
            lines += axes.plot(band.x, band.middle, **look)
            axes.fill_between(band.x, band.low, band.high, color=f"C{shade}", alpha=0.2, lw=0)
        axes.set(title=_plain(title), xlabel=x, ylabel=_plain(y), xlim=(0, None))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        if lines:
            axes.legend(
                lines, [textwrap.fill(_plain(label), 60) for label in bands], fontsize="small"
            )
    _save(figure, path)


def draw_scatters(panels: Sequence[Scatter], path: Path, y: str) -> None:
    figure, all_axes = _figure(len(panels), 4.2, 3)
    for axes, panel in zip(all_axes, panels, strict=True):
        axes.plot(panel.x, panel.y, "o", alpha=0.6)
        missing = [x for x, score in zip(panel.x, panel.y, strict=True) if math.isnan(score)]
        on_the_axis = {
            "transform": axes.get_xaxis_transform(),
            "clip_on": False,
            "in_layout": False,
        }
        axes.plot(missing, [0] * len(missing), "x", color="grey", **on_the_axis)
        axes.set(title=_plain(panel.title), ylabel=_plain(y))
        if panel.is_log:  # Within two decades, Matplotlib's own labels overlap.
            axes.set_xscale("log")
            ticks = np.geomspace(min(panel.x), max(panel.x), 4)
            axes.set_xticks(ticks, [f"{tick:.3g}" for tick in ticks], fontsize="small")
            axes.minorticks_off()
        if labels := [textwrap.fill(_plain(label), 14) for label in panel.labels]:
            axes.set_xticks(range(len(labels)), labels, fontsize="small")
    figure.supxlabel("A cross is a trial that was stopped early or failed.", fontsize="small")
    _save(figure, path)


def _figure(count: int, width: float, height: float) -> tuple[Any, list[Any]]:
    # Not pyplot, which would choose a back end for the user's whole process.
    from matplotlib.figure import Figure

    rows = math.ceil(count / (columns := min(count, _MOST_COLUMNS)))
    figure = Figure(figsize=(width * columns, height * rows), dpi=110, layout="constrained")
    all_axes = [figure.add_subplot(rows, columns, place + 1) for place in range(count)]
    for axes in all_axes:
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    return figure, all_axes


def _save(figure: Any, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with files.replacing(path) as partial:
        figure.savefig(partial, format=path.suffix[1:].lower())


def _plain(text: str) -> str:
    return printable(text).replace("$", r"\$")
