"""PettingZoo's AEC and parallel APIs as one: rounds of moves, with rewards and agent updates."""

import copy
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from pettingzoo import AECEnv
from pettingzoo.utils import BaseWrapper, aec_to_parallel

from hotlap.envs.episodes import finite_number
from hotlap.multiagent.seating import Seating, is_aec
from hotlap.spaces.fields import BadData

MOST_ROUNDS = 10_000


class AgentUpdate(NamedTuple):
    """An agent is to move next, or it has left the game, perhaps with no observation."""

    agent: Any
    observation: Any
    terminated: bool
    truncated: bool
    info: Mapping[str, Any]


class Round(NamedTuple):
    rewards: defaultdict[Any, float]
    updates: list[AgentUpdate]

    def add_rewards(self, rewards: Mapping[Any, Any]) -> None:
        for agent, reward in rewards.items():
            self.rewards[agent] += finite_number(reward, f"the reward of {agent}")

    def add_update(
        self, agent: Any, seen: Any, end: Any, cut: Any, info: Mapping[str, Any]
    ) -> None:
        # The game may continue without the agent, and overwrite its last observation.
        seen = copy.deepcopy(seen) if end or cut else seen
        self.updates.append(AgentUpdate(agent, seen, bool(end), bool(cut), info))


class RewardsFromLast(BaseWrapper):  # type: ignore[misc]
    """Sets `rewards` to what each step added to the cumulative rewards that `last()` returns.

    For a game that never accumulates rewards, it uses the game's own `rewards`.
    """

    def reset(self, seed: int | None = None, options: Any = None) -> None:
        self.env.reset(seed=seed)
        self.has_own_last = type(self.env).last is not AECEnv.last
        self._counted, self._keeps_sums = defaultdict[Any, float](float), False
        self._count({})

    def step(self, action: Any) -> None:
        env, mover = self.env, self.env.agent_selection
        env.step(action)
        if action is not None:
            self._counted[mover] = 0.0
        elif mover in env.agents:  # It stayed listed or respawned, and its reward is counted.
            self._counted[mover] = getattr(env, "_cumulative_rewards", {}).get(mover, 0.0)
        else:
            self._counted.pop(mover, None)
        self._count({} if action is None else env.rewards)

    def last(self, observe: bool = True) -> Any:
        return (None,) * 5  # aec_to_parallel calls it, and uses none of it.

    def _count(self, own_rewards: Mapping[Any, Any]) -> None:
        env, counted, self.rewards = self.env, self._counted, defaultdict(float)
        sums = _checked(getattr(env, "_cumulative_rewards", {}))
        self._keeps_sums = self._keeps_sums or any(sums.values())
        if not self._keeps_sums:
            sums = {agent: counted[agent] + paid for agent, paid in _checked(own_rewards).items()}
        if self.has_own_last and env.agent_selection in env.agents:
            sums |= _checked({env.agent_selection: env.last()[1]})
        for agent, total in sums.items():
            self.rewards[agent], counted[agent] = total - counted[agent], total


def _checked(rewards: Mapping[Any, Any]) -> dict[Any, float]:
    return {agent: finite_number(x, f"the reward of {agent}") for agent, x in rewards.items()}


class TurnBased:
    """An AEC game. Finished agents take their `step(None)`, and then one agent is to move."""

    def __init__(self, env: Any) -> None:
        self.env, self._rewarded = env, RewardsFromLast(env)

    def reset(self, seed: int) -> Round:
        self._rewarded.reset(seed)
        return self._next()

    def step(self, moves: Mapping[Any, Any]) -> Round:
        self._rewarded.step(*moves.values())
        return self._next()

    def _next(self) -> Round:
        env, found = self.env, Round(defaultdict(float), [])
        for _ in range(MOST_ROUNDS):
            found.add_rewards(self._rewarded.rewards)
            if not (agents := env.agents):
                return found
            ends, cuts, selected = env.terminations, env.truncations, env.agent_selection
            done = [agent for agent in agents if ends[agent] or cuts[agent]]
            if not (is_over := len(done) == len(agents)) and selected not in agents:
                raise BadData(f"agent_selection is {selected}, which is not among its agents")
            # A game that overrides `last()` gives only the selected agent's reward.
            for agent in done if is_over and not self._rewarded.has_own_last else [selected]:
                info = env.infos.get(agent, {})
                found.add_update(agent, env.observe(agent), ends[agent], cuts[agent], info)
            if selected not in done or (is_over and {x.agent for x in found.updates} >= {*done}):
                return found
            self._rewarded.step(None)
        raise BadData(f"{selected} has finished, but step(None) does not pass the turn on")


