"""Rules, --fee and --baseline on the command line."""

import json
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup

import btprep as bp
from btprep.sweeps import running
from tests.cli.commands import btprep
from tests.evaluation.strategies import trade
from tests.sweeps.fakes import BARS, InlinePool

RULE, SLOW = "sign(diff(close))", "sign(diff(close, 20))"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    BARS.to_csv("bars.csv")
    (tmp_path / "rule.toml").write_text(f'[policy]\nname = "rule"\nexpression = "{RULE}"\n[market]\ncash = 500')


def answer(*arguments):
    done = btprep(*arguments, "--json")
    assert done.status == 0, done.said
    return json.loads(done.printed)


def by_hand(lag, first, fee):
    """The return of following the last `lag` bars, from the row `first` on."""
    return pytest.approx(trade(BARS[first:], np.sign(BARS.close.diff(lag))[first:], fee).total_return)


def test_a_rule_is_backtested_over_several_files_at_its_fee():
    BARS[:150].to_csv("a.csv"), BARS[150:].to_csv("b.csv")
    assert answer("backtest", "--rule", RULE, "a.csv", "b.csv", "--join", "--fee", 0.001)["total_return"] == by_hand(
        1, 1, 0.001
    )


def test_a_rules_config_gives_a_run_that_can_be_costed_again():
    done = btprep("train", "bars.csv", "--config", "rule.toml", "--fee", 0.002, "--test", 0, "--out", "run")
    assert "btprep predict run" in done.said
    assert "tensorboard" not in done.said
    assert bp.load("run").market == bp.Market(cash=500, fee=0.002)
    assert answer("backtest", "run", "bars.csv", "--fee", 0.001)["total_return"] == by_hand(1, 1, 0.001)


def test_train_takes_a_rule_in_place_of_the_configs_policy():
    assert answer("train", "bars.csv", "--config", "rule.toml", "--rule", SLOW, "--out", "run")["steps"] == 0
    assert (bp.load("run").policy.expression, bp.load("run").market.cash) == (SLOW, 500)


def test_a_run_with_a_test_ends_by_naming_the_command_for_its_page(tmp_path):
    said = btprep("train", "bars.csv", "--config", "rule.toml", "--out", "my run").said
    program, *arguments = shlex.split(said.partition("For a page of its test: ")[2].splitlines()[0])
    assert (program, btprep(*arguments).status) == ("btprep", 0)
    assert (tmp_path / "my run" / "report.html").exists()


def test_baselines_are_rules_or_runs_at_the_same_costs_and_their_names_stay_text():
    bp.Agent(bp.Rule(SLOW), bp.Market(fee=0.05)).save("=run")
    flags = "--baseline", "=run", "--baseline", "always = close == close", "--fee", 0.001, "--start", BARS.index[50]
    found = answer("backtest", "--rule", RULE, "bars.csv", *flags, "--csv", "out.csv")
    assert found["statistics"]["=run"]["total_return"] == by_hand(20, 50, 0.001)
    assert found["statistics"]["always"]["total_return"] == pytest.approx(found["buy_and_hold_return"])
    assert found["remarks"] == []
    names = [f"{prefix}{x}" for prefix in ("", "baseline_=run_", "baseline_always_") for x in ("target", "equity")]
    assert list(pd.read_csv("out.csv", index_col="time")) == names


def test_a_rules_report_shows_it_and_its_baseline_as_written(tmp_path):
    rule, other = "close <open or close> high", "close >sma(close, 20)"
    done = btprep("report", "--rule", rule, "bars.csv", "--baseline", other)
    page = BeautifulSoup((tmp_path / "report.html").read_text(), "html.parser")
    assert (page.h1.text, page.thead("th")[-1].text) == (f"Backtest of the rule {rule}", other)
    assert "the 381 bars that they share" in done.printed


