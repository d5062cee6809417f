"""The compiled loop over positions that are known beforehand. One compilation serves every rule in a market."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf
from tensorflow.experimental import numpy as tnp

from btprep._runtime.compiling import Packed, scan_chunks
from btprep._runtime.graphs import Nest, scan, take
from btprep.market import Market
from btprep.market.state import Account, Bar, Ledger, open_accounts
from btprep.timers import timer

CHUNK = 2048  # rows in a call


@timer("rollout")
def run_compiled(take_step: Callable[..., Ledger], market: Market, bars: Bar, asked: Nest) -> Ledger:
    """Return one account's ledger, from N + 1 bars and what is asked for at the first N."""
    count = len(bars.close) - 1

    @tf.function(autograph=False)  # or `scan` would trace it twice
    def step(account: Account, row: tuple[Nest, Bar, Bar]) -> tuple[Account, Ledger]:
        entry = take_step(tnp, market, account, *take(row, None))
        return entry.after, take(entry, 0)

    def run_chunk(account: Account, bars: Bar, asked: Nest) -> tuple[Account, Ledger]:
        return scan(step, account, (asked, take(bars, np.s_[:-1]), take(bars, np.s_[1:])))

    def rows(start: int, length: int, total: int) -> slice | np.ndarray:
        """Pick `length` rows from `start`. Past the end the last row repeats, so that every chunk has one shape."""
        if start + length <= total:
            return np.s_[start : start + length]
        return np.minimum(start + np.arange(length), total - 1)

    starts = range(0, count, CHUNK)
    chunks = ((take(bars, rows(x, CHUNK + 1, count + 1)), take(asked, rows(x, CHUNK, count))) for x in starts)
    compiled = Packed(run_chunk, xla=True, key=(take_step, market))
    return scan_chunks(compiled, open_accounts(market, 1, bars.close.shape[1]), chunks, count)[1]
