"""Files on a machine that is shared and may crash: written whole or not at all, and by one process at a time."""

import lzma
import os
import struct
import tempfile
import time
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from btprep.errors import RunError

# What reading a damaged file can raise. One changed byte in a zip may name another compression, or call for a password.
DAMAGE = (
    *(OSError, EOFError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, struct.error, RuntimeError),
    *(ArithmeticError, AttributeError, LookupError, TypeError, ValueError),
)
WAITS = 0.01, 0.05, 0.2, 0.5, 1.0, 2.0  # seconds between tries to replace a file that is open


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` if the block ends without an error."""
    try:
        if path.exists() and (not path.is_file() or _is_printed_to(path)):  # it would be replaced, and not written to
            raise RunError(
                f"Cannot write {path}: it is a folder, a device, a pipe or this program's output. Name a file."
            )
        target = Path(os.path.realpath(path))  # a link stays, and leads to the new file
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=target.parent) as folder:
            draft = Path(folder, path.name)
            yield draft
            with draft.open("r+b") as written:
                os.fsync(written.fileno())
            _replace(draft, target)
    except OSError as error:
        raise RunError(
            f"Cannot write {path}: {error.strerror or error}. Choose another place, or make room."
        ) from error


def require_whole(archive: zipfile.ZipFile) -> None:
    """Raise one of `DAMAGE` if a member fails its checksum, before anything tries to make sense of it."""
    if damaged := archive.testzip():
        raise ValueError(f"{damaged} fails its checksum")


def _replace(draft: Path, target: Path) -> None:
    """Windows refuses while another process, such as a reader or a virus scanner, has the target open."""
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
    """Whether this process's output goes to `path`, as with /dev/stdout redirected to a log."""
    with suppress(OSError):  # a service may have neither
        return any(os.path.samestat(path.stat(), os.fstat(descriptor)) for descriptor in (1, 2))
    return False
