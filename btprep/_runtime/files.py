"""Writing files safely: whole or not at all, and only in place of a file of the same kind."""

import json
import lzma
import os
import re
import shutil
import struct
import tempfile
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from btprep.errors import RunError

# What reading a damaged file can raise. One changed byte in a zip may name another compression, or call for a password.
DAMAGE = (
    *(OSError, EOFError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, struct.error, RuntimeError),
    *(ArithmeticError, AttributeError, LookupError, TypeError, ValueError),
)
WAITS = 0.01, 0.05, 0.2, 0.5, 1.0, 2.0  # seconds between tries to replace a file that is open
END_BYTES = 2**16


class FileKind(NamedTuple):
    """A kind of file or folder that btprep writes, and so may replace."""

    name: str  # as in "a trader's state"
    recognises: Callable[[Path], object]  # whether a path holds this kind; raising one of `DAMAGE` means no
    members: Set[str] = frozenset()  # for a folder, all the names that it may hold


def zip_with(*members: str) -> Callable[[Path], bool]:
    """Make a test for a zip archive that has these members."""

    def recognises(path: Path) -> bool:
        with zipfile.ZipFile(path) as archive:
            return set(members) <= set(archive.namelist())

    return recognises


def json_with(*keys: str) -> Callable[[Path], bool]:
    """Make a test for a JSON object that has these keys."""
    return lambda path: set(keys) <= json.loads(path.read_bytes()).keys()


def matching(pattern: bytes) -> Callable[[Path], bool]:
    """Make a test for a file in which this regular expression is found. Only its two ends are searched."""

    def recognises(path: Path) -> bool:
        with path.open("rb") as file:
            head = file.read(END_BYTES)
            file.seek(max(path.stat().st_size - END_BYTES, len(head)))
            return bool(re.search(pattern, head + file.read()))

    return recognises


def require_replaceable(path: Path, kind: FileKind, *, overwrite: bool | None = None) -> None:
    """Raise a RunError unless `path` is absent, empty or of this kind. A command calls it before any long work.

    `overwrite` is the user's choice to replace a file of another kind, or None where the caller offers no such choice.
    Even that never replaces a device, the program's own output, or a folder that holds other things.
    """
    with _explaining_failure(path):
        if not path.exists():
            return
        if kind.members:
            if not path.is_dir() or {each.name for each in path.iterdir()} - kind.members:
                raise RunError(
                    f"That would overwrite {path}, which holds something other than {kind.name}. Name a new folder."
                )
        elif not path.is_file() or _is_printed_to(path):  # it would be replaced, and not written to
            raise RunError(
                f"That would overwrite {path}, a folder, a device, a pipe or this program's output. Name a file."
            )
        if overwrite or not (any(path.iterdir()) if kind.members else path.stat().st_size):
            return
    with suppress(*DAMAGE):
        if kind.recognises(path):
            return
    way_out = "delete that one first" if overwrite is None else "pass overwrite=True"
    raise RunError(
        f"That would overwrite {path}, which is something other than {kind.name}. Save elsewhere, or {way_out}."
    )


@contextmanager
def replacing(path: Path, kind: FileKind, *, overwrite: bool | None = None) -> Iterator[Path]:
    """Yield a temporary path to write a file or a folder to, which replaces `path` if the block ends without an error.

    `require_replaceable` decides what may be replaced. The new file keeps the permissions of the old one.
    """
    require_replaceable(path, kind, overwrite=overwrite)
    with _explaining_failure(path):
        target = Path(os.path.realpath(path))  # a link stays, and leads to the new file
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=target.parent) as folder:
            draft = Path(folder, path.name or target.name)
            yield draft
            for file in filter(Path.is_file, [draft, *draft.rglob("*")]):
                with file.open("r+b") as written:
                    os.fsync(written.fileno())
            require_replaceable(path, kind, overwrite=overwrite)  # another process may have written it meanwhile
            if target.exists():
                _copy_permissions(target, draft)
            (_swap_folder if target.is_dir() else _replace)(draft, target)


def require_whole(archive: zipfile.ZipFile) -> None:
    """Raise one of `DAMAGE` if a member fails its checksum, before anything tries to make sense of it."""
    if damaged := archive.testzip():
        raise ValueError(f"{damaged} fails its checksum")


@contextmanager
def _explaining_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot write {path}: {error.strerror or error}. Choose another place, or make room."
        ) from error


def _copy_permissions(old: Path, new: Path) -> None:
    status = old.stat()
    for owner in (-1, status.st_uid):  # the group first, since only root may give a file away
        with suppress(OSError, AttributeError):  # Windows has no chown
            os.chown(new, owner, status.st_gid)
    with suppress(OSError):  # some file systems have no modes
        shutil.copymode(old, new)


def _swap_folder(draft: Path, target: Path) -> None:
    """Put one folder in place of another. That takes two steps, so the first is undone if the second fails."""
    old = draft.with_name(f"{draft.name}.old")
    try:
        _replace(target, old)
        _replace(draft, target)
    finally:
        if not target.exists():
            _replace(old, target)


def _replace(draft: Path, target: Path) -> None:
    """Rename with retries. Windows refuses while another process, such as a virus scanner, has the target open."""
    for seconds in WAITS:
        try:
            draft.replace(target)
        except PermissionError as error:
            if not getattr(error, "winerror", None):
                raise
            time.sleep(seconds)
        else:
            return
    draft.replace(target)


def _is_printed_to(path: Path) -> bool:
    """Return whether this process's output goes to `path`, as with /dev/stdout redirected to a log."""
    with suppress(OSError):  # a service may have neither
        return any(os.path.samestat(path.stat(), os.fstat(descriptor)) for descriptor in (1, 2))
    return False
