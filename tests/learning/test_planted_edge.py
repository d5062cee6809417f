"""Each learner, at its defaults, on a market where the best rule is known. Run with -s to see the figures."""

import pytest

import btprep as bp
from tests.test_learning import shares_found

EVERY_TASK = bp.Auxiliary(value_replay=0.5, reward_prediction=0.1, return_prediction=0.5, oracle=0.5)
CASES = {
    "vtrace": (bp.VTrace(), bp.Workers(asynchronous=True, staleness=2), 0.25),
    "dqn": (bp.DQN(), bp.Workers(), 0.25),
    "ppo with every auxiliary task": (bp.PPO(auxiliary=EVERY_TASK), bp.Workers(), -0.3),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_every_learner_finds_seven_tenths_of_a_planted_edge(name):
    algorithm, workers, correlation = CASES[name]
    agent = bp.Agent(market=bp.Market(fee=0), algorithm=algorithm, workers=workers, seed=2)
    assert min(shares_found(agent, correlation, steps=200_000)) >= 0.7
