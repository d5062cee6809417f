import os
import subprocess
import sys

import pytest

from btprep._runtime.files import FileKind, json_with, matching, replacing, zip_with
from btprep.errors import RunError

TEXT = FileKind("a note", matching(rb"\A(old|new)"))
MODEL = FileKind("a model", lambda path: (path / "graph").read_text() in ("old", "new"), {"graph"})


def write(path, text, error=None, kind=TEXT, **options):
    with replacing(path, kind, **options) as draft:
        if kind.members:
            draft.mkdir()
            draft /= "graph"
        draft.write_text(text)
        if error:
            raise error


def test_a_write_that_is_cut_short_leaves_the_old_file_and_no_other(tmp_path):
    write(tmp_path / "new" / "a", "old")
    with pytest.raises(KeyboardInterrupt):
        write(tmp_path / "new" / "a", "half", KeyboardInterrupt)
    assert {file.name: file.read_text() for file in (tmp_path / "new").iterdir()} == {"a": "old"}


def test_a_link_stays_and_its_file_is_written(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "kept")
    write(tmp_path / "link", "new")
    assert ((tmp_path / "link").is_symlink(), (tmp_path / "kept").read_text()) == (True, "new")


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir])
def test_what_is_not_a_file_is_not_replaced(tmp_path, make):
    make(tmp_path / "a")
    with pytest.raises(RunError, match="Name a file"):
        write(tmp_path / "a", "text", overwrite=True)
    assert not (tmp_path / "a").is_file()


def test_the_log_that_output_goes_to_is_not_replaced(tmp_path):
    log, code = (
        tmp_path / "log",
        "import sys, pathlib, btprep._runtime.files as f\n"
        "with f.replacing(pathlib.Path(sys.argv[1]), f.FileKind('a log', bool)) as x: x.touch()",
    )
    log.write_text("earlier")
    with log.open("a") as output:
        done = subprocess.run([sys.executable, "-c", code, log], stdout=output, stderr=subprocess.PIPE, text=True)
    assert ("this program's output" in done.stderr, log.read_text()) == (True, "earlier")


@pytest.mark.parametrize("recognises", [matching(rb"\Aold"), json_with("format"), zip_with("header")])
def test_a_file_of_another_kind_is_replaced_only_on_request(tmp_path, recognises):
    kind, path = FileKind("a note", recognises), tmp_path / "prices.csv"
    path.write_text("time,close")
    with pytest.raises(RunError, match=r"other than a note.*delete that one first"):
        write(path, "new", kind=kind)
    with pytest.raises(RunError, match="overwrite=True"):
        write(path, "new", kind=kind, overwrite=False)
    assert path.read_text() == "time,close"
    write(path, "new", kind=kind, overwrite=True)
    assert path.read_text() == "new"


@pytest.mark.parametrize("content", ["", "old"])
def test_an_empty_file_or_one_of_the_same_kind_is_replaced_and_keeps_its_mode(tmp_path, content):
    (path := tmp_path / "a").write_text(content)
    path.chmod(0o640)
    write(path, "new")
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", 0o640)


def test_a_file_that_appears_during_the_write_is_kept(tmp_path):
    def write_beside_another():
        with replacing(tmp_path / "a", TEXT) as draft:
            draft.write_text("new")
            (tmp_path / "a").write_text("theirs")

    with pytest.raises(RunError, match="other than a note"):
        write_beside_another()
    assert (tmp_path / "a").read_text() == "theirs"


def test_a_mark_at_the_end_of_a_long_file_is_found(tmp_path):
    (tmp_path / "a").write_text(" " * 10**6 + "mark")
    assert matching(b"mark")(tmp_path / "a")


def test_a_folder_replaces_only_its_own_kind_and_never_one_that_holds_more(tmp_path):
    path = tmp_path / "model"
    for text in ("old", "theirs"):
        write(path, text, kind=MODEL)
    with pytest.raises(RunError, match="other than a model"):
        write(path, "new", kind=MODEL)
    write(path, "new", kind=MODEL, overwrite=True)
    (path / "notes").touch()
    with pytest.raises(RunError, match="Name a new folder"):
        write(path, "old", kind=MODEL, overwrite=True)
    assert ((path / "graph").read_text(), list(tmp_path.iterdir())) == ("new", [path])
