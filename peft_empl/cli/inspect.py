"""Show an adapter's settings, classes and parts, and the words nearest to its context."""

import argparse

from .common import add_adapter_flags, open_classifier
from .compose import print_parts


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_adapter_flags(parser)


def run(args: argparse.Namespace) -> None:
    from ..adapter.records import classes_by_view
    from ..hub.card import settings_of
    from ..hub.saved import SavedAdapter
    from ..inference.inspecting import nearest_words

    config = SavedAdapter.load(args.adapter).config
    print(f"base model: {config.base_model_name_or_path}\nformat_version: {config.format_version}")
    for name, value in settings_of(config).items():
        print(f"{name}: {value!r:.200}")
    for view, records in classes_by_view(config.parts).items():
        print(f"\nclasses of {view}: {', '.join(record['label'] for record in records) or 'none'}")
    print()
    print_parts(config.parts)

    classifier = open_classifier(args)
    for number, prompt in enumerate(nearest_words(classifier.model, classifier.processor.tokenizer), 1):
        print(f"\nwords nearest to each token of prompt {number}")
        for position, words in enumerate(prompt, 1):
            print(f"{position:3}  {'  '.join(words)}")
