"""Bayesian weights for many candidate strategies, of which a few may be strong and many weak.

A candidate's gross return at time t is g[t]. The weights with the highest Sharpe ratio are the coefficients of a
regression of 1 on g, so the sums of g and of g g' are all that is needed. The prior is a sum of single effects (SuSiE)
plus a ridge. Each single effect is a distribution over the candidates, so it averages over those that look alike, and
stays near 0 unless one of them stands out from luck.

Axes: K candidates, S slices of time, E eras.
"""

from typing import NamedTuple

import numpy as np

EFFECTS, MAX_SWEEPS, TOLERANCE = 6, 40, 0.02  # stop once no t-statistic moves by TOLERANCE
P_NO_EFFECT = 0.7  # the prior chance that a single effect is absent
EFFECT_VARIANCES = np.array([3.0, 7.0, 20.0, 100.0]) ** 2  # of a present effect's t-statistic, each as likely
RIDGE_VARIANCES = np.array([0.1, 0.25, 0.5, 1.0, 2.0, 3.0]) ** 2  # the same for a weak, uncorrelated effect
P_ENDED, P_BEGUN = 0.12, 0.08  # the prior chances that an effect ended, or began, part of the way through the bars
P_CHANGES_AGAIN = 0.1  # the prior chance that an effect is another era of a candidate whose effect has changed
MIN_CHANCE = 0.02  # a candidate with a lower posterior chance is dropped from a single effect


class Evidence(NamedTuple):
    """What the candidates returned in each slice of time."""

    sums: np.ndarray  # [S, K] of g
    products: np.ndarray  # [S, K, K] of g g'


class Prior(NamedTuple):
    """What is expected of each candidate before its returns are seen."""

    chances: np.ndarray  # [K] of being a given single effect, if that is present
    ridge: np.ndarray  # [K] its fraction of the ridge's variance; 0 leaves it out of the ridge
    may_change: np.ndarray | bool = True  # [K] whether its effect may have begun or ended part of the way through


def posterior_weights(evidence: Evidence, prior: Prior) -> np.ndarray:
    """Return the posterior mean of the weights that were in force in each slice, [S, K]. The last row holds today."""
    scale = np.sqrt(np.einsum("skk->k", evidence.products))
    scale = np.divide(1, scale, out=np.zeros_like(scale), where=scale > 0)  # now each weight is a t-statistic
    sums, products = evidence.sums * scale, evidence.products * scale * scale[:, None]
    eras, era_chances = _eras(len(sums))
    information = eras @ np.einsum("skk->sk", products)
    partial = (eras.min(axis=1) == 0)[:, None]
    possible = (information > 0) & (~partial | prior.may_change)
    ridge = _Ridge(products.sum(axis=0), prior.ridge)

    def unexplained(weights: np.ndarray) -> np.ndarray:
        return sums - (products @ weights[..., None])[..., 0]

    effects, weak = np.zeros((EFFECTS, *sums.shape)), np.zeros(sums.shape[1])
    changed = np.zeros((EFFECTS, len(scale)))  # the chance that each effect lies in only a part of a candidate's time
    for _ in range(MAX_SWEEPS):
        before = effects.sum(axis=0) + weak
        for effect, own in zip(effects, changed, strict=True):
            again = P_CHANGES_AGAIN * (changed.sum(axis=0) - own > 0.8) * partial / max(partial.sum(), 1)
            chances = ((1 - P_NO_EFFECT) * era_chances[:, None] * prior.chances + again) * possible
            rest = unexplained(effects.sum(axis=0) - effect + weak)
            means, chances = _single_effect(eras @ rest, information, chances)
            effect[:], own[:] = eras.T @ means, (chances * partial).sum(axis=0)
        weak = ridge.weights(unexplained(effects.sum(axis=0)).sum(axis=0))
        if np.abs(effects.sum(axis=0) + weak - before).max() < TOLERANCE:
            break
    return (effects.sum(axis=0) + weak) * scale


def _eras(slices: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the slices in which an effect may have held, [E, S], and the prior chance of each such era."""
    edge = max(slices // 4, 1)  # a shorter era could not be told from luck
    cuts = np.arange(edge, slices - edge + 1)
    until = np.arange(slices) < cuts[:, None]
    chances = np.r_[1 - P_ENDED - P_BEGUN, np.repeat([P_ENDED, P_BEGUN], len(cuts)) / max(len(cuts), 1)]
    return np.concatenate([np.ones((1, slices)), until, ~until]), chances


def _single_effect(sums: np.ndarray, information: np.ndarray, prior: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the posterior means and chances [E, K] of an effect that lies in one era of one candidate, or nowhere."""
    variances = 1 / (1 / EFFECT_VARIANCES[:, None, None] + information)
    with np.errstate(divide="ignore"):
        log_odds = np.log(prior * np.sqrt(variances / EFFECT_VARIANCES[:, None, None])) + variances * sums**2 / 2
    top = max(log_odds.max(), 0)
    odds = np.exp(log_odds - top) / len(EFFECT_VARIANCES)
    chances = odds / (odds.sum() + P_NO_EFFECT * np.exp(-top))
    return (chances * variances).sum(axis=0) * sums * (chances.sum(axis=(0, 1)) > MIN_CHANCE), chances.sum(axis=0)


class _Ridge:
    """A ridge regression, averaged over the strengths of its penalty in proportion to their evidence."""

    def __init__(self, products: np.ndarray, variances: np.ndarray) -> None:
        (self._columns,) = np.nonzero(variances)
        spread = np.sqrt(variances[self._columns])
        values, vectors = np.linalg.eigh(products[np.ix_(self._columns, self._columns)] * spread * spread[:, None])
        self._vectors, self._variances = spread[:, None] * vectors, 1 / (1 / RIDGE_VARIANCES[:, None] + values)

    def weights(self, sums: np.ndarray) -> np.ndarray:
        along, variances = sums[self._columns] @ self._vectors, self._variances
        log_evidence = (np.log(variances / RIDGE_VARIANCES[:, None]) + variances * along**2).sum(axis=1) / 2
        chances = np.exp(log_evidence - log_evidence.max())
        weights = np.zeros_like(sums)
        weights[self._columns] = self._vectors @ (chances @ variances * along / chances.sum())
        return weights
