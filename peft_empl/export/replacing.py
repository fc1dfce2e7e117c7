"""An export replaces an earlier export, and nothing else. What the user has changed in it survives.

The script records, in a comment, its own settings and a checksum of each file as it was exported.
"""

import json
import re
import warnings
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from ..adapter.storage.notes import EXPORT_CARD, Read, card_names
from ..writing import checksum

MODEL_FILE, WEIGHTS_FILE, LABELS_FILE, VIEWS_FILE = "model.onnx", "model.onnx.data", "labels.json", "views.json"
PROCESSOR_FILE, SCRIPT_FILE = "preprocessor_config.json", "predict.py"
GRAPH_FILES, JSON_FILES = (MODEL_FILE, WEIGHTS_FILE), (LABELS_FILE, VIEWS_FILE, PROCESSOR_FILE)
SIGNATURE = "Written by `peft-empl export`"

_RECORD = re.compile(r"^# As exported: (\{.*\})\r?\n?", re.MULTILINE)
_SETTING = re.compile(r"^(MULTI_LABEL|INT8|HAS_VIEWS) = (True|False)\b", re.MULTILINE)
#: The scripts of the first releases, which have no record, with their settings taken out.
_RELEASED_SCRIPTS = ("1128e6590a52ea4b", "e7047a4994403323", "c264925cef97ab60")


def check_free(read: Read, place: str, names: Iterable[str] = (*GRAPH_FILES, LABELS_FILE, PROCESSOR_FILE)) -> None:
    if SIGNATURE not in (script := _script_in(read)) and not _record_in(script):
        for name in (SCRIPT_FILE, *names):
            if read(name) is not None:
                raise FileExistsError(f"{place!r} holds a {name} that is not an export's; use another folder.")
    card_names(read, EXPORT_CARD)


def earlier_files(read: Read) -> list[str]:
    """Those of the earlier export that belong with its graph."""
    record = _record_in(script := _script_in(read))
    names = [name for name in (*GRAPH_FILES, *JSON_FILES) if name in record]
    return names or ([*GRAPH_FILES, LABELS_FILE] if SIGNATURE in script else [])


def over_earlier(files: dict[str, bytes], read: Read, place: str, has_history: bool) -> dict[str, bytes]:
    """The new files as they go into this place. Where it `has_history`, the large ones are not fetched to compare."""
    checked = JSON_FILES if has_history else (*GRAPH_FILES, *JSON_FILES)
    check_free(read, place, [name for name in checked if name in files])
    script, kept = _script_in(read), {}
    earlier, record = _record_in(script), {name: _sum(name, content) for name, content in files.items()}
    for name in checked:
        if (present := read(name)) is None or _sum(name, present) in (earlier.get(name), record.get(name)):
            continue
        if name in earlier and earlier[name] == record.get(name):
            kept[name] = present
        elif name in earlier or (name in files and (earlier or name == VIEWS_FILE)):
            raise FileExistsError(
                f"The {name} in {place!r} is not as we wrote it, and does not fit the new export; "
                "move it away, or use another folder."
            )

    new_script = files[SCRIPT_FILE].decode()
    settings = dict(_SETTING.findall(new_script))
    if script and _is_edited(script, earlier):
        new_script = _with_settings(_RECORD.sub("", script), settings, earlier, place)
        warnings.warn(f"The {SCRIPT_FILE} in {place!r} has been edited, so it is kept, not renewed.", stacklevel=2)
    line = f"# As exported: {json.dumps(record | settings)}\n"
    ending = "" if new_script.endswith("\n") else "\n"
    return files | kept | {SCRIPT_FILE: (new_script + ending + line).encode(errors="surrogateescape")}


def _is_edited(script: str, record: dict[str, Any]) -> bool:
    if record:
        return _sum(SCRIPT_FILE, _RECORD.sub("", script).encode(errors="surrogateescape")) != record.get(SCRIPT_FILE)
    return checksum(_SETTING.sub("", script).replace("\r\n", "\n")) not in _RELEASED_SCRIPTS


def _with_settings(script: str, settings: dict[str, str], earlier: dict[str, Any], place: str) -> str:
    """The user's script, in which only a setting that differs from the earlier export's is changed."""
    changed = {name: value for name, value in settings.items() if earlier.get(name) != value}
    # Without the other two settings a script is slower or says less; without this one it is wrong.
    if earlier and "MULTI_LABEL" in changed.keys() - dict(_SETTING.findall(script)).keys():
        raise FileExistsError(
            f"The edited {SCRIPT_FILE} in {place!r} has no line for MULTI_LABEL, which this export changes; "
            "use another folder."
        )
    return _SETTING.sub(lambda line: f"{line[1]} = {changed.get(line[1], line[2])}", script)


def _script_in(read: Read) -> str:
    return (read(SCRIPT_FILE) or b"").decode(errors="surrogateescape")


def _record_in(script: str) -> dict[str, Any]:
    with suppress(ValueError):
        if found := _RECORD.search(script):
            return json.loads(found[1])
    return {}


def _sum(name: str, content: bytes) -> str:
    """Git may have changed a text's line ends."""
    return checksum(content if name in GRAPH_FILES else content.replace(b"\r\n", b"\n"))
