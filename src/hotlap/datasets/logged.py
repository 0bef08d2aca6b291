"""A logged episode, and those of a Minari dataset."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from hotlap.core import extras
from hotlap.core.errors import UsageError, described
from hotlap.datasets.demonstrations import Demonstration
from hotlap.envs.episodes import finite_number
from hotlap.spaces.actions import children
from hotlap.spaces.fields import LARGEST, BadData, Path, dotted
from hotlap.spaces.observations import Observation
from hotlap.spaces.spec import Spec

MASKS, MINARI = "action_masks", "minari:"


class Logged(NamedTuple):
    """An episode, whose `arrays` are named as in an .npz file. The last mask may be missing."""

    arrays: Mapping[str, Any]
    rewards: Any
    terminated: bool

    def as_demonstration(self, spec: Spec) -> Demonstration:
        steps, actions = len(self.rewards), spec.actions
        observation = tuple(
            np.asarray(
                x.from_columns(lambda at: self._column("observations", at), steps + 1), x.dtype
            )
            for x in spec.observations.fields
        )
        parts = [self._column("actions", path) for path, _ in actions.leaves]
        if any(np.shape(part)[:1] != (steps,) for part in parts):
            raise BadData(f"there are {steps:,} rewards, but not as many actions")
        try:
            action, clipped = actions.encode_clipped(actions.nest(iter(parts)))
        except BadData:
            _read_each(range(steps), lambda i: actions.check(actions.nest(x[i] for x in parts)))
            raise
        reward = np.asarray(self.rewards)
        are_numbers = reward.dtype.kind in "fiub" and reward.size == steps
        if not (are_numbers and (abs(reward.astype(float)) < LARGEST).all()):
            _read_each(range(steps), lambda i: finite_number(reward[i], "the reward"))
        mask, reward = self._legal(spec, observation), reward.astype(np.float32).ravel()
        whole = Demonstration(observation, mask, action, reward, self.terminated, clipped)
        return whole.checked(spec)

    def _legal(self, spec: Spec, observation: Observation) -> np.ndarray | None:
        if (mask := spec.all_legal((steps := len(self.rewards)) + 1)) is None:
            return None
        given = self._masks(spec, steps)[: steps + (not self.terminated)]
        rows: Any = range(len(given))
        is_flat = isinstance(given, np.ndarray) and given.shape[1:] == mask.shape[1:]
        if is_flat and given.dtype.kind in "fiub" and not spec.actions.picks:
            mask[: len(given)] = legal = given != 0
            allows_any = [legal[:, own].any(1) for own in spec.actions.entries]
            rows = np.flatnonzero(~np.all([*allows_any, (given == legal).all(1)], 0))
        _read_each(rows, lambda i: mask.__setitem__(i, spec.read_mask(given[i], observation, i)))
        return mask

    def _column(self, root: str, path: Path) -> Any:
        if (name := array_name(root, *path)) not in self.arrays:
            raise BadData(f"the array {name} is missing")
        return self.arrays[name]

    def _masks(self, spec: Spec, steps: int) -> Any:
        assert spec.mask is not None
        root = ("observations", spec.mask.key) if spec.mask.place == "observation" else (MASKS,)
        if (masks := self.arrays.get(array_name(*root))) is None:
            parts = [self.arrays.get(array_name(*root, *path)) for path, _ in spec.actions.leaves]
            if not (sizes := [len(part) for part in parts if part is not None]):
                raise BadData(
                    f"there are no action masks, though the environment has {spec.mask}. "
                    "Log them too, or learn without them, with --set mask=none"
                )
            rows = ((None if x is None else x[step] for x in parts) for step in range(min(sizes)))
            masks = [spec.actions.nest(row) for row in rows]
        if len(masks) < steps:
            raise BadData(f"there are {len(masks):,} action masks for {steps:,} actions")
        return masks


def _read_each(steps: Iterable[int], read: Callable[[int], Any]) -> None:
    """Read the steps one by one, which is slow, so that an error can name its step."""
    for step in steps:
        try:
            read(step)
        except BadData as error:
            raise BadData(f"at step {step:,}, {error}") from None


def _load(name: str) -> Any:
    extras.require("minari", "A Minari dataset")
    import minari

    try:
        return minari.load_dataset(name := name.removeprefix(MINARI))
    except Exception as error:
        remedy = "`minari list local` shows those that are here, and `minari download` gets one."
        remedy = "Its format needs that package." if isinstance(error, ImportError) else remedy
        raise UsageError(f"Minari cannot open {name}. {described(error)}\n{remedy}") from None


@contextlib.contextmanager
def outline(name: str) -> Iterator[tuple[Any, Mapping[str, Any]]]:
    """A Minari dataset's two spaces, and the arrays of its first episode that can be read."""
    dataset, arrays = _load(name), (x.arrays for x in from_minari(name) if isinstance(x, Logged))
    yield (dataset.observation_space, dataset.action_space), next(arrays, {})


def from_minari(name: str) -> Iterator[Logged | BadData]:
    """For an episode that cannot be read, it yields the error instead."""
    dataset = _load(name)
    for number in range(len(dataset)):
        try:
            episode = dataset[number]
        except Exception as error:  # Each format's library has errors of its own.
            yield BadData(f"the data cannot be read ({described(error)})")
            continue
        infos = episode.infos or {}
        masks = infos.get("legal_action_mask", infos.get("action_mask", {}))
        tree = {"observations": episode.observations, "actions": episode.actions, MASKS: masks}
        yield Logged(dict(_flattened(tree)), episode.rewards, any(episode.terminations[-1:]))


def _flattened(tree: Any, *path: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(tree, Mapping | tuple):
        for key, child in children(tree).items():
            yield from _flattened(child, *path, key)
    else:
        yield array_name(*path), tree


def array_name(*path: Any) -> str:
    return dotted(path).replace("/", ".")
