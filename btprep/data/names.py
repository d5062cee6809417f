"""Recognises columns by name: which are prices, volumes, symbols or times, in several languages."""

import functools
import re
import unicodedata
import zlib
from collections.abc import Iterable

PRICES = ("open", "high", "low", "close")
EVENTS = ("dividend", "split")
BOOKKEEPING = ("adj_close", "raw_close", *EVENTS, "contract", "delisting_return")  # for the account, and no signals

# Best first: with both "Close" and "Last", the close is "Close". A name of several words is joined into one.
_SPELLINGS = {
    "open": "open o opening first eroffnung eroffnungskurs erster ouverture ouv apertura abertura otwarcie "
    "adjopen открытие откр 开盘 开盘价 始値 開盤 開盤價 開市 开市 寄付 시가 acilis pembukaan mở mởcửa öppning",
    "high": "high h hi highest max hoch hochstkurs plushaut haut maximo maxima massimo najwyzszy "
    "adjhigh максимум макс 最高 最高价 高値 最高價 高 고가 yüksek enyüksek tertinggi cao caonhất hoog högsta",
    "low": "low l lo lowest min tief tiefstkurs plusbas bas minimo minima najnizszy "
    "adjlow минимум мин 最低 最低价 安値 最低價 低 저가 düşük endüşük terendah thấp thấpnhất laag lägsta",
    "close": "close c closing closelast last latest settle settlement schluss schlusskurs zuletzt cloture dernier "
    "cierre ultimo fechamento chiusura zamkniecie закрытие 收盘 收盘价 終値 收盤 收盤價 收市 종가 kapanis penutupan "
    "đóngcửa slotkoers stängning price kurs цена 현재가 şimdi terakhir lầncuối laatste senaste ostatnio ltp prc 成交价",
    "volume": "volume vol v realvolume volumefrom basevolume totalvolume volumen volumi wolumen объем 成交量 出来高 "
    "tickvol tickvolume 交易量 总手 成交股數 売買高 거래량 hacim hac khốilượng kl volym stücke",
    "adj_close": "adjclose adjustedclose closeadj closeadjusted 調整後終値 終値調整値",
    "symbol": "symbol ticker sym pair instrument tscode code stock asset",
}
_BOOKKEEPING_SPELLINGS = {
    "dividend": "dividend dividends div divcash divamt exdividend dividendamount cashdividend dividende dividendo",
    "split": "split splits stocksplit stocksplits splitfactor splitratio splitcoefficient",
    "contract": "contract contractcode contractid contractmonth",
    "delisting_return": "delistingreturn dlret",
    "raw_close": "rawclose",
}
_ALREADY_APPLIED = {"dividends", "stock_splits"}  # yfinance's, whose prices are adjusted unless it gives an adj_close
COLUMNS_OF_MIDPOINTS = ("prc",)  # CRSP's price, in which a minus marks the middle of the bid and the ask
_LOOSE = 100
_QUANTITY = re.compile(r"(?:total|tot|ttl|noof|numberof)?(?:traded?|trd)?(?:quantity|qty|qnty|shares|shrs)(?:traded)?")
_QUALIFIER = re.compile(r"(?i)bid|ask|mid|raw|last|price|time|date|open|high|low|close|(?:un)?adj\w*\.?|prev\w*\.?")
_PRICE_WORD = re.compile(r"^(?:px|gia|precode|preciode|preco|precio|coursde|цена)|price$")

# With one of these beside it, "open" or "close" is something else.
_OTHER_THINGS = frozenset(
    re.findall(
        r"\w+",
        "prev previous next lag adj adjusted interest int change chg pct return ret diff log ratio ma sma ema avg "
        "week wk year ytd to is taker funding",
    )
)
_DATE_PARTS = (
    "year yr yyyy yy jahr année año ano год 年 년",
    "month mon mo mm monat mois mes mês месяц 月 월",
    "day dd tag jour día dia день 日 일",
    "hour hr hh stunde",
    "minute min mi",
    "second sec ss",
)
_TIME_WORDS = re.compile(
    r"\b(?:\w*(?:date|time|timestamp)s?|time(?:utc|gmt|open|close)|dateutc|unix|epoch|ts|dt|t|day|month|period|datum|"
    r"zeit|uhrzeit|data|czas|fecha|hora|heure|ora|дата|время|\w*日期|时间|日付け?|時間|日時|tarih|tanggal|ngay|start)\b"
)