class Simultaneous:
    """A parallel game. Every listed agent is sent an action, as in PettingZoo's own loop.

    An agent waits if it has no observation or no legal action, or if another is `active_agent`.
    `events` counts the times that an agent "waited", and that a finished agent which was still
    listed "respawned" or "stayed".
    """

    def __init__(self, env: Any, seating: Seating) -> None:
        self.env = aec_to_parallel(env) if is_aec(env) else env
        if getattr(self.env, "aec_env", None) is env:
            self.env.aec_env = RewardsFromLast(env)
        self._seating, self.events = seating, Counter[str]()

    def reset(self, seed: int) -> Round:
        self._live, self._finished, self._rng = list[Any](), set[Any](), np.random.default_rng(seed)
        seen, infos = self.env.reset(seed=seed)
        found = self._next(seen, {}, {}, {}, infos)
        if found.updates and not self._can_move:
            raise BadData("no agent ever had an observation, and an action that its mask allows")
        return found

    def step(self, moves: Mapping[Any, Any]) -> Round:
        return self._next(*self._send(moves))

    def _send(self, moves: Mapping[Any, Any]) -> Any:
        actions = {x: moves[x] if x in moves else self._any_action(x) for x in self.env.agents}
        return self.env.step(actions)

    def _any_action(self, agent: Any) -> Any:
        role = self._seating.role_of(agent)
        legal, actions = role.legal(self._seen.get(agent), self._infos.get(agent, {})), role.actions
        is_free = legal is None or not legal.any()
        action = actions.zeros(1) if is_free else actions.random(self._rng, 1, legal)
        return actions.first(actions.decode(action))

    def _next(self, *result: Any) -> Round:
        """Keep stepping while every agent waits. Those steps are part of the same round."""
        found = Round(defaultdict(float), [])
        for _ in range(MOST_ROUNDS):
            self._read(found, *result)
            if self._can_move or not self._live:
                return found
            result = self._send({})
        raise BadData(
            f"no agent has had an observation and a legal action for {MOST_ROUNDS:,} steps"
        )

    def _read(self, found: Round, seen: Any, paid: Any, ends: Any, cuts: Any, infos: Any) -> None:
        found.add_rewards(paid)
        listed, self._seen, self._infos = list(self.env.agents), seen, infos
        finished = {agent for agent in listed if ends.get(agent) or cuts.get(agent)}
        for agent in self._live:
            if agent in finished or agent not in listed:
                end = ends.get(agent) or not cuts.get(agent)
                found.add_update(agent, seen.get(agent), end, cuts.get(agent), infos.get(agent, {}))
        for agent in self._finished.intersection(listed) if len(finished) < len(listed) else ():
            self.events["stayed" if agent in finished else "respawned"] += 1
        are_back = self._seating.rules.respawns and len(finished) < len(listed)
        self._live = [agent for agent in listed if are_back or agent not in finished]
        self._finished, self._can_move = finished, False
        for agent in self._live:
            if self._waits(agent, seen.get(agent), info := infos.get(agent, {})):
                self.events["waited"] += 1
            else:
                self._can_move = True
                found.add_update(agent, seen[agent], False, False, info)

    def _waits(self, agent: Any, seen: Any, info: Mapping[str, Any]) -> bool:
        if seen is None or info.get("active_agent", agent) != agent:
            return True
        # An agent that plays alone has nobody to wait for, so an empty mask is an error.
        seating = self._seating
        legal = None if len(seating.everyone) == 1 else seating.role_of(agent).legal(seen, info)
        return legal is not None and not legal.any()
