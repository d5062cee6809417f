"""A trader on a real account, for a long time: outages, halts, kills, retraining, drift and the journal."""

import json
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import btprep as bp
from tests.live.agents import DAILY, single
from tests.live.feeds import HOURLY, NEW, PAST, RULE, run, scaled, silence, trend
from tests.strategies.kinds import TEST, TRAIN, agent_of

SAMPLES = Path(__file__).parents[1] / "samples"
STATE = "--state", "state", "--skip-seen"


def test_a_running_trader_keeps_the_weights_that_it_began_with(tmp_path):
    agent, later = single(), DAILY[100:160]
    expected, trader = run(agent.live().warm_up(DAILY[:100]), later), agent.live()
    kept = agent.policy.get_weights()
    agent.policy.set_weights([-x for x in kept])  # as training would, only more so
    try:
        found, changed = (run(x.warm_up(DAILY[:100]), later) for x in (trader, agent.live()))
        trader.save(tmp_path / "state")
    finally:
        agent.policy.set_weights(kept)
    pd.testing.assert_frame_equal(found, expected)
    assert not changed.target.equals(expected.target)
    assert agent.live(tmp_path / "state").time == later.index[-1]


def test_an_equity_of_zero_is_refused_and_changes_nothing():
    trader = trend().live().warm_up(PAST)
    trader.step(NEW.iloc[0], units=1, equity=1000)
    before = trader._stepper.packed.copy()
    with pytest.raises(bp.DataError, match="equity is 0, as from a broker"):
        trader.step(NEW.iloc[1], units=0, equity=0)
    np.testing.assert_array_equal(trader._stepper.packed, before)
    assert trader.step(NEW.iloc[1], units=1, equity=1000) != 0


def test_a_halt_is_announced_at_every_start_until_it_is_resumed(predict):
    def report(at, equity, *more):
        _, (answer,), said = predict(NEW[at : at + 1], *STATE, "--units", 0, "--equity", equity, *more)
        return answer["halted"], answer["target"] != 0, "halted by ruin" in said and "--resume" in said

    assert report(0, 1000, "--history", PAST) == (False, True, False)
    assert report(1, 20) == report(2, 1000) == (True, False, True)
    assert report(3, 15, "--resume") == report(4, 15) == (False, True, False)
    assert report(5, 1) == (True, False, True)


def test_numbers_are_the_account_at_the_last_bar_and_give_the_order(predict):
    for given, stdin in (([NEW[:3]], ""), ([], NEW[:3])):
        flags = "--history", PAST, "--units", "-2.5", "--equity", "5000", "--entry", NEW.close.iloc[2]
        *earlier, last = predict(*given, *flags, stdin=stdin)[1]
        assert [x["order"] for x in earlier] == [None, None]
        assert (last["held"], last["equity"]) == (-2.5, pytest.approx(5000))
        assert last["order"] == pytest.approx(last["target"] * 5000 / NEW.close.iloc[2] + 2.5)


def test_columns_are_the_account_at_each_bar_that_has_them(predict):
    bars = NEW[:4].assign(**{"My Units": [np.nan, 1, 2, 3], "value": [np.nan, 900, 910, 920], "paid": np.nan})
    for given, stdin in (([bars], ""), ([], bars)):
        flags = "--history", PAST, "--units", "My Units", "--equity", "value", "--entry", "paid"
        status, (paper, *real), said = predict(*given, *flags, stdin=stdin)
        assert (status, paper["order"]) == (0, None), said
        np.testing.assert_allclose([[x["held"], x["equity"]] for x in real], bars.iloc[1:, 5:7])


