"""From paths to tables: finding files, unpacking them, and the limits on their size."""

import functools
import glob
import os
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import pandas as pd
import pyarrow.dataset
from bs4 import UnicodeDammit
from pandas.io.common import get_handle

from btprep.data.io import nested
from btprep.data.io.delimited import TextTable
from btprep.data.io.layout import date_position
from btprep.data.io.options import ReadOptions, ReadReport, option
from btprep.data.io.table import FrameTable, Table, refuse_too_wide
from btprep.errors import BtprepError, DataError, listed, quoted, suggest

MAX_BYTES = 4 * 2**30
MAX_PACKING = 200  # prices pack to about a fifth; this limit applies past FREE_BYTES
FREE_BYTES = 2**27

_COLUMNAR = {".parquet": "parquet", ".pq": "parquet", ".feather": "feather", ".arrow": "feather"}
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_JSON = (".json", ".jsonl", ".ndjson")
_TEXT = (".csv", ".tsv", ".txt", ".dat", ".gz", ".bz2", ".xz", ".zip", ".zst", ".tar")
SUFFIXES = (*_TEXT, *_COLUMNAR, *_WORKBOOKS, *_JSON)


def find_files(names: Iterable[str | os.PathLike[str]], report: ReadReport | None = None) -> list[Path]:
    """The files that these paths, folders and patterns name, each once."""
    paths = [path for name in names for path in _expand(os.fspath(name), report or ReadReport())]
    return list({path.resolve(): path for path in paths}.values())


def open_table(path: Path, options: ReadOptions) -> Table:
    """Open a file as a table, within the limits on size."""
    with _as_data_error(path):
        if not path.stat().st_size:
            raise DataError(f"{path} is empty.")
        if path.suffix.lower() in _COLUMNAR:
            return _columnar_table(path)
        if path.suffix.lower() in _WORKBOOKS:
            return _workbook_table(path, options)
        with _open_bytes(path) as stream:
            stream.seek(_size_limit(path))  # so that a file past the limit is never held
            _refuse_too_large(path, _size_limit(path) + len(stream.read(1)))
        with _open_bytes(path) as stream:
            data = stream.read()
    encoding = "utf-8"
    if not data.isascii() or options.encoding != "auto":  # ASCII is UTF-8 as it stands
        data = data.decode(encoding := encoding_of(data, options), "replace").encode()
    if nested.START.match(data):
        with _as_data_error(path):
            frames = nested.json_frames(data.decode(), str(path))
            return _only_table(path, frames, functools.partial(_json_table, path, options), options)
    return TextTable(data, str(path), options, encoding=encoding)


def encoding_of(data: bytes, options: ReadOptions) -> str:
    """The encoding that the options or a byte-order mark give, or else the first of these that fits."""
    if options.encoding != "auto":
        return options.encoding
    return UnicodeDammit(data or b"\n", user_encodings=["utf-8", "cp1252", "latin-1"]).original_encoding or "utf-8"


def _expand(name: str, report: ReadReport) -> list[Path]:
    """List the files that one path, folder or pattern names."""
    if "://" in name:
        raise DataError(f"{name} is an address, and btprep reads only local files. Download it first.")
    with _as_data_error(name):
        path = Path(name).expanduser()
        if path.is_file():
            return [path]
        if name and path.is_dir():
            return _in_folder(path, report)
        if path.exists():
            raise DataError(f"{name!r} is not a file or a folder. Save the bars to a file first.")
        matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207 (Path.glob is relative only)
        if files := [match for match in matches if match.is_file()]:
            return files
        nearby = [each.name for each in path.parent.iterdir()] if path.parent.is_dir() else []
    hint = suggest(path.name, nearby)
    problem = f"No file matches {name}." if "*" in name else f"{name} does not exist."
    raise DataError(f"{problem} {hint if hint.startswith('Did') else 'Check the path.'}")


def _in_folder(folder: Path, report: ReadReport) -> list[Path]:
    entries = sorted(path for path in folder.iterdir() if not path.name.startswith((".", "~$")))
    files = [path for path in entries if path.is_file() and path.suffix.lower() in SUFFIXES]
    files = [path for path in files if path.suffix.lower() not in _JSON] or files  # beside others, it is their notes
    if not files:
        raise DataError(f"{folder} has no CSV or other price files. For its subfolders, use {folder}/**/*.csv.")
    if others := [path.name for path in entries if path not in files]:
        report.warnings.append(f"Left out {listed(others)} in {folder}. To read such a file, name it.")
    return files


