"""Recognises columns by name: which are prices, volumes, symbols or times, in several languages."""

import functools
import re
import unicodedata

PRICES = ("open", "high", "low", "close")

# Best first: with both "Close" and "Last", the close is "Close". Spelled as `_words` leaves them, and joined.
_SPELLINGS = {
    "open": "open o opening first eroffnung eroffnungskurs erster ouverture ouv apertura abertura otwarcie "
    "adjopen открытие откр 开盘 开盘价 始値",
    "high": "high h hi highest max hoch hochstkurs plushaut haut maximo maxima massimo najwyzszy "
    "adjhigh максимум макс 最高 最高价 高値",
    "low": "low l lo lowest min tief tiefstkurs plusbas bas minimo minima najnizszy "
    "adjlow минимум мин 最低 最低价 安値",
    "close": "close c closing closelast last latest settle settlement schluss schlusskurs zuletzt cloture dernier "
    "cierre ultimo fechamento chiusura zamkniecie закрытие 收盘 收盘价 終値 price kurs цена",
    "volume": "volume vol v realvolume volumefrom basevolume totalvolume volumen volumi wolumen объем 成交量 出来高 "
    "tickvol tickvolume",
    "adj_close": "adjclose adjustedclose closeadj closeadjusted",
    "symbol": "symbol ticker sym pair instrument tscode code stock asset",
}
_RANKS = {word: (role, rank) for role, words in _SPELLINGS.items() for rank, word in enumerate(words.split())}
_LOOSE = 100

# With one of these beside it, "open" or "close" is something else.
_OTHER_THINGS = frozenset(
    re.findall(
        r"\w+",
        "prev previous next lag adj adjusted interest int change chg pct return ret diff log ratio ma sma ema avg "
        "week wk year ytd to is taker",
    )
)
_TIME_WORDS = re.compile(
    r"\b(?:\w*(?:date|time|timestamp)s?|time(?:utc|gmt|open|close)|dateutc|unix|epoch|ts|dt|t|day|month|period|datum|"
    r"zeit|uhrzeit|data|czas|fecha|hora|heure|ora|дата|время|日期|时间|日付)\b"
)


@functools.lru_cache(maxsize=4096)
def ranked_role(name: str) -> tuple[str, int] | None:
    """The role that a name suggests, and how well: the lower the rank, the better."""
    words = _words(name)
    if words[1:] and words[0].isdigit() and len(words[0]) == 1:  # numbered, as in "1. open"
        words = words[1:]
    joined = "".join(words)
    if found := _RANKS.get(joined) or _RANKS.get(joined.removesuffix("price")):
        return found
    if is_time_name(name) or any(word.isdigit() for word in words):
        return None
    if "close" in words and {"adj", "adjusted"} & set(words):
        return "adj_close", _LOOSE
    if _OTHER_THINGS.isdisjoint(words):
        words = [re.sub("^(?:bid|ask|mid)|(?:bid|ask|mid)$", "", word) for word in words]
        for role in (*PRICES, "volume"):
            if role in words:
                return role, _LOOSE
        if words[:1] in (["price"], ["last"]):
            return "close", _LOOSE + 1
    return None


def price_role(name: str) -> str | None:
    """Which of open, high, low and close the name suggests, if any."""
    role, _ = ranked_role(name) or (None, 0)
    return role if role in PRICES else None


def names_prices(names: list[str]) -> bool:
    """Whether these are the names of a bar's prices. C, O or LOW alone could as well be a symbol."""
    closes = [name for name in names if (ranked_role(name) or ("",))[0] in ("close", "adj_close")]
    return any(len(name) > 1 for name in closes) or set(map(price_role, names)) >= set(PRICES)


def is_time_name(name: str) -> bool:
    return bool(_TIME_WORDS.search(" ".join(_words(name))))


def is_clock_name(name: str) -> bool:
    """Whether the name says "time of day" and no more, unlike "time to expiry"."""
    words = " ".join(_words(name))
    return bool(re.fullmatch(r"(?:time|hour|zeit|uhrzeit|czas|hora|heure|ora|время|时间)(?: \w+t| utc)?", words))


def names_another_time(name: str) -> bool:
    """Whether the name is that of some time other than the bar's start."""
    return names_an_end(name) or bool(re.search("high|low|updat|modif|creat|expir", name.lower()))


def names_an_end(name: str) -> bool:
    return bool(re.search("close|(?<![a-z])end", name.lower()))


def is_index_name(name: str) -> bool:
    """Whether this is what pandas, R or a spreadsheet calls a saved row number."""
    return bool(re.fullmatch(r"|unnamed_\d+(_\d+)?|index|level_\d|no|nr|row", identifier(name).strip("_")))


def identifier(name: str) -> str:
    """The name as a feature expression can use it: "Adj Close" is adj_close."""
    return re.sub(r"^(?=\d)", "_", re.sub(r"\W+", "_", folded(name)).strip("_"))


def folded(name: str) -> str:
    """Normalise a name's case, and how its accents and spaces are encoded."""
    return unicodedata.normalize("NFKC", name).lower()


def _words(name: str) -> list[str]:
    letters = (char for char in unicodedata.normalize("NFKD", name[:100].lower()) if not unicodedata.combining(char))
    return re.findall(r"[^\W_]+", "".join(letters))