def test_a_sweep_of_a_rule_has_one_seed_and_keeps_a_run(monkeypatch):
    monkeypatch.setattr(running, "LocalPool", InlinePool)
    flags = "--set", "lag=20,1", "--folds", 1, "--fee", 0.001, "--keep-agents", "--out", "out"
    found = answer("sweep", "--rule", "sign(diff(close, {lag}))", "bars.csv", *flags)
    assert (len(found["trials"]), found["verdict"]["trials"]) == (2, 2)
    assert found["total_return"]["mean"] == by_hand(1, 200, 0.001)
    assert bp.load("out/agents/fold0-seed0-setting1").policy.expression == "sign(diff(close, 1))"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["backtest"], "Name a run and its price files, or a rule"),
        (["backtest", "bars.csv"], "Name a run and its price files, or a rule"),
        (["report", "--rule", RULE], "Name a run and its price files, or a rule"),
        (["backtest", "--rule", RULE, "bars.csv", "--fee", 5], "cannot take fee = 5"),
        (["backtest", "--rule", "standardise(close)", "bars.csv"], "Set some aside with --start"),
        (["backtest", "--rule", RULE, "bars.csv", "--baseline", "runs/b"], "baseline 'runs/b' (Rule: runs/b)"),
        (["backtest", "--rule", RULE, "bars.csv", "--baseline", "a=1", "--baseline", "a=0"], "Two baselines"),
        (["profile", "bars.csv", "--config", "rule.toml"], "profile is for a Policy"),
    ],
)
def test_mistakes_are_explained(arguments, message):
    done = btprep(*arguments)
    assert (done.status, done.printed) == (2, "")
    assert message in done.said


def test_the_trials_and_a_benchmark_reach_the_json_the_text_and_the_page():
    flags = "--rule", RULE, "bars.csv", "--trials", 20, "--benchmark", "bars.csv"
    for found in (answer("backtest", *flags), answer("report", *flags)):
        assert found["verdict"]["trials"] == 20
        assert found["statistics"]["buy_and_hold"]["beta"] == pytest.approx(1, abs=0.01)
    for text in (btprep("backtest", *flags).printed, Path("report.html").read_text()):
        assert "allowing for 20 settings tried" in text
        assert "nformation ratio" in text


def test_a_column_that_looks_ahead_is_the_finding_until_it_is_trusted():
    BARS.assign(hint=np.sign(BARS.close.diff().shift(-1)).fillna(0)).to_csv("hints.csv")
    flags = "backtest", "--rule", "hint", "hints.csv"
    assert [answer(*flags, *more)["verdict"]["finding"] for more in ([], ["--trusted", "hint"])] == [
        "look_ahead",
        "edge",
    ]


def test_a_csv_and_a_page_replace_only_their_own_kind():
    Path("mine.html").write_text("<p>Mine</p>")
    for command, flag, own, other in [
        ("backtest", "--csv", "a.csv", "rule.toml"),
        ("report", "--out", "a.html", "mine.html"),
    ]:
        before = Path(other).read_bytes()
        statuses = [btprep(command, "--rule", RULE, "bars.csv", flag, name).status for name in (own, own, other)]
        assert (statuses, Path(other).read_bytes()) == ([0, 0, 2], before)


def test_a_config_gives_the_market_and_any_rule():
    Path("both.toml").write_text("[market]\nportfolio = true\nfee = 0.001")
    BARS.to_csv("other.csv")
    assert answer("backtest", "bars.csv", "--config", "rule.toml", "--fee", 0.001)["total_return"] == by_hand(
        1, 1, 0.001
    )
    found = answer("backtest", "--rule", RULE, "bars.csv", "other.csv", "--config", "both.toml")
    assert (list(found["by_asset"]), found["costs"]["fee"]) == (["bars", "other"], 0.001)
    assert "has no rule to trade" in btprep("backtest", "bars.csv", "--config", "both.toml").said


def test_a_rule_that_is_walked_forward_earns_what_its_backtest_does():
    flags = "backtest", "--rule", RULE, "bars.csv", "--refit", 100, "--baseline", f"same={RULE}"
    found = answer(*flags)
    assert [fit["bars"] for fit in found["fits"]] == list(range(len(BARS) // 2, len(BARS), 100))
    assert found["total_return"] == by_hand(1, len(BARS) // 2, 0.0001)
    assert (found["remarks"], found["statistics"]["same"]["lead"]) == ([], pytest.approx(0))
    assert "trades_from" in btprep(*flags).printed.partition("Walk forward: ")[0]


@pytest.mark.slow
def test_with_no_strategy_it_walks_direct_forward():
    bp.synthetic.autocorrelated(6000).to_csv("planted.csv")
    found = answer("backtest", "planted.csv", "--refit", 1500, "--window", 3000)
    assert ([fit["bars"] for fit in found["fits"]], found["verdict"]["finding"]) == ([3000, 3000], "edge")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--window", "1Y"], "needs --refit"),
        (["--refit", "1Y", "--audit"], "simulator alone"),
        (["--refit", "often"], "not a length"),
    ],
)
def test_a_mistake_in_walking_forward_is_explained(flags, words):
    done = btprep("backtest", "--rule", RULE, "bars.csv", *flags)
    assert (done.status, words in done.said) == (2, True), done.said
