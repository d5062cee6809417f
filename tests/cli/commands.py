"""The `btprep` command in this process, where compiled graphs are shared."""

import io
import sys
import warnings
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest.mock import patch

import pytest

from btprep.cli import main


class Done(NamedTuple):
    status: int
    printed: str
    said: str  # on standard error


def btprep(*arguments, stdin=""):
    given = {"argv": ["btprep", *map(str, arguments)], "stdin": io.TextIOWrapper(io.BytesIO(stdin.encode()))}
    with (
        patch.multiple(sys, **given),
        redirect_stdout(io.StringIO()) as printed,
        redirect_stderr(io.StringIO()) as said,
        warnings.catch_warnings(),
        pytest.raises(SystemExit) as stop,
    ):
        main()
    return Done(stop.value.code, printed.getvalue(), said.getvalue())
