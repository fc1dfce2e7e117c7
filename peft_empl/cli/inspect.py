"""Show an adapter's settings, classes and parts, and the words nearest to its input tokens."""

import argparse

from ..messages import printable
from .common import add_adapter_flags, open_adapter
from .compose import print_parts


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_adapter_flags(parser, or_model=False)


def run(args: argparse.Namespace) -> None:
    from ..adapter.adapter import Adapter
    from ..adapter.storage.card import settings_of
    from ..prompts.kinds import has_input_tokens

    adapter = Adapter.load(args.adapter)
    revision = f"@{adapter.origin.revision}" if adapter.origin.revision else ""
    print(printable(f"base model: {adapter.origin.base_model_name_or_path}{revision}"))
    for setting, value in settings_of(adapter.facts).items():
        print(f"{setting}: {value!r:.200}")
    for view, classes in adapter.views.items():
        print("\n" + printable(f"classes of {view}: {', '.join(name.label for name in classes.names) or 'none'}"))
        for name in (name for name in classes.names if name.descriptions):
            print(printable(f"  {name.label}: {'; '.join(one.text for one in name.descriptions)}"))
        if head := adapter.recipes.get(view):
            print(f"weights of the text and of the statistics: {head.prompt_weight:.3g}, {head.statistics_weight:.3g}")
    print()
    print_parts(adapter)

    if has_input_tokens(part.context for part in adapter.parts):
        model, _ = open_adapter(args)
        for number, prompt in enumerate(model.context().nearest_words(model.text), 1):
            print(f"\nwords nearest to each token of prompt {number}")
            for position, words in enumerate(prompt, 1):
                print(f"{position:3}  {printable('  '.join(words))}")
