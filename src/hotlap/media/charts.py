"""Learning curves as a picture."""

import math
import textwrap
from collections.abc import Mapping
from pathlib import Path

from hotlap.core.errors import UsageError
from hotlap.core.terminal import printable
from hotlap.runs import files
from hotlap.runs.curves import Band

Panels = Mapping[str, Mapping[str, Band]]
"""For each title, the curve of each label."""

_MOST_COLUMNS, _MOST_MARKERS = 3, 20
_DASHES = ("-", "--", ":", "-.")


def require_kind(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg"):
        raise UsageError(f"The picture {path} has to end in .png or .svg.")


def draw(panels: Panels, path: Path, x: str, y: str) -> None:
    # Not pyplot, which would choose a back end for the user's whole process.
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    columns = min(len(panels), _MOST_COLUMNS)
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(6.4 * columns, 4.2 * rows), dpi=110, layout="constrained")
    # One label has one look in every panel.
    labels = list(dict.fromkeys(label for bands in panels.values() for label in bands))
    for place, (title, bands) in enumerate(panels.items(), 1):
        axes, lines = figure.add_subplot(rows, columns, place), []
        for label, band in bands.items():
            dashes, shade = divmod(labels.index(label), 10)
            marker = "." if len(band.x) <= _MOST_MARKERS else ""
            look = {"color": f"C{shade}", "linestyle": _DASHES[dashes % 4], "marker": marker}
            lines += axes.plot(band.x, band.middle, **look)  # type: ignore[arg-type]
            axes.fill_between(band.x, band.low, band.high, color=f"C{shade}", alpha=0.2, lw=0)
        axes.set(title=_plain(title), xlabel=x, ylabel=_plain(y), xlim=(0, None))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
        if lines:
            axes.legend(
                lines, [textwrap.fill(_plain(label), 60) for label in bands], fontsize="small"
            )
    path.parent.mkdir(parents=True, exist_ok=True)
    with files.replacing(path) as partial:
        figure.savefig(partial, format=path.suffix[1:].lower())


def _plain(text: str) -> str:
    return printable(text).replace("$", r"\$")
