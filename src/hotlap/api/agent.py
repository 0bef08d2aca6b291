"""`hotlap.Agent`."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import gymnasium as gym
import jax
import numpy as np

from hotlap.algos.off_policy import OffPolicy
from hotlap.algos.twin_critics import TwinCritics
from hotlap.compute import arrays, devices
from hotlap.config import code
from hotlap.core import machine, seeds, usercode
from hotlap.core.errors import UsageError
from hotlap.core.paths import PathLike
from hotlap.core.schedules import Schedules
from hotlap.core.settings import declared
from hotlap.envs.base import Step
from hotlap.envs.episodes import finite_number
from hotlap.launch import placing
from hotlap.nets import sizing
from hotlap.policy.policy import Policy
from hotlap.roles.actor import Actor, ActorStep
from hotlap.roles.buffers import fit_to_memory, require_room
from hotlap.roles.learner import Learner
from hotlap.roles.replay_buffer import ReplayBuffer
from hotlap.runs import agent_file, stored, tensors, upgrade
from hotlap.runs.settings import RunSettings
from hotlap.spaces.entities import LEAST_ROOM, ListTooLong
from hotlap.spaces.fields import BadData
from hotlap.spaces.masks import find_mask, given_as_argument, of_agent
from hotlap.spaces.observations import Observation
from hotlap.spaces.reading import SpaceOptions
from hotlap.spaces.spec import Spec


class Agent:
    """DQN, TD3 or SAC, for a simulator that owns the loop: `act`, `observe`, `learn`.

    `steps` is the length of the algorithm's schedules. The agent can train beyond it. The arguments
    from `ignore` on are the run settings of those names.
    """

    _expected: Observation
    _mask_key: str | None

    @machine.no_gpu_preallocation()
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
        ignore: Sequence[str] | str = (),
        critic_only: Sequence[str] | str = (),
        grids: Sequence[str] | str = (),
        picks: str | None = None,
        max_entities: int | str = "auto",
    ) -> None:
        cls = code.algorithm_class(algo)
        algorithm = algo if isinstance(algo, cls) else cls()
        if not isinstance(algorithm, OffPolicy):
            raise UsageError(
                f"An Agent learns from replay, which {cls.__name__} does not. "
                "Use DQN, TD3 or SAC, or give hotlap.train the environment."
            )
        run = RunSettings(**RunSettings.among(locals()))
        reading, given = run.reading(SpaceOptions(own_network=bool(network))), algorithm.changed()
        # A mask may be passed in any call, so the replay buffer always has a column for masks.
        spec = Spec.of(observation_space, action_space, reading, given_as_argument)
        if picks and (key := _mask_key_in(copy.deepcopy(observation_space).sample(), spec)):
            reading = dataclasses.replace(reading, ignore=(*reading.ignore, key))
            spec = Spec.of(observation_space, action_space, reading, given_as_argument)
        spec = spec.grown(LEAST_ROOM) if spec.has_unmeasured_lists else spec
        if "imitation" in given:
            raise UsageError("imitation is for hotlap.train with imitate=. Leave it out.")
        if algorithm.her is True:
            raise UsageError("An Agent has no compute_reward, which her needs. Use hotlap.train.")
        algorithm = fit_to_memory(algorithm.fit(spec, 1, given), spec, 1, given)
        self._start(algorithm, spec, code.network_of(network), run)

    @property
    def steps(self) -> int:
        """How many steps have been observed."""
        return self._buffer.steps

    @property
    def policy(self) -> Policy:
        """A policy with a copy of the current weights. It needs masks if the agent had them."""
        spec = dataclasses.replace(self._spec, mask=of_agent(self._mask_key, self._uses_masks))
        model, placement = self._learner.model, self._actor.placement
        return Policy(self._algo, spec, model, seed=self._run.seed, placement=placement)

    def act(
        self,
        observation: Any,
        mask: Any = None,
        deterministic: bool = False,
        *,
        noise: float | None = None,
    ) -> Any:
        """An exploring action, as in training, or with `deterministic` the best one.

        `noise` is DQN's `epsilon` or TD3's `action_noise` for this call, also in the warm-up.
        """
        batch = self._observation(observation)
        legal = self._mask(mask, observation, batch, "mask")
        self._uses_masks |= mask is not None
        actions = self._spec.actions
        if noise is not None:
            action = self._actor.act(batch, legal, self._exploring(noise, deterministic))
        elif self._buffer.warming_up and not deterministic:
            action = self._spec.random(self._actor.rng, batch, legal)
        else:
            rates = None if deterministic else self._schedules.at(self.steps)
            action = self._actor.act(batch, legal, rates)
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
        mask: Any = None,
    ) -> None:
        """Store one transition. At an episode's end, `next_observation` is its final observation.

        `mask` is the one that `act` was given. Only DQN with `munchausen` needs it.
        """
        before, after = self._observation(observation), self._observation(next_observation)
        before = self._spec.refit(before)
        first = self._mask(mask, observation, before, "mask") if self._algo.data().masks else None
        legal = self._spec.all_legal(1)
        legal = legal if terminated else self._mask(next_mask, next_observation, after, "next_mask")
        rewards = np.array([finite_number(reward, "the reward")], np.float32)
        chosen = self._spec.actions.encode(action)
        self._uses_masks |= next_mask is not None
        ended, cut, valid = (np.array([bool(flag)]) for flag in (terminated, truncated, True))
        if self._expected and not all(map(np.array_equal, self._expected, before)):
            # This step does not follow the last, so no n-step return may span the two.
            self._buffer.memory.cut(valid)
        self._expected = after if self._algo.n_steps > 1 else ()
        step = Step(before, first, rewards, ended, cut, after, legal, valid, [])
        self._buffer.add([ActorStep(step, chosen)])

    def learn(
        self, *, learning_rate: float | None = None, batch_size: int | None = None
    ) -> dict[str, float]:
        """Take the gradient steps that are due, and return their metrics: empty if none was due.

        The arguments override the settings of the same names, for this call only.
        """
        own = {} if learning_rate is None else self._rate("learning_rate", learning_rate)
        size = self._algo.batch_size
        if batch_size is not None:
            size = declared(type(self._algo))["batch_size"].read(batch_size)
        if self.steps > self._run.steps and (stalled := set(self._ending_at_zero) - own.keys()):
            raise UsageError(
                f"{min(stalled)} has fallen to zero, so nothing is learned after step "
                f"{self._run.steps:,}. Give the Agent more steps=, or a rate that ends above zero."
            )
        metrics = {}
        while self._buffer.is_due:
            if size != self._buffer.batch_size:
                self._resize_batches(size)
            try:
                metrics = self._learner.learn(self._schedules.at(self.steps) | own)
            finally:
                self._actor.use(self._learner.weights)
        return metrics

    def q_values(
        self, observation: Any, action: Any = None, *, both: bool = False
    ) -> np.ndarray | float:
        """The Q-value of `action`; without one, of every discrete action or of the policy's action.

        For TD3 and SAC that is the lower of two critics' values, or with `both`, the pair.
        """
        if both and not isinstance(self._algo, TwinCritics):
            raise UsageError(f"{type(self._algo).__name__} has one critic. Leave out both=True.")
        chosen = None if action is None else self._spec.actions.encode(action)
        method = "critic_values" if both else "q_values"
        batch = self._observation(observation)
        q = self._actor.ask(method, batch, chosen)[0]
        return q if q.ndim else float(q)

    def save(self, path: PathLike) -> None:
        """Write the whole agent to a file, or to `agent.safetensors` in an existing folder."""
        agent_file.write(path, self._state())

    def _state(self) -> dict[str, Any]:
        state = {
            "algo": code.algorithm_name(type(self._algo)),
            "network": self._network and usercode.name_of(self._network),
            "settings": self._algo.as_dict(),
            "spec": self._spec.to_dict(),
            "seed": self._run.seed,
            "steps": self._run.steps,
            "uses_masks": self._uses_masks,
            "mask_key": self._mask_key,
            "expected": self._expected,
            **self._actor.save_noise(),
            "model": arrays.name_arrays(self._learner.model),
        }
        return state | self._training_state()

    @classmethod
    @machine.no_gpu_preallocation()
    def load(
        cls,
        path: PathLike,
        *,
        algo: code.AlgoLike | None = None,
        network: code.NetworkLike | None = None,
        device: str = "auto",
    ) -> Self:
        """Load a saved agent. The user's own `algo` or `network` has to be given again."""
        with tensors.reporting_damage(path):
            saved, agent = agent_file.read(path), cls.__new__(cls)
            settings, spec = saved["settings"], Spec.from_dict(saved["spec"])
            kind = code.recorded_class(algo, agent_file.config_of(saved))
            algorithm = kind(**upgrade.of_settings(settings, declared(kind)))
            if not isinstance(algorithm, OffPolicy):
                raise TypeError(f"{kind.__name__} does not learn from replay")
            run = RunSettings(seed=saved["seed"], steps=saved["steps"], device=device)  # type: ignore[arg-type]
            own = code.network_of(network, saved["network"])
            fit_to_memory(algorithm, spec, 1, {"buffer_size"})
            agent._start(algorithm, spec, own, run, saved["model"])
            stored.require_like(saved, agent._training_state())
            agent._restore(saved)
        return agent

    def _restore(self, saved: dict[str, Any]) -> None:
        self._buffer.restore(saved["buffer"], np.zeros(1, bool))
        self._learner.restore(saved["learner"])
        self._actor.restore_noise(saved)
        self._uses_masks, self._mask_key = saved["uses_masks"], saved["mask_key"]
        self._expected = self._spec.refit(saved["expected"])

    def _make_room(self, spec: Spec) -> None:
        algo, saved = fit_to_memory(self._algo, spec, 1, set()), self._state()
        self._start(algo, spec, self._network, self._run, saved["model"])
        self._restore(saved)

    def _training_state(self) -> dict[str, Any]:
        return {"buffer": self._buffer.save(), "learner": self._learner.save()}

    def _start(
        self, algo: OffPolicy, spec: Spec, network: Any, run: RunSettings, weights: Any = None
    ) -> None:
        self._algo, self._spec, self._run = algo, spec, run
        self._network = network
        copies = sizing.TRAINING_COPIES
        model = sizing.build(lambda rng: algo.build(spec, rng, network), run.seed, copies)
        model = model if weights is None else arrays.fill(model, weights)
        device = placing.for_an_agent(algo, spec, network, dataclasses.replace(run, envs=1))
        placement = devices.choose(device, "auto", model)
        placed = jax.device_put(model, placement.device)
        self._actor = Actor(algo, placed, seeds.generator(run.seed, "explore"))
        self._buffer = ReplayBuffer(algo.data(), spec, 1)
        rng = seeds.generator(run.seed, "shuffle")
        self._learner = Learner(algo, model, placement, self._buffer, rng)
        self._schedules = Schedules(algo.rates(), dict.fromkeys(algo.rates(), (0, run.steps)))
        self._ending_at_zero, self._uses_masks, self._expected = algo.ending_at_zero(), False, ()
        self._mask_key = None

    def _rate(self, name: str, value: Any) -> dict[str, float]:
        return {name: declared(type(self._algo))[name]._replace(kind=float).read(value)}

    def _exploring(self, noise: Any, deterministic: bool) -> dict[str, float]:
        if deterministic:
            raise UsageError("noise has no effect with deterministic=True. Leave one out.")
        if (name := self._algo.exploration) is None:
            raise UsageError(
                f"{type(self._algo).__name__} has no setting for how much it explores, so it "
                "takes no noise=. Leave it out, or use deterministic=True."
            )
        return self._algo.final_rates() | self._rate(name, noise)

    def _resize_batches(self, size: int) -> None:
        require_room(self._buffer.size * size, self._spec, {"batch_size": size})
        before, self._buffer.batch_size = self._buffer.batch_size, size
        try:
            self._learner.compile(dataclasses.replace(self._algo, batch_size=size))
        except BaseException:
            self._buffer.batch_size = before
            raise

    def _observation(self, observation: Any) -> Observation:
        try:
            batch = self._spec.observations.stack([observation])
        except ListTooLong as error:
            self._make_room(self._spec.grown(error.room))
            return self._observation(observation)
        if fault := self._spec.observations.first_non_finite(batch):
            raise BadData(fault[1])
        return batch

    def _mask(
        self, mask: Any, observation: Any, batch: Observation, name: str
    ) -> np.ndarray | None:
        if self._mask_key is None:
            self._mask_key = _mask_key_in(observation, self._spec)
        if mask is None and self._mask_key:
            mask = observation[self._mask_key]
        if mask is None:
            if self._uses_masks:
                raise UsageError(f"This agent has had masks, so it needs {name}= too.")
            return self._spec.all_legal(1)
        return self._spec.read_mask(mask, batch, 0)[None]


def _mask_key_in(observation: Any, spec: Spec) -> str:
    found = find_mask("auto", spec.actions, observation, {}, lambda _: False)
    return found.key if found else ""