@contextmanager
def _as_data_error(path: Path | str) -> Iterator[None]:
    """Turn any error of the block into a DataError on `path`. Unpackers and parsers share no base but Exception."""
    try:
        yield
    except BtprepError:
        raise
    except (PermissionError, ImportError) as error:
        raise DataError(f"{path} cannot be read: {error}") from error
    except Exception as error:
        raise DataError(
            f"{path} cannot be read. It is damaged, or not what its extension says: {str(error)[:200]}"
        ) from error


def _size_limit(path: Path) -> int:
    return min(MAX_BYTES, max(FREE_BYTES, MAX_PACKING * path.stat().st_size))


def _refuse_too_large(path: Path, size: int) -> None:
    if size > _size_limit(path):
        raise DataError(
            f"{path} holds more than its limit of {_size_limit(path) // 2**20:,} MiB: a file may unpack to "
            f"{MAX_PACKING} times its size, and to {MAX_BYTES // 2**30} GiB at most. Unpack it, or cut it into parts."
        )


@contextmanager
def _open_bytes(path: Path) -> Iterator[IO[bytes]]:
    if path.suffix.lower() != ".zip":
        with get_handle(path, "rb", compression="infer", is_text=False) as handles:
            yield handles.handle
        return
    # pandas refuses an archive with a second file, and vendors and macOS both add one.
    with zipfile.ZipFile(path) as archive:
        members = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")]
        members = [name for name in members if name.lower().endswith(".csv")] or members
        if len(members) != 1:
            raise DataError(f"{path} must hold one table, but it has {listed(members) or 'none'}. Unpack it first.")
        with archive.open(members[0]) as stream:
            yield stream


def _columnar_table(path: Path) -> Table:
    dataset = pyarrow.dataset.dataset(path, format=_COLUMNAR[path.suffix.lower()])
    refuse_too_wide(len(dataset.schema), str(path))
    _refuse_too_large(path, dataset.count_rows() * len(dataset.schema) * 8)
    return FrameTable(dataset.to_table().to_pandas(), str(path))


def _only_table(
    path: Path, parts: dict[str, pd.DataFrame], make: Callable[[str, pd.DataFrame], Table], options: ReadOptions
) -> Table:
    """The table of the part that the option sheet names, or else of the only one that has bars."""
    if options.sheet != "auto" and options.sheet not in parts:
        raise DataError(f"{path} has no sheet {options.sheet!r}. {suggest(options.sheet, parts)}")
    tables, errors = {}, []
    for name in parts if options.sheet == "auto" else [options.sheet]:
        try:
            tables[name] = make(name, parts[name])
        except DataError as error:
            errors.append(error)
    if len(tables) > 1:
        raise DataError(f"{path} has bars in each of {listed(list(tables))}. Set {option('sheet', min(tables))}.")
    if not tables:
        raise errors[0]
    return tables.popitem()[1]


def _json_table(path: Path, options: ReadOptions, keys: str, frame: pd.DataFrame) -> Table:
    table = FrameTable(frame, f"{path}, under {keys!r}" if keys else str(path))
    if all(date_position(row, options.date_format) is None for row in table.sample.values()):
        first = quoted(", ".join(map(" ".join, zip(table.names, table.sample[1], strict=True))))
        raise DataError(f"{table.origin} is JSON, but has no rows with a time and a price. The first is {first}.")
    return table


def _workbook_table(path: Path, options: ReadOptions) -> Table:
    """Open a workbook's sheet of bars as text, since a sheet has titles and footers as a CSV file does."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            _refuse_too_large(path, sum(member.file_size for member in archive.infolist()))
            _refuse_too_large(path, max((_grid_bytes(archive, name) for name in archive.namelist()), default=0))
    sheets = pd.read_excel(path, None, header=None, dtype=object, na_filter=False, engine="calamine")
    return _only_table(path, sheets, functools.partial(_sheet_table, path, options), options)


def _grid_bytes(archive: zipfile.ZipFile, name: str) -> int:
    """Estimate a sheet's memory. It is loaded as a full grid, so one stray cell in a far corner can fill it all."""
    with archive.open(name) as stream:
        corner = re.search(rb'<dimension ref="\w+:([A-Z]{1,3})(\d{1,7})"', stream.read(4096))
    if not corner:
        return 0
    columns = sum((letter - 64) * 26**place for place, letter in enumerate(reversed(corner[1])))
    return 8 * columns * int(corner[2])


def _sheet_table(path: Path, options: ReadOptions, name: str, sheet: pd.DataFrame) -> Table:
    pasted = sheet.shape[1] == 1  # whole lines of CSV in the first column
    cells = sheet.map(lambda cell: str(cell).replace("\n", " "))
    text = "\n".join(cells[0]) if pasted else cells.to_csv(sep="\t", header=False, index=False, lineterminator="\n")
    return TextTable(text.encode(), f"{path}, sheet {name!r}", options)
