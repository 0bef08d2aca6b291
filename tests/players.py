"""Users' games with several players, whose every reward is known."""

from typing import ClassVar

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv


class Duel(AECEnv):
    """Five moves, of a, b, a, b, a. Move n pays its maker n, and the other 10 times the action.

    The last also pays its maker 1,000 and takes 1,000 from the other. Both see the moves so far.
    """

    metadata: ClassVar = {"render_fps": 2}
    possible_agents = ("a", "b")

    def __init__(self, moves=5, ending="terminations", render_mode=None):
        self.moves, self.ending = moves, ending

    def observation_space(self, agent):
        return spaces.Box(0, 9, (1,))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents, self.made = list(self.possible_agents), 0
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.rewards = dict.fromkeys(self.agents, 0)
        self._pass_to("a")

    def observe(self, agent):
        return np.array([self.made], np.float32)

    def step(self, action):
        assert action, "masked"
        maker, other = ("b", "a") if self.made % 2 else ("a", "b")
        self.made += 1
        prize = 1000 * (self.made == self.moves)
        self.rewards = {maker: self.made + prize, other: 10 * action - prize}
        setattr(self, self.ending, dict.fromkeys(self.agents, bool(prize)))
        self._pass_to(other)

    def render(self):
        return np.full((16, 16, 3), 40 * self.made, np.uint8)

    def _pass_to(self, agent):
        self.agent_selection = agent
        self.infos = {x: {"action_mask": np.array([0, 1, 1]) * (x == agent)} for x in self.agents}


class Relay(ParallelEnv):
    """Four steps. a leaves after the first, c joins after the second, and then time is up.

    Each is paid its action plus 10 times the step's number.
    """

    metadata: ClassVar = {}
    possible_agents = ("a", "b", "c")
    state_space = spaces.Box(0, 99, (2,))

    def __init__(self, odd=None):
        self.odd = odd

    def observation_space(self, agent):
        return spaces.Box(0, 9, (3 if agent == self.odd else 2,))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents, self.time = ["a", "b"], 0
        return self._seen(self.agents), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert list(actions) == self.agents or sorted(actions) == self.agents
        self.time += 1
        self.agents = {1: ["b"], 2: ["b", "c"], 3: ["b", "c"], 4: []}[self.time]
        told = {*actions, *self.agents}
        rewards = {agent: action + 10 * self.time for agent, action in actions.items()}
        ends = {agent: agent == "a" for agent in told}, dict.fromkeys(told, self.time == 4)
        return self._seen(told), rewards, *ends, {agent: {"time": self.time} for agent in told}

    def state(self):
        return np.array([self.time, 50], np.float32)

    def _seen(self, agents):
        return {x: np.array(["abc".index(x), self.time], np.float32) for x in agents}


class Cards(ParallelEnv):
    """Three rounds, in which each scores a hit by naming its own card.

    It is paid its hit, and `others` times the mean of the others' hits.
    """

    metadata: ClassVar = {}

    def __init__(self, players=2, others=-1, cards=3, max_cycles=3):
        self.possible_agents = list("abcd"[:players])
        self.others, self.cards, self.max_cycles = others, cards, max_cycles

    def observation_space(self, agent):
        return spaces.Discrete(3)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.rng, self.agents, self.time = np.random.default_rng(seed), self.possible_agents[:], 0
        return self._deal(), {agent: {} for agent in self.agents}

    def step(self, actions):
        hits = {agent: float(actions[agent] == self.held[agent]) for agent in actions}
        share, total = self.others / (len(hits) - 1), sum(hits.values())
        rewards = {agent: hit + share * (total - hit) for agent, hit in hits.items()}
        self.time += 1
        ends = dict.fromkeys(hits, False), dict.fromkeys(hits, self.time == self.max_cycles)
        self.agents = self.agents if self.time < self.max_cycles else []
        return self._deal(), rewards, *ends, {agent: {} for agent in hits}

    def _deal(self):
        self.held = {agent: int(self.rng.integers(self.cards)) for agent in self.possible_agents}
        return dict(self.held)


class Traffic(ParallelEnv):
    """A car with a new name comes in each step, stays for two, and is paid its actions."""

    metadata: ClassVar = {}

    def observation_space(self, agent):
        return spaces.Discrete(2)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.time = [0], 0
        return {0: 0}, {0: {}}

    def step(self, actions):
        self.time += 1
        self.agents = [car for car in (self.time - 1, self.time) if car < 4]
        seen = {car: min(self.time - car, 1) for car in (*actions, *self.agents)}
        return seen, actions, {car: car not in self.agents for car in seen}, {}, {}


