"""All that the reader decides about a table, as a value that can be printed, saved and used again."""

from collections.abc import Iterable, Mapping, Sequence

from btprep._runtime.settings import Settings


class Layout(Settings):
    """Where a table lies in its file, and its header. Lines count from 1."""

    encoding: str = ""
    separator: str = ""
    """Empty for a table that is not text."""
    header_line: int = 0
    """0 if there is none."""
    first_line: int = 1
    names: tuple[str, ...] = ()
    """A name for each column, empty if it has none."""
    symbols: tuple[str, ...] = ()
    """For each column, the symbol that a second row of names gives it. Empty if there is no such row."""


class Columns(Settings):
    """Which columns hold a bar, as positions from 0."""

    date: tuple[int, ...]
    """One column, or one each for the year, the month, the day and any smaller parts."""
    clock: int | None = None
    counted: bool = False
    """The dates are numbers: epochs, a spreadsheet's days or digits such as 20240313."""
    key: tuple[int, ...] = ()
    """The columns that together name each row's instrument."""
    numbers: Mapping[str, int] = {}
    by_position: bool = False
    """The prices have no names, and were taken in the usual order."""
    zone: str = ""
    """The zone that the header gives the times."""

    @property
    def times(self) -> tuple[int, ...]:
        return self.date if self.clock is None else (*self.date, self.clock)


class Format(Layout):
    """How to read a table. Jobs and traders' states hold it under these names.

    A decimal mark or an order of dates is empty until some cell has shown it.
    """

    groups: Mapping[str, Columns] = {}
    """The columns of each symbol that has its own, or else all the columns under the name ""."""
    numeric: tuple[int, ...] = ()
    """The columns that are parsed as numbers."""
    decimal: str = ""
    date_order: str = ""
    asked: str = ""
    """The options under which the columns were chosen."""

    def key_length(self) -> int:
        return len(self.groups[""].key) if "" in self.groups else 0

    def has_header_of(self, other: Layout) -> bool:
        return (self.names, self.symbols) == (other.names, other.symbols)


def recall(known: Sequence[Format], layout: Layout) -> Format:
    """Return the known format with this header, or an empty one. A table with no header takes the last as wide.

    A format with another separator comes from another writer, so it lends only its names.
    """
    matches = [each for each in known if each.has_header_of(layout)]
    if not matches and not any(layout.names):
        matches = [each for each in known if len(each.names) == len(layout.names)][-1:]
    agree = all(len({getattr(each, name) for each in matches} - {""}) <= 1 for name in ("decimal", "date_order"))
    found = max(matches, key=lambda each: (each.date_order, each.decimal)) if matches and agree else Format()
    return found if found.separator == layout.separator else Format(names=found.names)


def updated(known: Iterable[Format], found: Sequence[Format]) -> tuple[Format, ...]:
    """Return the formats to keep: those `found`, each once, after the `known` ones of other headers."""
    others = [each for each in known if not any(map(each.has_header_of, found))]
    return tuple({each.model_dump_json(): each for each in (*others, *found)}.values())
