"""A checkpoint is whole or ignored, and belongs to the data that it was made on. Another program's is never touched."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from transformers import Trainer, TrainerCallback, TrainerState, TrainingArguments

from ..adapter.adapter import Adapter
from ..adapter.storage.files import CONFIG_FILE, WEIGHTS_FILE, reader_of
from ..adapter.storage.notes import ADAPTER_CARD, README, has_notes
from ..backbones.tuned import TOWER_FILES
from ..cache import digest
from ..data.features import FeatureSet
from ..messages import warn
from ..writing import DRAFT, replacing

#: The Trainer writes this last.
LAST_FILE = "trainer_state.json"
DATA_FILE = "data_digest.txt"
RANDOM_STATE = re.compile(r"rng_state(_\d+)?\.pth")
OTHER_FILES = (CONFIG_FILE, WEIGHTS_FILE, *TOWER_FILES, "optimizer.pt", "scheduler.pt", "scaler.pt")


def digest_of(data: FeatureSet) -> str:
    return digest([data.ids, data.labels, json.dumps(list(data.classes))])


def begin(folder: Path, data_digest: str) -> None:
    (folder / LAST_FILE).unlink(missing_ok=True)
    with replacing(folder / DATA_FILE) as file:
        file.write(data_digest.encode())


@contextmanager
def only_our_own(trainer: Trainer) -> Iterator[None]:
    """Around `Trainer.train`, which would overwrite and delete any folder named as a checkpoint."""
    trainer.add_callback(keeper := _Keeper(trainer.args.save_total_limit))
    trainer.args.save_total_limit = None
    try:
        yield
    finally:
        trainer.args.save_total_limit = keeper.limit
        trainer.remove_callback(keeper)


class _Keeper(TrainerCallback):
    def __init__(self, limit: int | None) -> None:
        self.limit = limit

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        every = state.save_steps if args.save_strategy == "steps" else 1
        for step, folder in _numbered(args.output_dir).items() if args.save_strategy != "no" else ():
            is_needed = state.global_step < step <= state.max_steps and (step % every == 0 or step == state.max_steps)
            if is_needed and not (is_ours(folder) or _is_unused(folder)):
                raise FileExistsError(f"{str(folder)!r} is another program's checkpoint; use another output folder.")

    def on_save(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        self._prune(args, state, Path(args.output_dir, f"checkpoint-{state.global_step}"))

    def on_train_end(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        if state.best_model_checkpoint:
            self._prune(args, state)

    def _prune(self, args: TrainingArguments, state: TrainerState, *needed: Path) -> None:
        """Keep the needed, the best and the newest, up to the limit."""
        if self.limit and self.limit > 0 and args.should_save:
            kept = {*needed, *([Path(state.best_model_checkpoint)] if state.best_model_checkpoint else [])}
            others = set(filter(is_ours, _numbered(args.output_dir).values())) - kept
            for folder in sorted(others, key=_age_order, reverse=True)[max(self.limit - len(kept), 0) :]:
                _remove(folder)


def is_ours(folder: Path) -> bool:
    return (folder / DATA_FILE).is_file()


def is_whole(folder: Path) -> bool:
    try:
        return "global_step" in json.loads((folder / LAST_FILE).read_bytes())
    except (OSError, ValueError):
        return False


def to_resume(output_dir: str, asked: str | bool) -> str:
    """The checkpoint that is named, or with True the newest whole one."""
    place = output_dir if asked is True else str(asked)
    folders = sorted(filter(is_ours, Path(place).glob("checkpoint-*"))) if asked is True else [Path(place)]
    if not (whole := list(filter(is_whole, folders))):
        raise ValueError(f"There is no whole checkpoint in {place!r} to resume from.")
    for folder in (folder for folder in folders if folder not in whole):
        warn(f"{str(folder)!r} was not written to its end, and is passed over.")
    return str(max(whole, key=_age_order))


def check_same_run(folder: str, present: Adapter, data_digest: str) -> None:
    saved, recorded = Adapter.load(folder), Path(folder, DATA_FILE)
    same_classes = [part.classes for part in saved.parts] == [part.classes for part in present.parts]
    if not (same_classes and recorded.is_file() and recorded.read_text() == data_digest):
        raise ValueError(f"Cannot resume from {folder!r}: it was made on other images or classes.")
    layouts = [[part.context and part.context.layout for part in one.parts] for one in (saved, present)]
    if layouts[0] != layouts[1]:
        raise ValueError(f"Cannot resume from {folder!r}: its context has another shape.")


def _numbered(output_dir: str) -> dict[int, Path]:
    found = (re.fullmatch(r"checkpoint-([1-9]\d*)", path.name) for path in Path(output_dir).glob("checkpoint-*"))
    return {int(name[1]): Path(output_dir, name[0]) for name in found if name}


def _age_order(folder: Path) -> tuple[int, int, str]:
    """The oldest first, after those that were cut short."""
    return (folder / LAST_FILE).stat().st_mtime_ns if is_whole(folder) else 0, len(folder.name), folder.name


def _is_unused(folder: Path) -> bool:
    """Of several processes, another may write its random state before the first has marked the folder as ours."""
    return folder.is_dir() and all(
        RANDOM_STATE.fullmatch(path.name) or DRAFT.fullmatch(path.name) for path in folder.iterdir()
    )


def _remove(folder: Path) -> None:
    """Only the files that we wrote. What the user has put there stays."""
    card = [] if has_notes(reader_of(folder), ADAPTER_CARD) else [README]
    random_states = [path.name for path in folder.iterdir() if RANDOM_STATE.fullmatch(path.name)]
    with suppress(OSError):
        for name in (LAST_FILE, *card, *OTHER_FILES, *random_states, DATA_FILE):
            (folder / name).unlink(missing_ok=True)
        for emptied in (*folder.glob("tower"), folder):
            emptied.rmdir()
