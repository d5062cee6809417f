import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import nullcontext
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import psutil
import pytest
import tensorflow as tf
from gymnasium.spaces import Box

import btprep as bp
from btprep._runtime.randomness import Purpose, rng_for
from btprep.learning.returns import advantages
from btprep.learning.workers.actor import ActorSpec
from btprep.learning.workers.pool import ActorPool, split_envs
from tests.helpers import cached, small_agent, small_policy, weights_of
from tests.learning.gyms import Counter, Spaced, Troubled

ROOT = Path(__file__).parents[2]


def plain_agent(**workers):
    return small_agent(small_policy(features=["obs_0 - obs_1"]), workers=bp.Workers(**{"envs": 4} | workers))


def collect(agent, make_env, rounds=2, unroll=8):
    """The records of some rounds, end to end, with no learning."""
    backend, stopping = agent._state.prepare(make_env).work, threading.Event()
    shares = split_envs(agent.workers.envs, agent.workers.threads)
    acting = ActorSpec(
        shares, unroll, 0, lambda rng, shape, _: agent.policy.head.noise(rng, shape), nullcontext, stopping
    )
    with backend.actor(acting) as actor, ActorPool(actor, shares, stopping) as pool:
        records = [record for _, record in pool.rounds((), range(rounds))]
    return backend.source, {name: np.concatenate([x[name] for x in records], axis=1) for name in records[0]}


def first_seed(index):
    rng = rng_for(0, Purpose.ACTING, index, 0)
    rng.gumbel(size=(8, 1, 2))
    return int(rng.integers(2**31))


@pytest.fixture(scope="module")
def counting():
    """An agent whose value of a count is 5 times that count."""
    policy = bp.FeedForwardPolicy(["obs"], bp.encoders.CausalConv(1, filters=1), units=[1])
    agent = small_agent(policy, workers=bp.Workers(envs=2, threads=1)).fit(Counter, 0)
    for weight in policy.trainable_weights:
        weight.assign(np.zeros(weight.shape))
    for kernel, value in (
        (policy.streams["market"].encoder.kernels[0], 1),
        (policy.trunks[0].core.cells[0].kernel, 1e-3),
    ):
        kernel.assign(value * np.eye(*kernel.shape))
    policy.head.kernel.assign([[0, 0, 5e3]])
    return agent


@pytest.mark.parametrize(("terminates", "truncates", "target"), [(False, True, 10), (True, False, 1), (True, True, 1)])
def test_only_a_time_limit_bootstraps_and_from_the_final_observation(counting, terminates, truncates, target):
    _, records = collect(counting, lambda: Counter(terminates, truncates), unroll=4)
    targets = advantages(records, discount=0.9, gae_lambda=1) + records["value"]
    np.testing.assert_allclose(targets[:, [1, 4, 7]], target, rtol=1e-4)


def test_the_loss_never_sees_a_step_from_one_episode_into_the_next(counting):
    _, records = collect(counting, Counter, unroll=2)  # an episode ends just as a rollout does
    steps = np.round(np.stack([records["value"][0], records["next_value"][0]], axis=1) / 5)
    assert steps[~records["final"][0]].tolist() == [[0, 1], [1, 2], [0, 1]]
    assert records["jump"][0].tolist() == [True, False, False, False]
    np.testing.assert_array_equal(records["episode_return"][0], [np.nan, 2, np.nan, np.nan])


@pytest.fixture(scope="module")
def elaborate():
    """Features with a memory and with weights, a preprocessor, a window, a core and actions of three numbers."""
    made = []
    streams = {
        "fixed": bp.Stream(["zscore(obs_0, 3)", "obs_1 - ema(obs_1, 2)"], window=3),
        "learnt": bp.Stream(
            ["ema(obs_0, 2, learn=True, max_period=3)"], window=2, preprocessor=bp.layers.Difference(1)
        ),
    }
    agent = small_agent(bp.RecurrentPolicy(streams=streams, units=[6]), workers=bp.Workers(envs=2, threads=1))

    def make_env():
        made.append(Spaced(action_space=Box(-2, 5, (3,))))
        return made[-1]

    kernel = agent.fit(make_env, 0).policy.head.kernel
    kernel.assign(np.random.default_rng(0).normal(size=kernel.shape))
    return agent, *collect(agent, make_env, rounds=3), made[-2:]


def test_stored_windows_are_the_features_of_each_episode_alone(elaborate):
    agent, _, records, envs = elaborate
    layer, expected = agent.policy.streams["fixed"].features, []
    for shown in envs[1].shown:
        frame = pd.DataFrame(shown, pd.to_datetime(range(len(shown))), ["obs_0", "obs_1"], float)
        rows = np.pad(cached(layer, frame), [(2, 0), (0, 0)], mode="edge")
        expected += [rows[t : t + 3] for t in range(len(shown))]
    assert len(envs[1].shown) > 2
    np.testing.assert_allclose(records["window.fixed"][1, :, 0], expected[:24], atol=1e-6)


def test_the_learner_finds_the_decisions_that_the_actor_made(elaborate):
    agent, source, records, _ = elaborate
    later = {name: x[:, 5:19] for name, x in records.items()}  # with a memory, across rollouts and episodes
    seen = tf.nest.map_structure(tf.constant, source.observations(later))
    with tf.GradientTape() as tape:
        decision, _ = agent.policy.unroll(seen.encodings(agent.policy), seen.observations, seen.recurrent_state)
    np.testing.assert_allclose(decision.log_prob(later["action"]), later["log_prob"], atol=1e-4)
    np.testing.assert_allclose(decision.value, later["value"], atol=2e-5)
    (period,) = agent.policy.streams["learnt"].features.trainable_weights
    assert np.abs(tape.gradient(decision.value, period.value)).min() > 0


