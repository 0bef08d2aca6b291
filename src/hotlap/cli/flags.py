"""A command's flags, built from its function's parameters, and their help texts."""

import ast
from collections.abc import Iterable, Iterator, Mapping
from importlib import resources
from typing import Any, get_args

import click

from hotlap.core import limits, values
from hotlap.core.errors import UsageError
from hotlap.core.settings import declared
from hotlap.runs.settings import RunSettings

_HELP = {
    "train.env": ("ENV...", "An id, FILE.py:Class or module:factory. Several are a curriculum."),
    "check.env": ("ENV", "As for train."),
    "env": ("ENV", "The environment, in place of the recorded one."),
    "run": ("RUN", "The run's folder."),
    "runs": ("RUN...", "Runs, or folders of them."),
    "evaluate.policy": ("RUN...", "A run; or several runs or folders of seeds, to compare."),
    "play.policy": ("RUN", "The run's folder; with --random, an environment."),
    "train.algo": ("NAME", "ppo, a3c, dqn, pqn, td3, sac, iql or FILE.py:Class."),
    "algo": ("FILE.py:Class", "Your algorithm, if the run has one."),
    "network": ("FILE.py:Class", "Your own Equinox network."),
    "trust": ("", "Let a run that you did not train import the code that it names."),
    "resume.steps": ("TOTAL", "The run's new total of steps."),
    "seeds": ("N", "Run this many seeds, from --seed up."),
    "jobs": ("N", "Seeds to train at once; by default, as many as fit."),
    "address": ("HOST:PORT", "A Ray cluster to train on."),
    "preset": ("NAME|none", "Tuned settings; by default, the environment's own."),
    "config": ("FILE.toml", "Settings from a file."),
    "set": ("KEY=VALUE", "A setting. May be repeated."),
    "env_args": ("KEY=VALUE", "An argument of the environment."),
    "eval_env_args": ("KEY=VALUE", "An argument that differs in evaluation."),
    "wrapper": ("MODULE_OR_FILE:NAME", "Wrap the environment. May be repeated; or none."),
    "wrapper_args": ("KEY=VALUE", "For the wrapper that takes it; or NAME.KEY=VALUE."),
    "metrics": ("KEY:last|sum|mean|max", "A number from info, for each episode."),
    "init_from": ("RUN", "Start from this run's weights."),
    "imitate": ("FILE.py:function|minari:ID|FILE.npz|search", "A teacher to clone first; or none."),
    "dataset": ("FILE.npz|minari:ID", "Learn from these episodes alone, with IQL; or none."),
    "resume.dataset": ("FILE.npz|minari:ID", "Where the run's dataset is now."),
    "train.out": ("DIR", "The new run folder; else one in runs/."),
    "resume.out": ("FORK", "Continue in a copy, and leave the run unchanged."),
    "export.out": ("FILE.onnx|.h|.py", "By default, a file named policy in the run."),
    "format": ("onnx|c|numpy", "By default, what the file's name ends in; else onnx."),
    "tune.env": ("ENV", "As for train."),
    "tune.algo": ("NAME", "As for train."),
    "tune.out": ("DIR", "The search's folder. An unfinished search there is continued."),
    "trials": ("N", "The most settings to try."),
    "tune.max_seconds": ("S", "The time limit for the search and the check on fresh seeds."),
    "search": ("KEY=log(A,B)|uniform(A,B)|choice(A,B,C)", "Search this setting. May be repeated."),
    "tune.seeds": ("N", "Fresh seeds on which the best few are checked."),
    "tune.jobs": ("N", "Trials to run at once; by default, as many as fit."),
    "plot.out": ("FILE.png|.svg", "The chart's file."),
    "quiet": ("", "Show no progress."),
    "episodes": ("N", "Episodes to play."),
    "checkpoint": ("best|last|first|STEP", "By default the best, if there is one."),
    "sample": ("", "Sample the actions; by default, as the run's evaluations did."),
    "baseline": ("random|RUN|FILE.py:function", "Compare on the same episodes."),
    "opponent": ("random|RUN|FILE.py:function", "Who takes a game's other seats."),
    "role": ("NAME", "The role to use, in a game with several."),
    "teams": ("ROLE+ROLE,...", "Which roles win together."),
    "roles": ("auto|shared|PREFIX,...", "Which agents of a game share a policy."),
    "max_entities": ("N", "Accept lists of entities up to this length."),
    "video": ("FILE.mp4|.gif", "Write a video, and open no window."),
    "random": ("", "Play an environment at random."),
    "follow": ("", "Watch a run as it learns."),
    "show_observation": ("", "Show the policy's own frames beside the game."),
    "mask": ("auto|none|KEY", "Where action masks are."),
    "grids": ("KEY,...", "Observation keys to read as grids."),
    "ignore": ("KEY,...", "Observation keys to leave out."),
    "picks": ("ACTION:LIST", "An action that is an index into a list."),
    "metric": ("KEY", "Any logged metric; else the return."),
    "x": ("steps|time", "The horizontal axis."),
    "csv": ("FILE.csv", "Write the table here too."),
    "probabilities": ("", "Add an output with each choice's probability."),
    "value": ("", "Add an output with the expected return."),
}
"""Each flag's metavar, empty for a switch, and its help. `function.name` wins over `name`."""

