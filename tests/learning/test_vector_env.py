import ctypes
import os
import sys
import threading
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import btprep as bp
from btprep import timers
from btprep.learning.workers.spaces import spaces_of
from btprep.learning.workers.vector_env import SubprocVectorEnv, VectorEnv, for_children
from tests.helpers import run_python
from tests.learning.gyms import Counter, Spaced, Spy, Troubled

STILL = np.zeros((2, 1), int)


@contextmanager
def vector_env_of(make_env, remote, spec_id=""):
    """Environments 6 and 7, with their numbers for seeds."""
    spaces, indices = spaces_of(make_env()), range(6, 8)
    if remote:
        vector_env = SubprocVectorEnv(for_children(make_env, spaces, spec_id), indices)
    else:
        vector_env = VectorEnv(make_env, spaces, indices, threading.Event())
    with closing(vector_env):
        vector_env.open()
        yield vector_env


def run(vector_env, steps):
    return [vector_env.reset([6, 7]), *(vector_env.step(STILL) for _ in range(steps))]


@pytest.mark.parametrize(
    ("make_env", "remote"), [(Counter, False), (Counter, True), (lambda: gym.wrappers.Autoreset(Counter()), False)]
)
def test_no_step_leads_from_one_episode_into_the_next(make_env, remote):
    with vector_env_of(make_env, remote) as vector_env:
        timesteps = run(vector_env, 4)
    counts = [int(x.view.rows[0].item()) for x in timesteps]
    assert [(counts[t], counts[t + 1]) for t in range(4) if not timesteps[t].final[0]] == [(0, 1), (1, 2), (0, 1)]
    assert [x.start[0] for x in timesteps] == [True, False, False, True, False]
    assert [x.reward[0] for x in timesteps] == [0, 1, 1, 0, 1]


def test_a_process_times_itself_may_read_and_print_and_closes_its_environments(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("elsewhere"))
    Path("gymnasium.py").write_text("raise SystemExit('a file that the parent would never import')")
    monkeypatch.setattr(sys, "path", list(filter(None, sys.path)))
    monkeypatch.setitem(gym.registry, "Spy-v0", gym.envs.registration.EnvSpec("Spy-v0", partial(Spy, tmp_path)))
    with timers.record() as recording, vector_env_of(lambda: gym.make("Spy-v0"), True, "Spy-v0") as vector_env:
        run(vector_env, 3)
    spying = dict(timers.walk(recording.summary()["timers"]))["waiting", "environment", "spying"]
    assert (spying["count"], spying["parallel"]) == (6, True)
    (note,) = tmp_path.iterdir()
    assert int(note.name) != os.getpid()
    assert note.read_text() == "False"


def test_an_error_that_cannot_be_pickled_arrives_as_its_text():
    def trouble():
        raise OSError("the feed is down", threading.Lock())

    with (
        pytest.raises(bp.TrainingError, match=r"(?s)the feed is down.*environment 7.*in trouble"),
        vector_env_of(lambda: Troubled(trouble, seed=7), remote=True) as vector_env,
    ):
        run(vector_env, 3)


def test_a_process_that_dies_is_reported():
    with (
        pytest.raises(bp.TrainingError, match="environments 6 to 7 ended with status 9"),
        vector_env_of(lambda: Troubled(partial(os._exit, 9), seed=6), remote=True) as vector_env,
    ):
        run(vector_env, 3)


@pytest.mark.parametrize(("held", "name"), [(threading.Lock(), "lock"), (ctypes.pointer(ctypes.c_int()), "pointers")])
def test_a_function_that_cannot_be_sent_is_refused(held, name):
    with pytest.raises(bp.ConfigError, match=f"cannot be sent to a process.*{name}"):
        for_children(lambda: held and Spaced(), spaces_of(Spaced()), "")


def test_a_process_refuses_one_environment_given_twice():
    env = Spaced()
    with (
        pytest.raises(bp.ConfigError, match="the same <Spaced instance> twice"),
        vector_env_of(lambda: env, remote=True),
    ):
        pass


def test_a_reward_may_be_an_array_of_one_number():
    with vector_env_of(
        lambda: gym.wrappers.TransformReward(Counter(), lambda r: np.array([3 * r])), remote=False
    ) as vector_env:
        assert run(vector_env, 1)[1].reward.tolist() == [3, 3]


def test_a_reward_that_is_not_finite_is_refused():
    with (
        pytest.raises(bp.DataError, match=r"(?s)reward of nan.*environment 6"),
        vector_env_of(lambda: gym.wrappers.TransformReward(Counter(), lambda _: np.nan), remote=False) as vector_env,
    ):
        run(vector_env, 1)


def test_closing_twice_closes_each_environment_once():
    made = []
    with vector_env_of(lambda: made.append(Spaced()) or made[-1], remote=False) as vector_env:
        vector_env.close()
    assert [env.closed for env in made[1:]] == [1, 1]


def test_a_worker_steps_backtrader_without_tensorflow():
    code = """
import sys, threading, gymnasium as gym, numpy as np, btprep as bp
from btprep.learning.workers.spaces import spaces_of
from btprep.learning.workers.vector_env import VectorEnv
make = lambda: gym.make("btprep/Backtrader-v0", bars=bp.synthetic.autocorrelated(300))
envs = VectorEnv(make, spaces_of(make(), warmup=150), range(1), threading.Event())
envs.open()
print(envs.reset([0]).history.shape[2], envs.step(np.array([[2]])).reward[0] != 0, "tensorflow" in sys.modules)
"""
    assert run_python(code).split() == ["150", "True", "False"]
