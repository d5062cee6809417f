import numpy as np
import pytest

import btprep as bp
from btprep.data.schema import DataFingerprint, fraction_covered
from tests.helpers import BARS, ROUND, small_agent, weights_of
from tests.market.markets import REAL, THREE

REST, TEST = bp.split(BARS, 0.2)
TRAIN, VALIDATION = bp.split(REST, 0.15)
STEPS = 22 * ROUND


def hasty():
    return small_agent(learning_rate=0.03, market=bp.Market(fee=0, episode_bars=20))


@pytest.fixture(scope="module")
def validated():
    agent, seen = hasty(), {}
    callbacks = [lambda progress: seen.update({progress.steps: weights_of(agent)})]
    return agent.fit(TRAIN, STEPS, validation=VALIDATION, callbacks=callbacks, progress=False), seen


def test_it_ends_with_the_weights_that_did_best(validated):
    agent, seen = validated
    curve = agent.validation_curve
    assert list(curve.index) == [5 * ROUND, 10 * ROUND, 15 * ROUND, 20 * ROUND, STEPS]
    assert curve.max() > curve.iloc[-1], "this run cannot tell the best from the last"
    np.testing.assert_array_equal(weights_of(agent), seen[curve[::-1].idxmax()])
    assert agent.backtest(VALIDATION, history=TRAIN).total_return == curve.max()


@pytest.mark.slow
def test_it_only_chooses_and_an_interrupted_run_chooses_the_same(validated, tmp_path):
    def stop(progress):
        if progress.steps == 17 * ROUND:
            raise KeyboardInterrupt

    agent = hasty()
    with pytest.raises(KeyboardInterrupt):
        agent.fit(TRAIN, STEPS, validation=VALIDATION, callbacks=[stop], progress=False)
    np.testing.assert_array_equal(weights_of(agent), weights_of(hasty().fit(TRAIN, 17 * ROUND, progress=False)))
    agent.save(tmp_path)
    resumed = bp.load(tmp_path).fit(TRAIN, STEPS - agent.steps, validation=VALIDATION, progress=False)
    np.testing.assert_array_equal(weights_of(resumed), weights_of(validated[0]))
    assert resumed.validation_curve.equals(validated[0].validation_curve)


def test_a_result_knows_what_share_of_its_bars_the_agent_has_seen(validated, tmp_path):
    validated[0].save(tmp_path)
    agent = bp.load(tmp_path)
    assert agent.backtest(TEST, history=REST).trained_on == 0
    assert agent.backtest(VALIDATION, history=TRAIN).trained_on == 1
    assert agent.backtest(BARS[-480:], history=BARS[:-480]).trained_on == 0.5
    assert agent.backtest(bp.synthetic.autocorrelated(600, seed=9)).trained_on == 0  # other prices at the same times
    assert bp.Agent(agent.policy, agent.market).backtest(TRAIN).trained_on == 1


def test_bars_are_known_again_after_adjusting_or_restamping_and_others_of_the_same_years_are_not():
    sketches, later = [DataFingerprint.of(REAL[:3000])], REAL[2000:4000]
    assert fraction_covered(sketches, later[["close"]] * 0.995) == 0.5
    assert fraction_covered(sketches, later[["close"]].shift(-5, "h")) == 0.5
    assert fraction_covered(sketches, THREE["ndx"][2000:4000][["close"]].shift(5, "h")) == 0


@pytest.mark.parametrize(("bars", "message"), [(TRAIN[-100:], "are training bars too"), (TRAIN[:0], "no bars")])
def test_unfit_validation_bars_are_refused_before_any_step(bars, message):
    agent = hasty()
    with pytest.raises(bp.DataError, match=message):
        agent.fit(TRAIN, STEPS, validation=bars)
    assert agent.steps == 0


def test_validation_bars_of_another_size_are_a_warning_on_the_first_fit():
    with pytest.warns(bp.BtprepWarning, match="but these are .* apart"):
        hasty().fit(TRAIN, 0, validation=VALIDATION[::2])