def test_several_symbols_have_units_each(predict):
    lines = pd.concat({"a": HOURLY[:9], "b": scaled(HOURLY[:9], 2)}, names=["symbol"]).swaplevel().sort_index()
    flags = "--symbols", "a,b", "--units", "a=1,b=-2", "--equity", "a=500, b=700"
    last = predict(*flags, stdin=lines)[1][-1]
    assert (last["held"], last["equity"]) == ({"a": 1, "b": -2}, pytest.approx({"a": 500, "b": 700}))
    assert last["order"] == {"a": last["wanted"]["a"] - 1, "b": last["wanted"]["b"] + 2}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--units", "1"], "both --units and --equity"),
        (["--units", "1", "--equity", ""], "--equity is empty"),
        (["--units", "1", "--equity", "0"], "equity is 0"),
        (["--units", "1", "--equity", "nan"], "must be finite"),
        (["--units", "a=x", "--equity", "1"], "pairs such as"),
        (["--units", "clos", "--equity", "1"], "Did you mean 'close'"),
    ],
)
def test_an_account_that_makes_no_sense_is_refused_with_no_answer(predict, flags, message):
    status, answers, said = predict(NEW[:1], "--history", PAST, *flags)
    assert (status, answers) == (2, [])
    assert message in said


def test_a_retrained_agent_takes_over_from_a_download_and_answers_only_its_new_bars(predict):
    last = predict(NEW[:50], "--history", PAST, *STATE)[1][-1]
    heir = bp.Agent(trend().policy, trend().market.model_copy(update={"stop_loss": 0.5}))
    for count in (10, 0):
        status, answers, said = predict(HOURLY[:460], *STATE, "--take-over", "state", agent=lambda: heir)
        assert (status, len(answers), said) == (0, count, "")
        assert all(x["held"] == last["wanted"] and x["target"] for x in answers[:1])


def test_a_new_state_that_trades_all_of_history_says_so(predict):
    assert "--history" in predict(PAST, *STATE)[2]
    assert predict(HOURLY, *STATE)[2] == predict(HOURLY, "--history", PAST, "--skip-seen", "--state", "new")[2] == ""