@functools.lru_cache(maxsize=4096)
def ranked_role(name: str) -> tuple[str, int] | None:
    """Return the role that a name suggests, and how well: the lower the rank, the better."""
    words = _words(name)
    if words[1:] and words[0].isdigit() and len(words[0]) == 1:  # numbered, as in "1. open"
        words = words[1:]
    joined = "".join(words)
    if found := _ranks().get(joined) or _ranks().get(_PRICE_WORD.sub("", joined)):
        return found
    if is_time_name(name) or any(word.isdigit() for word in words):
        return None
    if ("close" in words and {"adj", "adjusted"} & set(words)) or words[-1:] == ["adjusted"] == words[1:]:
        return "adj_close", _LOOSE
    if _OTHER_THINGS.isdisjoint(words):
        words = [re.sub("^(?:bid|ask|mid)|(?:bid|ask|mid)$", "", word) for word in words]
        for role in (*PRICES, "volume"):
            if role in words:
                return role, _LOOSE
        if words[:1] in (["price"], ["last"]):
            return "close", _LOOSE + 1
        if (bare := re.sub(r"(?<=.)\(.*\)", "", folded(name))) != folded(name) and (found := ranked_role(bare)):
            return (found[0], _LOOSE + 2) if found[0] != "symbol" else None  # with a unit, as in 成交量(手)
    return ("volume", _LOOSE + 3) if _QUANTITY.fullmatch(joined) else None


def price_role(name: str) -> str | None:
    """Return which of open, high, low and close the name suggests, if any."""
    role, _ = ranked_role(name) or (None, 0)
    return role if role in PRICES else None


@functools.lru_cache(maxsize=4096)
def bookkeeping_role(name: str) -> str | None:
    """Return which of the `BOOKKEEPING` columns the name suggests, if any."""
    joined = "".join(_words(name)).lstrip("0123456789")
    found = (role for role, spellings in _BOOKKEEPING_SPELLINGS.items() if joined in spellings.split())
    return next(found, "adj_close" if (ranked_role(name) or ("",))[0] == "adj_close" else None)


def standard_names(names: Iterable[str]) -> dict[str, str]:
    """Map vendors' names for the `BOOKKEEPING` columns to the standard ones, as from "divcash" to "dividend".

    Events keep their names where the prices need no adjusting for them: beside a `raw_close`, and in yfinance's layout.
    """
    roles = {name: role for name in names if (role := bookkeeping_role(name))}
    yfinance = set(map(identifier, roles)) >= _ALREADY_APPLIED and "adj_close" not in roles.values()
    skipped = {*roles, *(EVENTS if yfinance or "raw_close" in roles.values() else ())}
    firsts = {role: name for name, role in reversed(roles.items()) if role not in skipped}
    return {name: role for role, name in firsts.items()}


def announced_names(names: Iterable[str], adjusted: object) -> list[str]:
    """Return the names of a feed's columns for a trader, which applies the events named `dividend` and `split`."""
    renamed = standard_names(names := list(names)) if adjusted else {name: f"announced_{name}" for name in EVENTS}
    return [renamed.get(name, name) for name in names]


def contract_number(name: str | float) -> float:
    """Return the number that stands for a contract: its own if it is one, or else a checksum of text such as ESH24."""
    try:
        return float(name)
    except ValueError:
        text = str(name).strip().upper()
        return float(zlib.crc32(text.encode()) if text else "nan")


def quote_side(name: str) -> str | None:
    """Return "bid" or "ask", if the name is that of one side of a quote."""
    match = re.fullmatch(r"(?:best|px)?(bid|ask|offer)(?:price|px)?", "".join(_words(name)))
    return match and match[1].replace("offer", "ask")


def names_a_size(name: str) -> bool:
    """Return whether the name is that of a trade's size. Beside bars, an amount is more often their turnover."""
    return "".join(_words(name)) in ("amount", "size", "tradesize", "lastsize", "baseamount")


def names_a_total(name: str) -> bool:
    """Return whether the column adds up over a bar, as a volume does."""
    totals = r"vol(?:ume|\b|_)|qty|quantity|amount|turnover|trades|(?<!dis)(?<!ac)count|transactions|funding"
    return bool(re.search(f"{totals}|dividend(?!_?yield)", name)) or bookkeeping_role(name) == "dividend"


