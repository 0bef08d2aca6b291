"""`hotlap presets`."""

from typing import Annotated, Any

import typer

from hotlap import presets
from hotlap.cli import options, output


def command(
    name: Annotated[
        options.Text, typer.Argument(metavar="[NAME]", help="Show this preset's settings.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """List the tuned settings that come with Hotlap."""
    chosen = [presets.named(name)] if name else presets.every()
    if as_json:
        output.print_json({preset.name: _as_json(preset) for preset in chosen})
        return
    print(f"{'PRESET':<18}{'ALGORITHM':<11}{'STEPS':>10}  ENVIRONMENT")
    for preset in chosen:
        for algorithm, settings in preset.algorithms.items():
            mark = "  (never run)" * (algorithm in preset.never_run)
            print(f"{preset.name:<18}{algorithm:<11}{settings['steps']:>10,}  {preset.env}{mark}")
            if name:
                print("\n".join(f"    {key} = {value}" for key, value in settings.items()))


def _as_json(preset: presets.Preset) -> dict[str, Any]:
    mark = {"never_run": preset.never_run} if preset.never_run else {}
    return {"env": preset.env, **preset.algorithms, **mark}
