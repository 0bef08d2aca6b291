"""What each command prints, and what it returns for `--json`."""

import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import hotlap
from hotlap import presets as tuned
from hotlap.cli.flags import JSON
from hotlap.cli.output import print_json, print_table
from hotlap.core import terminal
from hotlap.core.terminal import number, printable, say

Json = dict[str, Any]


def train(env: Any = (None,), **given: Any) -> Json:
    """Train a policy, and keep it in a new run folder."""
    return _report(hotlap.train, given | {"env": env if env[1:] else env[0]}, env[-1])


def resume(**given: Any) -> Json:
    """Continue a run from its last checkpoint."""
    return _report(hotlap.resume, given, given.get("env"))


def _report(call: Callable[..., "hotlap.Run"], given: dict[str, Any], env: str | None) -> Json:
    """Train, then print where the run is and which command to run next."""
    is_id = env and not env.rpartition(":")[2].strip().isidentifier()
    again = _own_code(given | {"env": None if is_id else env}, "env", "algo", "network")
    try:
        run = call(**given)
    except hotlap.Interrupted as stop:
        cluster = ["--address", given["address"]] if given.get("address") else []
        following = terminal.command("hotlap", "resume", stop.out, *again, *cluster)
        say(f"Stopped, and saved in {stop.out}. Next: {following}")
        sys.exit(128 + stop.signal)
    for each in run.runs:
        say(f"{each.out.name}: {_run_as_text(each)}")
    say(_run_as_text(run))
    following = "resume" if run.cut_short else "plot" if run.runs else "eval"
    if following == "eval" and not run.score and (run.held_out or given.get("dataset")):
        following = "export"
    words = [following, run.out, *(again if following in ("resume", "eval") else ())]
    subject = "The runs are" if run.runs else "The run is"
    say(f"{subject} in {run.out}. Next: {terminal.command('hotlap', *words)}")
    return _run_as_json(run)


def _own_code(given: Json, *names: str) -> list[str]:
    """The flags that name the user's own code, which a later command must be given again."""
    named = [name for name in names if ":" in str(given.get(name))]
    return [word for name in named for word in (f"--{name}", given[name])]


def _run_as_text(run: "hotlap.Run") -> str:
    def score(of: "hotlap.Run") -> str:
        assert of.score
        cut = f", with {of.episodes_cut:,} of the episodes cut short" * bool(of.episodes_cut)
        return of.score.describe("seed" if run.runs else "episode") + cut

    text = f"{run.steps:,} steps in {run.seconds:.1f} s."
    if run.score:
        text += f" The last weights' mean return on fresh episodes is {score(run)}."
    elif run.held_out:
        text += (
            f" On held-out episodes: {terminal.numbers(run.held_out)}.\nThat is not a measured "
            "return: the policy may do worse than the log. `hotlap eval RUN --env ENV` measures it."
        )
    if roles := [f"\n  {k}: {score(x)}" for k, x in run.roles.items() if x.score]:
        text += " The last weights' mean returns, with any rivals playing at random:"
    return text + "".join(roles)


def _run_as_json(run: "hotlap.Run") -> Json:
    names = ("steps", "updates", "seconds", "steps_per_second", "eval_mean")
    data = {"out": str(run.out)} | {name: getattr(run, name) for name in names}
    data |= {"roles": {k: _run_as_json(x) for k, x in run.roles.items()}} if run.roles else {}
    data |= {"held_out": run.held_out} if run.held_out else {}
    data |= {"episodes_cut": run.episodes_cut} if run.episodes_cut else {}
    return data | ({"runs": list(map(_run_as_json, run.runs))} if run.runs else {})


def tune(**given: Any) -> Json:
    """Search for better settings, and check the best on fresh seeds."""
    try:
        found = hotlap.tune(**given)
    except hotlap.Interrupted as stop:
        say(f"Stopped. To go on, repeat the command with {terminal.command('--out', stop.out)}")
        sys.exit(128 + stop.signal)
    rows = [["ROUND", "SETTINGS", "SEEDS", found.metric.upper(), "95% INTERVAL"]]
    for each in found.checks:
        seeds = f"{each.seeds}" + f" ({each.failed} more failed)" * bool(each.failed)
        seeds += f" ({each.cut} episodes cut short)" * bool(each.cut)
        rows.append([each.round, each.name, seeds, *_interval_as_cells(each.score)])
    print_table(rows)
    verdict = "That beats the defaults" if found.is_better else "There is no clear gain"
    if found.gain:
        print(f"The finalist gains {_interval_as_text(found.gain)}. {verdict}.")
    changes = " ".join(f"{name}={value}" for name, value in found.settings.items())
    print(printable(f"{found.config} has {changes or 'the defaults'}."), flush=True)
    flags = {"--init-from": given.get("init_from"), "--imitate": given.get("imitate")}
    words = [word for pair in flags.items() if pair[1] for word in pair]
    words = ["--config", found.config, *_own_code(given, "algo", "network"), *words]
    say(f"All {len(found.trials)} trials are in {found.out}.")
    if not found.is_better:
        say("More --steps often gain more than tuning does. Or search again with more --trials.")
    if not found.settings:
        words += ["--steps", 3 * found.steps]
        if found.gain:
            configs = found.out.glob(f"final/{found.checks[-1].name}/*/config.toml")
            say(f"The finalist's settings are in {min(configs, default=found.out / 'trials.csv')}.")
    say(f"Next: {terminal.command('hotlap', 'train', *words)}")
    names = ("metric", "settings", "is_better", "importances")
    data = {name: getattr(found, name) for name in names}
    data |= {"out": str(found.out), "config": str(found.config), "trials": len(found.trials)}
    return data | {name: (x := getattr(found, name)) and x._asdict() for name in ("score", "gain")}


