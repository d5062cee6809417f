"""The parts that need no agent."""

import base64
import xml.etree.ElementTree as ET

import matplotlib
import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup

import btprep as bp
from btprep.evaluation.baselines import Comparison
from btprep.evaluation.reports import charts, page, sections, tear_sheet
from btprep.evaluation.wording import extent, percent
from tests.evaluation.strategies import bars_from, level, trade

MARKUP = '<b id="ours">$\\oops{$ & "名前"</b>'


def read(html):
    return BeautifulSoup(html, "html.parser")


def test_every_part_keeps_text_as_text():
    table = page.table(pd.DataFrame({MARKUP: [MARKUP]}, pd.Index([MARKUP], name=MARKUP)))
    parts = page.section(MARKUP, page.note(MARKUP), page.facts({MARKUP: MARKUP})), page.details(MARKUP, table), MARKUP
    shown = read(page.Page(MARKUP, MARKUP, parts).html)
    assert not shown.select("#ours")
    assert shown.body.text.count(MARKUP) == 12


@pytest.mark.filterwarnings("error")
def test_a_chart_keeps_text_as_text_whatever_the_users_matplotlib_settings():
    with matplotlib.rc_context({"text.usetex": True}):
        with charts.chart(MARKUP) as chart:
            charts.line(chart.axes[0], pd.Series([1.0, 2.0]), label=MARKUP)
            charts.legend(chart.axes[0])
        assert matplotlib.rcParams["text.usetex"]
    image = read(chart.html).img
    assert image["alt"] == MARKUP
    assert MARKUP in ET.fromstring(base64.b64decode(image["src"].partition(",")[2])).itertext()


def test_a_notebook_shows_the_same_page_in_a_frame_that_runs_no_script(tmp_path):
    made = page.Page(MARKUP, "", [page.note(MARKUP)])
    made.save(tmp_path / "new" / "page.html")
    (frame,) = read(made._repr_html_()).find_all()
    assert (frame.name, frame["sandbox"]) == ("iframe", [])
    assert frame["srcdoc"] == made.html == (tmp_path / "new" / "page.html").read_text(encoding="utf-8")


def test_thinning_keeps_the_ends_and_every_spike():
    series = pd.Series(np.random.default_rng(0).normal(size=100_003))
    series[[7, 50_001, 100_001]] = 40, -50, 60
    kept = charts.thinned(series, 100)
    assert len(kept) <= 202
    assert {0, 7, 50_001, 100_001, 100_002} <= set(kept.index)
    pd.testing.assert_series_equal(kept, series[kept.index].sort_index())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("returns", "targets", "words"),
    [
        ([0.01], [1], "Too few bars"),
        (level(np.random.default_rng(0), 50), np.zeros(50), "never traded"),
        (np.r_[np.zeros(20), 3.0, np.full(29, 0.01)], np.full(50, -1), "ruined"),
    ],
)
def test_there_is_a_page_whatever_happened(returns, targets, words):
    result = trade(bars_from(np.array(returns)).tz_localize("UTC"), targets)
    shown = read(result.report().html).body
    assert words in shown.select_one(".verdict").text
    assert "nan" not in shown.text


@pytest.mark.parametrize(
    ("freq", "first", "second", "last"),
    [
        ("D", "2001-01-01", "2001-01-02", "2001-01-03"),
        ("12h", "2001-01-01T00:00:00", "2001-01-01T12:00:00", "2001-01-02T00:00:00"),
    ],
)
def test_only_daily_bars_are_shown_by_their_dates(freq, first, second, last):
    result = trade(bars_from(np.zeros(3), freq), [1, 0, 0])
    assert extent({"": result}) == f"3 bars, {first} to {last}"
    assert [row.th.text for row in read(sections.trades(result)).tbody("tr")] == [second, last]


def test_the_statistics_on_the_page_are_the_results_own():
    bars = bp.synthetic.autocorrelated(500)
    result = trade(bars, np.sign(bars["close"] - bars["open"]), fee=0.0001)
    rows = {
        row.th.text: [x.text for x in row("td")] for row in read(sections.statistics(Comparison(result))).tbody("tr")
    }
    assert rows["Return"][:3] == [f"{result.total_return:+.2%}", "0%", f"{result.buy_and_hold_return:+.2%}"]
    assert rows["Sharpe ratio"][:2] == [f"{result.statistics().loc['sharpe', 'agent']:.2f}", "n/a"]


def test_the_rolling_sharpe_ratio_is_drawn_from_its_first_whole_window(monkeypatch):
    drawn = []
    monkeypatch.setattr(charts, "line", lambda axes, series, **looks: drawn.append(series.dropna().index))
    tear_sheet._rolling(trade(bp.synthetic.random_walk(200), np.ones(200)))
    sharpe, volatility = drawn
    assert sharpe.equals(volatility)


def test_a_page_replaces_a_price_file_only_when_told_to(tmp_path):
    made, prices = page.Page("Title", "", []), tmp_path / "prices.csv"
    prices.write_text("time,close\n")
    with pytest.raises(bp.RunError, match="overwrite=True"):
        made.save(prices)
    assert prices.read_text() == "time,close\n"
    made.save(prices, overwrite=True)
    made.save(prices)
    assert prices.read_text() == made.html


def test_a_wide_chart_has_a_narrow_twin_for_phones_with_the_same_size_of_text():
    with charts.chart("Caption") as chart:
        chart.axes[0].barh(["a name that is far too long to leave room for its bar"], [1])
    shown = read(chart.html)
    wide, narrow = (base64.b64decode(x.partition(",")[2]).decode() for x in (shown.img["src"], shown.source["srcset"]))
    assert [ET.fromstring(x).get("width") for x in (wide, narrow)] == ["720pt", "288pt"]
    assert all("9px" in x for x in (wide, narrow))
    assert ("too long to leave room" in wide, "too long to leave room" in narrow) == (True, False)


def test_the_table_by_month_shows_no_rounding_error():
    equity = pd.Series([1, 1 - 1e-16, 1 + 3e-7, 1.01], pd.date_range("2024", periods=4, freq="ME"))
    assert [cell.text for cell in read(tear_sheet._heat_map(equity))("td")][1:4] == ["0%", "0%", "+1.00%"]
    assert [percent(x) for x in (-1e-16, 3e-7, 0.00005)] == ["0%", "+0.00003%", "+0.005%"]
