"""Write deep-4/: a run of format 4 with a linear path, embeddings and attention. Run it from this folder, only once."""

import json
from pathlib import Path

import numpy as np
import pandas as pd

import btprep as bp
from networks.asset_attention import AssetAttention

if __name__ == "__main__":
    folder, rng = Path("deep-4"), np.random.default_rng(0)
    bars = {symbol: x.round(3) for symbol, x in bp.synthetic.chain(300, assets=2).bars.items()}
    across = {"cross_asset": AssetAttention(width=2), "embed": {"symbol": 2}}
    policy = bp.RecurrentPolicy(["100 * returns(close)"], "none", units=[2], **across)
    agent = bp.Agent(policy, bp.Market(portfolio=True), bp.Direct(members=2)).fit(bars, 0)
    for weight in policy.trainable_weights:  # so that every part sways the targets
        weight.assign_add(rng.normal(0, 0.02 if weight.name == "pairs" else 0.2, weight.shape))
    agent.save(folder)
    (folder / "timers.json").unlink(missing_ok=True)
    last = {symbol: x[-110:] for symbol, x in bars.items()}
    pd.concat(last, names=["symbol"]).to_csv(folder / "bars.csv")
    (folder / "expected.json").write_text(json.dumps(agent.backtest(last).frame["target_s0"].tolist()))
