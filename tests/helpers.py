"""Small agents and markets that several test files share."""

import subprocess
import sys
import threading
from contextlib import nullcontext

import numpy as np
import tensorflow as tf

import btprep as bp
from btprep.data.instruments import Universe, as_given
from btprep.encoders import CausalConv
from btprep.learning.batches import IndexedSource
from btprep.learning.workers.actor import ActorSpec, BarActor, BarBackend
from btprep.learning.workers.pool import ActorPool, split_envs
from btprep.simulation.cache import FeatureCache
from btprep.simulation.rollout import Rollout
from btprep.strategies.policies.acting import PolicyStrategy

BARS = bp.synthetic.autocorrelated(1200, correlation=0.3, seed=1)
UNROLL, ROUND = 8, 4 * 8
SMALL_CONFIG = """
[policy]
features = ["zscore(diff(log(close)), 8)"]
encoder = { window = 5, filters = 4 }
units = [6]

[market]
episode_bars = 20

[algorithm]
unroll = 8
epochs = 1
minibatches = 2
learning_rate = { start = 0.01, end = 0.001, steps = 2000 }

[workers]
envs = 4
"""


def small_policy(**changes):
    defaults = {"features": ["zscore(diff(log(close)), 8)"], "encoder": CausalConv(5, filters=4), "units": [6]}
    return bp.RecurrentPolicy(**defaults | changes)


def small_agent(policy=None, *, market=None, workers=None, seed=0, **algorithm):
    algorithm = bp.PPO(**{"unroll": 8, "epochs": 1, "minibatches": 2, "learning_rate": 0.01} | algorithm)
    market, workers = market or bp.Market(episode_bars=20), workers or bp.Workers(envs=4)
    return bp.Agent(small_policy() if policy is None else policy, market, algorithm, workers, seed)


def lively(agent, bars=BARS):
    """Built, with weights large enough that every input sways its decisions."""
    rng = np.random.default_rng(0)
    for weight in agent.fit(bars, 0).policy.trainable_weights:
        weight.assign_add(rng.normal(0, 0.7 if "kernel" in weight.name else 0.1, weight.shape))
    agent.policy.head.kernel.assign(4 * agent.policy.head.kernel)  # enough to overcome its inertia
    return agent


def weights_of(agent):
    return np.concatenate([weight.ravel() for weight in agent.policy.get_weights()])


def backend_of(agent, bars=BARS, market=None):
    """Where the agent would train, without its trainer."""
    market = market or agent.market
    strategy = PolicyStrategy(agent.policy, market)
    source = IndexedSource(FeatureCache(strategy, bars, market), list(agent.policy.market_streams()), market)
    return BarBackend(Rollout(strategy, market, episodes=True), source, "")


def actor_of(backend, unroll=UNROLL):
    head = backend.rollout.strategy.policy.head
    spec = ActorSpec([], unroll, 0, lambda rng, shape, _: head.noise(rng, shape), nullcontext, threading.Event())
    return BarActor(backend.rollout, backend.source.cache, spec)


def collect(backend, actor=None, envs=4, threads=1, rounds=1):
    with ActorPool(actor or actor_of(backend), split_envs(envs, threads), threading.Event()) as pool:
        records = [record for _, record in pool.rounds(backend.new_envs(envs), range(rounds))]
    return {name: np.concatenate([record[name] for record in records], axis=1) for name in records[0]}


def assert_ratio_starts_at_one(agent):
    """On a rollout that starts with a memory, and in which an episode ends."""
    policy, market = agent.policy, agent.market.model_copy(update={"episode_bars": 10})
    backend = backend_of(agent, market=market)
    record = {name: x[:, UNROLL:] for name, x in collect(backend, rounds=2).items()}
    seen = tf.nest.map_structure(tf.constant, backend.source.observations(record))
    decision, _ = policy.unroll(policy.encode(seen.segments), seen.observations, seen.recurrent_state)
    atol = 1e-4 if market.continuous else 2e-5  # a Gaussian's log-probability magnifies the rounding of its mean
    np.testing.assert_allclose(decision.log_prob(record["action"]), record["log_prob"], atol=atol, rtol=1e-5)
    np.testing.assert_allclose(decision.value, record["value"], atol=2e-5, rtol=1e-5)


def share_of_the_best_rule(result, bars, correlation):
    """The agent's log return over that of holding the sign of `correlation` times the last return."""
    returns = np.log(bars.close).diff().loc[result.frame.index].to_numpy()
    return np.log1p(result.total_return) / np.sum(np.sign(correlation * returns[:-1]) * returns[1:])


def run_python(code, *arguments, **options):
    done = subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def decide(agent):
    """The log-probabilities and values of five steps on raw bars, with nothing to compile."""
    policy = agent.policy
    specs = policy.input_specs(policy.warmup + 5, steps=5)
    inputs = {name: tf.zeros([1, *spec.shape[1:]], spec.dtype) for name, spec in specs.items()}
    inputs["bars"] = BARS[list(policy.columns)].to_numpy()[None, None, : policy.warmup + 5]
    return [x.numpy().tolist() for x in policy(inputs)[0]]


def cached(features, bars):
    """What training caches of these features, for one DataFrame."""
    return as_given(features.evaluate(Universe.of(bars), "cached"))