class Hunt(ParallelEnv):
    """Three rounds. Two wolves each name their own card, and a hare names one of four.

    A wolf is paid 10 for each hit of the pack, plus its number. The hare is paid its action, and
    `hare` times the pack's hits. Only the hare has a mask, which forbids 0. With `leaves`, a wolf
    that misses leaves the game.
    """

    metadata: ClassVar = {"render_fps": 2}
    possible_agents = ("wolf_0", "wolf_1", "hare_0")
    state_space = spaces.Box(0, 9, (1,))

    def __init__(self, hare=-10, leaves=False, render_mode=None):
        self.hare, self.leaves = hare, leaves

    def observation_space(self, agent):
        return spaces.Dict(time=spaces.Box(0, 9, (2,))) if "hare" in agent else spaces.Discrete(3)

    def action_space(self, agent):
        return spaces.Discrete(4 if "hare" in agent else 3)

    def reset(self, seed=None, options=None):
        self.rng, self.agents, self.time = np.random.default_rng(seed), [*self.possible_agents], 0
        return self._deal(self.agents)

    def step(self, actions):
        assert actions["hare_0"], "masked"
        hits = {x: actions[x] == self.cards[x] for x in actions if "wolf" in x}
        rewards = {x: 10 * sum(hits.values()) + int(x[-1]) for x in hits}
        rewards["hare_0"] = actions["hare_0"] + self.hare * sum(hits.values())
        self.time += 1
        ends = {x: self.time == 3 or (self.leaves and not hits.get(x, True)) for x in actions}
        self.agents = [x for x in self.agents if not ends[x]]
        seen, infos = self._deal(actions)
        return seen, rewards, ends, dict.fromkeys(actions, False), infos

    def state(self):
        return np.array([self.time], np.float32)

    def render(self):
        return np.full((16, 16, 3), 40 * self.time, np.uint8)

    def _deal(self, agents):
        self.cards = {x: int(self.rng.integers(3)) for x in agents}
        seen = self.cards | {"hare_0": {"time": np.full(2, self.time, np.float32)}}
        return seen, {x: {} for x in agents} | {"hare_0": {"action_mask": np.array([0, 1, 1, 1])}}


class Signal(AECEnv):
    """A sender sees one of three cards and says a word. Then a receiver names the card.

    Both are paid 1 for a hit. The receiver's guess is a number from 0 to 3.
    """

    metadata: ClassVar = {}
    possible_agents = ("sender", "receiver")

    def observation_space(self, agent):
        return spaces.Discrete(3 if agent == "sender" else 5)

    def action_space(self, agent):
        return spaces.Discrete(5) if agent == "sender" else spaces.Box(0, 3, (1,))

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection = list(self.possible_agents), "sender"
        self.card, self.word = int(np.random.default_rng(seed).integers(3)), 0
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in "ab")
        self.rewards, self.infos = dict.fromkeys(self.agents, 0), {x: {} for x in self.agents}

    def observe(self, agent):
        return self.card if agent == "sender" else self.word

    def step(self, action):
        assert self.action_space(self.agent_selection).contains(action)
        if self.agent_selection == "sender":
            self.word, self.agent_selection = action, "receiver"
        else:
            self.rewards = dict.fromkeys(self.agents, float(int(action[0]) == self.card))
            self.terminations = dict.fromkeys(self.agents, True)


class Raffle(ParallelEnv):
    """One round, in which each sees its seat. One is drawn and paid 1, and the others lose 1.

    With `pair`, the first two share their luck. If nothing is `drawn`, each is paid its action.
    """

    metadata: ClassVar = {}
    possible_agents = ("north", "east", "south", "west", "middle")

    def __init__(self, pair=False, drawn=True):
        self.pair, self.drawn = pair, drawn

    def observation_space(self, agent):
        return spaces.Discrete(5)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.winner = [*self.possible_agents], np.random.default_rng(seed).integers(5)
        self.seats = {agent: seat for seat, agent in enumerate(self.agents)}
        return self.seats, {agent: {} for agent in self.agents}

    def step(self, actions):
        paid = np.where(np.arange(5) == self.winner, 1.0, -1.0)
        paid[:2] = paid[:2].mean() if self.pair else paid[:2]
        rewards = dict(zip(self.agents, paid, strict=True)) if self.drawn else actions
        self.agents = []
        return self.seats, rewards, dict.fromkeys(actions, True), {}, {}
