"""The format of an ONNX export: what its metadata holds, all as JSON, and the checksum with which it ends.

Protobuf lets fields be appended to a message, so the checksum is a last entry of the metadata, of all the bytes before.
"""

import base64
import hashlib
import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import IntEnum
from pathlib import Path
from typing import Any, Self

import numpy as np
import optree

from btprep._runtime.files import FileKind, matching
from btprep._runtime.packing import Nest, Packing
from btprep._runtime.settings import Settings
from btprep.data.schema import DataSchema
from btprep.errors import ConfigError, RunError
from btprep.live.model import StateLayout
from btprep.live.state import Adjustments, Doubts, FeatureState, LastReport, LiveAccount, LiveState, Orders
from btprep.live.symbols import Requirements
from btprep.market.state import Account

FORMAT = 1
FORMAT_KEY, MANIFEST_KEY = "btprep_format", "btprep"
# The start of a `metadata_props` entry (field 14) with this key, whose value is 64 digits in quotes.
CHECKSUM, DIGITS = b"\x72\x53\x0a\x0dbtprep_sha256\x12\x42", 66
ONNX_EXPORT = FileKind("an earlier export", matching(b"btprep_sha256"))
# The parts of a state that a trader reads by name. A file holds these names, and those of their fields.
PARTS = {
    x.__name__: x for x in (LiveState, LiveAccount, Account, Orders, LastReport, Doubts, Adjustments, FeatureState)
}


class Mode(IntEnum):
    """The values of the input `mode`."""

    DECIDE = 0
    CONFIRM = 1  # decide, and believe the bars whatever their prices
    WARM_UP = 2  # the bars are history
    NO_BAR = 3  # decide, though no symbol has a bar. A trader does so when it is given only others' bars.


class SavedLayout(Settings):
    """A `StateLayout` in JSON's types."""

    structure: Any
    """From `_structure_of`."""
    initial: str
    """The initial state, from `_encoded`."""
    shared: tuple[str, ...]
    private: str
    """The steps from one index to the next, from `_encoded`."""

    @classmethod
    def of(cls, states: StateLayout) -> Self:
        structure, steps = _structure_of(states.unpack(states.initial)), np.diff(states.private, prepend=0)
        return cls(structure=structure, initial=_encoded(states.initial), shared=states.shared, private=_encoded(steps))

    def restored(self) -> StateLayout:
        initial = Packing(_example_of(self.structure)).unpack(_decoded(self.initial))
        return StateLayout(initial, self.shared, np.cumsum(_decoded(self.private)).astype(int))


class Manifest(Settings):
    """What a trader needs beside the graph. The metadata holds it as JSON, under these names."""

    identity: str
    market: Mapping[str, Any]
    bars: DataSchema | None
    requirements: Requirements
    traded: tuple[str, ...]
    state: SavedLayout
    reading: Mapping[str, Any]
    """The run's options for reading bars."""


def is_onnx(path: Path) -> bool:
    """Whether a path names an ONNX file, as opposed to the folder of a run or a SavedModel."""
    return path.suffix.lower() == ".onnx"


@contextmanager
def needing_the_extra() -> Iterator[None]:
    """Explain an ImportError in a block that imports the ONNX packages."""
    try:
        yield
    except ImportError as error:
        raise ConfigError(
            f"ONNX needs more packages ({error}). In btprep's folder, run: pip install '.[onnx]'"
        ) from error


def with_checksum(model: bytes) -> bytes:
    return model + CHECKSUM + json.dumps(hashlib.sha256(model).hexdigest()).encode()


def read_model(path: Path) -> bytes:
    """Return a file's bytes, if they are just those that btprep wrote. ONNX itself would run a damaged weight."""
    if not path.is_file():
        raise RunError(f"There is no file {path}. Give the ONNX file that agent.export or btprep export wrote.")
    try:
        with path.open("rb") as file:
            file.seek(max(path.stat().st_size - len(CHECKSUM) - DIGITS, 0))
            if not file.read().startswith(CHECKSUM):
                raise RunError(
                    f"{path} is not an ONNX export of btprep's, or has been cut short or changed since. Copy it again, "
                    "or write it with btprep export RUN --out model.onnx."
                )
        content = path.read_bytes()
    except OSError as error:
        raise RunError(f"Cannot read {path}: {error.strerror}.") from error
    if content != with_checksum(content[: -len(CHECKSUM) - DIGITS]):
        raise RunError(f"{path} is damaged: it fails its checksum. Copy it again, or export the agent again.")
    return content


def _structure_of(nest: Nest) -> Any:
    """Describe a nest of arrays. A container that no trader reads by name becomes a list, in the order of packing."""
    if isinstance(nest, np.ndarray):
        return {"dtype": nest.dtype.name, "shape": nest.shape}
    if type(nest) in PARTS.values():
        return {"part": type(nest).__name__, "entries": {name: _structure_of(x) for name, x in nest._asdict().items()}}
    if type(nest) is dict and all(isinstance(name, str) for name in nest):
        return {"entries": {name: _structure_of(x) for name, x in nest.items()}}
    return list(map(_structure_of, optree.tree_flatten_one_level(nest)[0])) if nest is not None else []


def _example_of(structure: Any) -> Nest:
    if isinstance(structure, list):
        return tuple(map(_example_of, structure))
    if "dtype" in structure:
        return np.zeros(structure["shape"], structure["dtype"])
    entries = {name: _example_of(x) for name, x in structure["entries"].items()}
    return PARTS[structure["part"]](**entries) if "part" in structure else entries


def _encoded(vector: np.ndarray) -> str:
    return base64.b64encode(zlib.compress(vector.astype("<f8").tobytes())).decode()


def _decoded(text: str) -> np.ndarray:
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), "<f8")
