"""Finds the files that paths name, and opens each as a table, within the limits on size."""

import bz2
import glob
import gzip
import io
import lzma
import os
import re
import tarfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, cast

import pandas as pd
import pyarrow as pa
import pyarrow.dataset

from btprep.data.io import nested
from btprep.data.io.delimited import MAX_LINE, TextTable, encoding_of, plain_text
from btprep.data.io.layout import date_position
from btprep.data.io.options import ReadOptions, ReadReport, option
from btprep.data.io.table import FrameTable, Table
from btprep.errors import BtprepError, DataError, listed, quoted, suggest

MAX_BYTES = 4 * 2**30
MAX_PACKING = 200  # prices pack to about a fifth; this limit applies past FREE_BYTES
FREE_BYTES = 2**27
CHUNK = 2**21  # bytes, or more for long lines. The layout and the sample come from the first chunk.

_COLUMNAR = {".parquet": "parquet", ".pq": "parquet", ".feather": "feather", ".arrow": "feather", ".arrows": "feather"}
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_JSON = (".json", ".jsonl", ".ndjson")
_TEXT = (".csv", ".tsv", ".txt", ".dat", ".gz", ".bz2", ".xz", ".zip", ".zst", ".tar", ".tgz")
SUFFIXES = (*_TEXT, *_COLUMNAR, *_WORKBOOKS, *_JSON)
_PARTITION = re.compile(r"\w+=|_SUCCESS|_metadata|part[-.]\d+[-.].+\.parquet")
_UNPACKERS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda path, _: io.BufferedReader(pa.input_stream(path, "zstd")),
}


def find_files(names: Iterable[str | os.PathLike[str]], report: ReadReport | None = None) -> list[Path]:
    """Return the files that these paths, folders and patterns name, each once."""
    paths = [path for name in names for path in _expand(os.fspath(name), report or ReadReport())]
    return list({path.resolve(): path for path in paths}.values())


def open_table(path: Path, options: ReadOptions) -> Table:
    """Open a file as a table, within the limits on size."""
    with _as_data_error(path):
        if not (size := _size(path)):
            raise DataError(f"{path} is empty.")
        _refuse_too_large(path, size)
        if path.suffix.lower() in _COLUMNAR or path.is_dir():
            return _columnar_table(path)
        if path.suffix.lower() in _WORKBOOKS:
            return _only_table(path, _sheets(path), _sheet_table, options)
        encoding = encoding_of(start := next(_chunks(path), b""), options.encoding)

        def text() -> Iterator[bytes]:
            return plain_text(_chunks(path), options.encoding if start.isascii() else encoding)

        if nested.START.match(next(text(), b"")):
            return _only_table(path, nested.json_frames(b"".join(text()).decode(), str(path)), _json_table, options)
    table = TextTable.open(text, str(path), options, encoding)
    table.size = size
    return table


def _expand(name: str, report: ReadReport) -> list[Path]:
    """List the files that one path, folder or pattern names."""
    if "://" in name:
        raise DataError(f"{name} is an address, and btprep reads only local files. Download it first.")
    with _as_data_error(name):
        path = Path(name).expanduser()
        if path.is_file() or (name and _is_partitioned(path)):
            return [path]
        if name and path.is_dir():
            return _in_folder(path, report)
        if path.exists():
            raise DataError(f"{name!r} is not a file or a folder. Save the bars to a file first.")
        matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207 (Path.glob is relative only)
        if files := [match for match in matches if match.is_file() or _is_partitioned(match)]:
            return files
        nearby = [each.name for each in path.parent.iterdir()] if path.parent.is_dir() else []
    hint = suggest(path.name, nearby)
    problem = f"No file matches {name}." if "*" in name else f"{name} does not exist."
    raise DataError(f"{problem} {hint if hint.startswith('Did') else 'Check the path.'}")


def _is_partitioned(path: Path) -> bool:
    """Return whether the path is a folder that holds one Parquet table, as Spark, DuckDB and pandas write them."""
    parts = path.is_dir() and (path.suffix in _COLUMNAR or any(_PARTITION.match(x.name) for x in path.iterdir()))
    return parts and any(path.rglob("*.parquet"))


def _in_folder(folder: Path, report: ReadReport) -> list[Path]:
    """List a folder's price files, and warn of whatever else it holds."""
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


def _size(path: Path) -> int:
    return sum(each.stat().st_size for each in (path.rglob("*") if path.is_dir() else [path]))


def _refuse_too_large(path: Path, size: int) -> None:
    if size > FREE_BYTES and size > (limit := min(MAX_BYTES, max(FREE_BYTES, MAX_PACKING * _size(path)))):
        raise DataError(
            f"{path} holds more than its limit of {limit // 2**20:,} MiB: a file may unpack to "
            f"{MAX_PACKING} times its size, and to {MAX_BYTES // 2**30} GiB at most. Unpack it, or cut it into parts."
        )


