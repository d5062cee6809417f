"""Locks that refuse a second holder at once, between processes and between threads."""

import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

import filelock

from btprep.errors import RunError

FOLDER_LOCK = ".lock"

_busy: dict[int, object] = {}  # by id, since what is locked must stay fit to copy and to pickle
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
    """Have a folder that this `command` fills. One that is made for the lock and gets nothing else is removed again."""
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
    """Hold `folder` for one write, or refuse if a command other than the caller's is filling it."""
    lock = folder / FOLDER_LOCK
    if not os.path.lexists(lock) or _writing.get(folder.resolve()) == threading.get_ident():
        return nullcontext()
    return one_process(lock, f"A command is writing to {folder}. Wait for it to end, or choose another folder.")


def lock_beside(file: Path) -> Path:
    """The lock file for one that is replaced at each save, and so cannot hold a lock itself. Links share it."""
    real = Path(os.path.realpath(file))
    return real.with_name(f".{real.name}.lock")


@contextmanager
def one_thread(thing: object, refusal: str) -> Iterator[None]:
    """Have `thing` for the block, or raise `refusal`."""
    with _guard:
        if id(thing) in _busy:
            raise RunError(refusal)
        _busy[id(thing)] = thing
    try:
        yield
    finally:
        del _busy[id(thing)]
