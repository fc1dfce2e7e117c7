import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.metrics import precision_recall_curve
from torch import Tensor
from transformers import AutoProcessor, PrinterCallback, ProgressCallback, Trainer, set_seed

from ..adapter.prompts import active_adapter
from ..adapter.records import are_codes
from ..adapter.statistics import add_classes, add_images, check_fresh, drop_statistics
from ..adapter.unseen import record_sampling_names
from ..data.features import Encoded
from ..data.labelled import LabelledImages
from ..data.names import class_records
from ..data.splits import ReadOptions
from ..evaluation.report import report
from ..hub.card import METRIC_TITLES, Result
from ..hub.files import check_can_push, check_writable
from ..hub.saved import SavedAdapter
from ..inference import PromptClassifier
from .arguments import EMPLTrainingArguments
from .steps import FeatureBatches, Progress, bfloat16_pays, texts_shared_out

THRESHOLD_IMAGES = 4096


class EMPLTrainer(Trainer):
    """Trains a model's active prompt adapter. Each image is encoded once, and the steps run on its feature.

    model = get_peft_model(clip, EMPLConfig())
    trainer = EMPLTrainer(model, EMPLTrainingArguments("out"), train_dataset=rows, processing_class=processor)
    trainer.train()
    trainer.save_model()
    """

    def __init__(
        self,
        model: Any,
        args: EMPLTrainingArguments | None = None,
        *,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        **trainer_options: Any,
    ) -> None:
        args = args or EMPLTrainingArguments("empl-adapter")
        if not isinstance(args, EMPLTrainingArguments):
            raise TypeError("`args` must be `EMPLTrainingArguments`.")
        check_writable(args.output_dir)
        self.adapter = active_adapter(model)
        if processing_class is None:
            name = self.adapter.config.base_model_name_or_path
            if not name:
                raise ValueError("Pass the model's processor as `processing_class`.")
            processing_class = AutoProcessor.from_pretrained(name, trust_remote_code=False)
        if not (hasattr(processing_class, "tokenizer") and hasattr(processing_class, "image_processor")):
            raise TypeError("`processing_class` must be the model's whole processor, as from `AutoProcessor`.")
        self.adapter.tokenizer = processing_class.tokenizer
        self.classifier = PromptClassifier(model, processing_class)
        #: What the model card reports. `evaluate` fills it.
        self.results: list[Result] = []
        self._terms: dict[str, Tensor] = {}
        self._trained_ids = torch.empty(0, dtype=torch.int64)

        train_dataset, eval_dataset = (
            None if rows is None else LabelledImages.of(rows, ReadOptions(args.label_column, args.image_column))
            for rows in (train_dataset, eval_dataset)
        )
        if train_dataset is not None:
            counts = train_dataset.counts.float()
            args = args.for_shots(counts[counts > 0].mean().item())
        args._n_gpu = min(args.n_gpu, 1)  # DataParallel would split the class names as if they were a batch
        # The Trainer is not given the processor: it would write the tokenizer's special ids into the model's config.
        super().__init__(model, args, train_dataset=train_dataset, eval_dataset=eval_dataset, **trainer_options)
        self.model_accepts_loss_kwargs = False
        self.remove_callback(PrinterCallback)
        self.remove_callback(ProgressCallback)
        self.add_callback(Progress)

    def train(self, resume_from_checkpoint: str | bool | None = None, **kwargs: Any) -> Any:
        if resume_from_checkpoint is True and not any(Path(self.args.output_dir).glob("checkpoint-*")):
            raise ValueError(f"There is no checkpoint in {self.args.output_dir!r} to resume from.")
        if self.train_dataset is None:
            raise ValueError("Training needs a `train_dataset`.")
        if not self.adapter.tensors["empl_context"].requires_grad:
            raise ValueError("The adapter is frozen; load it with `is_trainable=True`.")
        data = self.train_dataset.without_empty_classes()
        if len(data.classes) < 2:
            raise ValueError(f"Training needs two classes or more; the data has only {data.classes[0]!r}.")
        input_ids, encoded = self._take_in(data)
        size, seed = self.args.per_device_train_batch_size, self.args.seed
        self._batches = FeatureBatches(
            input_ids, encoded.features, data.labels, size, lambda: seed + int(self.state.epoch or 0)
        )
        self.results = []
        set_seed(self.args.seed)
        output = super().train(resume_from_checkpoint, **kwargs)
        self.model.eval()
        if data.multi_label:
            self._fit_label_threshold(data, encoded.features)
        return output

    def _take_in(self, data: LabelledImages) -> tuple[Tensor, Encoded]:
        """Check the names, encode the images, and record both in the adapter."""
        adapter, config = self.adapter, self.adapter.config
        classes = class_records(adapter.tokenizer, data.classes, adapter.room)
        names = [tuple(record["token_ids"]) for record in classes]
        if are_codes(classes):
            warnings.warn(
                f"Labels such as {data.classes[0]!r} mean nothing to the model. Name the classes in words (rename the "
                "folders, or add a column of names) to gain from what it knows.",
                stacklevel=2,
            )
        config.multi_label = data.multi_label
        config.excluded_words = list(dict.fromkeys(config.excluded_words + data.left_out))
        record_sampling_names(adapter, names)
        with_statistics = self.args.class_statistics and not data.multi_label
        if with_statistics:
            check_fresh(adapter)
        else:
            drop_statistics(adapter)
        add_classes(adapter, config.view, classes)

        encoded = self.encode(data)
        self._trained_ids = encoded.ids
        if with_statistics:
            add_images(adapter, config.view, classes, encoded.features, data.labels, encoded.ids)
        return adapter.backbone.frame(names, config.record["special_tokens"])[0], encoded

    def encode(self, data: LabelledImages) -> Encoded:
        encoder, state = self.classifier.encoder, self.accelerator
        if state.num_processes > 1:  # each process fills the cache with its share
            encoder.encode_cached(data.images[state.process_index :: state.num_processes], self._shows_progress)
            state.wait_for_everyone()
        return encoder.encode_cached(data.images, self._shows_progress)

    def _fit_label_threshold(self, data: LabelledImages, features: Tensor) -> None:
        """The logit above which a label counts as present: the one with the best F1 on the training images."""
        rows = slice(None, None, -(-len(data) // THRESHOLD_IMAGES))
        logits = self.classifier.logits(features[rows], data.classes)
        precision, recall, thresholds = precision_recall_curve(data.labels[rows].flatten(), logits.flatten())
        best = np.argmax((precision * recall / np.maximum(precision + recall, 1e-12))[:-1])
        self.adapter.config.label_threshold = float(thresholds[max(best - 1, 0) : best + 1].mean())

    @property
    def _shows_progress(self) -> bool:
        return self.is_world_process_zero() and not self.args.disable_tqdm

    def get_train_dataloader(self) -> Any:
        return self._batches.loader()

    def compute_loss(self, model: Any, inputs: dict[str, Tensor], return_outputs: bool = False, **_: Any) -> Any:
        backbone = self.adapter.backbone
        fast = bfloat16_pays(backbone) if self.args.fast_steps is None else self.args.fast_steps
        precision = torch.autocast(backbone.device.type, torch.bfloat16, enabled=fast)
        with precision, texts_shared_out(self.adapter, self.accelerator):
            outputs = model(**inputs, loss_only=True)
        self._check_finite("loss", outputs["loss"])
        self._terms = {name: term for name, term in outputs.items() if name != "loss"}
        return (outputs["loss"], outputs) if return_outputs else outputs["loss"]

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        loss = super().training_step(*args, **kwargs)
        if not self.args.fp16:  # its loss scaler expects overflows, and skips those steps
            self._check_finite("gradient", self.adapter.tensors["empl_context"].grad.abs().max())  # type: ignore[union-attr]
        return loss

    def _check_finite(self, name: str, value: Tensor) -> None:
        if not value.isfinite():
            raise FloatingPointError(
                f"The {name} is {value.item()} at step {self.state.global_step + 1}. "
                "Lower the learning rate, `empl_weight` or `chain_step_size`, or load the model in float32."
            )

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            logs |= {name: term.item() for name, term in self._terms.items()}
        super().log(logs, *args, **kwargs)

    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> Any:
        """The adapter's metrics and the base model's, choosing among the evaluation set's own classes."""
        rows = self.eval_dataset if eval_dataset is None else eval_dataset
        if rows is None:
            raise ValueError("Evaluation needs an `eval_dataset`.")
        data = LabelledImages.of(rows, ReadOptions(self.args.label_column, self.args.image_column))
        encoded = self.encode(data)
        figures = report(self.classifier, data, encoded)
        if not torch.isin(encoded.ids, self._trained_ids).any():  # the card shows no training accuracy
            self.results = results_of(figures, "evaluation set", str(data.rows.split or "evaluation"))
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in figures.items() if isinstance(value, float)}
        self.log(dict(metrics))
        self.control: Any = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def saved_adapter(self) -> SavedAdapter:
        """A copy of the adapter, with the recipe and results for its card."""
        saved, args = SavedAdapter.of_model(self.model), self.args
        saved.results = self.results
        if self.state.global_step:
            saved.recipe = {
                "training_images": len(self.train_dataset),
                "steps": self.state.global_step,
                "optim": args.optim.value,
                "learning_rate": args.learning_rate,
                "lr_scheduler_type": args.lr_scheduler_type.value,
                "seed": args.seed,
            }
        return saved

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        # The Trainer's own would add a pickle of the arguments.
        if self.args.should_save:
            self.saved_adapter().save_pretrained(output_dir or self.args.output_dir)

    def init_hf_repo(self, token: str | None = None) -> None:
        """Runs on construction if `push_to_hub` is set, so that a missing token is reported before training."""
        self.hub_model_id = self.args.hub_model_id or Path(self.args.output_dir).absolute().name
        self.push_in_progress = None
        check_can_push(self.hub_model_id, token or self.args.hub_token)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        """Checkpoints hold pickled optimiser state, so they stay local."""

    def push_to_hub(
        self, commit_message: str | None = None, token: str | None = None, revision: str | None = None, **_: Any
    ) -> Any:
        """Save the adapter in `output_dir`, then upload it as `hub_model_id`."""
        self.save_model(_internal_call=True)
        if not self.is_world_process_zero():
            return None
        args = self.args
        self.init_hf_repo(token)
        return self.saved_adapter().push_to_hub(
            self.hub_model_id,
            args.hub_private_repo,
            token or args.hub_token,
            commit_message,
            revision or args.hub_revision,
        )


def results_of(figures: dict[str, Any], dataset: str, split: str) -> list[Result]:
    """The headline figures of a report."""
    metrics = [metric for metric in METRIC_TITLES if metric in figures]
    return [Result(dataset, split, metric, figures[metric], figures[f"zero_shot_{metric}"]) for metric in metrics]
