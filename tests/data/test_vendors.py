"""The same three bars, laid out as each vendor does, read with no options."""

import contextlib

import pandas as pd
import pytest

from btprep.data import read_bars
from btprep.errors import BtprepWarning

BARS = [
    {"o": 1201.5, "h": 1210.25, "l": 1198.0, "c": 1205.75, "v": 1500},
    {"o": 1205.75, "h": 1215.0, "l": 1202.5, "c": 1212.0, "v": 2250},
    {"o": 1212.0, "h": 1213.5, "l": 1195.25, "c": 1199.0, "v": 1750},
]
DAYS = pd.date_range("2024-03-13", periods=3)
HOURS = pd.date_range("2024-03-13 11:00", periods=3, freq="h")
UTC = HOURS.tz_localize("UTC")
NEW_YORK = HOURS.tz_localize("America/New_York")
OHLC = "{o},{h},{l},{c}"
OHLCV = OHLC + ",{v}"

# The lines above the bars, the pattern of a bar, its times, and the extra columns that result.
LAYOUTS = {
    "MetaTrader 4": ("", "{t:%Y.%m.%d,%H:%M}," + OHLCV, HOURS, []),
    "MetaTrader 5": (
        "<DATE>\t<TIME>\t<OPEN>\t<HIGH>\t<LOW>\t<CLOSE>\t<TICKVOL>\t<VOL>\t<SPREAD>",
        "{t:%Y.%m.%d\t%H:%M:%S}\t{o}\t{h}\t{l}\t{c}\t7\t{v}\t3",
        HOURS,
        ["tickvol", "spread"],
    ),
    "MetaTrader 5, saved chart": ("", "{t:%Y.%m.%d %H:%M}," + OHLCV + ",0", HOURS, ["column_7"]),
    "MetaTrader 5, Python": (
        ",time,open,high,low,close,tick_volume,spread,real_volume",
        "{i},{s}," + OHLCV + ",3,0",
        UTC,
        ["spread", "real_volume"],
    ),
    "HistData, NinjaTrader": ("", "{t:%Y%m%d %H%M%S};{o:f};{h:f};{l:f};{c:f};{v}", HOURS, []),
    "NinjaTrader, daily": ("", "{t:%Y%m%d};{o};{h};{l};{c};{v}", DAYS, []),
    "HistData, MetaStock": ("", "EURUSD,{t:%Y%m%d%H%M}," + OHLCV, HOURS, []),
    "Dukascopy, GMT": ("Gmt time,Open,High,Low,Close,Volume", "{t:%d.%m.%Y %H:%M:%S}.000," + OHLCV, UTC, []),
    "Dukascopy, local": (
        "Local time,Open,High,Low,Close,Volume",
        "{t:%d.%m.%Y %H:%M:%S}.000 GMT{t:%z}," + OHLCV,
        NEW_YORK,
        [],
    ),
    "Dukascopy, JForex": (
        "Time (EET),Open,High,Low,Close,Volume ",
        "{t:%Y.%m.%d %H:%M:%S}," + OHLCV,
        HOURS.tz_localize("Europe/Athens"),
        [],
    ),
    "Binance, spot": (
        "",
        "{s}000," + OHLCV + ",{s}999,9.5,12,1,2,0",
        UTC,
        [f"column_{number}" for number in range(8, 13)],
    ),
    "Binance, futures": (
        "open_time,open,high,low,close,volume,close_time,quote_volume,count,taker_buy_volume",
        "{s}000," + OHLCV + ",{s}999,9.5,12,4",
        UTC,
        ["quote_volume", "count", "taker_buy_volume"],
    ),
    "Kraken": ("", "{s}," + OHLCV + ",12", UTC, ["column_7"]),
    "Kraken, API": ("", "{s}," + OHLC + ",{c},{v},12", UTC, ["column_6", "column_8"]),
    "CryptoDataDownload": (
        "https://www.CryptoDataDownload.com\nUnix,Date,Symbol,Open,High,Low,Close,Volume BTC,Volume USDT,tradecount",
        "{s}000,{t:%Y-%m-%d %H:%M:%S},BTCUSDT," + OHLCV + ",9.5,NULL",
        UTC,
        ["volume_usdt", "tradecount"],
    ),
    "Yahoo": (
        "Date,Open,High,Low,Close,Adj Close,Volume",
        "{t:%F}," + OHLC + ",{c},{v}",
        DAYS,
        ["adj_close", "raw_close"],
    ),
    "Yahoo, no header": ("", "{t:%F}," + OHLC + ",{c},{v}", DAYS, ["column_6"]),
    "Yahoo, pasted page": (
        "Date\tOpen\tHigh\tLow\tClose*\tAdj Close**\tVolume",
        "{t:%b %d, %Y}\t{o:,}\t{h:,}\t{l:,}\t{c:,}\t{c:,}\t{v:,}",
        DAYS,
        ["adj_close", "raw_close"],
    ),
    "yfinance, history": (
        "Datetime,Open,High,Low,Close,Volume,Dividends,Stock Splits",
        "{t}," + OHLCV + ",0.0,0.0",
        NEW_YORK,
        ["dividends", "stock_splits"],
    ),
    "yfinance, by ticker": (
        "Ticker,A,A,A,A,A\nPrice,Open,High,Low,Close,Volume\nDate,,,,,",
        "{t:%F}," + OHLCV,
        DAYS,
        [],
    ),
    "Stooq": (
        "<TICKER>,<PER>,<DATE>,<TIME>,<OPEN>,<HIGH>,<LOW>,<CLOSE>,<VOL>,<OPENINT>",
        "ABC.US,60,{t:%Y%m%d,%H%M%S}," + OHLCV + ",0",
        HOURS,
        ["per", "openint"],
    ),
    "Stooq, daily": (
        "<TICKER>,<PER>,<DATE>,<TIME>,<OPEN>,<HIGH>,<LOW>,<CLOSE>,<VOL>,<OPENINT>",
        "ABC.US,D,{t:%Y%m%d},000000," + OHLCV + ",0",
        DAYS,
        ["openint"],
    ),
    "Stooq, no header": ("", "ABC.US,60,{t:%Y%m%d,%H%M%S}," + OHLCV, HOURS, []),
    "Stooq, Polish": ("Data,Otwarcie,Najwyzszy,Najnizszy,Zamkniecie,Wolumen", "{t:%F}," + OHLCV, DAYS, []),
    "Nasdaq": ("Date,Close/Last,Volume,Open,High,Low", "{t:%m/%d/%Y},${c},{v},${o},${h},${l}", DAYS, []),
    "Investing.com": (
        '"Date","Price","Open","High","Low","Vol.","Change %"',
        '"{t:%m/%d/%Y}","{c:,}","{o:,}","{h:,}","{l:,}","{k}K","-0.10%"',
        DAYS,
        ["change"],
    ),
    "TradingView": (
        "time,open,high,low,close,Plot,Plot,Volume,Volume MA",
        "{s}," + OHLC + ",NaN,1,{v},NaN",
        UTC,
        ["plot", "plot_7", "volume_ma"],
    ),
    "TradingView, ISO": ("time,open,high,low,close,Volume", "{t:%FT%T}-04:00," + OHLCV, NEW_YORK, []),
    "Interactive Brokers": (
        ",date,open,high,low,close,volume,average,barCount",
        "{i},{t:%Y%m%d  %H:%M:%S}," + OHLCV + ",{c},12",
        HOURS,
        ["average", "barcount"],
    ),
    "Alpha Vantage": ("date,1. open,2. high,3. low,4. close,5. volume", "{t:%F}," + OHLCV, DAYS, []),
    "R, quantmod": ('"A.Open" "A.High" "A.Low" "A.Close" "A.Volume"', '"{t:%F}" {o} {h} {l} {c} {v}', DAYS, []),
    "R, row names": ('"Date","Open","High","Low","Close","Volume"', '"{i}",{t:%F},' + OHLCV, DAYS, []),
    "pandas, no names": (",0,1,2,3,4,5", "{i},{t:%F}," + OHLCV, DAYS, []),
    "Aligned with spaces": ("Date   Open  High  Low  Close  Volume", " {t:%F %R}  {o}  {h}  {l}  {c}  {v} ", HOURS, []),
    "NSE, bhavcopy": (
        "SYMBOL, DATE1, PREV_CLOSE, OPEN_PRICE, HIGH_PRICE, LOW_PRICE, CLOSE_PRICE, TTL_TRD_QNTY, DELIV_QTY",
        "ABC, {t:%d-%b-%Y}, 1200, {o}, {h}, {l}, {c}, {v}, 7",
        DAYS,
        ["prev_close", "deliv_qty"],
    ),
    "Chinese, with units": ("日期,开盘价(元),最高价(元),最低价(元),收盘价(元),成交量(手)", "{t:%F}," + OHLCV, DAYS, []),
    "Chinese, with weekdays": ("时间\t开盘\t最高\t最低\t收盘\t总手", "{t:%F},三\t{o}\t{h}\t{l}\t{c}\t{v:,}", DAYS, []),
    "Taiwan": ("日期,成交股數,開盤價,最高價,最低價,收盤價", "113/{t:%m/%d},{v}," + OHLC, DAYS, []),
    "Vietnamese": ("Ngày,Lần cuối,Mở,Cao,Thấp,KL", "{t:%d/%m/%Y},{c},{o},{h},{l},{v}", DAYS, []),
    "An epoch under a foreign name": ("Aika,Open,High,Low,Close,Volume", "{s}," + OHLCV, UTC, []),
    "Year, month and day, no header": ("", "{t:%Y,%m,%d}," + OHLCV, DAYS, []),
    "Markdown": (
        "| Date | Open | High | Low | Close | Volume |\n|-|-|-|-|-|-|",
        "| {t:%F} | {o} | {h} | {l} | {c} | {v} |",
        DAYS,
        [],
    ),
}


@pytest.mark.parametrize("newest_first", [False, True])
@pytest.mark.parametrize("vendor", LAYOUTS)
def test_an_export_reads_with_no_options(vendor, newest_first, save):
    head, pattern, times, extras = LAYOUTS[vendor]
    lines = [
        pattern.format(i=i, t=time, s=int(time.timestamp()), k=bar["v"] / 1000, **bar)
        for i, (time, bar) in enumerate(zip(times, BARS, strict=True))
    ]
    two_times = vendor == "CryptoDataDownload"
    with pytest.warns(BtprepWarning, match="times are from 'Unix'") if two_times else contextlib.nullcontext():
        bars = read_bars(save("\n".join([head, *(lines[::-1] if newest_first else lines)]).lstrip("\n")))
    assert list(bars.columns) == ["open", "high", "low", "close", "volume", *extras]
    assert bars.iloc[:, :5].to_numpy().tolist() == [list(bar.values()) for bar in BARS]
    assert list(bars.index) == list(times)
    assert str(bars.index.tz) == ("UTC" if times.tz else "None")
