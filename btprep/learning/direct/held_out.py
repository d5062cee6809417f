"""Measures what `Direct`'s members earned on their held-out blocks, and decides whether that is worth trading."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from btprep.data.calendar import epoch_seconds, years_spanned
from btprep.learning.direct.blocks import Blocks

# An edge has faded if, in the latest quarter of the blocks, its t-statistic is under FADED_T and its mean return is
# SHORTFALL standard errors below that of the earlier blocks.
FADED_T, SHORTFALL = 1.0, 2.5
MAX_NAMED = 3  # features, in a sentence


class Figures(NamedTuple):
    """The held-out figures as plain numbers, as a run saves them. A run of 0.2.0 has only the first three."""

    sharpe: float = 0.0
    t: float = 0.0
    gross_t: float = 0.0
    expected_t: float = 0.0
    faded: bool = False
    blocks: np.ndarray = np.zeros((0, 5))  # first and last time in epoch seconds, Sharpe ratio, t, and 1 if counted


def figures_of(blocks: Blocks, rows: np.ndarray, net: np.ndarray, paid: np.ndarray, current: np.ndarray) -> Figures:
    """Sum up the `net` returns that followed these rows, and the costs `paid`, over the `current` blocks.

    Returns of one time are added up, since they may be correlated. Luck common to two blocks counts twice, as each is
    traded by a member that learnt from the other. With no edge, that doubles the variance of their total, and the
    overall t-statistics allow for it.
    """
    table = pd.DataFrame({"net": net, "gross": net + paid}).groupby(blocks.moment[rows]).sum()
    block = np.searchsorted(blocks.edges[1:-1], table.index, side="right")
    steps_a_year = len(table) / years_spanned(blocks.times)

    def sharpe_and_t(returns: pd.Series) -> tuple[float, float]:
        ratio = float(returns.mean() / returns.std()) if returns.std() > 0 else 0.0
        return ratio * steps_a_year**0.5, ratio * len(returns) ** 0.5

    ends = (epoch_seconds(blocks.times[at]) for at in (blocks.edges[:-1], blocks.edges[1:] - 1))
    by_block = [sharpe_and_t(table["net"][block == number]) for number in range(len(current))]
    counted, is_late = table[current[block]], block[current[block]] >= len(current) - max(len(current) // 4, 1)
    (sharpe, t), (_, gross_t) = (sharpe_and_t(counted[name]) for name in ("net", "gross"))
    early, late = counted["net"][~is_late], counted["net"][is_late]
    fell = early.mean() - late.mean() > SHORTFALL * np.hypot(early.sem(), late.sem())
    faded = bool(fell and sharpe_and_t(late)[1] < FADED_T)
    block_rows = np.column_stack([*ends, by_block, current])
    return Figures(sharpe, t / 2**0.5, gross_t / 2**0.5, faded=faded, blocks=block_rows)


def table_of(figures: Figures) -> pd.DataFrame:
    """Return the figures of each block, as `HeldOut.blocks` has them."""
    start, end, sharpe, t, counted = figures.blocks.T
    times = {name: pd.to_datetime(x, unit="s").round("us") for name, x in {"start": start, "end": end}.items()}
    return pd.DataFrame(times | {"sharpe": sharpe, "t": t, "counted": counted > 0}).rename_axis("block")


@dataclass(frozen=True)
class HeldOut:
    """How `Direct`'s members did on the blocks that they did not learn from, with the weights that were kept.

    Attributes:
        sharpe: the yearly Sharpe ratio of the counted blocks together, net of costs and under all the market's rules.
        t: their t-statistic, allowing for luck common to the blocks. After training by gradient it is a little high,
            as the best round was chosen.
        gross_t: the same before the costs of trading.
        least_t: the threshold, a setting of `Direct`, by which `t` and `gross_t` were judged.
        flat: whether the agent holds no position.
        expected_t: the t-statistic before costs that the regression expects of its weights, once it has allowed for the
            luck of choosing among so many terms. It is 0 for a policy that no regression fits.
        faded: whether the latest quarter of the blocks contradicts what the earlier ones show.
        blocks: a row for each block: its `start` and `end` (in UTC, if the bars have a zone), its `sharpe` ratio and
            plain `t`, and whether it is `counted`. A block from before the edge changed is not.
        features: the terms that the regression kept, largest first. Each has the signed spread that it adds to the
            policy's score, as a fraction of the score's own. It is empty for a policy that no regression fits.
        network: whether a deep policy's network improved on its linear path, and so is used. It is None for a
            `SparsePolicy`.
    """

    sharpe: float
    t: float
    gross_t: float
    least_t: float
    flat: bool
    expected_t: float = 0.0
    faded: bool = False
    blocks: pd.DataFrame = field(default_factory=lambda: table_of(Figures()), compare=False, repr=False)
    features: pd.Series = field(default_factory=lambda: pd.Series(dtype=float), compare=False, repr=False)
    network: bool | None = None

    @property
    def could_be_luck(self) -> bool:
        """Whether this could be luck. By default it is not if t >= 2, or t >= 1 and (gross_t >= 3 or expected_t >= 2).

        Costs can leave a real edge a small profit, and the members have fewer bars to find it in than the policy has.
        """
        is_real = self.gross_t >= 1.5 * self.least_t or self.expected_t >= self.least_t
        return self.t < self.least_t and not (is_real and self.t >= self.least_t / 2)

    def summary(self) -> dict[str, Any]:
        """Gather the figures, the blocks and the features.

        Returns:
            A dict that is ready for JSON.
        """
        blocks = self.blocks.astype({"start": str, "end": str}).to_dict("records")
        return vars(self) | {"blocks": blocks, "features": self.features.to_dict()}

    def __str__(self) -> str:
        counted = self.blocks["counted"]
        which = "held-out blocks" if counted.all() else f"held-out blocks since the edge changed ({counted.sum()})"
        text = f"On {which} the net Sharpe ratio was {self.sharpe:.2f}, with t = {self.t:.1f}"
        expected = f", where the regression expects {self.expected_t:.1f}" if self.expected_t else ""
        if self.could_be_luck:
            text += f", which could be luck (under {self.least_t:g})"
        else:
            text += f" ({self.gross_t:.1f} before costs{expected})" if self.t < self.least_t else ""
            text += ", but the latest blocks contradict it" if self.faded else ""
        if self.flat:
            return f"{text}. The agent stays flat."
        named = "; ".join(f"{weight:+.2f} x {name}" for name, weight in self.features[:MAX_NAMED].items())
        more = f"; and {len(self.features) - MAX_NAMED} more" if len(self.features) > MAX_NAMED else ""
        if self.network:
            return f"{text}. It trades on its network{f', beside {named}{more}' * bool(named)}."
        text += ". Its network added nothing, and is left out" if self.network is False else ""
        return f"{text}. It trades on {named}{more}." if named else f"{text}."
