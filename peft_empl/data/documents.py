"""JSON files as tables: rows as they are, keyed JSON, and the exports of COCO, FiftyOne and Label Studio."""

import json
from typing import Any

from .columns import ID_COLUMNS, IMAGE_COLUMNS, LABEL_COLUMNS, plain
from .files import names_an_image
from .words import SPLIT_NAMES

Records = list[dict[str, Any]]

#: What LabelMe and its converters mark that is no class.
IGNORE, BACKGROUND = "__ignore__", "_background_"


def read_json(text: str) -> tuple[Records, bool]:
    """The rows, and whether they are a tool's export. From an array, objects one after another, or one object."""
    decoder, values, position = json.JSONDecoder(), [], 0
    while (position := json.decoder.WHITESPACE.match(text, position).end()) < len(text):  # type: ignore[attr-defined]
        value, position = decoder.raw_decode(text, position)
        values.append(value)
    try:
        if len(values) == 1 and isinstance(whole := values[0], dict) and not _is_row(whole):
            exported = _coco(whole) or _fiftyone(whole)
            return (exported, True) if exported else (_keyed(whole), False)
        records = _rows([row for value in values for row in (value if isinstance(value, list) else [value])])
        return _label_studio(records) or records, False
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        raise ValueError(f"an entry is missing or of the wrong type ({error})") from error


def labels_in(value: object) -> list[str]:
    """The names in a labelling tool's cell: its choices, the leaves of its taxonomy, or the labels of its boxes."""
    if isinstance(value, list):
        return [name for item in value for name in labels_in(item)]
    if not isinstance(value, dict):
        return [] if value is None else [str(value)]
    if "taxonomy" in value:
        return [path[-1] for path in value["taxonomy"]]
    for key in value:
        if key == "choices" or key.endswith("labels") or plain(key) in LABEL_COLUMNS:
            return labels_in(value[key])
    raise ValueError(f"The cell {json.dumps(value)[:80]} is an object with no label in it.")


def _is_row(value: dict[str, Any]) -> bool:
    cells = [cell.get("path") if isinstance(cell, dict) else cell for cell in value.values()]
    return any(
        isinstance(cell, str) and (plain(key) in IMAGE_COLUMNS + ID_COLUMNS or names_an_image(cell))
        for key, cell in zip(value, cells, strict=True)
    )


def _rows(values: Any) -> Records:
    if not isinstance(values, list):
        return _keyed(values)
    if values and all(isinstance(value, list) and len(value) == 2 for value in values):
        return [{"image": image, "label": label} for image, label in values]
    if not all(isinstance(value, dict) for value in values):
        raise ValueError('each row must be an object, such as {"image": "a.jpg", "label": "cat"}')
    return list(values)


def _coco(document: dict[str, Any]) -> Records | None:
    """An image's tags are the categories of its boxes."""
    if not {"images", "categories"} <= document.keys():
        return None
    if not document.get("annotations"):  # a test set whose labels are withheld
        return [{"image": image["file_name"]} for image in document["images"]]
    names = {category["id"]: category["name"] for category in document["categories"]}
    tags: dict[int | str, list[str]] = {image["id"]: [] for image in document["images"]}
    for annotation in document["annotations"]:
        for segment in annotation.get("segments_info", [annotation]):
            if (name := names[segment["category_id"]]) not in (IGNORE, BACKGROUND):
                tags[annotation["image_id"]].append(name)
    return [{"image": image["file_name"], "labels": tags[image["id"]]} for image in document["images"]]


def _fiftyone(document: dict[str, Any]) -> Records | None:
    """`labels` has each image's label, or its place among `classes`."""
    if not isinstance(document.get("labels"), dict) or "classes" not in document:
        return None
    classes = dict(enumerate(document["classes"] or []))

    def named(label: object) -> object:
        if isinstance(label, list | dict):
            return [named(item) for item in label] if isinstance(label, list) else named(label["label"])
        return classes[label] if classes and isinstance(label, int) else label

    return [{"image": image, "label": named(label)} for image, label in document["labels"].items()]


def _label_studio(tasks: Records) -> Records | None:
    """A row for each annotation, with a column for each question."""
    if not all(isinstance(task.get("data"), dict) and "annotations" in task for task in tasks):
        return None
    rows: list[tuple[dict[str, str], dict[str, list[str]] | None]] = []
    with_tags = set()
    for task in tasks:
        images = {key: cell for key, cell in task["data"].items() if isinstance(cell, str) and names_an_image(cell)}
        finished = [one["result"] for one in task["annotations"] if not one.get("was_cancelled")]
        if not finished:
            rows.append((images, None))
        for results in finished:
            answers: dict[str, list[str]] = {}
            for result in results:
                is_region = result["type"].endswith("labels")
                if is_region or result["type"] in ("choices", "taxonomy"):
                    labels = answers.setdefault(result["from_name"], [])
                    labels += labels_in(result["value"])
                    if is_region or len(labels) > 1:
                        with_tags.add(result["from_name"])
            rows.append((images, answers))

    def cells(answers: dict[str, list[str]]) -> dict[str, str | list[str]]:
        """A question with tags that an annotation leaves open has none."""
        single = {name: "".join(labels) for name, labels in answers.items()}
        return single | {name: answers.get(name, []) for name in sorted(with_tags)}

    return [images if answers is None else images | cells(answers) for images, answers in rows]


def _keyed(document: dict[str, Any]) -> Records:
    """An object whose keys are images, splits, columns or classes, or one that only wraps its rows."""
    keys, values = list(document), list(document.values())
    nested = [value for value in values if isinstance(value, list | dict)]
    if any(map(names_an_image, keys)) or not nested:
        return [
            {"image": key, **(cell if isinstance(cell, dict) else {"label": cell})} for key, cell in document.items()
        ]
    if {"columns", "data"} <= document.keys():  # as pandas writes with orient="split"
        return [dict(zip(document["columns"], row, strict=True)) for row in document["data"]]
    if all(isinstance(value, dict) and _is_row(value) for value in values):
        return values
    if nested == values and any(plain(key) in IMAGE_COLUMNS + ID_COLUMNS for key in keys):
        columns = [value if isinstance(value, dict) else dict(enumerate(value)) for value in values]
        return [{key: column.get(row) for key, column in zip(keys, columns, strict=True)} for row in columns[0]]
    if all(isinstance(value, list) and all(isinstance(item, str) for item in value) for value in values):
        if len(keys) > 1 and all(key.lower() in SPLIT_NAMES for key in keys):
            raise ValueError("it divides the images into splits, and gives them no labels")
        return [{"image": image, "label": label} for label, images in document.items() for image in images]
    if all(key.lower() in SPLIT_NAMES for key in keys):
        return [{**row, "split": split} for split, value in document.items() for row in _rows(value)]
    if len(nested) == 1:
        return _rows(nested[0])
    raise ValueError('expected rows such as {"image": "a.jpg", "label": "cat"}, or {"a.jpg": "cat", ...}')
