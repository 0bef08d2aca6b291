"""The `hotlap` command. Each module parses its arguments, calls the API and prints."""

import sys
import traceback
from typing import Annotated

import typer

import hotlap
from hotlap.cli import check, evaluate, export, play, plot, presets, process, resume, train
from hotlap.core import terminal
from hotlap.core.errors import HotlapError, UsageError

app = typer.Typer(
    help="Train deep reinforcement-learning agents. Start with: hotlap train CartPole-v1",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("train")(train.command)
app.command("resume")(resume.command)
app.command("eval")(evaluate.command)
app.command("play")(play.command)
app.command("check")(check.command)
app.command("plot")(plot.command)
app.command("export")(export.command)
app.command("presets")(presets.command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"hotlap {hotlap.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    pass


def main(arguments: list[str] | None = None) -> None:
    if arguments is None:
        process.take_over()
    try:
        app(arguments, prog_name="hotlap")
    except HotlapError as error:
        if error.__cause__:
            terminal.say("".join(traceback.format_exception(error.__cause__)))
        terminal.say("\n".join([f"Error: {error}", *getattr(error, "__notes__", [])]))
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except Exception:
        terminal.say(traceback.format_exc().rstrip())
        sys.exit(1)
