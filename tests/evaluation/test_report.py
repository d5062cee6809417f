import json
import os
import re
import shutil
import subprocess
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import keras
import numpy as np
import pytest
from bs4 import BeautifulSoup
from matplotlib import pyplot

import btprep as bp
from btprep.evaluation.breakdown import break_down, growth_of
from btprep.evaluation.reports import agents
from tests.helpers import BARS, lively, small_agent, small_policy
from tests.market import markets

SYMBOL, COLUMN, FILE = "<b class=ours>$x_$</b>", "<img class=ours src=/column>", "<script class=ours src=/file>.csv"
HEADINGS = [
    "Equity and drawdown",
    "Statistics",
    "Returns over time",
    "Long and short",
    "By asset",
    "Price and position",
    "Trades",
    "Costs",
    "Learning curves",
    "What it depends on",
    "Features, as the encoder saw them",
    "Settings",
]
OTHER = bp.synthetic.random_walk(1200, seed=5)
SEVERAL = {
    SYMBOL: BARS.assign(**{COLUMN: 1.0}),
    "late, with holes": OTHER[700:].drop(OTHER.index[800::7]),
    "delisted": OTHER[:900],
}
COSTS = {"fee": 0.0002, "slippage": 0.0001, "spread": 0.001, "interest": 0.1, "funding": 0.00001}

# Opens the page beside it, and reports what the browser made of it.
ONLOOKER = """<iframe src="report.html" onload="
const inner = this.contentDocument;
document.body.textContent = JSON.stringify({
    requests: this.contentWindow.performance.getEntriesByType('resource').map(x => x.name),
    drawn: [...inner.images].map(x => x.naturalWidth > 0),
    injected: inner.querySelectorAll('.ours').length,
    text: inner.body.innerText,
})"></iframe>"""


def read(page):
    return BeautifulSoup(page.html, "html.parser")


@pytest.fixture(scope="module")
def portfolio():
    agent = lively(small_agent(market=bp.Market(portfolio=True, **COSTS)), SEVERAL)
    result = agent.backtest(SEVERAL)
    return result, agent._report(result, SEVERAL, history=None, files=[FILE])


def test_positions_and_costs_explain_a_portfolios_equity(portfolio):
    result, _ = portfolio
    assert result.trades["symbol"].nunique() == 3
    np.testing.assert_allclose(growth_of(break_down(result)), result.frame["equity"] / result.market.cash, rtol=1e-10)


def test_a_portfolios_plot_names_each_target(portfolio, tmp_path):
    figure = portfolio[0].plot()
    figure.savefig(tmp_path / "plot.png")
    pyplot.close(figure)
    assert [text.get_text().replace("\\", "") for text in figure.axes[1].get_legend().texts] == list(SEVERAL)


def test_the_page_has_the_verdict_and_every_section(portfolio):
    result, page = portfolio
    assert read(page).select_one(".verdict p").text == str(result.verdict())
    assert [heading.text for heading in read(page)("h2")] == HEADINGS


def test_the_settings_are_those_that_differ_from_the_defaults(portfolio):
    market = read(portfolio[1]).find("dt", string="Market").find_next("dd").text
    assert set(re.findall(r"(\w+) = ", market)) == {"positions", "portfolio", *COSTS}


