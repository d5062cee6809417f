"""Non-blocking locks between processes and between threads. A second holder gets an error at once."""

import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

import filelock

from btprep.errors import RunError

FOLDER_LOCK = ".lock"

_busy: dict[int, object] = {}  # by id, since a lock stored on the object would stop it being copied or pickled
_writing: dict[Path, int] = {}  # the folders that this process fills, and the thread that fills each
_guard = threading.Lock()


@contextmanager
def one_process(path: Path, refusal: str) -> Iterator[None]:
    """Hold the lock file `path`, or raise `refusal`. The system frees it when its holder dies, however that happens."""
    lock = filelock.FileLock(path, blocking=False)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise RunError(refusal) from None
    except (OSError, NotImplementedError) as error:
        raise RunError(f"Cannot write {path}: {error}. Choose another place.") from error
    try:
        yield
    finally:
        lock.release()


@contextmanager
def one_writer(folder: Path, command: str) -> Iterator[None]:
    """Lock a folder that `command` writes to. If it was created for the lock and stays empty, remove it again."""
    made, lock = [each for each in (folder, *folder.parents) if not os.path.lexists(each)], folder / FOLDER_LOCK
    with one_process(lock, f"Another {command} is writing to {folder}. Wait for it to end, or choose another folder."):
        _writing[real := folder.resolve()] = threading.get_ident()
        try:
            yield
        finally:
            del _writing[real]
            with suppress(OSError):
                if made and list(folder.iterdir()) == [lock]:
                    lock.unlink()  # the holder's last act; filelock 4 gives up a lock that it wins on a deleted file
                    for each in made:
                        each.rmdir()


def unless_locked(folder: Path) -> AbstractContextManager[None]:
    """Lock `folder` for one write, or raise if another command is writing to it."""
    lock = folder / FOLDER_LOCK
    if not os.path.lexists(lock) or _writing.get(folder.resolve()) == threading.get_ident():
        return nullcontext()
    return one_process(lock, f"A command is writing to {folder}. Wait for it to end, or choose another folder.")


def lock_beside(file: Path) -> Path:
    """Return the lock file for a file that each save replaces, and so cannot be locked. Links get the same lock."""
    real = Path(os.path.realpath(file))
    return real.with_name(f".{real.name}.lock")


@contextmanager
def one_thread(thing: object, refusal: str) -> Iterator[None]:
    """Lock `thing` for the block, or raise `refusal` if it is already locked."""
    with _guard:
        if id(thing) in _busy:
            raise RunError(refusal)
        _busy[id(thing)] = thing
    try:
        yield
    finally:
        del _busy[id(thing)]
