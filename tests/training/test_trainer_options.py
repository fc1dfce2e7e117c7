"""What a user of the stock `Trainer` expects works, or is named in a warning."""

import shutil

import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset
from huggingface_hub import ModelCard
from peft import LoraConfig, inject_adapter_in_model
from tiny import CLASSES, classifier_of, context_of, picture, rows
from transformers import HfArgumentParser

from peft_empl import EMPLTrainer, EMPLTrainingArguments
from peft_empl.adapter.adapter import Adapter

CHECKPOINTS = {"save_strategy": "steps", "save_steps": 1}


def trainer_with(clip, folder, extras, **options):
    arguments = EMPLTrainingArguments(str(folder), **{"max_steps": 3, "disable_tqdm": True, **options})
    return EMPLTrainer(clip.adapted(), arguments, train_dataset=rows(), processing_class=clip.processor, **extras)


def test_predict_eval_loss_and_compute_metrics(clip, tmp_path):
    def compute_metrics(prediction):
        return {"right": (prediction.predictions.argmax(1) == prediction.label_ids).sum()}

    trainer, test = trainer_with(clip, tmp_path, {"compute_metrics": compute_metrics}), rows(start=10)
    trainer.train()
    logits, labels, metrics = trainer.predict(test)
    expected = classifier_of(trainer).predict_proba(list(test["image"]))
    torch.testing.assert_close(torch.tensor(logits).softmax(1), expected)
    assert (labels.tolist(), metrics["test_right"]) == (list(test["label"]), 12)
    assert trainer.evaluate(test)["eval_loss"] == pytest.approx(
        F.nll_loss(expected.log(), torch.tensor(labels)).item(), abs=1e-5
    )
    assert trainer.evaluate({"more": test})["eval_more_right"] == 12
    unlabelled = trainer.predict(test.remove_columns("label"))
    assert (unlabelled.predictions.tolist(), unlabelled.label_ids) == (logits.tolist(), None)


def test_the_best_model_is_saved_with_its_own_figures(clip, tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True, **CHECKPOINTS}
    # The step with the highest loss counts as the best, so that it is not the last.
    options |= {"metric_for_best_model": "loss", "greater_is_better": True, "max_steps": 12, "learning_rate": 0.2}
    trainer = trainer_with(clip, tmp_path, {"eval_dataset": rows(start=10)}, class_statistics=False, **options)
    trainer.train()
    trainer.save_model()
    history = [entry for entry in trainer.state.log_history if "eval_loss" in entry]
    best = max(history, key=lambda entry: entry["eval_loss"])
    assert best["eval_accuracy"] != history[-1]["eval_accuracy"]
    saved, card = Adapter.load(tmp_path), ModelCard.load(tmp_path / "README.md")
    torch.testing.assert_close(saved.written()[1], Adapter.load(tmp_path / f"checkpoint-{best['step']}").written()[1])
    assert card.data.eval_results[0].metric_value == pytest.approx(best["eval_accuracy"], abs=1e-4)
    assert saved.config.history["steps"] == best["step"]


def test_a_plateau_schedule_lowers_the_rate(clip, tmp_path):
    plateau = {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.99}}
    trainer = trainer_with(
        clip, tmp_path, {"eval_dataset": rows(start=10)}, eval_strategy="steps", learning_rate=0.01, **plateau
    )
    trainer.train()
    assert trainer.optimizer.param_groups[0]["lr"] <= 0.001


def test_what_has_no_effect_is_named(clip, tmp_path):
    with pytest.warns(UserWarning, match="`data_collator` is ignored"):
        trainer_with(clip, tmp_path, {"data_collator": max})


def test_a_lora_that_would_be_lost_stops_the_run(clip, tmp_path):
    model = clip.adapted()
    inject_adapter_in_model(LoraConfig(target_modules=["q_proj"]), model.get_base_model().vision_model.encoder, "lora")
    with pytest.raises(ValueError, match="would lose them"):
        clip.trainer(tmp_path, model=model)
    model.vision_model.requires_grad_(False)
    with pytest.warns(UserWarning, match="not saved with this one"):
        clip.trainer(tmp_path, model=model)


def test_create_model_card_writes_our_card(clip, tmp_path):
    clip.train(tmp_path).create_model_card(license="mit", tags="birds")
    card = ModelCard.load(tmp_path / "README.md")
    assert (card.data.license, card.data.tags[-1]) == ("mit", "birds")
    assert "golden_retriever" in card.text


def test_the_argument_parser_takes_the_arguments(tmp_path):
    words = ["--output_dir", str(tmp_path), "--max_steps", "0", "--no_class_statistics", "--learning_rate", "0.3"]
    (parsed,) = HfArgumentParser(EMPLTrainingArguments).parse_args_into_dataclasses(words)
    assert parsed == EMPLTrainingArguments(str(tmp_path), max_steps=0, class_statistics=False, learning_rate=0.3)
    assert parsed.report_to == []


def test_a_loss_scaler_may_skip_an_overflow(clip, tmp_path):
    trainer = clip.trainer(tmp_path, max_steps=2)
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu")  # as `accelerate launch --mixed_precision fp16` sets it
    overflows = iter([torch.inf, 1.0])
    context_of(trainer.model).register_hook(lambda gradient: gradient * next(overflows))
    trainer.train()
    assert trainer.state.global_step == 2
    assert context_of(trainer.model).isfinite().all()


def test_rows_may_hold_features_in_place_of_images(clip, tmp_path):
    data = rows()
    pixels = clip.processor.image_processor(list(data["image"]), return_tensors="pt")
    features = clip.model().get_image_features(**pixels).pooler_output.tolist()
    of_features = Dataset.from_dict({"image_embeds": features}).add_column("label", [CLASSES[n] for n in data["label"]])
    trainer = clip.train(tmp_path, of_features, empl_weight=0, num_unseen=0)
    torch.testing.assert_close(
        context_of(trainer.model),
        context_of(clip.train(tmp_path, empl_weight=0, num_unseen=0).model),
        atol=1e-4,
        rtol=0,
    )
    assert classifier_of(trainer).predict([picture(name, 99) for name in CLASSES]) == CLASSES


@pytest.mark.parametrize("damage", ["optimizer.pt", "trainer_state.json"])
def test_a_checkpoint_that_was_cut_short_is_passed_over(clip, tmp_path, damage):
    whole = context_of(clip.train(tmp_path, **CHECKPOINTS).model)
    shutil.rmtree(tmp_path / "checkpoint-3")
    (tmp_path / "checkpoint-2/trainer_state.json").unlink()
    (tmp_path / "checkpoint-2" / damage).write_bytes(b'{"glo')
    resumed = clip.trainer(tmp_path, **CHECKPOINTS)
    with pytest.warns(UserWarning, match="checkpoint-2"):
        resumed.train(resume_from_checkpoint=True)
    torch.testing.assert_close(context_of(resumed.model), whole)


@pytest.mark.parametrize("with_statistics", [True, False])
@pytest.mark.parametrize(
    "other", [rows(start=1), rows(CLASSES[::-1]), rows(CLASSES[:2])], ids=["images", "order", "classes"]
)
def test_resuming_on_other_data_is_refused(clip, tmp_path, other, with_statistics):
    clip.train(tmp_path, max_steps=1, class_statistics=with_statistics, **CHECKPOINTS)
    with pytest.raises(ValueError, match="other images or classes"):
        clip.trainer(tmp_path, other, class_statistics=with_statistics).train(resume_from_checkpoint=True)
