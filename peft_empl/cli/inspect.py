"""Show an adapter's settings, classes and parts, and the words nearest to its context."""

import argparse

from ..messages import printable
from .common import add_adapter_flags, open_classifier
from .compose import print_parts


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_adapter_flags(parser, or_model=False)


def run(args: argparse.Namespace) -> None:
    from ..adapter.card import settings_of
    from ..classifier.inspecting import nearest_words
    from ..tuner.saved import SavedAdapter

    saved = SavedAdapter.load(args.adapter)
    state = saved.state
    print(f"base model: {printable(state.origin.base_model_name_or_path)}")
    print(f"format_version: {saved.config.format_version}")
    for name, value in settings_of(state).items():
        print(f"{name}: {value!r:.200}")
    for view, classes in state.views.items():
        print("\n" + printable(f"classes of {view}: {', '.join(name.label for name in classes.names) or 'none'}"))
        if recipe := state.recipes.get(view):
            print(
                f"weights of the text and of the statistics: {recipe.prompt_weight:.3g}, {recipe.statistics_weight:.3g}"
            )
    print()
    print_parts(state.parts)

    classifier = open_classifier(args)
    for number, prompt in enumerate(nearest_words(classifier.adapter, classifier.processor.tokenizer), 1):
        print(f"\nwords nearest to each token of prompt {number}")
        for position, words in enumerate(prompt, 1):
            print(f"{position:3}  {printable('  '.join(words))}")
