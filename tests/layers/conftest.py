import pytest
from arch.data import nasdaq, sp500


@pytest.fixture(scope="session")
def bars():
    """Five years of the S&P 500's daily bars, with the NASDAQ's close beside them."""
    frame = sp500.load().rename(columns=str.lower).assign(nasdaq=nasdaq.load()["Close"])
    return frame[["open", "high", "low", "close", "volume", "nasdaq"]].astype("float64").iloc[:1250]