def _interval_as_cells(interval: Any) -> list[str]:
    if interval is None:
        return ["", ""]
    mean, low, high = interval
    return [number(mean), "" if math.isnan(low) else f"{number(low)} to {number(high)}"]


def _interval_as_text(interval: Any) -> str:
    mean, ends = _interval_as_cells(interval)
    return f"{mean} (95% interval {ends or 'unknown'})"


def evaluate(policy: Any, **given: Any) -> Json:
    """Score a run's policy on fresh episodes, or compare several."""
    scores = hotlap.evaluate(list(map(Path, policy)) if policy[1:] else Path(policy[0]), **given)
    if not isinstance(scores, dict):
        return _evaluated(scores, policy[0], given)
    entries = {}
    for role, own in scores.items():
        print(printable(f"{role}:"))
        entries[role] = _evaluated(own, policy[0], given | {"role": role})
    return {"roles": entries}


def _evaluated(scores: Any, run: str, given: Json) -> Json:
    if isinstance(scores, hotlap.Comparison):
        which = given.get("checkpoint") or "best, or its last if it has no best"
        say(f"Each run played with this checkpoint: {which}.")
        return _compared(scores)
    _say_which_checkpoint(run, given)
    _say_who_rivals_were(scores, given)
    lines = [f"Policy      {_scores_as_text(scores)}"]
    for name, (mean, low, high) in scores.shares().items():
        lines.append(f"{name.title():<12}{mean:.1%} (95% interval {low:.1%} to {high:.1%})")
    if scores.baseline and (gap := scores.difference):
        interval = f"95% interval {number(gap.low)} to {number(gap.high)}"
        interval = "one episode gives no interval" if math.isnan(gap.low) else interval
        lines.append(f"Baseline    {_scores_as_text(scores.baseline)}")
        lines.append(f"Difference  {number(gap.mean)} on the same episodes ({interval})")
    print(printable("\n".join(lines)))
    return _scores_as_json(scores)


def _compared(comparison: "hotlap.Comparison") -> Json:
    first, *others = everyone = comparison.contenders
    rows, entries = [["RUN", "SEEDS", "RETURN", "95% INTERVAL"]], []
    rows[0] += ["DIFFERENCE FROM FIRST ROW", "95% INTERVAL"] * bool(others)
    by_seed = []
    for each in everyone:
        seeds = list(zip(each.names, each.seeds, strict=True))
        by_seed += [[name, *_interval_as_cells(x.estimate[:3])] for name, x in seeds if seeds[1:]]
        gap = None if each is first else each.over(first)
        cells = _interval_as_cells(each.score) + _interval_as_cells(gap) * bool(others)
        rows.append([each.name, str(len(each.seeds)), *cells])
        entry = {"name": each.name, "mean": each.score.mean, "interval": each.score[1:]}
        entry["seeds"] = [{"name": name, **_scores_as_json(x)} for name, x in seeds]
        entries.append(entry | {"difference": gap and gap._asdict()})
    if by_seed:
        print_table([["EACH SEED", "RETURN", "95% INTERVAL"], *by_seed])
        print()
    print_table(rows)
    if others:
        (leader, rival), winner = comparison.closest, comparison.winner
        lead = f"{leader.name} leads {rival.name} by {_interval_as_text(leader.over(rival))}."
        verdict = f"{winner} is the best." if winner else "There is no clear winner."
        print(printable(f"{lead} {verdict}"), flush=True)
    if by_seed:
        say("The best seed's score is optimistic. Before you use it, confirm with another --seed.")
    if any(len(each.seeds) == 1 for each in comparison.runs):
        say("One training seed scores a policy, not its settings. For those, train with --seeds.")
    baseline = {"baseline": entries.pop(0)} if comparison.baseline else {}
    return {"runs": entries, "winner": comparison.winner, **baseline}


def _scores_as_text(scores: "hotlap.Scores") -> str:
    means = {name: number(mean) for name, mean in scores.means().items()}
    rest = [f"{name} {means.get(name, 'never reported')}" for name in ("length", *scores.metrics)]
    return ", ".join([f"return {scores.estimate.describe()}, sd {number(scores.std)}", *rest])


def _scores_as_json(scores: "hotlap.Scores") -> Json:
    names = ("mean", "std", "returns", "lengths", "metrics", "cut")
    data = {name: getattr(scores, name) for name in names}
    data["interval"] = list(scores.estimate[1:3])
    if shares := scores.shares():
        data |= {name: share.mean for name, share in shares.items()}
        data["intervals"] = {name: share[1:] for name, share in shares.items()}
    if scores.baseline and (difference := scores.difference):
        data |= {"baseline": _scores_as_json(scores.baseline), "difference": difference._asdict()}
    return data


