import warnings

import pytest

from btprep.errors import BtprepWarning


@pytest.fixture(autouse=True)
def _every_warning_is_expected():
    with warnings.catch_warnings():
        warnings.simplefilter("error", BtprepWarning)
        yield


@pytest.fixture
def save(tmp_path):
    """Write text or bytes to a file, and give its path."""

    def save(content, name="bars.csv", encoding="utf-8"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
        return path

    return save
