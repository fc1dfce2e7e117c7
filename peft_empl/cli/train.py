"""Train an adapter on labelled images. With no dataset, a demo on handwritten digits."""

import argparse
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args, get_origin

from ..messages import printable
from ..settings import Settings
from . import common

if TYPE_CHECKING:
    from ..adapter.adapter import Adapter

METAVARS: dict[object, str] = {int: "N", float: "X", str: "TEXT"}


def _words(path: str) -> list[str]:
    try:
        lines = Path(path).expanduser().read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {path!r} as UTF-8 text: {error}") from error
    if not (words := [line.strip() for line in lines if line.strip()]):
        raise argparse.ArgumentTypeError(f"{path!r} holds no words")
    return words


def _parsing(annotation: object) -> dict[str, Any]:
    """How argparse reads a setting of this type."""
    if get_origin(annotation) is Literal:
        return {"metavar": "|".join(get_args(annotation))}
    if get_origin(annotation) is list:
        return {"type": _words, "metavar": "FILE"}
    if inner := get_args(annotation):  # of a union with None, or of a type with bounds
        return _parsing(inner[0])
    if annotation is bool:
        return {"action": argparse.BooleanOptionalAction}
    return {"type": annotation, "metavar": METAVARS[annotation]}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help="a CLIP or SigLIP id or folder (default: google/siglip-base-patch16-224)")
    common.add_data_flags(parser, required=False, learns=True)
    common.add_group_flag(parser)
    parser.add_argument("--unlabelled", metavar="DIR", help="images without labels, to learn from too")
    parser.add_argument("--shots", type=int, help="images a class (default: all)")
    parser.add_argument("--holdout", type=float, help="the fraction of rows to set aside and test on")
    parser.add_argument("--seed", type=int, default=0, help="of the draws of images and of the steps (default: 0)")
    parser.add_argument("--from", dest="start_from", metavar="ADAPTER", help="continue from this adapter")
    parser.add_argument(
        "--preset", help="deep (the default); empl, on input tokens; or coop, proda, empl-paper or algebra-paper"
    )
    parser.add_argument("--max_steps", type=int, help="0 takes no gradient step (default: by the images a class)")
    parser.add_argument("--learning_rate", type=float, help="default: by the kind of context and the images")
    parser.add_argument("--tune_images", action="store_true", help="first tune the image tower's last blocks")
    common.add_device_flags(parser)
    statistics = partial(parser.add_argument, dest="class_statistics", action="store_const")
    statistics("--no_class_statistics", const=False, help="keep a bare prompt")
    statistics("--class_statistics", const=True, help="with --from: give statistics to an adapter trained without")
    parser.add_argument("--compose_with", nargs="+", metavar="ADAPTER", help="save the composite with these adapters")
    parser.add_argument("--output_dir", default="empl-adapter", help="the adapter's folder (default: %(default)s)")
    parser.add_argument("--save_steps", type=int, metavar="N", help="write a checkpoint every N steps")
    parser.add_argument("--resume", action="store_true", help="go on from the last checkpoint in the output folder")
    common.add_output_flag(parser, "--plot", "PNG", "draw the loss and energy curves")
    common.add_hub_flags(parser)

    group = parser.add_argument_group("settings of EMPLConfig; a FILE has a word or phrase on each line")
    for setting in fields(Settings):
        group.add_argument(f"--{setting.name}", help=setting.metadata["help"], **_parsing(setting.type))


def run(args: argparse.Namespace) -> None:
    from ..adapter.storage.files import check_can_save
    from ..evaluation.plots import PlotOutput, curves_plot
    from ..training.composing import compose, source_of
    from ..training.job import Job, Options

    common.check_destination(args)
    if args.plot and args.max_steps == 0:
        raise ValueError("`--plot` draws the steps, and `--max_steps 0` takes none.")
    if args.tune_images and args.compose_with:
        raise ValueError("`--tune_images` makes an image tower that the adapters of `--compose_with` do not have.")
    plot = PlotOutput(args.plot, args.overwrite) if args.plot else None
    others = [source_of(adapter) for adapter in args.compose_with or []]
    job = Job(
        args.dataset,
        args.output_dir,
        Options.of({name: value for name, value in vars(args).items() if value is not None}),
    )

    def composite() -> "Adapter":
        return compose([source_of(job.adapter(), Path(args.output_dir).resolve().name), *others])

    if others:
        composite()  # parts that do not fit should say so before the training, not after
    part_dir = str(Path(args.output_dir, "part")) if others else args.output_dir
    check_can_save(part_dir)
    job.train()
    job.save(part_dir)  # an unreadable test image must not cost the adapter
    outcomes = job.measure()
    if not job.is_first_process:
        return

    for outcome in outcomes:
        common.print_figures(outcome.figures, outcome.title, outcome.results)
    if any(outcome.is_estimate for outcome in outcomes):
        print("Each image was scored without its group or near copies, by the labelled images and the untuned text.")
    if others:
        job.save(part_dir)
        print(f"These figures are of the part alone, which is in {printable(part_dir)}")
    common.publish(composite() if others else job.adapter(), args)
    if plot:
        plot.save(curves_plot([entry for one in job.trainers.values() for entry in one.state.log_history]))
