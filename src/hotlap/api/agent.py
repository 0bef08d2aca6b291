"""`hotlap.Agent`."""

import math
from typing import Any, Self

import gymnasium as gym
import numpy as np

from hotlap.agents import arrays, devices
from hotlap.agents.compiled import Bound
from hotlap.agents.replay_learner import ReplayLearner, fit_to_memory
from hotlap.algos.off_policy import OffPolicy
from hotlap.api import code
from hotlap.core import schedules, seeds, usercode
from hotlap.core.errors import RunError, UsageError
from hotlap.envs.actions import Actions
from hotlap.envs.base import Step
from hotlap.envs.episodes import finite_number
from hotlap.envs.masks import MaskSource, find_mask, read_mask
from hotlap.envs.observations import BadData, Observation, Observations
from hotlap.envs.spec import Spec
from hotlap.runs import agent_file
from hotlap.runs.config import Config
from hotlap.runs.folder import PathLike
from hotlap.runs.settings import RunSettings


class Agent:
    """DQN, TD3 or SAC, for a simulator that owns the loop: `act`, `observe`, `learn`.

    `steps` is the length of the algorithm's schedules. The agent can go on beyond it.
    """

    _expected: Observation

    def __init__(
        self,
        algo: code.AlgoLike,
        observation_space: gym.Space,
        action_space: gym.Space,
        seed: int = 0,
        *,
        steps: int = 100_000,
        network: code.NetworkLike | None = None,
        device: str = "auto",
    ) -> None:
        cls = code.algorithm_class(algo)
        algorithm = algo if isinstance(algo, cls) else cls()
        if not isinstance(algorithm, OffPolicy):
            raise UsageError(
                f"An Agent learns from replay, which {cls.__name__} does not. "
                "Use DQN, TD3 or SAC, or give hotlap.train the environment."
            )
        actions = Actions.of(action_space)
        # Masks may come at any time, so replay always has room for them.
        mask = MaskSource("method", "mask") if actions.discrete else None
        spec, given = Spec(Observations.of(observation_space), actions, mask), algorithm.changed()
        algorithm = fit_to_memory(algorithm.fit(spec, 1, given), spec, 1, given)
        self._start(algorithm, spec, code.network_of(network), None, seed, steps, device)

    @property
    def steps(self) -> int:
        """How many steps have been observed."""
        return self._core.steps

    def act(self, observation: Any, mask: Any = None, deterministic: bool = False) -> Any:
        """An action that explores, as in training, or else the best."""
        batch, legal = self._observation(observation), self._mask(mask, observation, "mask")
        self._uses_masks |= mask is not None
        actions = self._spec.actions
        if deterministic:
            action = self._call("act", batch, legal, None, None)[0]
        elif self._core.warming_up:
            action = actions.random(self._rng, 1, legal)
        else:
            noise = self._algo.noise(self._rng, self._shapes, self._rates(), 1)
            action = self._call("act", batch, legal, None, noise)[0]
        return actions.first(actions.decode(action))

    def observe(
        self,
        observation: Any,
        action: Any,
        reward: float,
        next_observation: Any,
        *,
        terminated: bool,
        truncated: bool = False,
        next_mask: Any = None,
    ) -> None:
        """Keep a copy of one step. `next_observation` is the episode's own, also at its end."""
        before, after = self._observation(observation), self._observation(next_observation)
        legal = self._spec.all_legal(1)
        legal = legal if terminated else self._mask(next_mask, next_observation, "next_mask")
        rewards = np.array([finite_number(reward, "the reward")], np.float32)
        chosen = self._action(action)
        self._uses_masks |= next_mask is not None
        ended, cut, valid = (np.array([bool(flag)]) for flag in (terminated, truncated, True))
        if self._expected and not all(map(np.array_equal, self._expected, before)):
            # This step does not follow the last, so no n-step return may span the two.
            self._core.replay.cut(valid)
        self._expected = after if self._algo.n_steps > 1 else ()
        step = Step(before, None, rewards, ended, cut, after, legal, valid, [])
        self._core.observe([step], [chosen])

    def learn(self) -> dict[str, float]:
        """Take the gradient steps that are due. Returns their metrics: none if none was due."""
        if self._stalling and self.steps > self._run.steps:
            raise UsageError(
                f"{self._stalling[0]} has fallen to zero, so nothing is learned after step "
                f"{self._run.steps:,}. Give the Agent more steps=, or a rate that ends above zero."
            )
        updates, metrics = self._core.learn(self._rates())
        if updates:
            self._stale.update(self._bound)
        for name, value in metrics.items():
            if not math.isfinite(value):
                raise RunError.diverged(f"{name} is {value}", self.steps)
        return metrics

    def q_values(self, observation: Any, action: Any = None) -> np.ndarray | float:
        """The value of `action`. With none: of every discrete action, or of the policy's own."""
        chosen = None if action is None else self._action(action)
        q = self._call("q_values", self._observation(observation), chosen)[0]
        return q if q.ndim else float(q)

    def save(self, path: PathLike) -> None:
        """Write all of the agent to a file, or to `agent.safetensors` in a folder that exists."""
        agent_file.write(
            path,
            {
                "algo": code.algorithm_name(type(self._algo)),
                "network": self._network,
                "settings": self._algo.as_dict(),
                "spec": self._spec.to_dict(),
                "seed": self._run.seed,
                "steps": self._run.steps,
                "uses_masks": self._uses_masks,
                "mask_key": self._mask_key,
                "expected": self._expected,
                "random_state": self._rng.bit_generator.state,
                "model": arrays.name_arrays(self._core.learner.model),
                "core": self._core.save(),
            },
        )

    @classmethod
    def load(
        cls,
        path: PathLike,
        *,
        algo: code.AlgoLike | None = None,
        network: code.NetworkLike | None = None,
        device: str = "auto",
    ) -> Self:
        """The agent as it was saved. The user's own `algo` or `network` has to be given again."""
        saved = agent_file.read(path)
        kind = code.recorded_class(algo, Config(algo=saved["algo"], settings=saved["settings"]))
        algorithm, spec = kind(**saved["settings"]), Spec.from_dict(saved["spec"])
        assert isinstance(algorithm, OffPolicy)
        agent = cls.__new__(cls)
        agent._start(
            fit_to_memory(algorithm, spec, 1, {"buffer_size"}),
            spec,
            code.network_of(network, saved["network"]),
            saved["model"],
            saved["seed"],
            saved["steps"],
            device,
        )
        agent._core.restore(saved["core"])
        agent._rng.bit_generator.state = saved["random_state"]
        agent._uses_masks, agent._expected = saved["uses_masks"], tuple(saved["expected"])
        agent._mask_key = saved["mask_key"]
        return agent

    def _start(
        self,
        algo: OffPolicy,
        spec: Spec,
        network: Any,
        weights: arrays.Arrays | None,
        seed: int,
        steps: int,
        device: Any,
    ) -> None:
        self._run = run = RunSettings(seed=seed, steps=steps, device=device)
        self._algo, self._spec, self._network = algo, spec, network and usercode.name_of(network)
        model = algo.build(spec, seeds.generator(run.seed, "weights"), network)
        self._shapes = model = model if weights is None else arrays.fill(model, weights)
        place = devices.choose(run.device, "auto", model)
        self._core = ReplayLearner(algo, spec, model, 1, run.seed, place)
        self._rng = seeds.generator(run.seed, "explore")
        self._schedules, self._stalling = algo.rates(), algo.stalling()
        self._spans = dict.fromkeys(self._schedules, (0, run.steps))
        self._uses_masks = False
        self._mask_key: str | None = None
        self._expected = ()
        self._bound: dict[tuple[str, bool], Bound] = {}
        self._stale: set[tuple[str, bool]] = set()

    def _rates(self) -> dict[str, float]:
        return schedules.evaluate(self._schedules, self._spans, self.steps)

    def _call(self, method: str, *arguments: Any) -> Any:
        key, learner = (method, arguments[-1] is None), self._core.learner
        if key not in self._bound:
            self._bound[key] = Bound(self._algo, method, learner.model, *arguments)
        elif key in self._stale:
            self._bound[key].use(learner.weights)
        self._stale.discard(key)
        return self._bound[key](*arguments)

    def _observation(self, observation: Any) -> Observation:
        batch = self._spec.observations.stack([observation])
        if fault := self._spec.observations.first_non_finite(batch):
            raise BadData(fault[1])
        return batch

    def _action(self, action: Any) -> np.ndarray:
        actions = self._spec.actions
        encoded = actions.encode(actions.check(action)[None])
        if not actions.discrete and np.abs(encoded).max() > 1.001:
            raise BadData(f"the action {action!r} is outside the action space ({actions})")
        return encoded

    def _mask(self, mask: Any, observation: Any, name: str) -> np.ndarray | None:
        if self._mask_key is None:
            found = find_mask("auto", self._spec.actions, observation, {}, lambda _: False)
            self._mask_key = found.key if found else ""
        if mask is None and self._mask_key:
            mask = observation[self._mask_key]
        if mask is None:
            if self._uses_masks:
                raise UsageError(f"This agent has had masks, so it needs {name}= too.")
            return self._spec.all_legal(1)
        if not self._spec.actions.discrete:
            raise UsageError("A mask is for discrete actions, but this agent's are continuous.")
        return read_mask(mask, self._spec.actions)[None]
