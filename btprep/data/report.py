"""The account of a reading: how each file was understood, and what the user should be told."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Report:
    files: list[dict[str, Any]] = field(default_factory=list)
    dropped: list[dict[str, Any]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def drop(self, count: int, reason: str, first: str) -> None:
        """Record `count` rows dropped for one reason. `first` says where the first of them is."""
        self.dropped.append({"rows": count, "reason": reason, "first": first})
        self.warnings.append(
            f"Dropped {counted(count, 'row')} {reason}{', the first' if count > 1 else ''} at {first}."
        )


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def quoted(text: object, limit: int = 80) -> str:
    """A user's text in quotes, cut short, and with control characters escaped."""
    text = str(text)
    return repr(text if len(text) <= limit else text[: limit - 3] + "...")


def listed(names: list[str], limit: int = 12) -> str:
    shown = ", ".join(quoted(name, 40) for name in names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit:,} more"
