"""CLIP and SigLIP do not read a negation: "not a dog" matches a dog as well as "a dog" does."""

import re
from collections.abc import Sequence

from ..data.words import read_as_words

EVERYTHING_ELSE = "other"
#: A word of negation stands alone, or at the start runs into the next, as in "nothotdog".
_NEGATION = re.compile(r"(?:^|(?<= ))(without|not|non|no)(?= )|^(without|not|non|no)")
_FILLERS = {"a", "an", "the", "with", "has", "is"}


def texts_of_negations(labels: Sequence[str]) -> dict[str, str]:
    """For each label that negates another, what is left of it: "face" for `face_without_mask`, and else "other"."""
    words = {label: read_as_words(label).replace("-", " ") for label in labels}
    stems = set(map(_stem, words.values()))
    texts = {}
    for label, text in words.items():
        for found in _NEGATION.finditer(text):
            before, after = text[: found.start()], text[found.end() :]
            # Among many classes, "no parking" is a thing of its own, and so is "notebook".
            is_sure = len(labels) == 2 or found[1] not in (None, "no")
            if is_sure and _stem(after) and _stem(before + after) in stems:
                texts[label] = before.strip() or EVERYTHING_ELSE
    taken = [*texts.values(), *words.values()]
    return {label: text for label, text in texts.items() if taken.count(text) == 1}


def _stem(text: str) -> str:
    return "".join(word for word in text.split() if word not in _FILLERS).removesuffix("s")
