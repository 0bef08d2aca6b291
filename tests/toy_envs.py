"""Small real environments, each with one trait that users' environments have."""

import ctypes
import os
import time
from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Counter(gym.Env):
    """The observation counts the steps, and is also the reward. It reuses one array."""

    def __init__(self, length=3, truncate=False, pause=0.0):
        self.observation_space = spaces.Box(0, 1e6, (1,))
        self.action_space = spaces.Discrete(2)
        self.length, self.truncate, self.pause = length, truncate, pause
        self.count = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count[0] = 0
        return self.count, {}

    def step(self, action):
        if self.pause:
            time.sleep(self.pause)
        self.count += 1
        count = int(self.count[0])
        over = count == self.length
        info = {"count": count, "pid": os.getpid()} | ({"second": 1} if count == 2 else {})
        return self.count, float(count), over and not self.truncate, over and self.truncate, info


class AnySpaces(gym.Env):
    """Gives samples of any observation space, and refuses an action outside its action space."""

    def __init__(self, observations=None, actions=None):
        self.observation_space = spaces.Box(-1, 1, (2,)) if observations is None else observations
        self.action_space = spaces.Discrete(2) if actions is None else actions

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), repr(action)
        self.steps += 1
        return self.observation_space.sample(), 1.0, self.steps == 4, False, {}


class Guess(gym.Env):
    """Pays for naming the sign of a number near `centre`, five times. `offset` adds to rewards."""

    def __init__(self, centre=0.0, offset=0.0):
        self.observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)
        self.action_space = spaces.Discrete(2)
        self.centre, self.offset = centre, offset

    def _draw(self):
        self.number = self.np_random.choice([-1, 1]) * self.np_random.uniform(0.3, 1)
        return np.array([self.centre + self.number])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._draw(), {}

    def step(self, action):
        right = int(action) == (self.number > 0)
        self.steps += 1
        return self._draw(), right + self.offset, self.steps == 5, False, {"wrong": not right}


class Lottery(Guess):
    """Its return is pure noise, which any change in the policy draws anew."""

    def __init__(self):
        super().__init__()
        self.action_space = spaces.Box(-9, 9, (1,))

    def step(self, action):
        observation, _, *rest = super().step(0)
        luck = np.random.default_rng([self.np_random.integers(2**32), *action.view(np.uint32)])
        return observation, luck.normal(), *rest


class Parity(Guess):
    """Pays for saying whether a number is odd, which no first weights know."""

    def __init__(self, numbers=2):
        super().__init__()
        self.observation_space = spaces.Discrete(numbers)

    def _draw(self):
        drawn = int(self.np_random.integers(self.observation_space.n))
        self.number = drawn % 2
        return drawn


class Masked(gym.Env):
    """Action `steps % 4` and the next are legal. The highest action pays most, legal or not."""

    def __init__(self, place="action_mask", form="bool", empty_at=None, truncate=False):
        self.place, self.form, self.empty_at, self.truncate = place, form, empty_at, truncate
        self.action_space = spaces.Discrete(4)
        self.observation_space = spaces.Box(0, 9, (1,))
        if place.startswith("obs:"):
            self.observation_space = spaces.Dict(
                {"x": self.observation_space, place[4:]: spaces.Box(0, 1, (4,))}
            )
        if place == "method":
            self.action_masks = self._mask

    def legal(self):
        if self.steps == self.empty_at:
            return np.zeros(4, bool)
        return np.isin(np.arange(4), [self.steps % 4, (self.steps + 1) % 4])

    def _mask(self):
        return self.legal().tolist() if self.form == "list" else self.legal().astype(self.form)

    def _look(self):
        x = np.array([self.steps], np.float32)
        if self.place.startswith("obs:"):
            return {"x": x, self.place[4:]: self._mask()}, {}
        return x, {} if self.place == "method" else {self.place: self._mask()}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._look()

    def step(self, action):
        assert self.legal()[action], f"illegal action {action} at step {self.steps}"
        self.steps += 1
        observation, info = self._look()
        over = self.steps == 5
        return observation, float(action), over and not self.truncate, over and self.truncate, info


class Forced(Guess):
    """Only one action is ever legal, so what is learned does not depend on the actor's luck."""

    def action_masks(self):
        return [self.steps % 2, 1 - self.steps % 2]