_REPEATED = {"set": "--set", "search": "--search", "metrics": "--metric"}
_REPEATED |= {"env_args": "--env-arg", "eval_env_args": "--eval-env-arg"}
_REPEATED |= {"wrapper": "--wrapper", "wrapper_args": "--wrapper-arg"}

JSON = click.Option(
    ["--json", "as_json"], is_flag=True, help="Print one JSON object on standard output."
)


def parameters_of(function: str) -> Iterator[click.Parameter]:
    """Each value stays text: the function converts it, as it does when called from Python."""
    for position, (name, default) in enumerate(_defaults_of(function).items()):
        if name == "callback":
            continue
        metavar, help = _HELP.get(f"{function}.{name}") or _HELP.get(name) or _of_setting(name)
        flag = _REPEATED.get(name, f"--{name.replace('_', '-')}")
        if not position:
            count, required = -1 if metavar.endswith("...") else 1, default is ...
            metavar = metavar if required else f"[{metavar}]"
            yield click.Argument([name], required, help, nargs=count, metavar=metavar)
        elif metavar:
            yield click.Option(
                [flag, name],
                type=str,
                default=None if default == () else default,
                show_default=True,
                multiple=name in _REPEATED,
                metavar=metavar,
                help=help,
            )
        else:
            flag = f"{flag}/--no-{name}" if default is None else flag
            yield click.Option([flag, name], is_flag=True, default=default, help=help)


def _of_setting(name: str) -> tuple[str, str]:
    about = declared(RunSettings)[name]
    return "N" if about.minimum is not None else "|".join(get_args(about.kind)), about.help


def _defaults_of(function: str) -> dict[str, Any]:
    """Each parameter's default, or `...`. The source is parsed, so that --help imports no JAX."""
    source = resources.files("hotlap.api").joinpath(f"{function}.py").read_text("utf-8")
    functions = (node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef))
    own = next(node.args for node in functions if node.name == function)
    defaults = [*[None] * (len(own.args) - len(own.defaults)), *own.defaults, *own.kw_defaults]
    pairs = zip(own.args + own.kwonlyargs, defaults, strict=True)
    return {name.arg: ast.literal_eval(value) if value else ... for name, value in pairs}


def keywords(typed: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of the function, from the flags that have a value."""
    given = {name: value for name, value in typed.items() if value not in (None, ())}
    for name in given.keys() & {"set", "search"}:
        given[name] = dict(_pairs(given[name], _REPEATED[name]))
    for name in given.keys() & {"env_args", "eval_env_args", "wrapper_args"}:
        given[name] = _arguments(given[name], _REPEATED[name])
    return given


def _pairs(texts: Iterable[str], flag: str) -> Iterator[tuple[str, str]]:
    for pair in texts:
        key, equals, value = pair.partition("=")
        if not equals or not key.strip():
            raise UsageError(f"{flag} takes KEY=VALUE, but it was given {pair!r}.")
        yield key.strip(), value.strip()


def _arguments(texts: Iterable[str], flag: str) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for key, typed in _pairs(texts, flag):
        *tables, last = names = key.split(".")
        if not all(names) or len(names) > limits.NESTING:
            raise UsageError(f"{flag} takes a name, or names with dots between, not {key!r}.")
        table = arguments
        for name in tables:
            table = table.setdefault(name, values.Patch())
            if not isinstance(table, dict):
                raise UsageError(f"{flag} has both {key} and a value for {name}. Keep one.")
        try:
            table[last] = values.literal(typed)
        except ValueError as wanted:
            raise UsageError(f"{flag} {key} must be {wanted}. It is {typed[:80]!r}.") from None
    return arguments
