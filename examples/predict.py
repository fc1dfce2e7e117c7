"""Classify some of the demo's test digits with a saved adapter: `python examples/predict.py [ADAPTER]`."""

import sys

from sklearn.datasets import load_digits

from peft_empl import PromptClassifier

classifier = PromptClassifier.from_pretrained(sys.argv[1] if sys.argv[1:] else "empl-adapter")
digits = load_digits()
for pixels, digit in zip(digits.images[-5:], digits.target[-5:], strict=True):
    (best,) = classifier((255 - pixels * 255 / 16).astype("uint8"), top_k=1)
    print(f"true: {digit}  predicted: {best['label']} ({best['score']:.0%})")
