"""XLA's settings for this process, and the folder in which compiled code is kept for the next one.

XLA reads its settings from the environment when TensorFlow starts, so `import btprep` sets them. XLA never sees the
folder: its own cache is in memory, and `code_cache` copies entries between the two. The folder holds machine code, so
it is used only if nobody else can write to it.
"""

import hashlib
import os
import platform
import stat
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from itertools import takewhile
from pathlib import Path

import platformdirs

from btprep.errors import warn

VARIABLE, OFF = "BTPREP_CACHE", "off"
LARGEST_CACHE = 512 * 2**20  # bytes
PREFIX = "btprep"  # of every file in the folder, so that nothing else is ever deleted

# XLA dispatches each operation of a loop separately, which takes longer than one account's arithmetic. It compiles a
# loop into one kernel if its body touches fewer bytes than this.
SMALL_LOOPS = "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=500000"
IN_MEMORY = "ram://btprep"
CACHE_FLAGS = f"--tf_xla_persistent_cache_device_types=CPU --tf_xla_persistent_cache_directory={IN_MEMORY}"

_folder: Path | None = None


def configure() -> None:
    """Add btprep's flags to the environment, and choose the cache's folder. What the user has set stands."""
    global _folder
    given = os.environ.get("XLA_FLAGS", "")
    if _is_flag_list(given) and "small_while_loop" not in given:
        os.environ["XLA_FLAGS"] = f"{SMALL_LOOPS} {given}".strip()
    flags = os.environ.get("TF_XLA_FLAGS", "").replace(CACHE_FLAGS, "").strip()  # a parent process may have added them
    _folder = _usable_folder() if _is_flag_list(flags) and "persistent_cache" not in flags else None
    os.environ["TF_XLA_FLAGS"] = f"{flags} {CACHE_FLAGS}".strip() if _folder else flags


def cache_folder() -> Path | None:
    """Return the folder in which this process keeps compiled code, if it keeps any."""
    return _folder


def prune(most: int = LARGEST_CACHE) -> None:
    """Delete the entries that were used longest ago, of any version or processor, until `most` bytes are left."""
    entries, folder = [], cache_folder()
    for path in folder.parent.glob(f"{PREFIX}-*/{PREFIX}_*") if folder else ():
        with suppress(OSError):  # another process may be pruning too
            status = path.stat()
            entries.append((max(status.st_atime, status.st_mtime), status.st_size, path))
    for _, size, path in sorted(entries, reverse=True):
        if (most := most - size) < 0:
            with suppress(OSError):
                path.unlink()


def _is_flag_list(flags: str) -> bool:
    """Return whether the variable is empty or holds flags. XLA reads anything else as the name of a file."""
    return not flags.strip() or flags.lstrip().startswith("--")


def _usable_folder() -> Path | None:
    """Return the cache's folder, which is made if it is absent, or None if there can be no private one."""
    chosen = os.environ.get(VARIABLE, "")
    if chosen.lower() == OFF:
        return None
    try:
        root = Path(chosen or platformdirs.user_cache_path("btprep")).expanduser().resolve()
        folder = root / f"{PREFIX}-{_machine_digest()}"
        root.mkdir(0o700, parents=True, exist_ok=True)
        if _is_private(root):
            folder.mkdir(0o700, exist_ok=True)
            if _is_private(folder):
                return folder
    except (OSError, RuntimeError, PackageNotFoundError):  # as with no home folder
        return None
    warn(
        f"Compiled code is not kept, since other users could change it in {root}. Set {VARIABLE} to a folder that "
        f"only you can write to, or to {OFF}."
    )
    return None


def _is_private(folder: Path) -> bool:
    """Return whether no other user can write in the folder or replace it. Windows has no such modes to check."""
    if not hasattr(os, "getuid"):
        return True
    own, above = folder.stat(), [each.stat() for each in folder.parents]
    replaceable = any(x.st_mode & stat.S_IWOTH and not x.st_mode & stat.S_ISVTX for x in above)
    return own.st_uid == os.getuid() and not own.st_mode & (stat.S_IWGRP | stat.S_IWOTH) and not replaceable


def _machine_digest() -> str:
    """Hash what machine code depends on, besides its graph: TensorFlow's version, the flags and the processor."""
    processor = [platform.node()]  # where its features cannot be read, no two machines share code
    with suppress(OSError), Path("/proc/cpuinfo").open(encoding="utf-8") as lines:
        first = takewhile(str.strip, lines)
        processor = [x for x in first if x.startswith(("model name", "flags", "Features", "CPU part"))] or processor
    facts = version("tensorflow"), os.environ.get("XLA_FLAGS"), platform.machine(), processor
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