def test_environments_get_the_recorded_actions_and_are_closed(elaborate):
    *_, records, envs = elaborate
    taken = records["action"][0][~records["final"][0]]
    np.testing.assert_allclose(envs[0].sent, 1.5 + 3.5 * np.clip(taken, -1, 1), atol=1e-6)
    assert [env.closed for env in envs] == [1, 1]


@pytest.fixture
def new_children():
    """Another test may have left multiprocessing's resource tracker."""
    before = set(psutil.Process().children())
    return lambda: set(psutil.Process().children()) - before


@pytest.mark.slow
def test_one_thread_and_four_processes_give_the_same_rollouts_and_updates(new_children):
    before, agents = (
        weights_of(plain_agent().fit(Spaced, 0)),
        [plain_agent(threads=1), plain_agent(threads=4, processes=True)],
    )
    one, four = (agent.fit(Spaced, 96, progress=False).learning_curve for agent in agents)
    pd.testing.assert_frame_equal(
        one[["reward", "episode_return"]], four[["reward", "episode_return"]], check_exact=True
    )
    np.testing.assert_allclose(*map(weights_of, agents), atol=1e-5)
    assert np.abs(weights_of(agents[1]) - before).max() > 0.01
    assert not new_children()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("btprep")]


@pytest.mark.parametrize("processes", [False, True])
def test_an_error_reaches_the_caller_at_once_with_the_environments_index(processes, tmp_path, new_children):
    def trouble():
        (tmp_path / "time").write_text(str(time.time()))
        raise LookupError("the feed is down")

    agent, seed = plain_agent(threads=4, processes=processes), first_seed(2)
    with pytest.raises(LookupError, match=r"(?s)the feed is down.*Raised by environment 2\."):
        agent.fit(lambda: Troubled(trouble, seed, pause=0.5), 10_000, progress=False)
    assert time.time() - float((tmp_path / "time").read_text()) < 2
    assert agent.steps == 0
    assert not new_children()


def test_one_environment_given_to_several_threads_is_refused():
    env = Spaced()
    with pytest.raises(bp.ConfigError, match="the same <Spaced instance> twice"):
        plain_agent(threads=4).fit(lambda: gym.wrappers.TimeLimit(env, 5), 32, progress=False)


def test_an_observation_that_is_not_finite_is_refused():
    def make_env():
        return gym.wrappers.TransformObservation(Spaced(), lambda x: x * np.nan, None)

    with pytest.raises(bp.DataError, match="'obs_0 - obs_1' is nan in environment 0"):
        plain_agent(threads=1).fit(make_env, 32, progress=False)


SCRIPT = """
import signal, sys, time
from pathlib import Path
import tensorflow
import btprep as bp
from tests.learning.gyms import Spaced, Spy

class Slow(Spaced):
    def step(self, action):
        print("stepping", file=sys.stderr, flush=True)
        time.sleep(600)

def fit(make_env, processes, **options):
    policy, workers = bp.FeedForwardPolicy(units=[2], static_graph=True), bp.Workers(envs=1, processes=processes)
    bp.Agent(policy, None, bp.PPO(unroll=2, minibatches=1), workers).fit(make_env, 100, progress=False, **options)

signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background inherits none
print("started", flush=True)
"""


def start(folder, ending):
    (folder / "script.py").write_text(SCRIPT + ending)
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "env": os.environ | {"PYTHONPATH": str(ROOT)}}
    return subprocess.Popen([sys.executable, folder / "script.py"], text=True, **options)


@pytest.mark.slow
def test_ctrl_c_ends_a_slow_step_in_a_process_and_on_a_thread(tmp_path):
    ending = "try:\n fit(Slow, True)\nexcept KeyboardInterrupt:\n print('stopped', flush=True)\nfit(Slow, False)"
    with start(tmp_path, ending) as script:
        try:
            assert "stepping\n" in script.stderr
            (worker,) = psutil.Process(script.pid).children()
            script.send_signal(signal.SIGINT)
            sent = time.monotonic()
            assert "stopped\n" in script.stdout
            assert time.monotonic() - sent < 5
            assert not worker.is_running()
            assert "stepping\n" in script.stderr
            script.send_signal(signal.SIGINT)
            assert script.wait(5) == -signal.SIGINT
        finally:
            script.kill()


@pytest.mark.slow
def test_workers_do_not_run_the_script_again_and_an_error_in_it_ends_them(tmp_path):
    notes = tmp_path / "notes"
    notes.mkdir()
    with start(tmp_path, f"fit(lambda: Spy(Path({str(notes)!r})), True, callbacks=[lambda _: 1 / 0])") as script:
        out, errors = script.communicate(timeout=300)
    assert (script.returncode, out) == (1, "started\n")
    assert errors.endswith("ZeroDivisionError: division by zero\n")
    had_tensorflow = {int(note.name): note.read_text() for note in notes.iterdir()}
    assert had_tensorflow.pop(script.pid) == "True"
    assert [(psutil.pid_exists(pid), had) for pid, had in had_tensorflow.items()] == [(False, "False")]