def _say_which_checkpoint(run: str, given: Json) -> None:
    from hotlap.runs.folder import RunFolder  # Slow to import, and --help does not need it.

    if Path(run).expanduser().is_file():
        return
    checkpoints = RunFolder.existing(run, given.get("role")).checkpoints
    which = given.get("checkpoint")
    step, last = checkpoints.open(which).step, checkpoints.steps()[-1]
    hint = f" The last is of step {last:,}: --checkpoint last" * (step != last)
    name = "best checkpoint," if hint and not which else "checkpoint"
    say(f"This is the {name} of step {step:,}.{hint}")


def _say_who_rivals_were(scores: "hotlap.Scores", given: Json) -> None:
    if scores.outcomes and "role" in given and "opponent" not in given:
        say("Its rivals played at random. --opponent takes their seats.")


def play(**given: Any) -> None:
    """Watch a policy in a window, or record a video."""
    if (scores := hotlap.play(**given)) and not given["follow"]:
        cut = f" ({len(scores.cut)} cut short)" if scores.cut else ""
        say(f"Played {len(scores.returns)}{cut}: {scores.describe()}")
        _say_who_rivals_were(scores, given)
    if "video" in given:
        say(f"The video is {given['video']}.")


def check(**given: Any) -> Json:
    """Describe an environment, and find what is wrong with it."""
    report = hotlap.check(**given)
    width = max(15, *(len(name) + 2 for name in report.facts))
    lines = [f"{name:<{width}}{fact}" for name, fact in report.facts.items()]
    lines += [f"\n{f.level.capitalize()}: {f.text}\n  {f.remedy}" for f in report.findings]
    print(printable("\n".join(lines + ["\nNothing wrong was found."] * (not report.findings))))
    findings = [finding._asdict() for finding in report.findings]
    return {"ok": report.ok, "facts": report.facts, "findings": findings}


def plot(**given: Any) -> None:
    """Draw learning curves over seeds, and compare configurations."""
    results = hotlap.plot(**given)
    rows = [["ENVIRONMENT", "CONFIGURATION", "SEEDS", "STEPS", "SECONDS", "IQM", "95% INTERVAL"]]
    for each in results:
        counts = [f"{count:,.0f}" for count in (each.seeds, each.steps, each.seconds)]
        cells = _interval_as_cells((each.iqm, each.low, each.high))
        rows.append([each.env, each.label, *counts, *cells])
    print_table(rows)
    say(f"These are the last values of {results[0].metric}. The picture is {given['out']}.")


def export(**given: Any) -> None:
    """Write a run's policy as ONNX, as a C header or as a NumPy file."""
    path = hotlap.export(**given)
    _say_which_checkpoint(given["run"], given)
    say(f"The policy is in {path}.")
    if path.suffix.lower() == ".py":
        opening = given.keys() & {"run", "checkpoint", "role", "algo", "network"}
        spec = hotlap.load(**{name: given[name] for name in opening}, device="cpu").spec
        say(f"  input   observation: {spec.observations}\n  output  action: {spec.actions}")
        say(f"Call reset() for each episode, then act(observation{', mask' * bool(spec.mask)}).")
    if path.suffix.lower() != ".onnx":
        return
    import onnx

    graph = onnx.load(path).graph
    for role, values in (("input", graph.input), ("output", graph.output)):
        for port in values:
            tensor = port.type.tensor_type
            shape = ", ".join(size.dim_param or str(size.dim_value) for size in tensor.shape.dim)
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            say(f"  {role:<8}{port.name}: {dtype} [{shape}]")


COMMANDS: dict[str, Callable[..., Any]] = {"train": train, "resume": resume, "tune": tune}
COMMANDS |= {"eval": evaluate, "play": play, "check": check, "plot": plot, "export": export}

_PRESET = click.Argument(["name"], required=False, help="Show this preset's settings.")


@click.command(params=[_PRESET, JSON])
def presets(name: str | None, as_json: bool) -> None:
    """List the tuned settings that come with Hotlap."""
    chosen = [tuned.named(name)] if name else tuned.every()
    if as_json:
        print_json({preset.name: _preset_as_json(preset) for preset in chosen})
        return
    print(f"{'PRESET':<18}{'ALGORITHM':<11}{'STEPS':>10}  ENVIRONMENT")
    for preset in chosen:
        for algorithm, settings in preset.algorithms.items():
            mark = "  (never run)" * (algorithm in preset.never_run)
            env = preset.env or "any, with --preset"
            print(f"{preset.name:<18}{algorithm:<11}{settings['steps']:>10,}  {env}{mark}")
            if name:
                print("\n".join(f"    {key} = {value}" for key, value in settings.items()))


def _preset_as_json(preset: tuned.Preset) -> Json:
    mark = {"never_run": preset.never_run} if preset.never_run else {}
    return {"env": preset.env, **preset.algorithms, **mark}
