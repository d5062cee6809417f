"""The cache of compiled code on disk: a file for each graph, with a checksum.

XLA's own cache runs whatever it finds, and fails the call when it cannot write. So XLA is given a folder in memory,
and only entries that pass their checksum are put there. An entry is never stale, since XLA names it by a fingerprint of
the computation, and compares that computation again before it runs the entry.
"""

import functools
import hashlib
import pickle
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import tensorflow as tf

from btprep._runtime import xla
from btprep._runtime.files import FileKind, replacing
from btprep.errors import RunError

Entries = dict[str, bytes]  # XLA's files, by their paths in memory

CACHE_FILE = FileKind("compiled code", Path.is_file)  # a damaged one must be replaced too
DIGEST_BYTES = hashlib.sha256().digest_size

_lock = threading.Lock()  # for XLA's folder and the count below
_first_runs = 0  # in progress
_prune_once = functools.cache(xla.prune)


@contextmanager
def cached(graph: str) -> Iterator[None]:
    """Wrap a graph's first run: give XLA the code that was kept under the graph's name, and keep what it compiles."""
    global _first_runs
    if not (folder := xla.cache_folder()):
        yield
        return
    _prune_once()
    kept = _read(file := folder / f"{graph}.xla")
    with _lock:
        _first_runs += 1
        _put_in_memory(kept)
        earlier = _in_memory()
    try:
        yield
        # Another thread's entries may be saved too, which only costs disk space.
        if new := {path: tf.io.gfile.GFile(path, "rb").read() for path in _in_memory() - earlier}:
            _write(file, kept | new)
    finally:
        with _lock:
            _first_runs -= 1
            for path in () if _first_runs else _in_memory():
                tf.io.gfile.remove(path)


def _in_memory() -> set[str]:
    return set(tf.io.gfile.glob(f"{xla.IN_MEMORY}/*.pb"))


def _put_in_memory(entries: Entries) -> None:
    """Add entries to XLA's folder. Each is renamed into place, since XLA may be reading on another thread."""
    draft = f"{xla.IN_MEMORY}/draft"
    for path, content in entries.items():
        with tf.io.gfile.GFile(draft, "wb") as file:
            file.write(content)
        tf.io.gfile.rename(draft, path, overwrite=True)


def _read(file: Path) -> Entries:
    """Return the entries of a file, or none if it is absent or damaged. Only this user can have pickled them."""
    with suppress(OSError):
        whole = file.read_bytes()
        if hashlib.sha256(whole[DIGEST_BYTES:]).digest() == whole[:DIGEST_BYTES]:
            return pickle.loads(whole[DIGEST_BYTES:])
    return {}


def _write(file: Path, entries: Entries) -> None:
    content = pickle.dumps(entries)
    with suppress(RunError, OSError):  # the next process compiles again
        if file.parent.is_dir():  # a folder that was made afresh here would not be private
            with replacing(file, CACHE_FILE) as draft:
                draft.write_bytes(hashlib.sha256(content).digest() + content)
