import os
import subprocess
import sys

import pytest

from btprep._runtime.files import replacing
from btprep.errors import RunError


def write(path, text, error=None):
    with replacing(path) as draft:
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
        write(tmp_path / "a", "text")
    assert not (tmp_path / "a").is_file()


def test_the_log_that_output_goes_to_is_not_replaced(tmp_path):
    log, code = (
        tmp_path / "log",
        "import sys, pathlib, btprep._runtime.files as f\nwith f.replacing(pathlib.Path(sys.argv[1])) as x: x.touch()",
    )
    log.write_text("earlier")
    with log.open("a") as output:
        done = subprocess.run([sys.executable, "-c", code, log], stdout=output, stderr=subprocess.PIPE, text=True)
    assert ("this program's output" in done.stderr, log.read_text()) == (True, "earlier")
