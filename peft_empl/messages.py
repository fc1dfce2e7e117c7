"""Users' text inside a message, a table or a card."""

import re
import warnings
from collections.abc import Iterable

# Control characters, lone surrogates, line breaks, and the marks that reverse the direction of what follows.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\u2028-\u202e\u2066-\u2069]")
_FORMULA = re.compile(r"(?![+-][\d.]+$)'*[=+\-@\t\r]")


def printable(text: object) -> str:
    """The text with each character that a terminal would obey written as its escape."""
    return _UNSAFE.sub(lambda letter: ascii(letter[0])[1:-1], str(text))


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)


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
