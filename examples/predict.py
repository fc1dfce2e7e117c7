"""Classify some of the demo's test digits with a saved adapter: `python examples/predict.py [ADAPTER]`."""

import sys

from peft_empl import PromptClassifier
from peft_empl.data.digits import digit_splits

classifier = PromptClassifier.from_pretrained(sys.argv[1] if sys.argv[1:] else "empl-adapter")
test = digit_splits()["test"]
for row in test.select(range(0, len(test), 20)):
    print(f"true: {test.features['label'].int2str(row['label']):12} predicted: {classifier.predict(row['image'])}")