def test_the_page_refers_to_nothing_outside_itself_and_keeps_names_as_text(portfolio):
    shown = read(portfolio[1])
    links = [tag[name] for name in ("src", "href") for tag in shown.select(f"[{name}]")]
    assert links
    assert all(link.startswith("data:") for link in links)
    assert not re.search(r"url\(|@import", shown.style.text)
    assert not shown.select("script, .ours")
    assert all(name in shown.body.text for name in (SYMBOL, COLUMN, FILE))


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not on PATH")
def test_chromium_draws_the_page_without_a_request_and_shows_names_as_text(portfolio, tmp_path):
    """Without the page's security policy, which would hide a request by blocking it."""
    (tmp_path / "report.html").write_text(re.sub("<meta http-equiv.*", "", portfolio[1].html), encoding="utf-8")
    (tmp_path / "index.html").write_text(ONLOOKER)
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        thread = threading.Thread(target=server.serve_forever)
        thread.start()
        try:
            seen = json.loads(BeautifulSoup(browse(server.server_port, tmp_path), "html.parser").body.text)
        finally:
            server.shutdown()
            thread.join()
    assert (seen["requests"], seen["injected"], set(seen["drawn"])) == ([], 0, {True})
    assert all(name in seen["text"] for name in (SYMBOL, COLUMN, FILE))


def browse(port, folder):
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update" + " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    local = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", f"--user-data-dir={folder / 'profile'}"
    command = ["chromium", *flags.split(), *local, "--dump-dom", f"http://127.0.0.1:{port}/"]
    return subprocess.run(command, capture_output=True, check=True, timeout=120).stdout


def test_a_pair_has_both_legs_on_the_page():
    bars = {"first": BARS[:300], "second": OTHER[:300]}
    policy = small_policy(features=["zscore(close - 0.5 * second.close, 8)"])
    agent = small_agent(policy, market=bp.Market(pair=tuple(bars), hedge_ratio=0.5)).fit(bars, 0)
    page = agent._report(markets.trade(agent.market, bars, np.arange(300) // 20 % 3 - 1), bars, history=None)
    assert {x.text.partition(".")[0] for x in read(page)("figcaption") if "The close" in x.text} == set(bars)


def test_the_features_shown_have_no_false_step_where_a_split_follows_the_history():
    history, bars = BARS[:50].copy(), BARS[50:100].assign(split=np.r_[2.0, np.zeros(49)])
    history[["open", "high", "low", "close"]] *= 2
    symbol, universe = agents._one_to_show(bp.Agent(bp.Rule("sign(diff(close))"))._state.backtester, bars, history)
    np.testing.assert_allclose(universe.frames[symbol].close, BARS.close[:100])


def test_the_features_shown_are_what_the_encoder_is_given():
    preprocessor = keras.layers.Conv1D(2, 3, padding="causal")
    agent = lively(small_agent(small_policy(preprocessor=preprocessor)))
    history, bars = {"early": OTHER[:500], SYMBOL: BARS[:900]}, {"early": OTHER[500:600], SYMBOL: BARS[900:]}
    ((name, stream),) = agent.policy.market_streams().items()
    symbol, universe = agents._one_to_show(agent._state.backtester, bars, history)
    channels = agent._state.strategy.features_shown(universe, symbol, 50)[name]
    encoded = stream.encoder.encode_series(channels.to_numpy()[None])[0]
    expected = agent.read_out(bars, history)[symbol].encodings[name][-len(encoded) :]
    np.testing.assert_allclose(encoded, expected, atol=1e-5, rtol=1e-5)

    shown = read(agent.report(bars, history))
    assert (
        [row.th.text for row in shown.tbody("tr")]
        == [x.text for x in shown.select("main > section > details > summary")]
        == ["early", SYMBOL]
    )
    assert "the 2 backtests averaged" in shown.select_one(".verdict").text
    assert "preprocessor, channel 1" in shown.body.text


@pytest.mark.slow
def test_a_million_bars_take_under_5_mb(tmp_path):
    """Of one instrument, and of ten, which have charts of their own."""
    agent = lively(small_agent(market=bp.Market(fee=1e-6)).fit(BARS, 3200, progress=False))
    ten = {f"s{seed}": bp.synthetic.random_walk(100_000, seed=seed) for seed in range(10)}
    for bars in (bp.synthetic.random_walk(1_000_000), ten):
        agent.report(bars).save(tmp_path / "report.html")
        print(size := (tmp_path / "report.html").stat().st_size)
        assert size < 5e6