def _chunks(path: Path) -> Iterator[bytes]:
    """Yield a file's bytes, unpacked. Most chunks end with a line, which spares copying them."""
    with _as_data_error(path), _open_bytes(path) as stream:
        size, rest = 0, b""
        while chunk := stream.read(CHUNK * (1 + min(len(rest) // 500, 15))) + (rest := stream.readline(MAX_LINE)):
            size += len(chunk)
            _refuse_too_large(path, size)
            yield chunk


@contextmanager
def _open_bytes(path: Path) -> Iterator[IO[bytes]]:
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive, archive.open(_only_member(path, archive.namelist())) as stream:
            yield stream
    elif {".tar", ".tgz"} & {suffix.lower() for suffix in path.suffixes[-2:]}:
        with tarfile.open(path) as tar:
            yield cast(IO[bytes], tar.extractfile(_only_member(path, [x.name for x in tar if x.isfile()])))
    else:
        with _UNPACKERS.get(path.suffix.lower(), open)(path, "rb") as stream:
            yield stream


def _only_member(path: Path, names: list[str]) -> str:
    """Return the name of an archive's table. Vendors and macOS both add other files."""
    names = [name for name in names if not re.search(r"/$|^__MACOSX|(?:^|/)\._", name)]
    names = [name for name in names if name.lower().endswith(".csv")] or names
    if len(names) != 1:
        raise DataError(f"{path} must hold one table, but it has {listed(names) or 'none'}. Unpack it first.")
    return names[0]


def _columnar_table(path: Path) -> Table:
    """Open Parquet, as a file or a partitioned folder, or Arrow, as a file or a stream."""
    kind = _COLUMNAR.get(path.suffix.lower(), "parquet")
    if kind == "feather" and path.is_file() and pa.OSFile(str(path)).read(4) == b"\xff" * 4:
        batches = pa.ipc.open_stream(path)
    else:
        batches = pyarrow.dataset.dataset(path, format=kind, partitioning="hive").scanner().to_reader()
    kept, size = [], 0
    for batch in batches:
        kept.append(batch)
        _refuse_too_large(path, size := size + batch.nbytes)
    return FrameTable(pa.Table.from_batches(kept, batches.schema).to_pandas(), str(path))


def _only_table(path: Path, parts: dict[str, pd.DataFrame], make: Callable[..., Table], options: ReadOptions) -> Table:
    """Return the table of the part that the option sheet names, or else of the only part that has bars."""
    if options.sheet != "auto" and options.sheet not in parts:
        raise DataError(f"{path} has no sheet {options.sheet!r}. {suggest(options.sheet, parts)}")
    tables, errors = {}, []
    for name in parts if options.sheet == "auto" else [options.sheet]:
        try:
            tables[name] = make(path, name, parts[name], options)
        except DataError as error:
            errors.append(error)
    if len(tables) > 1:
        raise DataError(f"{path} has bars in each of {listed(list(tables))}. Set {option('sheet', min(tables))}.")
    if not tables:
        raise errors[0]
    return tables.popitem()[1]


def _json_table(path: Path, keys: str, frame: pd.DataFrame, options: ReadOptions) -> Table:
    table = FrameTable(frame, f"{path}, under {keys!r}" if keys else str(path))
    if all(date_position(row, options.date_format) is None for row in table.sample.values()):
        first = quoted(", ".join(map(" ".join, zip(table.names, table.sample[min(table.sample)], strict=True))))
        raise DataError(f"{table.origin} is JSON, but has no rows with a time and a price. The first is {first}.")
    return table


def _sheets(path: Path) -> dict[str, pd.DataFrame]:
    """Load a workbook's sheets. Each becomes a full grid, so one stray cell in a far corner can fill the memory."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            _refuse_too_large(path, sum(member.file_size for member in archive.infolist()))
            for name in archive.namelist():
                if corner := re.search(rb'<dimension ref="\w+:([A-Z]{1,3})(\d{1,7})"', archive.open(name).read(4096)):
                    columns = sum((letter - 64) * 26**place for place, letter in enumerate(reversed(corner[1])))
                    _refuse_too_large(path, 8 * columns * int(corner[2]))
    return pd.read_excel(path, None, header=None, dtype=object, na_filter=False, engine="calamine")


def _sheet_table(path: Path, name: str, sheet: pd.DataFrame, options: ReadOptions) -> Table:
    """Open a sheet as text, since it has titles and footers as a CSV file does."""
    pasted = sheet.shape[1] == 1  # whole lines of CSV in the first column
    cells = sheet.map(lambda cell: " ".join(str(cell).splitlines()))
    text = "\n".join(cells[0]) if pasted else cells.to_csv(sep="\t", header=False, index=False)
    return TextTable.open(lambda: plain_text([text.encode()], "utf-8"), f"{path}, sheet {name!r}", options)
