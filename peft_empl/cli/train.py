"""Train an adapter on labelled images. With no dataset, a demo on handwritten digits."""

import argparse
from pathlib import Path
from typing import Any

from .common import (
    DTYPES,
    add_data_flags,
    add_hub_flags,
    check_destination,
    picture_path,
    print_figures,
    publish,
    read_options,
)


def _words(path: str) -> list[str]:
    try:
        lines = Path(path).expanduser().read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {path!r} as UTF-8 text: {error}") from error
    if not (words := [line.strip() for line in lines if line.strip()]):
        raise argparse.ArgumentTypeError(f"{path!r} holds no words")
    return words


SETTINGS: dict[str, Any] = {
    **dict.fromkeys(["view", "init_text", "prefix_text", "class_position", "learner"], str),
    **dict.fromkeys(["num_virtual_tokens", "num_prompts", "prompts_per_step", "classes_per_step"], int),
    **dict.fromkeys(["vocab_energy", "context_dropout", "empl_weight", "energy_temperature"], float),
    **dict.fromkeys(["num_unseen", "chain_steps", "chain_images", "prediction_samples", "regularizer_samples"], int),
    **dict.fromkeys(["chain_step_size", "chain_noise", "regularizer_weight"], float),
    **dict.fromkeys(["chain_moves", "regularizer", "pair_template"], str),
    **dict.fromkeys(["unseen_words", "regularizer_words"], _words),
}
ARGUMENTS = ("seed", "max_steps", "learning_rate", "save_steps", "label_column", "image_column", "class_statistics")


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help="a CLIP or SigLIP id or folder (default: google/siglip-base-patch16-224)")
    add_data_flags(parser, required=False)
    parser.add_argument("--shots", type=int, help="images a class (default: all)")
    parser.add_argument("--holdout", type=float, help="the fraction of rows to set aside and test on")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--from", dest="start_from", metavar="ADAPTER", help="continue from this adapter")
    parser.add_argument("--preset", help="a published recipe: coop, proda, empl-paper or algebra-paper")
    parser.add_argument("--max_steps", type=int)
    parser.add_argument("--learning_rate", type=float)
    parser.add_argument("--dtype", choices=DTYPES, help="of the base model (default: float32)")
    parser.add_argument(
        "--no_class_statistics", dest="class_statistics", action="store_false", help="keep a bare prompt"
    )
    parser.add_argument("--compose_with", nargs="+", metavar="ADAPTER", help="save the composite with these adapters")
    parser.add_argument("--output_dir", default="empl-adapter")
    parser.add_argument("--save_steps", type=int, metavar="N", help="write a checkpoint every N steps")
    parser.add_argument("--resume", action="store_true", help="go on from the last checkpoint in the output folder")
    parser.add_argument("--plot", type=picture_path, metavar="PNG", help="draw the loss and energy curves")
    add_hub_flags(parser)

    group = parser.add_argument_group("settings of EMPLConfig; a FILE has a word or phrase on each line")
    for name, kind in SETTINGS.items():
        group.add_argument(f"--{name}", type=kind, metavar={int: "N", float: "X", str: "TEXT"}.get(kind, "FILE"))
    group.add_argument("--second_order", action=argparse.BooleanOptionalAction)


def run(args: argparse.Namespace) -> None:
    from ..composition.composing import compose, source_of
    from ..data.sources import read_training_data
    from ..evaluation.plots import curves_plot
    from ..training import EMPLTrainingArguments
    from ..training.job import build_trainer, measure

    def given(*names: str) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(args, name)) is not None}

    check_destination(args)
    options = given(*ARGUMENTS) | ({"save_strategy": "steps", "save_total_limit": 2} if args.save_steps else {})
    arguments = EMPLTrainingArguments.from_preset(args.preset or "coop", args.output_dir, **options)
    data = read_training_data(args.dataset, read_options(args), args.classes, args.shots, args.holdout, args.seed)
    others = [source_of(adapter) for adapter in args.compose_with or []]
    settings = given(*SETTINGS, "second_order")
    trainer = build_trainer(data, arguments, settings, args.preset, args.model, args.start_from, args.dtype)

    def composite() -> Any:
        return compose([source_of(trainer.saved_adapter(), Path(args.output_dir).resolve().name), *others])

    if others:
        composite()  # parts that do not fit should say so before the training, not after
    part_dir = str(Path(args.output_dir, "part")) if others else args.output_dir
    trainer.train(resume_from_checkpoint=args.resume)
    trainer.save_model(part_dir)  # an unreadable test image must not cost the adapter
    figures = measure(trainer, data)
    if not trainer.is_world_process_zero():
        return

    rows = f"{data.test_split}, {figures['images']} images" if data.test else "training images (not a test)"
    print_figures(figures, rows)
    if others:
        trainer.save_model(part_dir)
        print(f"These figures are of the part alone, which is in {part_dir}")
    publish(composite() if others else trainer.saved_adapter(), args)
    if args.plot:
        curves_plot(trainer.state.log_history).savefig(args.plot)
