"""Logging, evaluation, checkpoints and stopping, for every runner."""

import contextlib
import dataclasses
import functools
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from hotlap.compute.arrays import fill, name_arrays
from hotlap.core import terminal
from hotlap.core.errors import RunError
from hotlap.core.schedules import Schedules
from hotlap.monitor import events
from hotlap.monitor.budget import Allowance
from hotlap.monitor.diagnosis import Diagnosis
from hotlap.monitor.display import Display
from hotlap.monitor.evaluator import Evaluator
from hotlap.monitor.events import Callback, Event, Kind
from hotlap.monitor.history import History
from hotlap.monitor.runner import Progress, Runner, Tally
from hotlap.monitor.selection import Selection, reaches
from hotlap.monitor.signals import StopRequest
from hotlap.policy.policy import Policy
from hotlap.policy.scores import Scores
from hotlap.runs import stored, tensors
from hotlap.runs.checkpoint import Checkpoint
from hotlap.runs.folder import RunFolder
from hotlap.runs.logs import Log
from hotlap.runs.settings import RunSettings

_SECONDS_BETWEEN_REPORTS = 0.2

_HISTORY = dataclasses.asdict(History(recent_returns=[0.0], reported_metrics=[""]))


class _TrainingClock(threading.local):
    """A clock that leaves out evaluations, shared by all the runs that take turns in a thread."""

    _skipped = 0.0

    def now(self) -> float:
        return time.perf_counter() - self._skipped

    def skip_since(self, start: float) -> None:
        self._skipped += self.now() - start


_training = _TrainingClock()


