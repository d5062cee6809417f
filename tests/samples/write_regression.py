"""Write regression-4/: a run of format 4 that `Direct` fitted in closed form. Run it from this folder, only once."""

import json
from pathlib import Path

import btprep as bp

FEATURES = ["volscale(returns(close), 32)", "time_of_day()"]

if __name__ == "__main__":
    folder = Path("regression-4")
    bars = bp.synthetic.time_of_day(700, strength=1).bars.round(4)
    agent = bp.Agent(bp.SparsePolicy(FEATURES), bp.Market(fee=0.0002), bp.Direct(members=2)).fit(bars)
    agent.save(folder)
    (folder / "timers.json").unlink()
    bars[-100:].to_csv(folder / "bars.csv")
    expected = {"targets": agent.backtest(bars[-100:]).frame["target"].tolist(), "held_out": agent.held_out.summary()}
    (folder / "expected.json").write_text(json.dumps(expected))
