"""What a user has changed in a model card survives when we write it again.

A card ends with a comment that holds a checksum of each line and header entry that we wrote. That is the base of a
three-way merge, and unlike a copy of the text it names no class that has since been dropped.
"""

import json
import re
import warnings
from collections.abc import Callable, Sequence
from difflib import SequenceMatcher
from typing import Any, NamedTuple

from huggingface_hub import RepoCard
from huggingface_hub.utils import yaml_dump

from ...writing import checksum
from .unmarked_cards import lines_of_ours

README = "README.md"
#: Header entries that the user gives. They stay until others are given.
GIVEN_KEYS = ("license", "language", "datasets")
OUR_TAGS = ("peft-empl", "prompt-tuning")

#: From a file's name to its content in a folder or a repository, or None.
Read = Callable[[str], bytes | None]

_MARK = re.compile(r"^<!-- peft-empl (\w+) card\b.*\n([0-9a-f ]*)\n([0-9a-f ]*)\n-->[ \t]*$\n?", re.MULTILINE)


class CardKind(NamedTuple):
    name: str
    #: A card without a mark has a line that begins so.
    opening: str
    #: Its file, where the README is another's.
    other_file: str
    #: The JSON file that has the classes which it lists.
    classes_file: str


ADAPTER_CARD = CardKind("adapter", "A prompt adapter", "ADAPTER_CARD.md", "adapter_config.json")
EXPORT_CARD = CardKind("export", "An ONNX classifier", "EXPORT_CARD.md", "labels.json")


class _Line(NamedTuple):
    blanks_before: str
    text: str


class _Change(NamedTuple):
    lines: list[_Line]
    replaced: range


_NO_CHANGE = _Change([], range(0))


class _Card(NamedTuple):
    header: str
    body: str
    #: The checksums of what we wrote, if it has a mark.
    written_header: list[str] | None
    written_lines: list[str] | None


def card_names(read: Read, kind: CardKind) -> list[str]:
    """The files that get the card: the README unless it is another's, and any other that has our card now."""
    readme, other = _decode(read(README)), _decode(read(kind.other_file))
    if not readme.strip() or _is_ours(readme, kind):
        return [README, *([kind.other_file] if _is_ours(other, kind) else [])]
    if other.strip() and not _is_ours(other, kind):
        raise FileExistsError(f"Neither the {README} nor the {kind.other_file} there is our card; use another place.")
    return [kind.other_file]


def card_files(read: Read, kind: CardKind, text: str) -> dict[str, bytes]:
    """The new card by its file's name, with the user's changes to the one that is there."""
    if README not in (names := card_names(read, kind)):
        warnings.warn(f"The README.md there is not one of our cards, so the card is {kind.other_file}.", stacklevel=2)
    files = {}
    for name in names:
        present = read(name) or b""
        merged = _merge(_parse(_decode(present)), _parse(text), kind, read)
        files[name] = merged.replace("\n", "\r\n" if b"\r\n" in present else "\n").encode(errors="surrogateescape")
    return files


def given_header(read: Read, kind: CardKind) -> dict[str, Any]:
    """The licence, language, datasets and further tags on our card."""
    texts = [text for name in (README, kind.other_file) if _is_ours(text := _decode(read(name)), kind)]
    values = (_values(_parse(texts[0]).header) if texts else None) or {}
    tags = [tag for tag in _tags(values) if tag not in OUR_TAGS]
    return {key: values[key] for key in GIVEN_KEYS if values.get(key)} | ({"tags": tags} if tags else {})


def has_notes(read: Read, kind: CardKind) -> bool:
    """Whether the README has a line of text that we did not write."""
    card = _parse(_decode(read(README)))
    written = _written_lines(card, kind, read, title="")
    return any(_sum(line.text) not in written for line in _lines(card.body))


def _is_ours(text: str, kind: CardKind) -> bool:
    if mark := _MARK.search(text):
        return mark[1] == kind.name
    return bool(re.search(rf"^{kind.opening} for .*, made with peft-empl\. It classifies", text, re.MULTILINE))


def _merge(present: _Card, new: _Card, kind: CardKind, read: Read) -> str:
    ours = _lines(new.body)
    lines = _merge_lines(_written_lines(present, kind, read, ours[0].text), _lines(present.body), ours)
    if len(lines) > 1 and lines[0].text.startswith("# ") and lines[1] == ours[0] and ours[0].text.startswith("# "):
        del lines[1]  # the user's title stands for ours
    body = "".join(f"{line.blanks_before}{line.text}\n" for line in lines).lstrip("\n")
    return (
        f"---\n{_merge_header(present, new.header)}---\n\n{body}\n"
        f"<!-- peft-empl {kind.name} card. By these checksums, a later save keeps what you change.\n"
        f"{' '.join(_header_sums(_values(new.header) or {}))}\n{' '.join(_sum(line.text) for line in ours)}\n-->\n"
    )


def _written_lines(card: _Card, kind: CardKind, read: Read, title: str) -> list[str]:
    if card.written_lines is not None:
        return card.written_lines
    return [_sum(line) for line in lines_of_ours(card.body, _decode(read(kind.classes_file)), title)]


