import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from tests.cli.commands import btprep
from tests.live.agents import DAILY, STOCKS, assert_same, backtested, several, single

RUN = Path(__file__).parents[1] / "samples" / "run-1"
BARS = DAILY[["close", "high", "low", "open", "volume"]]


@pytest.fixture
def predict(tmp_path, monkeypatch):
    """The command, in this process and on an agent that is already compiled: its status, answers and errors."""

    def run(*arguments, stdin="", agent=single):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr("btprep.agent.load", lambda *_: agent())
        status, printed, said = btprep("predict", RUN, *arguments, stdin=stdin)
        return status, list(map(json.loads, printed.splitlines())), said

    return run


def table(answers):
    decided = pd.json_normalize([answer for answer in answers if answer["target"] is not None], sep="_")
    return decided.set_index(pd.to_datetime(decided.pop("time")))


def test_a_file_and_then_pipes_with_and_without_a_header_make_one_backtest(predict, tmp_path):
    BARS[:100][::-1].to_csv(tmp_path / "first.csv", sep=";", decimal=",")
    answers = predict("first.csv", "--state", "state")[1]
    answers += predict("--state", "state", stdin=BARS[100:200].to_csv(header=False))[1]
    answers += predict("-", "--state", "state", stdin=DAILY[200:].to_csv())[1]
    assert [answer["time"] for answer in answers] == [time.isoformat() for time in BARS.index]
    assert_same(table(answers), backtested(single(), DAILY))


@pytest.mark.parametrize("earlier", [["first.csv"], ["--history", "first.csv"]])
@pytest.mark.parametrize("later", [["next.csv"], []])
def test_an_input_with_no_header_takes_the_one_before(predict, tmp_path, earlier, later):
    BARS[:100].to_csv(tmp_path / "first.csv")
    (tmp_path / "next.csv").write_text(text := BARS[100:].to_csv(header=False))
    predict(*earlier, "--state", "state")
    whole = backtested(single(), DAILY[100:], DAILY[:100]) if "--history" in earlier else backtested(single(), DAILY)
    answers = table(predict(*later, "--state", "state", stdin=text)[1])
    assert_same(answers, whole.loc[answers.index])


def test_trades_are_answered_as_the_bars_that_they_make(predict, tmp_path):
    bars = DAILY[:100]
    trades = [
        pd.DataFrame({"price": bars[name], "size": bars["volume"] / 4}).shift(hour, "h")
        for hour, name in enumerate(["open", "high", "low", "close"])
    ]
    pd.concat(trades).sort_index().to_csv(tmp_path / "trades.csv")
    assert_same(table(predict("trades.csv", "--resample", "1d")[1]), backtested(single(), bars))


def test_doubtful_input_gets_a_warning(predict, tmp_path):
    assert "may be cut short" in predict(stdin=BARS[:3].to_csv()[:-5])[2]
    assert "long after the last" in predict("--state", "state", stdin=BARS.iloc[[0, 1, 200]].to_csv())[2]
    assert "Every bar was passed over" in predict("--state", "state", "--skip-seen", stdin=BARS[2:4].to_csv())[2]


def test_one_bar_with_its_time_at_the_end_is_moved_back_by_the_size_of_training(predict, tmp_path):
    BARS[:1].to_csv(tmp_path / "one.csv")
    assert predict("one.csv", "--times-at-end")[1][0]["time"] == "1999-01-03T00:00:00"


def test_history_warms_up_and_the_same_command_serves_a_restart(predict, tmp_path):
    BARS[:100].to_csv(tmp_path / "history.csv")
    command = "--history", "history.csv", "--state", "state", "--skip-seen"
    answers = predict(*command, stdin=BARS[90:200].to_csv())[1] + predict(*command, stdin=BARS[150:].to_csv())[1]
    assert_same(table(answers), backtested(single(), DAILY[100:], DAILY[:100]))
    assert len(answers) == 200


def test_a_refused_bar_stops_it_with_the_state_at_the_last_good_one(predict, tmp_path):
    spoilt = BARS.iloc[[0, 1, 1, 2]].to_csv()
    status, answers, said = predict("--state", "state", stdin=spoilt)
    assert (status, len(answers), single().live(tmp_path / "state").time) == (2, 2, BARS.index[1])
    assert said.startswith("error: Standard input, line 4: The bar at 1999-01-05T00:00:00 has been seen")
    status, answers, said = predict("--bad-bars", "drop", stdin=spoilt)
    assert (status, len(answers), said.count("warning")) == (0, 3, 1)


def test_a_state_is_made_without_bars_and_no_other_file_is_overwritten(predict, tmp_path):
    assert predict("--state", "state") == (0, [], "")
    assert predict("--state", "state", stdin=BARS[:2].to_csv())[0] == 0
    (tmp_path / "bars.csv").write_text(text := BARS.to_csv())
    status, _, said = predict("bars.csv", "--state", "bars.csv")
    assert (status, "not a trader's state" in said, (tmp_path / "bars.csv").read_text()) == (2, True, text)


def test_one_bar_without_a_column_that_the_agent_reads_is_refused(predict, tmp_path):
    (tmp_path / "one.csv").write_text(text := BARS[:1].drop(columns="volume").to_csv())
    for given in (["one.csv"], []):
        assert "reads the column 'volume'" in predict(*given, stdin=text)[2]


def test_an_account_is_taken_over(predict, tmp_path):
    BARS[:100].to_csv(tmp_path / "history.csv")
    last = predict("history.csv", "--state", "old")[1][-1]
    command = "--take-over", "old", "--state", "new", "--history", "history.csv"
    assert predict(*command)[0] == 0
    assert single().live(tmp_path / "new").equity == last["equity"] != 100_000
    assert "account of its own" in predict(*command)[2]
    assert predict("--state", "new", "--take-over", "new", stdin=BARS[100:101].to_csv())[1][0]["target"] is not None


def test_a_portfolio_comes_from_files_or_from_a_pipe_with_symbols(predict, tmp_path):
    for symbol, bars in STOCKS.items():
        bars.to_csv(tmp_path / f"{symbol}.csv")
    lines = pd.concat(STOCKS, names=["symbol"]).swaplevel().sort_index().to_csv()
    expected = backtested(several("portfolio"), STOCKS)
    for given in (["spx.csv", "ndx.csv", "oil.csv"], []):
        assert_same(table(predict(*given, stdin=lines, agent=lambda: several("portfolio"))[1]), expected)
    assert "Pick one" in predict(stdin=lines)[2]


@pytest.mark.slow
def test_a_real_pipe_is_answered_line_by_line_and_the_run_exports(tmp_path):
    header, *lines = (RUN / "bars.csv").read_text().splitlines(keepends=True)
    command = [sys.executable, "-m", "btprep"]
    with subprocess.Popen(
        [*command, "predict", RUN], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as child:
        child.stdin.write(header)
        for line in lines[:5]:
            child.stdin.write(line)
            child.stdin.flush()
            assert json.loads(child.stdout.readline())["time"] == line[:19].replace(" ", "T")
    assert child.returncode == 0
    subprocess.run([*command, "export", RUN, "--out", tmp_path / "model"], check=True)
    assert (tmp_path / "model" / "saved_model.pb").exists()
