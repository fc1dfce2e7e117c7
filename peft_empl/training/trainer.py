import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import EvalPrediction, PrinterCallback, ProgressCallback, Trainer, set_seed
from transformers.trainer_utils import PredictionOutput, TrainOutput, denumpify_detensorize

from ..adapter.card import Card, Result
from ..adapter.files import check_can_push, check_can_save
from ..adapter.learning import Intake
from ..adapter.naming import class_names
from ..backbones.engines import bfloat16_pays
from ..backbones.loading import load_processor
from ..cache import digest
from ..classifier import PromptClassifier
from ..data.features import FeatureSet
from ..data.labelled import LabelledImages
from ..data.splits import ReadOptions
from ..data.unlabelled import images_of, lacks_labels
from ..evaluation.report import Scores, score, unseen_rows, with_rivals
from ..losses.learners import ranking_loss
from ..tuner.live import active_adapter, snapshot
from ..tuner.saved import SavedAdapter
from . import checkpoints
from .arguments import EMPLTrainingArguments
from .habits import card_metadata, warn_of_ignored
from .intake import check_names, fit_label_threshold, take_in
from .steps import FeatureBatches, Progress, texts_shared_out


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
        check_can_save(args.output_dir)
        self.adapter = active_adapter(model)
        if processing_class is None:
            config = self.adapter.config
            if not (name := config.base_model_name_or_path):
                raise ValueError("Pass the model's processor as `processing_class`.")
            processing_class = load_processor(name, config.revision)
        if not (hasattr(processing_class, "tokenizer") and hasattr(processing_class, "image_processor")):
            raise TypeError("`processing_class` must be the model's whole processor, as from `AutoProcessor`.")
        self.adapter.use_tokenizer(processing_class.tokenizer)
        self.classifier = PromptClassifier(model, processing_class)
        warn_of_ignored(self.adapter, args, trainer_options)
        #: The training images as the last `train` saw them, and what became of them in the statistics.
        self.train_features: FeatureSet | None = None
        self.intake: Intake | None = None
        self._results: dict[str, list[Result]] = {}
        self.card_metadata: dict[str, Any] = {}
        self._terms: dict[str, Tensor] = {}
        self._loaded_best = False
        self._columns = ReadOptions(args.label_column, args.image_column)

        if train_dataset is not None:
            train_dataset = self._read(train_dataset)
            counts = train_dataset.counts.float()
            args = args.for_shots(counts[counts > 0].mean().item())
        if isinstance(eval_dataset, dict):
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

    def train(self, resume_from_checkpoint: str | bool | None = None, **kwargs: Any) -> Any:
        args, adapter = self.args, self.adapter
        checkpoint = checkpoints.to_resume(args.output_dir, resume_from_checkpoint) if resume_from_checkpoint else None
        data = self._take_in(checkpoint)
        names = [name.token_ids for name in class_names(adapter, data.classes)]
        input_ids = adapter.backbone.frame(names, adapter.state.base.special_tokens)[0]
        pooled, size = data.features[:, : adapter.backbone.feature_size], args.per_device_train_batch_size
        self._batches = FeatureBatches(
            input_ids, pooled, data.labels, size, lambda: args.seed + int(self.state.epoch or 0)
        )

        set_seed(args.seed)
        with checkpoints.only_our_own(self):
            output = super().train(checkpoint, **kwargs) if args.max_steps else TrainOutput(0, 0.0, {})
        self.model.eval()
        if data.multi_label:
            fit_label_threshold(self.classifier, data)
        adapter.store(replace(adapter.state, history=self._history()))
        return output

    def check_data(self) -> Any:
        """All that can be refused before an image is encoded. Returns the training rows."""
        if self.train_dataset is None:
            raise ValueError("Training needs a `train_dataset`.")
        if self.args.max_steps and not self.adapter.state.contexts.requires_grad:
            raise ValueError("The adapter is frozen; load it with `is_trainable=True`.")
        rows = self.train_dataset.without_empty_classes()
        check_names(self.adapter, list(rows.classes), rows.multi_label, self._keeps_statistics(rows))
        return rows

    def _take_in(self, checkpoint: str | None) -> FeatureSet:
        rows, before = self.check_data(), self.adapter.state
        data, left_out = self.encode(rows), getattr(rows, "left_out", [])
        self.intake = take_in(self.adapter, data, left_out, self._keeps_statistics(rows))
        if checkpoint:
            try:
                checkpoints.check_same_run(checkpoint, self.adapter.state, checkpoints.digest_of(data))
            except ValueError:
                self.adapter.store(before)
                raise
        self.train_features, self._results, self._loaded_best = data, {}, False
        return data

    def _keeps_statistics(self, rows: Any) -> bool:
        return self.args.class_statistics and not rows.multi_label

    def _read(self, rows: Any) -> LabelledImages | FeatureSet:
        return rows if isinstance(rows, FeatureSet) else LabelledImages.of(rows, self._columns)

    def encode(self, rows: LabelledImages | FeatureSet) -> FeatureSet:
        if isinstance(rows, FeatureSet):
            return rows
        encoder, state = self.classifier.encoder, self.accelerator
        if state.num_processes > 1 and not rows.holds_features:  # each process fills the cache with its share
            encoder.encode_cached(rows.images[state.process_index :: state.num_processes], self._shows_progress)
            state.wait_for_everyone()
        return rows.encode(encoder, self._shows_progress)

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
            outputs = model(**inputs, loss_only=True, view=self.adapter.settings.view)
        self._check_finite("loss", outputs["loss"])
        self._terms = {name: term for name, term in outputs.items() if name != "loss"}
        return (outputs["loss"], outputs) if return_outputs else outputs["loss"]

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        loss = super().training_step(*args, **kwargs)
        if self.accelerator.scaler is None:  # a loss scaler expects overflows, and skips those steps
            self._check_finite("gradient", self.adapter.state.contexts.grad.abs().max())  # type: ignore[union-attr]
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

    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> Any:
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

    def test(self, rows: LabelledImages | FeatureSet, dataset: str, split: str) -> tuple[Scores, bool]:
        """The scores, and whether they are of unseen images. Only such go on the card."""
        data = with_rivals(self.classifier, self.encode(rows))
        trained = [self.adapter.state.image_ids, *([self.train_features.ids] if self.train_features else [])]
        fair = bool((unseen := unseen_rows(data, torch.cat(trained))).any())
        scores = score(self.classifier, data.select(unseen) if fair else data)
        if fair:
            others = [result for result in self.results if result.split not in (split, None)]
            self.results = others + scores.results(dataset, split)
        return scores, fair

    def predict(self, test_dataset: Any, ignore_keys: Any = None, metric_key_prefix: str = "test") -> Any:
        """Logits for every row, with or without labels."""
        if not isinstance(test_dataset, FeatureSet | LabelledImages) and lacks_labels(test_dataset, self._columns):
            encoded = self.classifier.encoder.encode_cached(
                images_of(test_dataset, self._columns), self._shows_progress
            )
            return PredictionOutput(self.classifier.logits(encoded.features).numpy(), None, {})
        scores = score(self.classifier, with_rivals(self.classifier, self.encode(self._read(test_dataset))))
        metrics = self._metrics(scores, metric_key_prefix)
        self.control = self.callback_handler.on_predict(self.args, self.state, self.control, metrics)
        return PredictionOutput(scores.logits.numpy(), scores.data.labels.numpy(), metrics)

    def _metrics(self, scores: Scores, prefix: str) -> dict[str, Any]:
        logits, labels = scores.logits, scores.data.labels
        metrics = {name: value for name, value in scores.figures().items() if isinstance(value, float)}
        metrics["loss"] = (ranking_loss if scores.data.multi_label else F.cross_entropy)(logits, labels).item()  # type: ignore[operator]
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
        return self._results.get(digest([self.adapter.state.contexts]), [])

    @results.setter
    def results(self, results: list[Result]) -> None:
        self._results[digest([self.adapter.state.contexts])] = results

    def saved_adapter(self) -> SavedAdapter:
        """A copy of the adapter, with the recipe and results for its card."""
        state = replace(snapshot(self.adapter), history=self._history())
        return SavedAdapter.of(state, Card(self.results, self.card_metadata))

    def _history(self) -> dict[str, Any]:
        args, state = self.args, self.state
        if self.train_features is None:
            return dict(self.adapter.state.history)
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
        }

    def create_model_card(self, **options: Any) -> None:
        """Save the adapter with its card, which from now on has the given `license`, `language`, `tags` and so on."""
        self.card_metadata |= card_metadata(options)
        self._save()

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        # The Trainer's own would add a pickle of the arguments.
        if self.args.should_save:
            self.saved_adapter().save_pretrained(output_dir or self.args.output_dir)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self.args.should_save and self.train_features:
            folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
            checkpoints.begin(folder, checkpoints.digest_of(self.train_features))
        super()._save_checkpoint(model, trial)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """Only the context: the statistics are those of the same images."""
        self.adapter.state.contexts.data.copy_(SavedAdapter.load(resume_from_checkpoint).state.contexts)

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
    ) -> Any:
        """Save the adapter in `output_dir`, then upload it as `hub_model_id`."""
        if not blocking:
            warnings.warn("`blocking=False` is ignored: an adapter is uploaded at once.", stacklevel=2)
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
