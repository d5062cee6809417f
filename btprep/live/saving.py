"""A trader's state as a file: plain arrays in NumPy's zip format, with a header in JSON."""

import hashlib
import json
import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from btprep._runtime.files import replacing
from btprep._runtime.settings import Settings
from btprep.errors import RunError
from btprep.live.state import Book
from btprep.market import Market
from btprep.market.broker import Account
from btprep.strategies.policies import Policy

FORMAT = 1
_TRAINING_ONLY = {"reward", "drawdown_penalty", "episode_bars", "episodes", "max_gap"}


class Header(Settings):
    agent: str
    """From `identity`."""
    traded: tuple[str, ...]
    """Empty until the trader has met some bars."""
    pair: bool
    actions: tuple[float, ...]
    """From `actions_of`."""
    zoned: bool | None
    names: tuple[str, ...]
    """The last line of column names that `btprep predict` read."""


class Saved(NamedTuple):
    header: Header
    book: Book | None
    mind: np.ndarray  # flat


def identity(policy: Policy, market: Market) -> str:
    """A digest of what an agent's decisions depend on. States hold it, so it must not change between releases."""
    weights = sorted(hashlib.sha256(np.asarray(x, "<f8").tobytes()).hexdigest() for x in policy.get_weights())
    streams = {name: [x.window, *x.expressions] for name, x in policy.market_streams().items()}
    rules = market.model_dump(mode="json", exclude_defaults=True, exclude=_TRAINING_ONLY)
    return hashlib.sha256(json.dumps([weights, streams, rules], sort_keys=True).encode()).hexdigest()


def actions_of(market: Market) -> tuple[float, ...]:
    """Two markets that agree on this mean the same by an action."""
    return market.choices or 0, *market.positions


def write_state(path: Path, saved: Saved) -> None:
    arrays = {"header": np.array(json.dumps({"format": FORMAT, **saved.header.model_dump()})), "mind": saved.mind}
    if saved.book:
        arrays |= {f"account.{name}": x for name, x in saved.book.account._asdict().items()}
        arrays |= {name: x for name, x in saved.book._asdict().items() if name != "account"}
    with replacing(path) as draft, draft.open("wb") as file:
        np.savez(file, allow_pickle=False, **arrays)


def read_state(path: Path) -> Saved:
    if not path.is_file():
        raise RunError(f"There is no state file {path}. For a new trader, leave the state out.")
    try:
        with zipfile.ZipFile(path), np.load(path, allow_pickle=False) as arrays:
            fields = json.loads(arrays["header"].item())
            if fields.pop("format") > FORMAT:
                raise RunError(f"The state in {path} was written by a newer btprep. Upgrade to read it.")
            header = Header(**fields)
            return Saved(header, _book(arrays) if header.traded else None, arrays["mind"])
    except (OSError, EOFError, zipfile.BadZipFile, zlib.error, LookupError, TypeError, ValueError) as error:
        raise RunError(
            f"{path} is not a trader's state, or is damaged: {error}. Use an earlier copy, or start a new trader."
        ) from error


def _book(arrays: np.lib.npyio.NpzFile) -> Book:
    account = Account(*(arrays[f"account.{name}"] for name in Account._fields))
    return Book(account=account, **{name: arrays[name] for name in Book._fields if name != "account"})
