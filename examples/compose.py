"""Combine adapters: `python examples/compose.py ADAPTER ADAPTER ...`, each a folder or a Hub id."""

import sys

from peft_empl import PromptClassifier, compose

compose(sys.argv[1:]).save_pretrained("composite")
print(PromptClassifier.from_pretrained("composite").classes)
