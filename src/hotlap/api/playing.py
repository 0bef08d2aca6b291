"""`hotlap.play`."""

import contextlib
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from hotlap.agents import episodes as playing
from hotlap.agents.policy import Policy
from hotlap.agents.scores import Scores
from hotlap.api import code
from hotlap.api.loading import load
from hotlap.api.match import Match, PolicyLike
from hotlap.core import terminal
from hotlap.core.errors import UsageError
from hotlap.envs.source import EnvLike
from hotlap.media.screen import Closed, Screen
from hotlap.media.video import open_video
from hotlap.media.window import Window
from hotlap.runs.folder import PathLike, RunFolder

_SECONDS_BETWEEN_LOOKS = 0.5


def play(
    policy: PolicyLike | EnvLike,
    env: EnvLike | None = None,
    *,
    video: PathLike | None = None,
    random: bool = False,
    follow: bool = False,
    show_observation: bool = False,
    episodes: int | str = 1,
    seed: int | str = 0,
    sample: bool = False,
    env_args: Mapping[str, Any] | None = None,
    eval_max_steps: int | str | None = None,
    checkpoint: str | int | None = None,
    algo: code.AlgoLike | None = None,
    network: code.NetworkLike | None = None,
) -> Scores | None:
    """Show episodes in a window, or write them to `video`: an .mp4 or a .gif.

    `policy` and the episodes are those of `evaluate`. With `random`, it is an environment instead.
    `follow` plays a run's newest checkpoint, again and again while the run is training; in a
    video, each once. Returns the scores last played, or None if the window was closed before.
    """
    subject: Any = policy
    is_run = isinstance(policy, str | os.PathLike) and Path(policy).expanduser().is_dir()
    if random and (env is not None or is_run):
        raise UsageError(
            "--random takes an environment alone, as in: hotlap play mario/1-1 --random"
        )
    if random:
        subject, env = "random", policy  # type: ignore[assignment]
    elif isinstance(policy, str | os.PathLike) and policy != "random" and not is_run:
        raise UsageError(
            f"{policy} is not a run folder. Check the path. To look at an environment before "
            "training, add --random."
        )
    if follow and (checkpoint is not None or not is_run):
        raise UsageError("--follow plays the newest checkpoint of a run folder, and no other.")
    given = {"episodes": episodes, "seed": seed, "sample": sample, "eval_max_steps": eval_max_steps}
    match = Match(subject, env, env_args, checkpoint, algo, network, **given)
    players = _newest(subject, algo, network, not video) if follow else [match.subject]
    scores = None
    with (
        _screen(video, match.source.label, show_observation) as screen,
        match.open(match.subject, 1, renders=True) as envs,
        contextlib.suppress(Closed),
    ):
        for turn, who in enumerate(players):
            seeds, cap = match.seeds(turn * match.terms.episodes), match.terms.eval_max_steps
            scores = playing.play(match.player(who), envs, seeds, match.metrics, cap, screen.watch)
            if follow:
                terminal.say(f"  {terminal.numbers(scores.means())}")
    return scores


def _screen(video: PathLike | None, title: str, show_observation: bool) -> Screen:
    if video is None:
        return Window(f"Hotlap: {title}", show_observation)
    return open_video(Path(video).expanduser(), show_observation)


def _newest(run: PathLike, algo: Any, network: Any, repeats: bool) -> Iterator[Policy]:
    """The newest policy each time, until training has ended and its last has been played."""
    shown = None
    while True:
        folder = RunFolder.existing(run)
        training = RunFolder(run).is_busy()
        newest = folder.path, folder.checkpoints.steps()[-1]
        if newest != shown:
            try:
                policy = load(*newest, algo=algo, network=network)
            except UsageError:
                if newest[1] in folder.checkpoints.steps():
                    raise
                continue  # Training has removed it meanwhile.
        elif not training:
            return
        elif not repeats:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            continue
        shown = newest
        terminal.say(f"Playing the checkpoint of step {newest[1]:,}.")
        yield policy
