"""A label as the words that it stands for."""

import unicodedata


def read_as_words(label: str) -> str:
    """ "golden retriever" for `golden_retriever`, `GoldenRetriever` and `Golden Retriever`."""
    label = unicodedata.normalize("NFC", label)
    spaced = "".join(
        f" {letter}" if letter.isupper() and (before.islower() or (before.isupper() and after.islower())) else letter
        for before, letter, after in zip(f" {label}", label, f"{label[1:]} ", strict=False)
    )
    return " ".join(spaced.replace("_", " ").lower().split())
