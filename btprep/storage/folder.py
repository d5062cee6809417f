"""The files in a run's folder, and what can be read of them without waiting for TensorFlow."""

import hashlib
import json
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from btprep._runtime.files import DAMAGE, FileKind, json_with, replacing, zip_with
from btprep.errors import RunError

FORMAT = 4
AGENT_FILE, TIMERS_FILE, JOB_FILE = "agent.keras", "timers.json", "job.json"
MANIFEST = "btprep.json"  # a member of the agent's file
RUN = FileKind("a run", zip_with(MANIFEST))
JOB = FileKind("a run's job", json_with("files", "config"))
TIMERS = FileKind("a run's timers", json_with("format", "timers"))


def holds_run(folder: Path) -> bool:
    return (folder / AGENT_FILE).is_file()


def require_run(folder: Path) -> None:
    if not holds_run(folder):
        raise RunError(
            f"There is no run in {folder}: it has no {AGENT_FILE}. Give the folder that the agent was saved to."
        )


def write_timers(folder: Path, summary: Mapping[str, Any]) -> None:
    with replacing(folder / TIMERS_FILE, TIMERS) as draft:
        draft.write_text(json.dumps(summary, indent=2), encoding="utf-8")


def remove_side_files(folder: Path) -> None:
    """Delete the job and the timers of a run that has been overwritten, or commands would read bars as that run did."""
    for name, kind in {JOB_FILE: JOB, TIMERS_FILE: TIMERS}.items():
        with suppress(*DAMAGE):
            if kind.recognises(folder / name):
                (folder / name).unlink()


def read_manifest(folder: Path) -> dict[str, Any]:
    with reading(folder), zipfile.ZipFile(folder / AGENT_FILE) as archive:
        return manifest_in(archive, folder)


def digest_of(folder: Path) -> str:
    with reading(folder), (folder / AGENT_FILE).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    """Open a block that reads the run, and report any fault in it as damage to the run."""
    require_run(folder)
    try:
        yield
    except DAMAGE as error:
        raise RunError(
            f"Cannot read the run in {folder}: {error}. If {folder / AGENT_FILE} is damaged, use an earlier copy."
        ) from error


def manifest_in(archive: zipfile.ZipFile, folder: Path) -> dict[str, Any]:
    manifest = json.loads(archive.read(MANIFEST))
    if manifest["format"] > FORMAT:
        raise RunError(
            f"The run in {folder} has format {manifest['format']}, but this btprep reads up to {FORMAT}. "
            f"Upgrade to btprep {manifest['btprep']} or later."
        )
    return manifest
