"""States and journals that were saved earlier, opened by the program that made their agent and not by a saved run."""

import json
from pathlib import Path

import numpy as np
import pytest

import btprep as bp
from btprep.live.replaying import replay_journal
from tests.samples import write_release as released
from tests.samples.write_trader_3 import going_on, make_agent, read_assets

SAMPLES = Path(__file__).parents[1] / "samples"


@pytest.mark.parametrize(
    "name", ["leveraged", *(pytest.param(x, marks=pytest.mark.slow) for x in ("futures", "targeted"))]
)
def test_a_state_of_0_2_0_keeps_that_releases_defaults_across_another_save(name, tmp_path):
    folder, (rule, settings) = SAMPLES / "0.2.0", released.RULES[name]
    agent = bp.Agent(bp.Rule(rule), bp.Market(**settings))
    agent.live(folder / f"{name}.state").save(tmp_path / "state")
    days = released.days_of(released.bars_for(agent, released.read_assets(folder)))[released.STATE_AT :]
    expected = json.loads((folder / "expected.json").read_text())[name]["live"]
    np.testing.assert_allclose(released.stepped(agent.live(tmp_path / "state"), days), expected, rtol=1e-9)
    with pytest.raises(bp.RunError, match="another agent"):
        bp.Agent(bp.Rule(rule), bp.Market(**settings, margin=0.25)).live(folder / f"{name}.state")


def test_a_state_of_format_3_goes_on_as_it_did_and_its_journal_replays():
    folder, agent = SAMPLES / "trader-3", make_agent()
    trader = agent.live(folder / "trader.state")
    assert (trader.doubted, list(trader.held)) == (["c"], ["b", "c"])
    expected = json.loads((folder / "expected.json").read_text())
    np.testing.assert_allclose(going_on(trader, read_assets(folder)), expected, rtol=1e-9)
    replay = replay_journal(agent._state.strategy, agent.market, folder / "journal.jsonl")
    assert (len(replay.times), replay.real) == (35, True)
