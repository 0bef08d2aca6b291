"""The `hotlap` command: each subcommand calls a public function, and prints its result."""

import gc
import os
import signal
import sys
import traceback
from collections.abc import Callable
from typing import Any

import click

import hotlap
from hotlap.cli import commands, flags, output, watchdog
from hotlap.core import terminal
from hotlap.core.errors import HotlapError, UsageError


def make_app(owns_process: bool = False) -> click.Group:
    own = [_Command(name, show, owns_process) for name, show in commands.COMMANDS.items()]
    app = _Group(
        help="Train deep reinforcement-learning agents. Start with: hotlap train CartPole-v1",
        commands=[*own, commands.presets],
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    return click.version_option(hotlap.__version__, message="hotlap %(version)s")(app)


class _Group(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        """In the order of use, where Click would sort them."""
        return list(self.commands)


class _Command(click.Command):
    """A subcommand. `show` has a public function's name and arguments, and returns the JSON."""

    def __init__(self, name: str, show: Callable[..., Any], owns_process: bool) -> None:
        super().__init__(name, help=show.__doc__)
        self._show, self._owns_process = show, owns_process

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Flags take time to build, so only the command that is called gets them."""
        self.params = list(flags.parameters_of(self._show.__name__))
        if self._show.__annotations__["return"]:
            self.params.append(flags.JSON)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> None:
        as_json, given = ctx.params.pop("as_json", False), flags.keywords(ctx.params)
        try:
            with output.stdout_reserved(as_json):
                if self._owns_process:
                    _import_and_freeze(self._show.__name__)
                data = self._show(**given)
        except KeyboardInterrupt:
            ctx.exit(128 + signal.SIGINT)
        if as_json:
            output.print_json(data)
        ctx.exit(1 if data and data.get("ok") is False else 0)


def _import_and_freeze(name: str) -> None:
    """Hide the imported objects from the garbage collector, which saves a third of a short run."""
    gc.disable()
    getattr(hotlap, name)
    gc.freeze()
    gc.enable()


def main(arguments: list[str] | None = None) -> None:
    if owns_process := arguments is None:
        gc.set_threshold(50_000)
        if os.name == "posix":
            watchdog.start()
    try:
        make_app(owns_process)(arguments, prog_name="hotlap")
    except HotlapError as error:
        if error.__cause__:
            terminal.say("".join(traceback.format_exception(error.__cause__)))
        terminal.say("\n".join([f"Error: {error}", *getattr(error, "__notes__", [])]))
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except Exception:
        terminal.say(traceback.format_exc().rstrip())
        sys.exit(1)
