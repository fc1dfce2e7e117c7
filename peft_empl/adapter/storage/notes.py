"""We write one marked block of a model card, and a few keys of its header. The rest is the user's."""

import itertools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import yaml
from huggingface_hub.utils import yaml_dump

from ...messages import warn

README = "README.md"
#: Header keys that the user gives. They stay until others are given.
GIVEN_KEYS = ("license", "language", "datasets", "tags")
#: Header keys that describe what was saved. The block's last line lists those that we wrote, and each save renews them.
OUR_KEYS = ("library_name", "base_model", "model-index")
OUR_TAGS = ("peft-empl", "prompt-tuning")

#: From a file's name to its content in a folder or a repository, or None.
Read = Callable[[str], bytes | None]


class CardKind(NamedTuple):
    name: str
    #: How its first sentence begins.
    opening: str
    #: Its file, where the README is another's.
    other_file: str

    def marked(self, text: str, keys: Sequence[str]) -> str:
        start = f"<!-- peft-empl {self.name}: start. Each save rewrites this block, so write above or below it. -->"
        end = f"<!-- peft-empl {self.name}: end. It also rewrites these header keys: {', '.join(keys) or 'none'} -->"
        return f"{start}\n\n{text.strip()}\n\n{end}"

    def block_in(self, text: str) -> re.Match[str] | None:
        mark = f"^<!-- peft-empl {self.name}"
        return re.search(rf"(?ms){mark}: start.*?{mark}: end(?P<keys>[^>]*)>", text)

    def wrote(self, text: str) -> bool:
        """Whether this is our card, with its marks or without."""
        opening = rf"{self.opening} for .*, made with peft-empl\. It classifies"
        return bool(re.search(rf"(?m)^(<!-- peft-empl {self.name}\b|{opening})", text))


ADAPTER_CARD = CardKind("adapter", "A prompt adapter", "ADAPTER_CARD.md")
EXPORT_CARD = CardKind("export", "An ONNX classifier", "EXPORT_CARD.md")


def card_names(read: Read, kind: CardKind) -> list[str]:
    """The files that get the card: the README unless it is another's, and any other that has our card now."""
    readme, other = text_of(read(README)), text_of(read(kind.other_file))
    if not readme.strip() or kind.wrote(readme):
        return [README, kind.other_file] if kind.wrote(other) else [README]
    if other.strip() and not kind.wrote(other):
        raise FileExistsError(f"Neither the {README} nor the {kind.other_file} there is our card; use another place.")
    return [kind.other_file]


def card_files(read: Read, kind: CardKind, card: str, has_history: bool = False) -> dict[str, bytes]:
    """The files to write, by name. A card without marks is moved aside, unless the place `has_history` to keep it."""
    if README not in (names := card_names(read, kind)):
        warn(f"The README.md there is not one of our cards, so the card is {kind.other_file}.")
    our_header, our_text = _split(card)
    files: dict[str, bytes] = {}
    for name in names:
        present = read(name) or b""
        header, text = _split(text_of(present))
        if block := kind.block_in(text):
            above, below = text[: block.start()], text[block.end() :]
            written = [key for key in OUR_KEYS if key in block["keys"]]
        else:
            above = below = "\n"
            written = list(OUR_KEYS)
            if text.strip():
                files |= _moved_aside(read, name, present, has_history)
        header, written = _updated(_without(header, written), our_header)
        text = f"---\n{header}---\n{above}{kind.marked(our_text, written)}{below}"
        files[name] = text.replace("\n", "\r\n" if b"\r\n" in present else "\n").encode(errors="surrogateescape")
    return files


def given_header(read: Read, kind: CardKind) -> dict[str, str | list[str]]:
    """The licence, language, datasets and further tags on our card."""
    cards = (text_of(read(name)) for name in (README, kind.other_file))
    header = _split(next(filter(kind.wrote, cards), ""))[0]
    values = {key: _value(header, key) for key in GIVEN_KEYS}
    values["tags"] = [tag for tag in _tags(header) if tag not in OUR_TAGS]
    return {key: value for key, value in values.items() if value}


def has_notes(read: Read, kind: CardKind) -> bool:
    """Whether the README has text outside our block."""
    text = _split(text_of(read(README)))[1].strip()
    block = kind.block_in(text)
    return text != (block[0] if block else "")


def text_of(content: bytes | None) -> str:
    """However an editor or git has saved it."""
    return (content or b"").decode("utf-8-sig", "surrogateescape").replace("\r\n", "\n")


def _moved_aside(read: Read, name: str, content: bytes, has_history: bool) -> dict[str, bytes]:
    copies = (f"{name}.old{number or ''}" for number in itertools.count())
    place = "the repository's history" if has_history else next(copy for copy in copies if read(copy) is None)
    message = f"The {name} there has no marked block, so it is written anew. Any notes of yours are in {place}."
    warn(message)
    return {} if has_history else {place: content}


def _updated(header: str, our_header: str) -> tuple[str, list[str]]:
    """With our entries, and those of `OUR_KEYS` that it got. An entry that stays keeps its text and its comments."""
    ours = yaml.safe_load(our_header)
    ours["tags"] = list(dict.fromkeys(_tags(header) + _tags(our_header)))
    given = {key: ours[key] for key in GIVEN_KEYS if key in ours and ours[key] != _value(header, key)}
    missing = [key for key in ours if key not in GIVEN_KEYS and not _entry(key).search(header)]
    written = [key for key in OUR_KEYS if key in missing]
    # Those that we renew come last, where the next save will put them too.
    new = given | {key: ours[key] for key in sorted(missing, key=written.count)}
    return _without(header, list(given)) + (yaml_dump(new, sort_keys=False) if new else ""), written


def _entry(key: str) -> re.Pattern[str]:
    return re.compile(rf"""(?m)^["']?{key}["']? *:.*\n((#.*\n|\n)*[] -].*\n)*""")


def _without(header: str, keys: Sequence[str]) -> str:
    for key in keys:
        header = _entry(key).sub("", header)
    return header


def _value(header: str, key: str) -> str | list[str]:
    """A text or a list of texts, or else empty. Only this entry is parsed, so a stranger's aliases cost no time."""
    entry = _entry(key).search(header)
    try:
        value = yaml.load(entry[0] if entry else "", yaml.BaseLoader)[key]
    except (yaml.YAMLError, RecursionError, TypeError):  # the last: there is no such entry
        return []
    texts = value if isinstance(value, list) else [value]
    return value if all(isinstance(text, str) and text not in ("", "null", "~") for text in texts) else []


def _tags(header: str) -> list[str]:
    tags = _value(header, "tags")
    return [tags] if isinstance(tags, str) else tags


def _split(card: str) -> tuple[str, str]:
    """Its header and its text."""
    header = re.match(r"(?ms)\s*---[ \t]*\n(.*?)^---[ \t]*\n", card)
    return (header[1], card[header.end() :]) if header else ("", card)
