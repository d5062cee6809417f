"""Writing a file so that a crash leaves either the old one or the new one."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from btprep.errors import RunError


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
            draft.replace(target)
    except OSError as error:
        raise RunError(
            f"Cannot write {path}: {error.strerror or error}. Choose another place, or make room."
        ) from error


def _is_printed_to(path: Path) -> bool:
    """Whether this process's output goes to `path`, as with /dev/stdout redirected to a log."""
    with suppress(OSError):  # a service may have neither
        return any(os.path.samestat(path.stat(), os.fstat(descriptor)) for descriptor in (1, 2))
    return False