def test_answers_that_a_kill_may_have_lost_come_again_unchanged(predict, monkeypatch):
    expected = predict(NEW, "--history", PAST)[1]

    def dies(text, **_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(sys.modules["btprep.cli.predict"], "print", dies, raising=False)
        patch.setattr("os._exit", sys.exit)
        assert predict(NEW[:100], "--history", PAST, *STATE)[1] == []
    _, answers, said = predict(NEW[90:], *STATE)
    assert answers == expected
    assert f"100 answers, from {expected[0]['time']} to {expected[99]['time']}" in said
    assert predict(NEW[90:], *STATE) == (0, [], "")


HOLDER = """
import pathlib, sys
from btprep._runtime.locks import lock_beside, one_process
with one_process(lock_beside(pathlib.Path(sys.argv[1])), "taken"):
    print(flush=True)
    input()
"""


def test_a_second_command_on_one_state_is_refused_and_a_killed_one_leaves_no_lock(predict, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "state")
    command = [sys.executable, "-c", HOLDER, tmp_path / "link"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        status, answers, said = predict(NEW, *STATE)
        holder.kill()
    assert (status, answers, "Another btprep predict is using state" in said) == (2, [], True)
    assert len(predict(NEW, *STATE)[1]) == len(NEW)


def test_a_feature_that_leaves_its_range_is_told_of_once_each_time(tmp_path):
    agent = bp.Agent(bp.Rule("volume / 100")).fit(PAST.assign(volume=np.resize([10.0, 30.0], len(PAST))))
    agent.save(tmp_path / "run")
    agent, told = bp.load(tmp_path / "run"), []
    trader = agent.live()
    for (time, bar), volume in zip(NEW.to_dict("index").items(), [20, 34, 36, 50, 33, 60, 20, 4], strict=False):
        with warnings.catch_warnings(record=True, action="always") as said:
            trader.step(bar | {"time": time, "volume": volume})
        told.append("".join(str(x.message) for x in said))
        trader.save(tmp_path / "state")
        trader = agent.live(tmp_path / "state")
    assert [bool(x) for x in told] == [0, 0, 1, 0, 0, 0, 0, 1]
    assert f"'volume / 100' is 0.36 at {NEW.index[2].isoformat()}, but lay between 0.1 and 0.3" in told[2]


def test_a_forecasters_own_features_are_watched():
    trader = agent_of("forecaster").live().warm_up(TRAIN)
    with pytest.warns(bp.BtprepWarning, match=r"feature 'standardise\(close / ema\(close, 3\)\)' is"):
        trader.step(scaled(TEST, 1.5).iloc[0])


def replay(predict, *flags, **options):
    status, found, said = predict("journal", "--json", *flags, name="replay", **options)
    assert status == 0, said
    return found[0]


def test_a_paper_account_never_parts_from_its_replay_across_a_kill_and_a_split(predict, tmp_path):
    trader = trend().live(journal=tmp_path / "journal").warm_up(PAST)
    run(trader, NEW[:40])
    trader.save(tmp_path / "state")
    run(trader, NEW[40:60].assign(volume=1.0))
    with (tmp_path / "journal").open("a") as file:
        file.write('{"time": "2023-')
    trader, halved = trend().live(tmp_path / "state", journal=tmp_path / "journal"), scaled(HOURLY, 0.5)
    run(trader, NEW[40:100])
    run(trader.restate(halved), halved[500:])
    found = replay(predict)
    assert (found["bars"], found["real"], found["divergences"]) == (len(NEW), False, [])
    expected = trend().backtest(NEW, PAST).total_return
    assert [found["account_return"], found["backtest_return"]] == pytest.approx([expected] * 2)


def test_a_replay_shows_where_a_real_account_diverged(predict, tmp_path):
    paper, trader = trend().live().warm_up(PAST), trend().live(journal=tmp_path / "journal").warm_up(PAST)
    for count, bar in enumerate(NEW[:100].itertuples()):
        paper.step(bar)
        if count == 60:
            trader.warm_up(NEW[60:61])
        else:
            share, lost = 0.5 if count == 20 else 1, 0.99 if count >= 80 else 1
            trader.step(bar, units=paper.held * share * lost / 10, equity=paper.equity * lost / 10)
    found = [(x["time"], x["what"]) for x in replay(predict)["divergences"]]
    assert found == [(NEW.index[at].isoformat(), x) for at, x in [(20, "position"), (60, "undecided"), (80, "return")]]


def test_a_portfolios_journal_replays(predict, tmp_path):
    agent = bp.Agent(bp.Rule(RULE), bp.Market(portfolio=True))
    trader = agent.live(journal=tmp_path / "journal")
    for at in range(40):
        trader.step({"a": PAST.iloc[at], "b": NEW.iloc[at].rename(PAST.index[at])})
    found = replay(predict, agent=lambda: agent)
    assert (found["divergences"], found["backtest_return"]) == (
        [],
        pytest.approx(trader.equity / agent.market.cash - 1),
    )


def test_the_saved_journal_replays(predict):
    status, (found,), _ = predict(SAMPLES / "journal-1.jsonl", "--json", name="replay")
    assert (status, found["bars"], found["real"]) == (0, 8, True)
    assert [(x["time"], x["what"]) for x in found["divergences"]] == [(NEW.index[6].isoformat(), "position")]


def test_only_a_journal_is_added_to_or_replayed(predict, tmp_path):
    (path := tmp_path / "notes").write_text("mine")
    assert "not a trader's journal" in predict(NEW, "--journal", path)[2]
    assert "not a trader's journal" in predict(path, name="replay")[2]
    assert path.read_text() == "mine"
    path.write_text(json.dumps({"btprep_journal": 99}))
    assert "newer btprep" in predict(path, name="replay")[2]
    assert "no decision of this agent's" in predict(SAMPLES / "journal-1.jsonl", name="replay", agent=single)[2]


def test_a_clean_feed_draws_no_warning():
    with silence():
        run(trend().live().warm_up(PAST), NEW)


def test_a_paper_account_earns_nothing_on_its_history():
    agent = bp.Agent(bp.Rule("sign(close - sma(close, 4)) / 2"), bp.Market(cash_rate=0.5))
    found = run(agent.live().warm_up(PAST), NEW[:30]).equity
    assert found.iloc[0] == agent.market.cash
    np.testing.assert_allclose(found, agent.backtest(NEW[:30], PAST).frame.equity, rtol=1e-12)
