"""Real images that need no download: the handwritten digits that ship with scikit-learn."""

import numpy as np
from datasets import ClassLabel, Dataset, Features, Image
from PIL.Image import fromarray
from sklearn.datasets import load_digits

NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def digit_splits() -> dict[str, Dataset]:
    """16 training and 10 test images of each digit, from opposite ends of the set."""
    digits = load_digits()
    features = Features({"image": Image(), "label": ClassLabel(names=[f"digit {name}" for name in NAMES])})
    splits = {}
    for split, part in {"train": slice(16), "test": slice(-10, None)}.items():
        rows = np.concatenate([np.flatnonzero(digits.target == digit)[part] for digit in range(10)])
        images = [fromarray((255 - digits.images[row] * 255 / 16).astype(np.uint8)) for row in rows]
        splits[split] = Dataset.from_dict({"image": images, "label": digits.target[rows]}, features)
    return splits
