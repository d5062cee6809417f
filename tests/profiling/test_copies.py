import random

import keras
import pytest

import btprep as bp
from btprep.encoders import CausalConv
from btprep.profiling.profiler import copy_policy, copy_weights
from tests.helpers import BARS, small_agent, small_policy, weights_of


class Fixed(bp.RecurrentPolicy):
    def __init__(self):
        super().__init__(encoder=CausalConv(4))


def test_a_copy_has_the_weights_and_what_is_frozen_but_shares_nothing():
    agent = small_agent()
    agent.summary(BARS)
    agent.policy.streams["market"].encoder.weights[0].trainable = False
    state = random.getstate()
    copy = small_agent(copy_policy(agent.policy))
    copy_weights(copy.policy, agent.policy)
    assert (weights_of(copy) == weights_of(agent)).all()
    assert [x.trainable for x in copy.policy.weights] == [x.trainable for x in agent.policy.weights]
    assert not set(map(id, copy.policy.weights)) & set(map(id, agent.policy.weights))
    assert random.getstate() == state


def test_another_window_reaches_a_built_keras_model_and_leaves_the_account_alone():
    encoder = keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(2)])
    streams = {"own": bp.Stream(["diff(log(close))"], encoder, window=5), "account": bp.AccountStream(window=5)}
    agent = small_agent(bp.RecurrentPolicy(streams=streams, units=[2]))
    agent.summary(BARS)
    copy = copy_policy(agent.policy, window=9)
    small_agent(copy).summary(BARS)
    assert tuple(copy.streams["own"].encoder.weights[0].shape) == (9, 2)
    assert copy.streams["account"].window == 5
    assert copy_policy(small_policy(), window=9).streams["market"].encoder.window == 9


def test_a_window_that_a_class_fixes_cannot_be_scanned():
    with pytest.raises(bp.ConfigError, match="window of Fixed cannot be set to 9"):
        copy_policy(Fixed(), window=9)
