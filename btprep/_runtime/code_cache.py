"""The cache of compiled code: each graph is named by a digest of what it computes, and has a file with a checksum.

XLA knows a function by its name, and TensorFlow gives a new one at each trace. Under a digest, equal graphs are
compiled once, in this process or an earlier one.

XLA's own cache runs whatever it finds, and fails the call when it cannot write. So XLA is given a folder in memory,
and only entries that pass their checksum are put there. An entry is never stale, since XLA names it by a fingerprint of
the computation, and compares that computation again before it runs the entry.
"""

import functools
import hashlib
import pickle
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import tensorflow as tf

from btprep._runtime import xla
from btprep._runtime.files import FileKind, replacing
from btprep.errors import RunError

Entries = dict[str, bytes]  # XLA's files, by their paths in memory

CACHE_FILE = FileKind("compiled code", Path.is_file)  # a damaged one must be replaced too
DIGEST_BYTES = hashlib.sha256().digest_size
LABELS = "_class", "_gradient_op_type", "_user_specified_name"  # attributes that hold names and change no value

_lock = threading.Lock()  # for XLA's folder and the count below
_first_runs = 0  # in progress
_prune_once = functools.cache(xla.prune)


def named_by_digest(concrete: Any, salt: str) -> dict[str, bytes]:
    """Return a concrete function's FunctionDefs by name, each after those that it calls, and so its own last.

    Equal graphs get the same name only if they have the same `salt`.
    """
    library = {x.signature.name: x for x in concrete.graph.as_graph_def().library.function}
    functions: dict[str, bytes] = {}
    _add_renamed(concrete.function_def, library, salt, functions)
    return functions


def _add_renamed(original: Any, library: Mapping[str, Any], salt: str, functions: dict[str, bytes]) -> str:
    """Add a FunctionDef to `functions`, with its nodes named by position and itself by digest, and return its name."""
    function = type(original)()
    function.CopyFrom(original)
    signature, returned = function.signature, dict(function.ret)
    names = {part.name: f"n{place}" for place, part in enumerate([*signature.input_arg, *function.node_def])}

    def wire(source: str) -> str:
        name, colon, output = source.removeprefix("^").partition(":")
        return "^" * source.startswith("^") + names[name] + colon + output

    for owner in [function, *function.arg_attr.values(), *function.node_def]:
        for key in list(owner.attr):
            value = owner.attr[key]
            if key in LABELS:
                del owner.attr[key]
            for called in [value.func] if value.HasField("func") else value.list.func:
                called.name = _add_renamed(library[called.name], library, salt, functions)
    for node in function.node_def:
        node.input[:] = map(wire, node.input)
        node.ClearField("experimental_debug_info")
    for part in [*signature.input_arg, *function.node_def]:
        part.name = names[part.name]
    signature.control_output[:] = sorted(map(wire, function.control_ret.values()))
    function.ClearField("control_ret")
    function.control_ret.update({name: name for name in signature.control_output})
    function.ClearField("ret")
    for place, output in enumerate(signature.output_arg):
        function.ret[f"r{place}"], output.name = wire(returned[output.name]), f"r{place}"

    signature.name = salt
    signature.name = f"{xla.PREFIX}_" + hashlib.sha256(function.SerializeToString(deterministic=True)).hexdigest()[:32]
    functions.setdefault(signature.name, function.SerializeToString(deterministic=True))
    return signature.name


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