def _merge_lines(written: Sequence[str], theirs: Sequence[_Line], ours: Sequence[_Line]) -> list[_Line]:
    """A line that we wrote stays if both sides kept it. Each side's new lines go where that side put them."""
    their_kept, their_new = _changes(written, theirs)
    our_kept, our_new = _changes(written, ours)
    # A line that the user has only moved is still ours, and is renewed in its new place.
    gone = {written[place]: place for place in range(len(written)) if not (place in their_kept or place in our_kept)}
    for lines, _ in their_new.values():
        for index, line in reversed(list(enumerate(lines))):
            if (key := _sum(line.text)) in gone:
                lines[index : index + 1] = our_new.pop(gone[key], _NO_CHANGE).lines

    merged: list[_Line] = []
    for place in range(len(written) + 1):
        their_lines, (our_lines, replaced) = their_new.get(place, _NO_CHANGE).lines, our_new.get(place, _NO_CHANGE)
        if replaced and not any(old in their_kept or old in their_new for old in (place - 1, *replaced)):
            our_lines = []  # the user has removed this passage, with the line above it
        our_lines = [line for line in our_lines if line not in their_lines]
        continues_above = our_lines and not replaced and not our_lines[0].blanks_before  # as a table's new row does
        merged += [*our_lines, *their_lines] if continues_above else [*their_lines, *our_lines]
        if place in their_kept and place in our_kept:
            merged.append(their_kept[place])
    return merged


def _changes(written: Sequence[str], lines: Sequence[_Line]) -> tuple[dict[int, _Line], dict[int, _Change]]:
    """The lines that are kept and those that are new, by their place in `written`."""
    kept: dict[int, _Line] = {}
    new: dict[int, _Change] = {}
    matcher = SequenceMatcher(None, written, [_sum(line.text) for line in lines], autojunk=False)
    for kind, start, end, first, last in matcher.get_opcodes():
        if kind == "equal":
            kept |= zip(range(start, end), lines[first:last], strict=True)
        elif kind != "delete":
            new[start] = _Change(list(lines[first:last]), range(start, end))
    return kept, new


def _merge_header(present: _Card, new: str) -> str:
    """An entry whose value stays keeps its text, and so its comments."""
    theirs, ours, written = _values(present.header), _values(new) or {}, present.written_header
    if theirs is None:  # not valid YAML, which is for the user to mend
        return present.header
    if written is None:
        names_base = str(theirs.get("base_model")) in present.body.replace("\\", "")
        written = [_sum(key, theirs.get(key)) for key in ("model-index", *["base_model"] * names_base)]

    values = {key: value for key, value in theirs.items() if key in GIVEN_KEYS or _sum(key, value) not in written}
    for key, value in ours.items():
        is_removed = key not in theirs and _sum(key, value) in written
        if key in GIVEN_KEYS or not (key in values or is_removed):
            values[key] = value
    values["tags"] = _tags(theirs) + [
        tag for tag in _tags(ours) if tag not in _tags(theirs) and _sum("tag", tag) not in written
    ]

    entries = []
    for entry in re.split(r"^(?=[^\s#-])", present.header, flags=re.MULTILINE):
        key = next(iter(_values(entry) or {}), "")
        if key not in theirs or (key in values and values[key] == theirs[key]):
            entries.append(entry)
        else:
            entries += [_dump(key, values[key])] if key in values else []
            entries += re.findall(r"^#.*\n", entry, re.MULTILINE)
        values.pop(key, None)
    return "".join([*entries, *(_dump(key, values[key]) for key in {**ours, **values} if key in values)])


def _header_sums(values: dict[str, Any]) -> list[str]:
    return [*(_sum(key, value) for key, value in values.items()), *(_sum("tag", tag) for tag in _tags(values))]


def _tags(values: dict[str, Any]) -> list[Any]:
    tags = values.get("tags") or []
    return tags if isinstance(tags, list) else [tags]


def _values(header: str) -> dict[str, Any] | None:
    try:
        return RepoCard(f"---\n{header}\n---\n").data.to_dict()
    except Exception:  # the YAML library's own kinds
        return None


def _dump(key: str, value: Any) -> str:
    return yaml_dump({key: value}, sort_keys=False)


def _parse(text: str) -> _Card:
    mark, text = _MARK.search(text), _MARK.sub("", text)
    header = re.match(r"\s*---[ \t]*\n(.*?)^---[ \t]*\n", text, re.DOTALL | re.MULTILINE)
    sums = (mark[2].split(), mark[3].split()) if mark else (None, None)
    return _Card(header[1], text[header.end() :], *sums) if header else _Card("", text, *sums)


def _lines(body: str) -> list[_Line]:
    return [_Line(*found) for found in re.findall(r"((?:[ \t]*\n)*)(.*\S.*)\n?", body)]


def _sum(*pieces: Any) -> str:
    return checksum(json.dumps([one.rstrip() if isinstance(one, str) else one for one in pieces], default=str))[:8]


def _decode(content: bytes | None) -> str:
    """However an editor has saved it."""
    return (content or b"").decode("utf-8-sig", "surrogateescape").replace("\r\n", "\n")