class Monitor:
    """Advances a runner until the run is finished, and keeps the record of it."""

    def __init__(
        self,
        runner: Runner,
        evaluator: Evaluator | None,
        settings: RunSettings,
        schedules: Schedules,
        terms: str,
        quiet: bool,
        diagnosis: Diagnosis,
        policy_of: Callable[[Any], Policy],
    ) -> None:
        self._diagnosis, self._policy_of = diagnosis, policy_of
        self._runner, self._evaluator, self._settings = runner, evaluator, settings
        self._schedules, self._metrics = schedules, settings.episode_metrics
        self._display = Display(settings.steps, quiet, plays=runner.plays)
        self._stop = StopRequest()
        self.history = History()
        self._selection = Selection(settings, terms)
        self._saved_at: int | None = None
        self._row, self._callback_keys = dict[str, float](), set[str]()
        self.cut_short = False
        """Whether a callback or `max_seconds` stopped the run."""
        self._steps_timed, self._seconds_timed, self._warming_up = 0, 0.0, False
        self._seconds_evaluating, self._out_of_time = 0.0, False

    def restore(self, checkpoint: Checkpoint) -> None:
        saved = checkpoint.state(self._runner.model)
        with tensors.reporting_damage(checkpoint.path):
            stored.require_like(saved, {"history": _HISTORY, "runner": self._runner.save()})
            self.history = history = History(**saved["history"])
            stored.require_like([*history.latest.values()], [0.0])
            stored.require_like([[total / n, n] for total, n in history.sums.values()], [(0.0, 0)])
            restarted = self._runner.restore(saved["runner"])
        self._selection.best, self._selection.first = checkpoint.best, checkpoint.first
        self._saved_at = checkpoint.step
        if restarted:
            terminal.say(
                f"{restarted} of the {self._settings.envs} episodes under way could not be played "
                "again, and start anew. Everything else is restored."
            )

    @contextlib.contextmanager
    def watching(
        self, folder: RunFolder, log: Log, callbacks: Sequence[Callback], first: dict[str, float]
    ) -> Iterator[None]:
        """The context for `advance`.

        With `first`, a clone's metrics, step 0 is logged and evaluated.
        """
        self._folder, self._log, self._callbacks = folder, log, callbacks
        folder.checkpoints.sweep()
        self._selection.forget_lost(folder.checkpoints.is_intact)
        self._last_save = time.perf_counter()
        with self._stop, self._display.live:
            self._notify("start")
            if first:
                self._write_row(first | {"seconds": 0.0}, bool(self._settings.eval_every))
            self._save()
            self._reevaluate_best()
            self._clock = _training.now()
            self._end = time.perf_counter() + (self._settings.max_seconds or math.inf)
            try:
                yield
            except Exception as error:
                error.add_note(
                    f"The run had taken {max(self.history.step, self._runner.step):,} steps. "
                    f"Its last checkpoint, of step {self._saved_at:,}, is in {folder.path}."
                )
                raise
            self._save()

    def advance(self) -> None:
        """Train until something is due, and do it. Call it while `watching`, until `finished`."""
        settings = self._settings
        next_task = settings.next_task(self.history.step)
        next_save = self._last_save + (settings.checkpoint_seconds or math.inf)
        deadline = min(time.perf_counter() + _SECONDS_BETWEEN_REPORTS, next_save, self._end)

        def is_due(step: int) -> bool:
            return step >= next_task or time.perf_counter() > deadline or bool(self._stop.signal)

        self._record(self._runner.advance(is_due))
        if self._out_of_time and not self.finished:
            self._display.note(f"The run stops at max_seconds={settings.max_seconds:g}.")
            self.cut_short = True

    @property
    def signal(self) -> int | None:
        return self._stop.signal

    @property
    def has_reached_target(self) -> bool:
        return self.history.reached is not None and self.history.reached == self._settings.stop_at

    @property
    def finished(self) -> bool:
        stopped = self.cut_short or self.signal is not None
        return stopped or self.has_reached_target or self.history.step >= self._settings.steps

    @property
    def _is_last(self) -> bool:
        """If `max_seconds` stops a run that has a best, its last weights are evaluated too."""
        has_best = self._selection.step is not None
        return self.history.step >= self._settings.steps or (self._out_of_time and has_best)

    @property
    def steps_per_second(self) -> float:
        """Since the start or the resume, without compilation, warm-up and evaluation."""
        return self._steps_timed / self._seconds_timed if self._seconds_timed else 0.0

    def _record(self, progress: Progress) -> None:
        history, before = self.history, self.history.step
        now, clock = time.perf_counter(), _training.now()
        seconds, self._clock = clock - self._clock, clock
        self._out_of_time = now > self._end
        is_first = "episode/blow_ups" not in history.latest
        tally = progress.tally = progress.tally or Tally.of(progress.episodes, self._metrics)
        first = next(filter(None, (x.blow_up for x in progress.episodes)), "")
        history.count_blow_ups(tally, first, self._settings.envs)
        if is_first and first:
            self._display.note(f"{first} Such episodes are left out: see episode/blow_ups.")
        history.add(progress, self._metrics, seconds)
        self._diagnosis.see(progress.episodes, tally.extreme_returns)
        if not progress.warming_up:
            self._diagnosis.time(progress.seconds, progress.steps)
        if self._warming_up and not progress.warming_up:
            self._steps_timed, self._seconds_timed = 0, 0.0
        self._warming_up = progress.warming_up
        self._steps_timed += progress.steps
        self._seconds_timed += seconds
        self._do_periodic_tasks(before)
        if 0 < self._settings.checkpoint_seconds < now - self._last_save:
            self._save()
        self._display.show(history, self.steps_per_second, self._diagnosis.seconds, self.finished)

    def _do_periodic_tasks(self, before: int) -> None:
        """Log, evaluate and save, if the last advance crossed a multiple of their intervals."""
        history, settings, done = self.history, self._settings, self._is_last
        due = {
            k for k, n in settings.intervals().items() if done or history.step // n > before // n
        }
        if due & {"log", "eval"}:
            rates = self._schedules.at(self._runner.step)
            row = history.take_row() | {f"train/{name}": rate for name, rate in rates.items()}
            row |= {"seconds": history.seconds, "steps_per_second": self.steps_per_second}
            self._write_row(row, evaluates="eval" in due)
        is_kept = history.step in (self._selection.step, self._selection.first)
        if "checkpoint" in due or ("eval" in due and is_kept):
            self._save()

    def _write_row(self, row: dict[str, float], evaluates: bool) -> None:
        means = self._evaluate() if evaluates else {}
        row |= {f"eval/{name}": mean for name, mean in means.items()}
        self._log.write(self.history.step, row)
        self._row = row
        self._display.add_row(row, self._diagnosis.real_value())
        self._display.note(*self._diagnosis.of_row(self.history.step, row))
        self._notify("log")
        if means:
            self._notify("evaluation")

    def conclude(self) -> Scores | None:
        """Score the final weights, and point out metrics that were asked for but never came."""
        for metric in self._metrics:
            if self.history.episodes and metric.name not in self.history.reported_metrics:
                said = f"No training episode had {metric.key!r} in its info. Is it misspelt?"
                terminal.say(self._display.prefix + said)
        if not (self.cut_short or self.has_reached_target):
            self._display.note(*self._diagnosis.of_last_step(self._settings.steps))
        self._display.note(*self._diagnosis.at_the_end())
        scores = self._keep_closing_score() if self._evaluator else None
        self._row |= {f"score/{name}": x for name, x in (scores.means() if scores else {}).items()}
        self._notify("end", scores)
        return scores

    def _keep_closing_score(self) -> Scores:
        scores, during = self._closing_score, self.history.eval_steps
        kept = {"step": self.history.step, "mean": scores.mean, "interval": scores.estimate[1:3]}
        kept |= {"returns": scores.returns, "lengths": scores.lengths, "means": scores.means()}
        self._folder.keep_score(kept | {"earlier_eval_steps": during})
        if scores.cut:
            self._display.note(
                f"{len(scores.cut)} episodes of the final evaluation were cut short, "
                "by eval_max_steps or eval_max_repeats."
            )
        self._display.note(
            f"Evaluation took {self._seconds_evaluating:,.1f} s: {during:,} steps during the run, "
            f"and {sum(scores.lengths):,} for the closing score."
        )
        return scores

    @functools.cached_property
    def _closing_score(self) -> Scores:
        assert self._evaluator is not None
        with self._evaluating():
            return self._evaluator.closing_score(self.policy(), self.history.step)

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        start = _training.now()
        yield
        self._seconds_evaluating += _training.now() - start
        if self.finished or not self._runner.runs_in_background:
            _training.skip_since(start)

    def _evaluate(self) -> dict[str, float]:
        """Evaluate if the budget allows, and return the means.

        At the end the closing score can serve.
        """
        assert self._evaluator is not None
        history, policy = self.history, self.policy()
        if allowance := self._evaluator.allowance(history, self._is_last):
            with self._evaluating():
                scores = self._evaluator.score(policy, *allowance)
            history.eval_steps += sum(scores.lengths)
            history.eval_episodes = allowance.episodes
            if self._is_last and scores.cut and allowance.steps_each < self._evaluator.longest:
                # Episodes that the budget cut could make these weights lose to worse ones.
                scores = self._closing_score
        elif self._is_last:
            scores = self._closing_score
            allowance = Allowance(len(scores.returns), self._evaluator.longest)
        else:
            return {}
        means, step, selection = scores.means(), self.history.step, self._selection
        cut = f" ({len(scores.cut)} episodes cut short)" if scores.cut else ""
        self._display.note(f"Evaluation at step {step:,}: {scores.describe()}{cut}")
        self._diagnosis.evaluations.append(scores.estimate)
        if selection.consider(step, means, self._match(policy, scores, allowance)):
            self._folder.require_in_place()
            with self._evaluating():
                self._evaluator.film(policy, self._folder.path / "videos" / f"{step:012d}")
        if selection.is_first(step, means):
            name = self._settings.keep_first
            self._display.note(f"This is the first {name}. It is kept as --checkpoint first.")
        if self._settings.target and reaches(self._settings, means, *self._settings.target):
            self.history.reached = self._settings.stop_at
            self._display.note(f"That reaches stop_at={self._settings.stop_at}.")
        return means | {"cut": len(scores.cut)} if scores.cut else means

    def _match(self, policy: Policy, scores: Scores, allowance: Allowance) -> list[int]:
        """The outcomes against the best checkpoint, if that is how the best is chosen."""
        evaluator, step = self._evaluator, self._selection.step
        if not (evaluator and evaluator.has_matches) or step is None:
            return []
        with self._evaluating():
            match = evaluator.match(policy, scores, self.policy(step), step, allowance)
        self.history.eval_steps += sum(match.lengths)
        shares = {name: share.mean for name, share in match.shares().items()}
        self._display.note(f"Against the best, of step {step:,}: {terminal.numbers(shares)}")
        return match.outcomes

    def policy(self, step: int | None = None, folder: RunFolder | None = None) -> Policy:
        """The current policy, or the one that was saved at `step`."""
        model = self._runner.model
        if step is not None:
            weights = fill(model, (folder or self._folder).checkpoints.open(step).model())
            model = jax.device_put(weights, jax.tree.leaves(model)[0].device)
        return self._policy_of(model)

    def _reevaluate_best(self) -> None:
        """Evaluate the best checkpoint again if the evaluation settings changed on resume."""
        selection, step = self._selection, self._selection.step
        if step is None or self.finished:
            return
        if not self._settings.eval_every:
            terminal.say(
                f"Nothing is evaluated from here on, so step {step:,} is no longer the best."
            )
            selection.best = None
        elif selection.outdated:
            assert self._evaluator is not None
            episodes = self.history.eval_episodes if self._evaluator.has_budget else 0
            episodes = episodes or int(self._settings.eval_episodes)
            scores = self._evaluator.at(step).score(self.policy(step), episodes)
            selection.best = None
            selection.consider(step, scores.means())

    def _save(self) -> None:
        step = self.history.step
        if step == self._saved_at:
            return
        model = name_arrays(self._runner.model)
        for name, array in model.items():
            if not np.isfinite(array).all():
                raise RunError.diverged(f"the weights {name} are not finite", step)
        self._log.sync()
        checkpoints, selection = self._folder.checkpoints, self._selection
        with self._runner.paused():
            state = {"history": dataclasses.asdict(self.history), "runner": self._runner.save()}
            checkpoints.write(step, model, state, selection.best, selection.first)
        self._saved_at, self._last_save = step, time.perf_counter()
        self._prune()
        self._notify("checkpoint")

    def _prune(self, *others: int | None) -> None:
        chosen = self._selection.step, self._selection.first, *others
        self._folder.checkpoints.prune(self._settings.keep_checkpoints, *chosen)

    def _notify(self, kind: Kind, scores: Scores | None = None) -> None:
        step, stop = self.history.step, functools.partial(setattr, self, "cut_short", True)
        stop = (lambda: None) if kind == "end" else stop  # type: ignore[assignment]
        for callback in self._callbacks:
            metrics = dict(self._row)
            callback(Event(kind, step, metrics, self._folder.path, stop, self.policy, scores))
            if added := events.added_to(self._row | {"step": step}, metrics, self._callback_keys):
                self._log.write(step, added)
                self._row = self._row | added
                self._callback_keys |= added.keys()
