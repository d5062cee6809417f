"""The compiled loop over positions that are known beforehand. One compilation serves every rule in a market."""

import functools
from collections.abc import Callable

import numpy as np
import optree
from tensorflow.experimental import numpy as tnp

from btprep._runtime.compiling import Packed
from btprep._runtime.graphs import Nest, scan, take
from btprep.market import Market
from btprep.market.state import Account, Bar, Ledger, open_accounts, rows_of
from btprep.timers import timer

CHUNK = 2048  # rows in a call


@functools.lru_cache(maxsize=8)
def compiled_loop(market: Market, take_step: Callable[..., Ledger]) -> Callable[[Bar, Nest], Ledger]:
    """Make a function from N + 1 bars, and what is asked for at the first N, to one account's ledger."""

    def step(account: Account, row: tuple[Nest, Bar, Bar]) -> tuple[Account, Ledger]:
        entry = take_step(tnp, market, account, *take(row, None))
        return entry.after, take(entry, 0)

    def run_chunk(account: Account, bars: Bar, asked: Nest) -> tuple[Account, Ledger]:
        return scan(step, account, (asked, take(bars, np.s_[:-1]), take(bars, np.s_[1:])))

    compiled = Packed(run_chunk, xla=True)

    @timer("rollout")
    def run(bars: Bar, asked: Nest) -> Ledger:
        count, account = len(bars.close) - 1, open_accounts(market, 1, bars.close.shape[1])
        columns: list[np.ndarray] = []
        for start in range(0, count, CHUNK):
            rows: Nest = np.s_[start : start + CHUNK + 1], np.s_[start : start + CHUNK]
            if start + CHUNK > count:  # the last row repeats, so that the chunk keeps its shape
                every = np.arange(start, start + CHUNK + 1)
                rows = np.minimum(every, count), np.minimum(every[:-1], count - 1)
            account, ledger = compiled(account, rows_of(bars, rows[0]), rows_of(asked, rows[1]))
            parts, structure = optree.tree_flatten(ledger)
            columns = columns or [np.empty((count, x.shape[1]), x.dtype) for x in parts]
            for column, part in zip(columns, parts, strict=True):
                column[start : start + CHUNK] = part[: count - start]
        return structure.unflatten(columns)

    return run
