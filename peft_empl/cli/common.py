"""Flags and printing that several subcommands share."""

import argparse
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..messages import printable, some, warn

if TYPE_CHECKING:
    from ..adapter.adapter import Adapter
    from ..adapter.model import AdaptedModel, Scoring
    from ..adapter.storage.card import Result
    from ..data.features import ImageEncoder
    from ..data.splits import ReadOptions

DTYPES = ["float32", "bfloat16", "float16", "int8"]
READING_FLAGS = ("image_column", "image_dir", "label_separator", "dataset_config")
DATA_FLAGS = ("label_column", *READING_FLAGS, "classes")
METRICS = {"f1": "macro F1", "micro_f1": "micro F1", "map": "mAP", "accuracy": "accuracy"}


def add_adapter_flags(parser: argparse.ArgumentParser, or_model: bool = True) -> None:
    kinds = "of an adapter, or of a base model" if or_model else "of an adapter"
    parser.add_argument("adapter", help=f"the folder, Hub id or ID@REVISION {kinds}")
    add_base_model_flags(parser)


def add_base_model_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--base_model", help="a copy of the adapter's base model, if it has moved")
    add_device_flags(parser)


def add_device_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="default: a GPU if there is one")
    parser.add_argument(
        "--dtype",
        choices=DTYPES,
        help="float32 is exact, and int8 the fastest on a CPU (default: the fastest that is safe here)",
    )
    parser.add_argument("--backend", choices=["torch", "openvino"], help="what runs the image tower (default: torch)")


def add_data_flags(
    parser: argparse.ArgumentParser,
    required: bool,
    classes: str = "keep these classes' rows and choose among them",
    learns: bool = False,
) -> None:
    parser.add_argument("--dataset", required=required, help="class folders, a table, an archive or a Hub id")
    columns = partial(parser.add_argument, "--label_column", action="extend", metavar="NAME")
    if learns:
        columns(nargs="+", help="default: found by its name or type; several are each a view of their own")
        parser.add_argument(
            "--descriptions", metavar="FILE", help="what each class shows: a table of label and text, or a JSON object"
        )
    else:
        columns(nargs=1, help="default: found by its name or type")
    parser.add_argument("--image_column", metavar="NAME", help="default: found by its name or type")
    parser.add_argument("--image_dir", metavar="DIR", help="the folder of the images that a table names")
    parser.add_argument("--label_separator", metavar="S", help="what separates the tags within one cell")
    parser.add_argument("--dataset_config", metavar="NAME", help="the configuration of a Hub dataset")
    parser.add_argument("--classes", nargs="+", metavar="NAME", help=classes)


def add_group_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--group_column", metavar="NAME", help="the item, patient or video that a row belongs to")


def add_scoring_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prompt_only", action="store_true", help="ignore the class statistics")
    parser.add_argument("--samples", type=int, help="sampled prediction with this many prompts (the paper has 8)")
    parser.add_argument("--view", help="of a product: choose among this view's classes alone")
    parser.add_argument("--json", action="store_true")


def add_hub_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--license", help="for the card, as the Hub names it: mit, apache-2.0, cc-by-4.0, ...")
    parser.add_argument("--push_to_hub", action="store_true", help="upload the result too")
    parser.add_argument("--hub_model_id", help="default: the name of the output folder")
    parser.add_argument("--hub_private_repo", action="store_true", default=None, help="make the repository private")


def add_output_flag(parser: argparse.ArgumentParser, flag: str, metavar: str, help: str) -> None:
    parser.add_argument(flag, metavar=metavar, help=help)
    parser.add_argument("--overwrite", action="store_true", help=f"replace the file of {flag}, whatever it holds")


def read_options(args: argparse.Namespace) -> "ReadOptions":
    from ..data.splits import ReadOptions

    column, *others = args.label_column or [None]
    if others:
        raise ValueError("This command takes one `--label_column`.")
    return ReadOptions(column, **{name: getattr(args, name) for name in READING_FLAGS})


def scoring_of(args: argparse.Namespace) -> "Scoring":
    from ..adapter.model import Scoring

    return Scoring(args.prompt_only, args.samples, args.view)


def warn_of_ignored(args: argparse.Namespace, names: Sequence[str], reason: str) -> None:
    for name in names:
        if getattr(args, name) is not None:
            warn(f"`--{name}` is ignored {reason}.")


def open_adapter(args: argparse.Namespace) -> tuple["AdaptedModel", "ImageEncoder"]:
    from ..adapter.opening import open_model

    return open_model(args.adapter, args.device, args.dtype, args.base_model, args.backend)


def check_destination(args: argparse.Namespace, check_folder: Callable[[str], None] | None = None) -> None:
    """Before any work. By default the folder is to hold an adapter."""
    from ..adapter.storage.files import check_can_push, check_can_save, check_license

    check_license(args.license)
    (check_folder or check_can_save)(args.output_dir)
    if args.push_to_hub:
        check_can_push(hub_id(args), None)
    else:
        warn_of_ignored(args, ["hub_model_id", "hub_private_repo"], "without `--push_to_hub`")


def publish(adapter: "Adapter", args: argparse.Namespace) -> None:
    if args.license:
        adapter = replace(adapter, card_header={**adapter.card_header, "license": args.license})
    adapter.save_pretrained(args.output_dir)
    print(f"The adapter is in {printable(args.output_dir)}", flush=True)
    if copies := _copies_with_other_classes(adapter, Path(args.output_dir).expanduser()):
        warn(f"Earlier copies in that folder still hold classes that are gone: {some(copies)}.")
    if args.push_to_hub:
        print(f"Pushed to {adapter.push_to_hub(hub_id(args), args.hub_private_repo).repo_url}")


def _copies_with_other_classes(adapter: "Adapter", folder: Path) -> list[str]:
    """A checkpoint may be the only copy of a model that the user wants, so it is named and never deleted."""
    copies = []
    for path in sorted([*folder.glob("checkpoint-*"), *folder.glob("part")]):
        with suppress(ValueError, OSError):
            copies += [path.name] if set(adapter.load(path).classes) - set(adapter.classes) else []
    return copies


def print_figures(figures: dict[str, Any], title: str, results: Sequence["Result"] = ()) -> None:
    intervals = {one.metric: span(one.figure[1:]) for one in results}
    rows = [[title, "zero-shot", "tuned", "95% interval" if intervals else ""]]
    for metric, name in METRICS.items():
        if figures.get(metric) is not None:
            name = "top label is right" if metric == "accuracy" and "map" in figures else name
            rows.append(
                [name, percent(figures[f"zero_shot_{metric}"]), percent(figures[metric]), intervals.get(metric, "")]
            )
    if "prompt_only_accuracy" in figures:
        rows.append(["with the prompt alone", "", percent(figures["prompt_only_accuracy"]), ""])
    print_table(rows)


def tag_rows(figures: dict[str, Any]) -> list[list[str]]:
    rows = [[tag, *map(percent, own.values())] for tag, own in figures["per_class"].items()]
    return [["tag", "precision", "recall", "F1", "average precision"], *rows]


def percent(value: float | None) -> str:
    return "-" if value is None else f"{100 * value:.1f}%"


def span(interval: Sequence[float] | None, form: str = ".0f") -> str:
    return " to ".join(format(100 * bound, form) for bound in interval) if interval else "-"


def print_table(rows: Sequence[Sequence[str]]) -> None:
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for first, *rest in rows:
        print("  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]).rstrip())


def hub_id(args: argparse.Namespace) -> str:
    return args.hub_model_id or Path(args.output_dir).resolve().name