class Doors(gym.Env):
    """Needs a memory and masks. A cue shows a side; three steps later, that side's door pays.

    There are two pairs of doors, and only the mask says which pair is open.
    """

    observation_space, action_space = spaces.Box(-1, 1, (2,)), spaces.Discrete(4)

    def _look(self):
        self.pair = self.np_random.integers(2)
        cue = 0 if self.steps else 2 * self.side - 1
        return np.float32([cue, self.steps == 3]), {"action_mask": np.arange(4) // 2 == self.pair}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.side = 0, self.np_random.integers(2)
        return self._look()

    def step(self, action):
        paid = self.steps == 3 and action == 2 * self.pair + self.side
        self.steps += 1
        observation, info = self._look()
        return observation, float(paid), self.steps == 4, False, info


class Faulty(Counter):
    """Goes wrong in one way, from its `at`-th step on."""

    def __init__(self, fault, at=2):
        super().__init__(length=10)
        self.fault, self.at, self.total = fault, at, 0

    def step(self, action):
        result = list(super().step(action))
        self.total += 1
        if self.total < self.at:
            return tuple(result)
        match self.fault:
            case "raise":
                raise ZeroDivisionError("the user's own bug")
            case "exit":
                os._exit(7)
            case "old":
                del result[3]
            case "nan reward":
                result[1] = float("nan")
            case "huge reward":
                result[1] = 1e300
            case "inf observation":
                result[0] = np.array([np.inf], np.float32)
            case "shape":
                result[0] = np.zeros(3, np.float32)
            case "late mask":
                result[4] = {"action_mask": [1, 0]}
        return tuple(result)


class Noisy(Counter):
    def step(self, action):
        print("chatter from Python")
        os.write(1, b"chatter from C\n")
        ctypes.CDLL("ucrtbase" if os.name == "nt" else None).puts(b"chatter in C's buffer")
        return super().step(action)


class Lonely(Counter):
    """Allows one instance in a process, as some emulators do."""

    alive: ClassVar[list] = []

    def __init__(self):
        if self.alive:
            raise RuntimeError("only one emulator per process")
        super().__init__()
        self.alive.append(self)

    def close(self):
        self.alive.clear()


class Unrepeatable(Counter):
    """Its episodes do not follow from its seed."""

    def __init__(self):
        super().__init__(length=1000)

    def step(self, action):
        observation, *rest = super().step(action)
        return observation + np.float32(np.random.default_rng().random()), *rest


def make_counter(length=3):
    return Counter(length)


def name_the_sign(observation):
    return int(observation[0] > 0)


class Film(Counter):
    """Its picture, which is also its observation, gets brighter with each step and each action."""

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, length=3, truncate=False, render_mode=None):
        super().__init__(length, truncate)
        self.observation_space = spaces.Box(0, 255, (37, 41, 3), np.uint8)
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._picture(0), {}

    def step(self, action):
        _, *rest = super().step(action)
        return self._picture(action), *rest

    def render(self):
        return self._picture(0) if self.render_mode == "rgb_array" else None

    def _picture(self, action):
        return np.full((37, 41, 3), 40 * self.count[0] + 9 * action, np.uint8)


class Corridor(gym.Env):
    """A goal environment. An action is the number of places to go, and the goal is out of reach.

    The `wall` is a crash, which costs 8 outside `compute_reward`. Each place has a `toll`, which
    is in `info`. Like a careless environment, it writes over its arrays and its `info`.
    """

    def __init__(self, length=3, wall=None, toll=0.0, blows_up_at=None, continuous=False):
        keys = "achieved_goal", "desired_goal", "observation"
        self.observation_space = gym.spaces.Dict({k: gym.spaces.Box(-99, 99, (1,)) for k in keys})
        self.action_space = gym.spaces.Box(0, 2, (1,)) if continuous else gym.spaces.Discrete(3)
        self.seen, self.info = {key: np.zeros(1) for key in keys}, {}
        self.length, self.wall, self.toll, self.blows_up_at = length, wall, toll, blows_up_at
        self.continuous = continuous

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.steps = 0
        self.seen["desired_goal"][0] = self.np_random.uniform(-9, -1)
        return self._show()

    def step(self, action):
        self.place, self.steps = self.place + round(np.sum(action)), self.steps + 1
        seen, info = self._show()
        crashed = self.place == self.wall
        reward = Corridor.compute_reward(self, seen["achieved_goal"], seen["desired_goal"], info)
        return seen, reward - 8 * crashed, crashed, self.steps == self.length, info

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (1 if achieved_goal[0] == desired_goal[0] else -1) - info.get("toll", 0)

    def _show(self):
        self.seen["achieved_goal"][0] = self.place
        self.seen["observation"][0] = np.nan if self.place == self.blows_up_at else self.steps
        self.info["toll"] = self.toll * self.place
        if not self.continuous:
            self.info["action_mask"] = np.array([self.place % 2 == 0, True, True])
        return self.seen, self.info


class CorridorWithAnEnd(Corridor):
    def compute_terminated(self, achieved_goal, desired_goal, info):
        return achieved_goal[0] == desired_goal[0]


class Lock(gym.Env):
    """Twenty right choices in a row pay 1. Of the wrong ones, one goes back and one ends it all."""

    observation_space, action_space = gym.spaces.Discrete(21), gym.spaces.Discrete(4)

    def __init__(self, slip=0.0, chance="np_random", deadly=True, masked=False, forgets=False):
        self.slip, self.chance, self.deadly = slip, chance, deadly
        self.masked, self.forgets = masked, forgets

    @staticmethod
    def key(place):
        return (place * place // 3 + place) % 4

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.own = np.random.default_rng(seed)
        self.place = self.steps = 0
        return self.place, self.info()

    def step(self, action):
        turn, self.steps = (action - self.key(self.place)) % 4, self.steps + 1
        assert not (self.masked and turn == 3), "it is masked"
        rng = np.random if self.chance == "global" else getattr(self, self.chance)
        if rng.random() >= self.slip:
            self.place = max(self.place + (turn == 0) - (turn == 1), 0)
        reward = float(self.place == 20) * (self.steps if self.forgets else 1)
        ended = self.place == 20 or (self.deadly and turn == 2)
        return self.place, reward, bool(ended), self.steps == 60 and not self.forgets, self.info()

    def info(self):
        legal = np.arange(4) != (self.key(self.place) + 3) % 4
        return {"action_mask": legal} if self.masked else {}

    def get_state(self):
        return self.place, self.steps

    def set_state(self, state):
        self.place, self.steps = state[0], self.steps if self.forgets else state[1]


class Levels(Lock):
    """The reset draws the keys, which no step changes, and so no state holds."""

    def reset(self, *, seed=None, options=None):
        first = super().reset(seed=seed)
        self.level = self.np_random.integers(4)
        return first

    def key(self, place):
        return (Lock.key(place) + getattr(self, "level", 0)) % 4
