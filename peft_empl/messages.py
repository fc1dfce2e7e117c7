"""Users' text inside a message, a table or a card."""

import re
import unicodedata
from collections.abc import Iterable

# Control characters, lone surrogates, line breaks, and the marks that reverse the direction of what follows.
_UNSAFE_CATEGORIES = ("Cc", "Cs", "Zl", "Zp")
_DIRECTION_MARKS = "\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069"
_FORMULA = re.compile(r"(?![+-][\d.]+$)'*[=+\-@\t\r]")


def printable(text: object) -> str:
    """The text with each character that a terminal would obey written as its escape."""
    return "".join(
        ascii(letter)[1:-1]
        if unicodedata.category(letter) in _UNSAFE_CATEGORIES or letter in _DIRECTION_MARKS
        else letter
        for letter in str(text)
    )


def some(names: Iterable[object], most: int = 10) -> str:
    """The first few, quoted, and how many more there are."""
    listed = [repr(str(name)) for name in names]
    return ", ".join(listed[:most]) + (f" and {len(listed) - most} more" if len(listed) > most else "")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("s") else "s")


def as_cell(text: str) -> str:
    """With an apostrophe before it, if a spreadsheet would run it as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def from_cell(text: str) -> str:
    return text[1:] if text.startswith("'") and _FORMULA.match(text[1:]) else text
