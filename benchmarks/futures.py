"""A walk-forward study of daily futures by `Direct`, in whole contracts and with every cost, rolls included.

    python benchmarks/futures.py FOLDER [--lstm] [--rules]

FOLDER holds three files. futures.csv.gz has time, symbol, close (joined by ratio), raw_close, carry and contract.
futures_terms.csv has each symbol's currency, multiplier, unit_fee and spread. futures_rates.csv has the dollars for a
unit of each other currency, by time. Each fit has all the earlier bars, and trades for two years.
"""

import argparse
import time
from pathlib import Path

import pandas as pd

import btprep as bp

START, EVERY, DAYS_A_YEAR = "2000-01-01", "2Y", 260
RISK = "(ema(returns(close) ** 2, 40) ** 0.5)"
TRENDS = " + ".join(
    f"clip((ema(close, {n}) - ema(close, {4 * n})) / close / {RISK} / {n**0.5}, -3, 3)" for n in (16, 32, 64)
)
TREND, CARRY = f"clip(({TRENDS}) / 6, -1, 1)", f"clip(1.5 * ema(ffill(carry) / {RISK} / 16, 60), -1, 1)"
RULES = {"long": "1", "trend": TREND, "carry": CARRY, "trend and carry": f"({TREND} + {CARRY}) / 2"}


def load(folder: Path) -> tuple[dict[str, pd.DataFrame], bp.Market]:
    terms = pd.read_csv(folder / "futures_terms.csv", index_col="symbol")
    rates = pd.read_csv(folder / "futures_rates.csv", parse_dates=["time"], index_col="time").ffill().assign(USD=1.0)
    table = pd.read_csv(folder / "futures.csv.gz", parse_dates=["time"]).join(terms["currency"], on="symbol")
    table = table.join(rates.stack().rename("fx"), on=["time", "currency"]).drop(columns="currency")
    costs = {name: terms[name] for name in ("multiplier", "unit_fee", "spread")}
    market = bp.Market(portfolio=True, cash=5e6, fee=0, lot=1, fx="fx", target_volatility=0.1, **costs)
    return bp.read_bars(table, all_symbols=True), market


def sharpe(returns: pd.Series) -> str:
    return f"{returns.mean() / (returns.std() or 1) * DAYS_A_YEAR**0.5:5.2f}"


def describe(name: str, result: bp.Result) -> str:
    returns = result.returns
    halves = f"to 2010 {sharpe(returns[:'2010'])}   from 2011 {sharpe(returns['2011':])}"
    return f"{name:16} {sharpe(returns)}   {halves}   volatility {returns.std() * DAYS_A_YEAR**0.5:.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rules", action="store_true", help="also backtest plain rules in the same market")
    parser.add_argument("--lstm", action="store_true", help="train an LSTM of 16 in place of the sparse policy")
    options = parser.parse_args()
    bars, market = load(options.folder)
    policy = bp.RecurrentPolicy(encoder="none", units=[16]) if options.lstm else None
    result = bp.Agent(policy, market, algorithm=bp.Direct()).walk_forward(bars, START, every=EVERY)
    print(result.fits.to_string(float_format="{:.2f}".format), describe("Direct", result), sep="\n")
    print(f"{time.process_time():.0f} s of CPU time, from the start of the process")
    history, traded = bp.split(bars, START)
    for name, rule in RULES.items() if options.rules else ():
        print(describe(name, bp.Agent(bp.Rule(rule), market).backtest(traded, history)), flush=True)


if __name__ == "__main__":
    main()
