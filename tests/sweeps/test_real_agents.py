"""Real agents with an encoder of the user's own: in a local worker, by hand, and on a Ray cluster."""

import json

import pytest

import btprep as bp
from tests.helpers import SMALL_CONFIG
from tests.sweeps.scripts import LOCAL, assert_a_lost_node_changes_nothing, run

PARTS = """
import keras
import btprep as bp

class Flat(keras.layers.Layer):
    def __init__(self, width, **kwargs):
        super().__init__(**kwargs)
        self.dense = keras.layers.Dense(width, activation="tanh")

    def build(self, shape):
        self.dense.build((None, shape[1] * shape[2]))

    def call(self, x):
        return self.dense(keras.ops.reshape(x, (-1, x.shape[1] * x.shape[2])))

def make_agent(seed, rate):
    policy = bp.RecurrentPolicy(["diff(log(close)) * 100"], Flat(4), window=3, units=[4])
    algorithm = bp.PPO(unroll=8, epochs=2, minibatches=1, learning_rate=rate)
    return bp.Agent(policy, bp.Market(continuous=True), algorithm, bp.Workers(envs=8, threads=1), seed)
"""

BY_HAND = """
import hashlib
os.environ["TF_NUM_INTRAOP_THREADS"] = "1"  # only now, since the sweep must see to that itself
agent = my_parts.make_agent(seed=5, rate=0.02).fit(bars[:792], 640, progress=False)
weights = hashlib.sha256(b"".join(x.tobytes() for x in agent.policy.get_weights())).hexdigest()[:16]
returns = [agent.backtest(bars[a:b], history=bars[:a]).total_return for a, b in [(792, 990), (1000, 1500)]]
print(json.dumps([weights, *returns]))
"""


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    """The sweep's summary, and the figures of its last trial when that is done by hand."""
    summary, printed = run(LOCAL + BY_HAND, tmp_path_factory.mktemp("local"), PARTS)
    return summary, json.loads(printed.splitlines()[-1])


@pytest.mark.slow
def test_each_trial_trains_and_trades_in_its_own_way(local):
    trials = local[0]["trials"]
    assert local[0]["failed"] == 0
    assert len({x["weights"] for x in trials}) == len({x["test"]["sharpe"] for x in trials}) == 4


@pytest.mark.slow
def test_a_workers_last_trial_equals_that_agent_trained_alone_on_those_bars(local):
    """The worker had run three others, and compiled nothing for this one."""
    summary, by_hand = local
    trial = summary["trials"][-1]
    assert by_hand == [trial["weights"], trial["validation"]["total_return"], trial["test"]["total_return"]]


@pytest.mark.slow
def test_a_cluster_that_loses_a_node_in_mid_trial_gives_the_same_sweep(local, tmp_path):
    assert_a_lost_node_changes_nothing(tmp_path, PARTS, local[0])


@pytest.mark.slow
def test_the_best_of_20_real_agents_on_a_random_walk_is_no_edge(tmp_path):
    (tmp_path / "config.toml").write_text(SMALL_CONFIG.replace("[market]", "[market]\nfee = 0\ncontinuous = true"))
    bars, rates = bp.synthetic.random_walk(3000), {"algorithm.learning_rate": {"low": 1e-3, "high": 0.1, "log": True}}
    result = bp.sweep(bars, tmp_path / "config.toml", rates, draws=20, folds=1, seeds=1, steps=1600, out=tmp_path / "a")
    print(result, result.settings["test_return"].describe(), sep="\n")
    assert result.settings["test_return"].nunique() > 10
    assert result.settings["test_return"].max() > 0
    assert (result.verdict.finding, result.verdict.trials) == ("luck", 20)
