"""Environments whose answers are known. Worker processes import this, so it must not load TensorFlow."""

import os
import sys
import time

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete

from btprep.timers import timer


class Counter(gym.Env):
    """It shows its count of steps and pays 1 for each. At 2 the episode ends, in the ways given."""

    observation_space, action_space = Box(0, 2, (1,)), Discrete(2)

    def __init__(self, terminates=True, truncates=False):
        self.terminates, self.truncates = terminates, truncates

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert self.count < 2
        self.count += 1
        over = self.count == 2
        return np.float32([self.count]), 1.0, over and self.terminates, over and self.truncates, {}


class Spaced(gym.Env):
    """Random observations from any space, in episodes of 3 to 9 steps. It keeps what it showed and was sent."""

    def __init__(self, observation_space=None, action_space=None):
        self.observation_space, self.action_space = observation_space or Box(1, 3, (2,)), action_space or Discrete(2)
        self.shown, self.sent, self.closed = [], [], 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.left = self.np_random.integers(3, 10)
        self.shown.append([])
        return self._show(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.sent.append(action)
        self.left -= 1
        return self._show(), float(np.sum(action) * self.np_random.random()), False, bool(self.left == 0), {}

    def close(self):
        self.closed += 1

    def _show(self):
        self.shown[-1].append(self.observation_space.sample())
        return self.shown[-1][-1]


class Spy(Spaced):
    """It reads and prints, times itself, and writes down which process it was in and whether that had TensorFlow."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def step(self, action):
        print("noise", sys.stdin.read())
        with timer("spying"):
            return super().step(action)

    def close(self):
        (self.folder / str(os.getpid())).write_text(str("tensorflow" in sys.modules))


class Troubled(Spaced):
    """The one whose first seed is `seed` calls `trouble` on its third step. The others take `pause` for a step."""

    def __init__(self, trouble, seed, pause=0):
        super().__init__()
        self.trouble, self.seed, self.pause = trouble, seed, pause

    def step(self, action):
        if self.np_random_seed != self.seed:
            time.sleep(self.pause)
        elif len(self.sent) == 2:
            self.trouble()
        return super().step(action)


class Recall(gym.Env):
    """A sign shows at the first step only. Naming it `delay` steps later pays 1, and naming the other costs 1."""

    observation_space, action_space = Box(-1, 1, (2,)), Discrete(2)

    def __init__(self, delay=6):
        self.delay = delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.answer, self.age = int(self.np_random.integers(2)), 0
        return np.float32([2 * self.answer - 1, 0]), {}

    def step(self, action):
        self.age += 1
        if self.age > self.delay:
            return np.zeros(2, np.float32), 1.0 if action == self.answer else -1.0, True, False, {}
        return np.float32([0, self.age == self.delay]), 0.0, False, False, {}
