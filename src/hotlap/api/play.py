"""`hotlap.play`."""

import contextlib
import os
import time
from collections.abc import Iterator, Mapping
from typing import Any

from hotlap.api.eval_roles import roles_in
from hotlap.api.eval_setup import EvalSetup, OpponentLike, PolicyLike
from hotlap.config import code
from hotlap.core import paths, terminal
from hotlap.core.errors import UsageError
from hotlap.core.paths import PathLike
from hotlap.envs.source import EnvLike
from hotlap.envs.wrappers import WrapperLike
from hotlap.launch.entry import public
from hotlap.media.screen import Closed
from hotlap.media.video import open_video
from hotlap.media.window import Window
from hotlap.policy.scores import Scores
from hotlap.runs import config as configs
from hotlap.runs.folder import RunFolder
from hotlap.spaces.reading import FIRST_ROLE

_SECONDS_BETWEEN_LOOKS = 0.5


@public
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
    sample: bool | None = None,
    opponent: OpponentLike | None = None,
    role: str | None = None,
    env_args: Mapping[str, Any] | None = None,
    wrapper: WrapperLike | None = None,
    wrapper_args: Mapping[str, Any] | None = None,
    eval_max_steps: int | str | None = None,
    eval_max_repeats: int | str | None = None,
    max_entities: int | str | None = None,
    checkpoint: str | int | None = None,
    algo: code.AlgoLike | None = None,
    network: code.NetworkLike | None = None,
    device: str = "cpu",
    trust: bool = False,
) -> Scores | None:
    """Show episodes in a window, or write them to `video`: an .mp4 or a .gif.

    `policy` and the episodes are those of `evaluate`. With `random`, `policy` is an environment
    instead. `follow` plays a run's newest checkpoint repeatedly while the run is training; in a
    video, it plays each checkpoint once. With no `role`, all the roles of a run play, and the
    scores are the first role's. Returns the last scores, or None if the window was closed first.
    """
    given = dict(locals())
    stored = paths.anchored(policy) if isinstance(policy, str | os.PathLike) else None
    is_run = bool(stored and stored.is_dir())
    if random and (env is not None or is_run):
        raise UsageError(
            "--random takes an environment alone, as in: hotlap play mario/1-1 --random"
        )
    if random:
        given |= {"policy": "random", "env": policy, "role": role or FIRST_ROLE}
    elif stored and role is None and (roles := roles_in(stored)):
        _, record = configs.read_run(RunFolder.existing(stored, roles[0]).config)
        rules = record.spec.reading.game
        has_rivals = rules and (rules.teams[1:] or rules.rivals_within)
        given |= {"role": roles[0], "opponent": opponent or (policy if has_rivals else None)}
        given["is_own_opponent"] = opponent is None
    elif stored and policy != "random" and not (is_run or stored.is_file()):
        raise UsageError(
            f"{policy} is not a run folder. Check the path. To look at an environment before "
            "training, add --random."
        )
    if follow and (checkpoint is not None or not is_run):
        raise UsageError("--follow plays the newest checkpoint of a run folder, and no other.")
    setups = _newest(given, not video) if follow else [EvalSetup(given)]
    scores = None
    path = None if video is None else paths.anchored(video)
    screen = open_video(path, show_observation) if path else Window(show_observation)
    with screen, contextlib.suppress(Closed):
        for turn, setup in enumerate(setups):
            player = setup.player(setup.subject)
            scores = setup.play(setup.subject, player, turn, watch=screen.watch)
            if follow:
                terminal.say(f"  {scores.describe()}")
    return scores


def _newest(given: Mapping[str, Any], repeats: bool) -> Iterator[EvalSetup]:
    """Yield the newest checkpoint's setup, until training has ended and the last was played."""
    run, shown = given["policy"], None
    while True:
        training, folder = RunFolder(run).is_busy(), RunFolder.existing(run, given["role"])
        step = max(folder.checkpoints.current_steps(), default=None)
        is_new = step is not None and (folder.path, step) != shown
        if not (is_new or training):
            folder.checkpoints.open("last")  # Refuses a run that has none.
            return
        if step is None or not (is_new or repeats):
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            continue
        if is_new:
            try:
                setup = EvalSetup({**given, "policy": folder.path, "checkpoint": step})
            except UsageError:
                if step in folder.checkpoints.steps():
                    raise
                continue  # Training has removed it meanwhile.
        shown = folder.path, step
        terminal.say(f"Playing {setup.source.label} with the checkpoint of step {step:,}.")
        yield setup
