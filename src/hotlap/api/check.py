"""`hotlap.check`."""

import contextlib
import dataclasses
import traceback
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np

from hotlap import presets
from hotlap.config import arguments, code
from hotlap.core import seeds
from hotlap.core.errors import HotlapError, UsageError
from hotlap.core.terminal import number
from hotlap.envs import resolving
from hotlap.envs.base import Envs, HasRoles, Options
from hotlap.envs.check import conformance, notices, survey
from hotlap.envs.check.survey import Survey
from hotlap.envs.copies import CannotBuildAnother
from hotlap.envs.opening import open_envs, stacking
from hotlap.envs.source import EnvLike, Source
from hotlap.envs.wrappers import WrapperLike, Wrappers
from hotlap.launch.entry import public
from hotlap.monitor.diagnosis import for_equal_returns
from hotlap.runs.settings import RunSettings
from hotlap.spaces.entities import ListTooLong
from hotlap.spaces.reading import USUAL, SpaceOptions

_SECONDS = 1.5
_LARGE = 1000
_ENOUGH_STEPS, _ENOUGH_EPISODES = 500, 20


class Finding(NamedTuple):
    """An error would stop training. With a warning, training runs but may not do what is meant."""

    level: Literal["error", "warning"]
    text: str
    remedy: str


@dataclasses.dataclass(frozen=True)
class Report:
    facts: dict[str, str]
    findings: list[Finding]

    @property
    def ok(self) -> bool:
        return all(finding.level != "error" for finding in self.findings)


@public
def check(
    env: EnvLike,
    *,
    env_args: Mapping[str, Any] | None = None,
    wrapper: WrapperLike | None = None,
    wrapper_args: Mapping[str, Any] | None = None,
    backend: str = "auto",
    mask: str = "auto",
    max_episode_steps: int | str | None = None,
    ignore: Sequence[str] | str = (),
    grids: Sequence[str] | str = (),
    picks: str | None = None,
    frame_stack: int | str | None = None,
    roles: Sequence[str] | str | None = None,
    teams: Sequence[str] | str | None = None,
) -> Report:
    """Play at random for a few seconds, and report what the trainer will see and what is wrong.

    Raises `UsageError` for an environment that cannot be built, or whose API is not Gymnasium's.
    """
    run = RunSettings(**RunSettings.among(locals()))
    source = resolving.resolve(env).on_backend(run.backend).with_args(env_args or {})
    source = arguments.wrapped(source, Wrappers(), wrapper, wrapper_args, False)
    source = dataclasses.replace(source, max_episode_steps=run.max_episode_steps)
    return _report(source, run.mask, run.reading(USUAL))


def _report(source: Source, mask: str, reading: SpaceOptions) -> Report:
    report = Report({"environment": f"{source.label}, on {source.backend}"}, [])
    try:
        for notice in _examine(source, Options(mask, reading=reading), report.facts):
            report.findings.append(Finding("warning", *notice))
    except ListTooLong as error:
        return _report(source, mask, dataclasses.replace(reading, room=error.room))
    except HasRoles as found:
        for role in found.rules.roles:
            part = _report(source, mask, dataclasses.replace(reading, role=role, game=found.rules))
            shared = {name: part.facts.pop(name, "") for name in ("environment", "players")}
            report.facts.update(shared | {f"{role}: {name}": x for name, x in part.facts.items()})
            report.findings.extend(x._replace(text=f"For {role}: {x.text}") for x in part.findings)
    except UsageError:
        raise
    except Exception as error:
        own = isinstance(error, HotlapError)
        text = str(error) if own else "".join(traceback.format_exception(error)).rstrip()
        report.findings.insert(0, Finding("error", text, "Fix the environment at that step."))
    return report


def _examine(source: Source, options: Options, facts: dict[str, str]) -> Iterator[tuple[str, str]]:
    """Fills in `facts`, and yields each warning with its remedy."""
    with contextlib.ExitStack() as stack:
        envs = stack.enter_context(open_envs(source, 1, options))
        envs.reset(first := seeds.env_seeds(0, "train", envs.size))
        if envs.spec.observations.lists and not options.reading.picks:
            lists = survey.Lists.of(envs)
            fitting = notices.fitting_picks(envs.spec, lists.longest)
            yield from notices.unused_picks(fitting)
            if fitting and lists.error:  # Random play has probably chosen beyond a list's end.
                facts["picks"] = f"{fitting[0]}, assumed because random play fails without it"
                reading = dataclasses.replace(options.reading, picks=fitting[0])
                options = dataclasses.replace(options, reading=reading)
                stack.close()
                envs = stack.enter_context(open_envs(source, 1, options))
            envs.reset(first)
        spec, backend = envs.spec, envs.backend
        facts |= {"observations": str(spec.observations), "actions": str(spec.actions)}
        facts |= {**envs.facts, "action mask": str(spec.mask or "none")}
        facts["algorithms"] = ", ".join(code.fitting(spec))
        yield from envs.notices
        # Compile the step first, so that compiling does not use up the survey's time.
        if backend == "jax":
            envs.step(envs.random_actions(np.random.default_rng(0)))
            envs.reset(first)
        seen = Survey.of(envs, _SECONDS)
        facts |= _describe(seen, envs)
        yield from _warnings(seen, envs)
        repeats, saved = survey.repeats(envs, first, _SECONDS / 4), _save_in_a_later_episode(envs)
    facts["same seed"] = "gives the same episode" if repeats else "gives another episode"
    if not repeats:
        yield (
            "One seed and the same actions gave two different episodes, so no run will repeat.",
            "Draw only from self.np_random, and let reset() clear all that an episode changes.",
        )
    if exact := any(saved):
        with open_envs(source, 1, options) as envs:
            envs.reset(first)
            exact = all(envs.restore(saved, seeds.env_seeds(0, "restart", envs.size)))
        if repeats and not exact:
            yield (
                "A later episode could not be played again from its random state and its actions.",
                "For an exact resume, draw from self.np_random, and keep nothing across episodes.",
            )
    facts["resume"] = "is exact" if exact else "starts the episodes under way anew"
    if source.backend == backend == "gymnasium" and not source.is_instance:
        build = stacking(source, options).build
        with contextlib.suppress(CannotBuildAnother), contextlib.closing(build()) as plain:
            faults = conformance.faults(plain, spec) if isinstance(plain, gym.Env) else ()
            for text, remedy in faults:
                yield f"Gymnasium's checker says: {text}", remedy


