"""Small agents and markets that several test files share."""

import subprocess
import sys

import numpy as np

import btprep as bp
from btprep.encoders import CausalConv

BARS = bp.synthetic.autocorrelated(1200, correlation=0.3, seed=1)
ROUND = 4 * 8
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
        weight.assign(rng.normal(0, 0.7, weight.shape) * (len(weight.shape) > 1 or 0.2))
    return agent


def weights_of(agent):
    return np.concatenate([weight.ravel() for weight in agent.policy.get_weights()])


def share_of_the_best_rule(result, bars, correlation):
    """The agent's log return over that of holding the sign of `correlation` times the last return."""
    returns = np.log(bars.close).diff().loc[result.frame.index].to_numpy()
    return np.log1p(result.total_return) / np.sum(np.sign(correlation * returns[:-1]) * returns[1:])


def run_python(code, *arguments, **options):
    done = subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout
