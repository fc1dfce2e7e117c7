import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import CommitInfo
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import EvalPrediction, PrinterCallback, ProcessorMixin, ProgressCallback, Trainer, set_seed
from transformers.trainer_utils import PredictionOutput, TrainOutput, denumpify_detensorize

from ..adapter.adapter import Adapter
from ..adapter.changing.counting import Outcome
from ..adapter.changing.intake import checked_names, choose_cropping, labels_in, match_descriptions, take_in
from ..adapter.changing.learning import fit_label_threshold
from ..adapter.opening import draw_sampling_names
from ..adapter.storage.card import Result
from ..adapter.storage.files import check_can_push, check_can_save, check_license
from ..backbones import Backbone
from ..backbones.engines import bfloat16_pays
from ..backbones.loading import load_processor
from ..data.descriptions import Descriptions, read_descriptions
from ..data.features import FeatureSet, ImageEncoder
from ..data.labelled import LabelledImages
from ..data.splits import ReadOptions, Rows
from ..data.unlabelled import images_of, lacks_labels
from ..evaluation.report import Scores, among_all_classes, copied_rows, score, unseen_rows, with_copies_grouped
from ..heads.tasks import task_of
from ..messages import some, warn
from ..prompts.kinds import has_input_tokens
from ..prompts.names import ClassName, are_numbers, check_distinct
from ..tuner.live import EMPLLayer, active_model
from . import checkpoints
from .arguments import EMPLTrainingArguments
from .continuing import WITHOUT_STATISTICS
from .steps import FeatureBatches, Progress, encode_shared_out, own_state, texts_shared_out
from .trial import fit_tuned_share

AnyRows = Rows | LabelledImages | FeatureSet

OWN_BATCHES = "the steps run on cached image features"
#: What users of the stock `Trainer` may ask for that has no meaning here, and why.
IGNORED = {
    "data_collator": OWN_BATCHES,
    "dataloader_drop_last": OWN_BATCHES,
    "batch_eval_metrics": "`compute_metrics` gets all the rows at once",
    "include_for_metrics": "`compute_metrics` gets the logits and the labels",
}
#: The arguments of `create_model_card` that go into the card's header, and their keys there.
CARD_KEYS = {"language": "language", "license": "license", "tags": "tags", "dataset_tags": "datasets"}


class EMPLTrainer(Trainer):
    """Trains a model's active prompt adapter. Each image is encoded once, and the steps run on its feature.

        model = get_peft_model(clip, EMPLConfig())
        trainer = EMPLTrainer(model, EMPLTrainingArguments("out"), train_dataset=rows, processing_class=processor)
        trainer.train()
        trainer.save_model()

    Args:
        model: A CLIP or SigLIP model with both towers, from `get_peft_model`.
        args: The optimiser's settings and the output folder.
        train_dataset: Rows with a column of images, or of `image_embeds`, and one of labels or tags.
        eval_dataset: The same for `evaluate`, or a dictionary of them.
        processing_class: The model's processor. None: the one stored with the base model.
        descriptions: From labels to the text or texts that the model reads for each; or a file of those.
        trainer_options: Those of `transformers.Trainer`. `compute_loss_func(output, labels, num_items_in_batch)` gets
            the model's output, whose `loss`, `loss_terms` and `logits_per_image` carry their gradients.
    """

    @own_state()
    def __init__(
        self,
        model: nn.Module,
        args: EMPLTrainingArguments | None = None,
        *,
        train_dataset: AnyRows | None = None,
        eval_dataset: AnyRows | Mapping[str, AnyRows] | None = None,
        processing_class: ProcessorMixin | None = None,
        descriptions: Descriptions | None = None,
        **trainer_options: Any,
    ) -> None:
        args = args or EMPLTrainingArguments("empl-adapter")
        if not isinstance(args, EMPLTrainingArguments):
            raise TypeError("`args` must be `EMPLTrainingArguments`.")
        check_can_save(args.output_dir)
        self.adapted = adapted = active_model(model)
        if not adapted.backbone.is_dual:
            raise ValueError("Training on images needs a model with both towers, not a text model alone.")
        if processing_class is None:
            if not (name := adapted.config.base_model_name_or_path):
                raise ValueError("Pass the model's processor as `processing_class`.")
            processing_class = load_processor(name, adapted.config.revision)
        if not (hasattr(processing_class, "tokenizer") and hasattr(processing_class, "image_processor")):
            raise TypeError("`processing_class` must be the model's whole processor, as from `AutoProcessor`.")
        adapted.text.use_tokenizer(processing_class.tokenizer)
        _check_other_adapters(adapted.backbone)
        for name, reason in IGNORED.items():
            if trainer_options.get(name) or getattr(args, name, None):
                warnings.warn(f"`{name}` is ignored: {reason}.", stacklevel=3)
        image_processor = adapted.image_processor(processing_class.image_processor)
        self.encoder = ImageEncoder(adapted.backbone, image_processor, adapted.layers)
        #: The training images as the last `train` saw them, and what became of them in the statistics.
        self.train_features: FeatureSet | None = None
        self.counted: Outcome | None = None
        self._view = adapted.adapter.settings.view
        self._results: dict[str, list[Result]] = {}
        self._terms: dict[str, Tensor] = {}
        self._loaded_best = False
        self._columns = ReadOptions(args.label_column, args.image_column, as_tags=adapted.adapter.multi_label)

        if train_dataset is not None:
            train_dataset = self._read(train_dataset)
            self._columns = replace(self._columns, as_tags=train_dataset.multi_label)
            counts = train_dataset.counts.float()
            shots = counts[counts > 0].mean().nan_to_num(1).item()
            args = args.for_shots(shots, is_deep=not has_input_tokens(adapted.contexts()))
        labels = labels_in(adapted.adapter, self._view, train_dataset)
        self._descriptions = match_descriptions(read_descriptions(descriptions or {}), labels)
        if isinstance(eval_dataset, Mapping):
            eval_dataset = {name: self._read(rows) for name, rows in eval_dataset.items()}
        elif eval_dataset is not None:
            eval_dataset = self._read(eval_dataset)
        args._n_gpu = min(args.n_gpu, 1)  # DataParallel would split the class names as if they were a batch
        # The Trainer is not given the processor: it would write the tokenizer's special ids into the model's config.
        super().__init__(model, args, train_dataset=train_dataset, eval_dataset=eval_dataset, **trainer_options)
        self.model_accepts_loss_kwargs = False
        self.remove_callback(PrinterCallback)
        self.remove_callback(ProgressCallback)
        self.add_callback(Progress)

    # Training

    @own_state()
    def train(self, resume_from_checkpoint: str | bool | None = None, **kwargs: Any) -> TrainOutput:
        args, model = self.args, self.adapted
        checkpoint = checkpoints.to_resume(args.output_dir, resume_from_checkpoint) if resume_from_checkpoint else None
        data = self._count_images(checkpoint)
        self._names = model.described(model.class_names(data.classes), self._view)[0]
        pooled, size = data.features[:, : model.backbone.feature_size], args.per_device_train_batch_size
        self._batches = FeatureBatches(pooled, data.labels, size, lambda: args.seed + int(self.state.epoch or 0))

        if self.takes_steps and args.class_statistics:
            set_seed(args.seed)
            fit_tuned_share(model, self._view, self._names, data, args)
        set_seed(args.seed)
        with checkpoints.only_our_own(self):
            output = super().train(checkpoint, **kwargs) if self.takes_steps else TrainOutput(0, 0.0, {})
        self.model.eval()
        model.warn_if_unmoved()
        fit_label_threshold(model, data)
        model.store(replace(model.adapter.with_parts(model.adapter.parts), history=self._history()))
        return output

    @property
    def has_one_class(self) -> bool:
        return 0 < self.train_dataset.counts.count_nonzero().item() < task_of(self.train_dataset.labels).fewest_classes

    @property
    def takes_steps(self) -> bool:
        """One class has no rival, so its loss has nothing to teach a prompt."""
        return bool(self.args.max_steps) and not self.has_one_class

    def check_data(self) -> tuple[LabelledImages | FeatureSet, list[ClassName]]:
        """All that can be refused before an image is encoded. Returns the training rows and their classes."""
        if self.train_dataset is None:
            raise ValueError("Training needs a `train_dataset`.")
        if self.takes_steps and not any(context.requires_grad for context in self.adapted.parameters.values()):
            raise ValueError("The adapter is frozen; load it with `is_trainable=True`.")
        rows = self.train_dataset.without_empty_classes()
        if not rows.classes:
            raise ValueError("Training needs images of one class or more; the data has none.")
        if self.has_one_class and not self.args.class_statistics:
            raise ValueError(f"One class, {some(rows.classes)}, is a filter, and that needs class statistics.")
        names = checked_names(self.adapted, self._view, rows, self._descriptions)
        described = self.adapted.described(names, self._view)[0]
        if self.args.class_statistics:
            self.adapted.check_fresh()
        else:
            check_distinct(described, [False] * len(names))
        if are_numbers(described) or all(name.is_bare_code for name in described):
            warn(
                f"Labels such as {rows.classes[0]!r} may mean nothing to the model. Say in words what each class "
                "shows, with `--descriptions`, to gain from what it knows."
            )
        if rows.multi_label and self.args.label_smoothing_factor:
            warn("`label_smoothing_factor` is ignored: tags train by a ranking loss.")
        return rows, names

    def _count_images(self, checkpoint: str | None) -> FeatureSet:
        model, view, before = self.adapted, self._view, self.adapted.snapshot()
        rows, names = self.check_data()
        choose_cropping(model, self.encoder, rows)
        data, model.left_out = self.encode(rows), list(getattr(rows, "left_out", []))
        if self.takes_steps:
            texts = [text for name in model.described(names, view)[0] for text in name.texts]
            model.context(view).prepare(model.text, texts)
        try:
            data, self.counted = take_in(model, view, rows, data, self._descriptions, self.args.class_statistics)
            draw_sampling_names(model)
            if checkpoint:
                checkpoints.check_same_run(checkpoint, model.adapter, checkpoints.digest_of(data))
        except ValueError:
            model.store(before)
            raise
        self.train_features, self._results, self._loaded_best = data, {}, False
        return data

    def _read(self, rows: AnyRows) -> LabelledImages | FeatureSet:
        return rows if isinstance(rows, FeatureSet) else LabelledImages.of(rows, self._columns)

    def encode(self, rows: LabelledImages | FeatureSet) -> FeatureSet:
        return rows if isinstance(rows, FeatureSet) else encode_shared_out(rows, self.encoder, self._shows_progress)

    @property
    def _shows_progress(self) -> bool:
        return self.is_world_process_zero() and not self.args.disable_tqdm

    def get_train_dataloader(self) -> DataLoader:
        return self._batches.loader()

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Tensor], return_outputs: bool = False, **_: object
    ) -> Any:
        backbone, hook = self.adapted.backbone, self.compute_loss_func
        fast = bfloat16_pays(backbone) if self.args.fast_steps is None else self.args.fast_steps
        precision = torch.autocast(backbone.device.type, torch.bfloat16, enabled=fast)
        options = {"class_names": self._names, "view": self._view, "label_smoothing": self.args.label_smoothing_factor}
        with precision, texts_shared_out(self.adapted.text, self.accelerator):
            # The statistics already hold these images, so a loss on their scores would leave nothing to learn.
            output = model(**inputs, **options, prompt_only=True, loss_only=hook is None)
        loss = output.loss
        if hook is not None:
            # The Trainer divides no hook's loss under accumulation. With this count, a mean and a sum are both right.
            loss = hook(output, inputs["labels"], num_items_in_batch=len(inputs["labels"]))
            loss = loss / self.current_gradient_accumulation_steps
        self._check_finite("loss", loss)
        self._terms = {name: term.detach() for name, term in output.loss_terms.items()}
        return (loss, output) if return_outputs else loss

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        loss = super().training_step(*args, **kwargs)
        # A loss scaler expects overflows, and skips those steps.
        for context in self.adapted.parameters.values() if self.accelerator.scaler is None else ():
            if context.grad is not None:
                self._check_finite("gradient", context.grad.abs().max())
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

    # Evaluation

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: object = None, metric_key_prefix: str = "eval"
    ) -> dict[str, Any]:
        """The adapter's metrics and the base model's. Training images among the rows are left out."""
        rows = self.eval_dataset if eval_dataset is None else eval_dataset
        if rows is None:
            raise ValueError("Evaluation needs an `eval_dataset`.")
        if isinstance(rows, str):
            rows = self.eval_dataset[rows]
        if isinstance(rows, dict):
            every = (self.evaluate(one, metric_key_prefix=f"{metric_key_prefix}_{name}") for name, one in rows.items())
            return {key: value for metrics in every for key, value in metrics.items()}
        rows = self._read(rows)
        split = str(rows.rows.split or "evaluation") if isinstance(rows, LabelledImages) else "evaluation"
        metrics = self._metrics(self.test(rows, "evaluation set", split)[0], metric_key_prefix)
        self.log(dict(metrics))
        self.control: Any = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def test(
        self, rows: LabelledImages | FeatureSet, dataset: str, split: str, or_near_copies: bool = False
    ) -> tuple[Scores, bool]:
        """The scores, and whether they are of unseen images. Only such go on the card."""
        data, view = self._among_all(rows)
        seen = torch.isin(data.ids, self.adapted.adapter.image_ids)
        if self.train_features:
            seen |= copied_rows(self.adapted, data, self.train_features, or_near_copies)
        fair = bool((unseen := unseen_rows(seen)).any())
        scores = score(
            self.adapted, with_copies_grouped(self.adapted, data.select(unseen)) if fair else data, view=view
        )
        if fair:
            others = [result for result in self.results if result.split not in (split, None)]
            self.results = others + scores.results(dataset, split)
        return scores, fair

    def _among_all(self, rows: LabelledImages | FeatureSet) -> tuple[FeatureSet, str | None]:
        """Of a product, rows are taken to be of the view that was trained, if it has their classes."""
        data, classes = self.encode(rows), self.adapted.adapter.views[self._view]
        view = None if None in classes.find(self.adapted.class_names(data.classes)) else self._view
        return among_all_classes(self.adapted, data, view), view

    def predict(
        self, test_dataset: AnyRows, ignore_keys: object = None, metric_key_prefix: str = "test"
    ) -> PredictionOutput:
        """Logits for every row, with or without labels."""
        if not isinstance(test_dataset, FeatureSet | LabelledImages) and lacks_labels(test_dataset, self._columns):
            encoded = self.encoder.encode_cached(images_of(test_dataset, self._columns), self._shows_progress)
            return PredictionOutput(self.adapted.logits(encoded.features).numpy(), None, {})
        data, view = self._among_all(self._read(test_dataset))
        scores = score(self.adapted, data, view=view)
        metrics = self._metrics(scores, metric_key_prefix)
        self.control = self.callback_handler.on_predict(self.args, self.state, self.control, metrics)
        return PredictionOutput(scores.logits.numpy(), scores.data.labels.numpy(), metrics)

    def _metrics(self, scores: Scores, prefix: str) -> dict[str, Any]:
        logits, labels = scores.logits, scores.data.labels
        metrics = {name: value for name, value in scores.figures().items() if isinstance(value, float)}
        metrics["loss"] = scores.loss()
        if self.compute_metrics is not None:
            logits = (
                logits
                if self.preprocess_logits_for_metrics is None
                else self.preprocess_logits_for_metrics(logits, labels)
            )
            metrics |= denumpify_detensorize(self.compute_metrics(EvalPrediction(logits.numpy(), labels.numpy())))
        return {name if name.startswith(f"{prefix}_") else f"{prefix}_{name}": value for name, value in metrics.items()}

    # Saving

    @property
    def results(self) -> list[Result]:
        """What the card reports. Each was measured with the context that the adapter has now."""
        return self._results.get(self.adapted.context(self._view).key, [])

    @results.setter
    def results(self, results: list[Result]) -> None:
        self._results[self.adapted.context(self._view).key] = results

    def saved_adapter(self) -> Adapter:
        """A copy of the adapter, with the history and results for its card."""
        return replace(self.adapted.snapshot(), history=self._history(), results=self.results)

    def _history(self) -> dict[str, Any]:
        args, state = self.args, self.state
        if self.train_features is None:
            return dict(self.adapted.adapter.history)
        steps = state.best_global_step if self._loaded_best else state.global_step
        optimiser = {
            "optim": args.optim.value,
            "learning_rate": args.learning_rate,
            "lr_scheduler_type": args.lr_scheduler_type.value,
        }
        return {
            "training_images": len(self.train_features),
            "steps": steps,
            **(optimiser if steps else {}),
            "seed": args.seed,
            **({} if args.class_statistics else WITHOUT_STATISTICS),
        }

    def create_model_card(self, **options: Any) -> None:
        """Save the adapter with its card, which from now on has the given `license`, `language`, `tags` and so on."""
        check_license(options.get("license"))
        header = dict(self.adapted.adapter.card_header)
        for name, value in options.items():
            if value is not None and name in CARD_KEYS:
                header[CARD_KEYS[name]] = [value] if name == "tags" and isinstance(value, str) else value
            elif value is not None:
                warn(f"`{name}` is ignored: the card takes that from the adapter and its tests.")
        self.adapted.store(replace(self.adapted.adapter, card_header=header))
        self._save()

    def _save(self, output_dir: str | None = None, state_dict: object = None) -> None:
        # The Trainer's own would add a pickle of the arguments.
        if self.args.should_save:
            self.saved_adapter().save_pretrained(output_dir or self.args.output_dir)

    def _save_checkpoint(self, model: nn.Module, trial: object) -> None:
        if self.args.should_save and self.train_features:
            folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
            checkpoints.begin(folder, checkpoints.digest_of(self.train_features))
        super()._save_checkpoint(model, trial)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        """Only the context: the statistics are those of the same images."""
        saved = Adapter.load(resume_from_checkpoint).written()[1]
        for name, context in self.adapted.parameters.items():
            context.data.copy_(saved[name])

    def _load_best_model(self) -> None:
        self._load_from_checkpoint(self.state.best_model_checkpoint)
        self._loaded_best = True

    def init_hf_repo(self, token: str | None = None) -> None:
        """Runs on construction if `push_to_hub` is set, so that a missing token is reported before training."""
        self.hub_model_id = self.args.hub_model_id or Path(self.args.output_dir).absolute().name
        self.push_in_progress = None
        check_can_push(self.hub_model_id, token or self.args.hub_token)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        """Checkpoints hold pickled optimiser state, so they stay local."""

    def push_to_hub(
        self,
        commit_message: str | None = None,
        token: str | None = None,
        revision: str | None = None,
        blocking: bool = True,
        **card_options: Any,
    ) -> CommitInfo | None:
        """Save the adapter in `output_dir`, then upload it as `hub_model_id`."""
        if not blocking:
            warn("`blocking=False` is ignored: an adapter is uploaded at once.")
        self.create_model_card(**card_options)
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


def _check_other_adapters(backbone: Backbone) -> None:
    others = [one for one in backbone.model.modules() if isinstance(one, BaseTunerLayer) and type(one) is not EMPLLayer]
    if any(weight.requires_grad for module in (*others, *backbone.vision_modules()) for weight in module.parameters()):
        raise ValueError(
            "The model has trainable weights beside the prompt, such as a LoRA's, and `EMPLTrainer` would lose them: "
            f"{OWN_BATCHES}, and only the prompt is saved. To tune the image tower, use "
            "`fit(tune_images=True)` or `train --tune_images`; else freeze them, or use the stock `Trainer`."
        )
    if others:
        warnings.warn("The model has another adapter, such as a LoRA, which is not saved with this one.", stacklevel=4)
