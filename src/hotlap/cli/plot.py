"""`hotlap plot`."""

import math
from typing import Annotated

import typer

import hotlap
from hotlap.cli.options import Text, text
from hotlap.core.terminal import number, printable, say


def command(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Runs, or folders of them.")],
    out: Annotated[str, text("--out", "FILE.png|.svg", "The picture: curves.png.")] = "curves.png",
    metric: Annotated[Text, text("--metric", "KEY", "Any logged metric; else the return.")] = None,
    x: Annotated[str, text("--x", "steps|time", "The horizontal axis.")] = "steps",
    csv: Annotated[Text, text("--csv", "FILE.csv", "Write the table here too.")] = None,
) -> None:
    """Draw learning curves over seeds, and compare configurations."""
    results = hotlap.plot(runs, out=out, metric=metric, x=x, csv=csv)
    rows = [["ENVIRONMENT", "CONFIGURATION", "SEEDS", "STEPS", "SECONDS", "IQM", "95% INTERVAL"]]
    for result in results:
        interval = (
            "" if math.isnan(result.low) else f"{number(result.low)} to {number(result.high)}"
        )
        counts = [f"{count:,.0f}" for count in (result.seeds, result.steps, result.seconds)]
        names = [printable(" ".join(name.split())) for name in (result.env, result.label)]
        rows.append([*names, *counts, number(result.iqm), interval])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    say(f"These are the last values of {results[0].metric}. The picture is {out}.")