def names_another_thing(name: str) -> bool:
    """Return whether the name says that the column is none of a bar's prices, however much it looks like one."""
    words = _words(name)
    indicator = re.search(r"band|upper|lower|wap|average|predict|forecast|target|\b(?:bid|ask|mean)\b", " ".join(words))
    return bool(indicator or bookkeeping_role(name)) or not _OTHER_THINGS.isdisjoint(words)


def names_no_price(name: str) -> bool:
    """Return whether the name is that of something that cannot be traded, such as a funding rate or a volume."""
    things = r"funding\w*|volume|turnover|open ?interest|(?<!total )returns?$|dividends?$"
    return bool(re.search(rf"\b(?:{things})\b", " ".join(_words(name))))


def split_symbol(name: str) -> tuple[str, str]:
    """Split a name such as "ABC Close" or "Close_ABC" into its symbol and the rest. Most names have no symbol."""
    role = r"(?P<role>(?:adj\w*[ ._]?)?(?:open|high|low|close|volume)|adjusted|price)"
    for pattern in (rf"\W*(?P<symbol>.+?)[ ._:,'-]+{role}\W*", rf"\W*{role}[ ._:,'(-]+(?P<symbol>.+?)[')]*"):
        if (found := re.fullmatch(pattern, name[:100], re.IGNORECASE)) and not _QUALIFIER.fullmatch(found["symbol"]):
            return found["symbol"], found["role"]
    return "", name


def date_part(name: str) -> int | None:
    """Return which part of a time the name stands for, from 0 for the year to 5 for the second."""
    return next((at for at, names in enumerate(_DATE_PARTS) if folded(name).strip("<># ") in names.split()), None)


def names_prices(names: list[str]) -> bool:
    """Return whether these are the names of a bar's prices. C, O or LOW alone could as well be a symbol."""
    closes = [name for name in names if (ranked_role(name) or ("",))[0] in ("close", "adj_close")]
    return any(len(name) > 1 for name in closes) or set(map(price_role, names)) >= set(PRICES)


def is_time_name(name: str) -> bool:
    return bool(_TIME_WORDS.search(" ".join(_words(name))))


def is_clock_name(name: str) -> bool:
    """Return whether the name says "time of day" and no more, unlike "time to expiry"."""
    words = " ".join(_words(name))
    clock = "time|hour|zeit|uhrzeit|czas|hora|heure|ora|время|时间|時間|時刻|saat"
    return bool(re.fullmatch(rf"(?:{clock})(?: \w+t| utc)?", words))


def names_another_time(name: str) -> bool:
    """Return whether the name is that of some time other than the bar's start."""
    return names_an_end(name) or bool(re.search("high|low|updat|modif|creat|expir|id$", name.lower()))


def names_an_end(name: str) -> bool:
    return bool(re.search("close|(?<![a-z])end", name.lower()))


def is_index_name(name: str) -> bool:
    """Return whether this is what pandas, R or a spreadsheet calls a saved row number."""
    return bool(re.fullmatch(r"|unnamed_\d+(_\d+)?|index|level_\d|no|nr|row", identifier(name).strip("_")))


def identifier(name: str) -> str:
    """Spell a name so that a feature expression can use it: "Adj Close" is adj_close."""
    return re.sub(r"^(?=\d)", "_", re.sub(r"\W+", "_", folded(name)).strip("_"))


def folded(name: str) -> str:
    """Normalise a name's case, and how its accents and spaces are encoded."""
    return unicodedata.normalize("NFKC", name).lower()


@functools.cache
def _ranks() -> dict[str, tuple[str, int]]:
    spellings = {role: _words(words, len(words)) for role, words in _SPELLINGS.items()}
    return {word: (role, rank) for role, words in spellings.items() for rank, word in enumerate(words)}


def _words(name: str, limit: int = 100) -> list[str]:
    """Split a name into words, in lower case and without accents."""
    text = unicodedata.normalize("NFKD", name[:limit].lower()).translate(str.maketrans("\u0131đ", "id"))
    return re.findall(r"[^\W_]+", "".join(char for char in text if not unicodedata.combining(char)))