def _save_in_a_later_episode(envs: Envs) -> list[dict[str, Any] | None]:
    """Save the state after the second episode, since two resets alone may reproduce that one."""
    ended = 0
    for step in survey.wander(envs, 2, _SECONDS / 2, 10_000):
        if (ended := ended + len(step.episodes)) > 2:
            break
    for _ in survey.wander(envs, 3, _SECONDS / 4, 7):
        pass
    return envs.save()


def _describe(seen: Survey, envs: Envs) -> dict[str, str]:
    steps, count = len(seen.rewards), len(seen.episodes)
    facts = {"time limit": f"{envs.time_limit:,} steps" if envs.time_limit else "none declared"}
    facts["episodes"] = f"{count:,} ended in {steps:,} random steps, {seen.truncated:,} truncated"
    if steps < _ENOUGH_STEPS and count < _ENOUGH_EPISODES:
        facts["episodes"] += "; too few to tell whether rewards come or episodes end"
    if count:
        facts["lengths"] = _spread([episode.length for episode in seen.episodes])
        facts["returns"] = _spread([episode.score for episode in seen.episodes])
    facts["rewards"] = _spread(seen.rewards)
    if seen.legal_share:
        facts["legal actions"] = f"{np.mean(seen.legal_share):.0%} on average"
    facts["speed"] = f"{steps / seen.seconds:,.0f} steps/s, in one process"
    # The speed of a single JAX environment says nothing about that of a batch.
    if envs.backend != "jax" and (advice := presets.advice_on_steps(seen.seconds / max(steps, 1))):
        facts["advice"] = advice
    return facts


def _spread(values: list[Any]) -> str:
    low, mean, high = (number(float(f(values))) for f in (np.min, np.mean, np.max))
    return f"{low} to {high}, mean {mean}"


def _warnings(seen: Survey, envs: Envs) -> Iterator[tuple[str, str]]:
    steps, lengths = len(seen.rewards), {episode.length for episode in seen.episodes}
    is_enough = steps >= _ENOUGH_STEPS or len(seen.episodes) >= _ENOUGH_EPISODES
    for first in seen.blow_ups[:1]:
        yield (
            f"{first} Such numbers ended {len(seen.blow_ups)} of {len(seen.episodes):,} episodes.",
            "Training leaves those out, and stops if they become common.",
        )
    if is_enough and not seen.episodes and not envs.time_limit:
        yield (
            f"No episode ended in {steps:,} steps, and there is no time limit.",
            "If episodes can go on for ever, train with --set max_episode_steps=N.",
        )
    if len(seen.episodes) > 4 and len(lengths) == 1 and min(lengths) > 1 and not seen.truncated:
        yield (
            f"Every episode terminated after exactly {min(lengths):,} steps.",
            "If that is a time limit which the observation does not show, return it as truncated. "
            "If random play just always fails there, all is well.",
        )
    remedy = for_equal_returns(envs, {}, code.fitting(envs.spec))
    if is_enough and not any(seen.rewards):
        text = f"Every reward in {steps:,} random steps was 0"
        yield f"{text}, so there may be nothing to learn from.", remedy
    elif len(seen.episodes) > 4 and len(returns := {x.score for x in seen.episodes}) == 1:
        text = f"Every episode of random play had a return of {number(min(returns))}"
        yield f"{text}, so there may be nothing to learn from.", remedy
    if (largest := max(map(abs, seen.rewards), default=0)) > _LARGE:
        yield (
            f"Rewards reach {number(largest)} in size. PPO, A3C and PQN scale them.",
            "For DQN, TD3 or SAC, set norm_reward=true.",
        )
    if is_enough and not seen.observation_changes:
        yield ("The observation never changed.", "Return the state that actions depend on.")
