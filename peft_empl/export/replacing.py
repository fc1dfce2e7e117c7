"""An export replaces an earlier export, and nothing that the user has edited.

A comment records the checksum of each file. It ends both the script and the card, as either may be moved away.
"""

import json
import re
from collections.abc import Iterable
from contextlib import suppress

from ..adapter.storage.files import reader_of
from ..adapter.storage.notes import EXPORT_CARD, README, Read, card_files, card_names, text_of
from ..writing import check_writable, checksum

MODEL_FILE, WEIGHTS_FILE, LABELS_FILE, VIEWS_FILE = "model.onnx", "model.onnx.data", "labels.json", "views.json"
PROCESSOR_FILE, SCRIPT_FILE = "preprocessor_config.json", "predict.py"
GRAPH_FILES, JSON_FILES = (MODEL_FILE, WEIGHTS_FILE), (LABELS_FILE, VIEWS_FILE, PROCESSOR_FILE)
#: For an Inference Endpoint. A user's own version of either stays.
ENDPOINT_FILES = {
    "handler.py": b"import runpy\nfrom pathlib import Path\n\n"
    b'EndpointHandler = runpy.run_path(str(Path(__file__).with_name("predict.py")))["EndpointHandler"]\n',
    "requirements.txt": b"numpy\nonnxruntime\npillow\n",
}

_RECORD = re.compile(r"^(?:#|<!--) As exported: (\{.*\}).*\n?", re.MULTILINE)


def check_free(folder: str) -> None:
    """Fail before the work, as far as that can be told without the new files."""
    check_writable(folder)
    read = reader_of(folder)
    others = [] if _record(read) else [MODEL_FILE, LABELS_FILE, PROCESSOR_FILE]
    _check_ours(read, folder, [SCRIPT_FILE, *others])
    card_names(read, EXPORT_CARD)


def earlier_files(read: Read) -> list[str]:
    """Those of the earlier export that belong with its graph."""
    return [name for name in _record(read) if name in GRAPH_FILES + JSON_FILES]


def over_earlier(files: dict[str, bytes], card: str, read: Read, place: str, has_history: bool) -> dict[str, bytes]:
    """The new files as they go into this place. Where it `has_history`, the large ones are not fetched to compare."""
    earlier = _record(read)
    free = [name for name in ENDPOINT_FILES if (own := read(name)) is None or _sum(name, own) == earlier.get(name)]
    files = files | {name: ENDPOINT_FILES[name] for name in free}
    sums = {name: _sum(name, content) for name, content in files.items()}
    # Where our own version is the same as before, the user's edits to it still fit.
    kept = {name: read(name) or files[name] for name in JSON_FILES if name in files and sums[name] == earlier.get(name)}
    replaced = {*files, *earlier_files(read)} - {*kept, *(GRAPH_FILES if has_history else ())}
    _check_ours(read, place, sorted(replaced))

    record = f"As exported: {json.dumps(sums)}"
    script = {SCRIPT_FILE: files[SCRIPT_FILE] + f"# {record}\n".encode()}
    return files | kept | script | card_files(read, EXPORT_CARD, f"{card}\n<!-- {record} -->", has_history)


def _check_ours(read: Read, place: str, names: Iterable[str]) -> None:
    record = _record(read)
    for name in names:
        if (content := read(name)) is not None and _sum(name, content) != record.get(name):
            cause = "has been edited" if name in record else "is not an export's"
            raise FileExistsError(f"The {name} in {place!r} {cause}; move it away, or use another folder.")


def _record(read: Read) -> dict[str, str]:
    for name in (SCRIPT_FILE, README, EXPORT_CARD.other_file):
        with suppress(ValueError):
            if found := _RECORD.search(text_of(read(name))):
                return json.loads(found[1])
    return {}


def _sum(name: str, content: bytes) -> str:
    return checksum(content if name in GRAPH_FILES else _RECORD.sub("", text_of(content)))
