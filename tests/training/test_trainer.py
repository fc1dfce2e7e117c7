import pytest
import torch
from datasets import Dataset
from peft import PeftModel
from tiny import CLASSES, classifier_of, context_of, launch_two, picture, rows, write_folder
from transformers import TrainerCallback

from peft_empl import PromptClassifier
from peft_empl.adapter.adapter import Adapter
from peft_empl.data.labelled import LabelledImages


def context_in(folder):
    return Adapter.load(folder).parts[0].context.tensors[0]


def test_training_lowers_the_loss_and_leaves_the_base_model(base, tmp_path):
    trainer = base.train(tmp_path, max_steps=20, empl_weight=0, num_unseen=0)
    losses = [entry["task"] for entry in trainer.state.log_history if "task" in entry]
    assert losses[-1] < losses[0] - 0.03
    torch.testing.assert_close(trainer.model.unload().state_dict(), base.model().state_dict())


def test_a_step_of_the_trainer_is_a_step_of_a_plain_loop(base, tmp_path):
    settings = {
        "unseen_words": ["lamp", "owl"],
        "num_unseen": 2,
        "chain_noise": 0,
        "chain_images": 12,
        "empl_weight": 0.5,
    }
    optimiser = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "max_steps": 1}
    base.train(tmp_path, **settings, **optimiser)

    model, data = base.adapted(**settings), rows()
    pixels = base.processor.image_processor(list(data["image"]), return_tensors="pt")
    labels = torch.tensor(list(data["label"]))
    model(**base.text(["cat", "golden retriever", "annual crop"]), **pixels, labels=labels).loss.backward()
    (stepped,) = context_of(model) - context_of(model).grad  # of its one part
    torch.testing.assert_close(context_in(tmp_path), stepped, atol=1e-5, rtol=1e-4)


def test_the_same_seed_gives_the_same_adapter(clip, tmp_path):
    first, again, other = (context_of(clip.train(tmp_path, seed=seed).model) for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.allclose(first, other)


def test_a_killed_run_resumes_to_the_same_adapter(clip, tmp_path):
    class Kill(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 5:
                raise KeyboardInterrupt

    options = {"max_steps": 7, "per_device_train_batch_size": 4, "save_strategy": "steps", "save_steps": 4}
    clip.train(tmp_path / "whole", **options)
    killed = clip.trainer(tmp_path / "killed", **options)
    killed.add_callback(Kill)
    with pytest.raises(KeyboardInterrupt):
        killed.train()
    resumed = clip.trainer(tmp_path / "killed", **options)
    resumed.train(resume_from_checkpoint=True)
    torch.testing.assert_close(resumed.saved_adapter().written()[1], Adapter.load(tmp_path / "whole").written()[1])
    assert PromptClassifier.from_pretrained(tmp_path / "killed/checkpoint-4").predict(picture("cat", 99)) == "cat"


@pytest.mark.parametrize("preset", ["deep", "empl"])
def test_two_processes_give_the_single_process_adapter(siglip, cli, tmp_path, preset):
    flags = ["--model", siglip.folder, "--dataset", write_folder(tmp_path / "data"), "--max_steps", 3]
    flags += ["--preset", preset]
    printed = launch_two(
        "examples/train.py", *flags, "--output_dir", tmp_path / "two", PEFT_EMPL_CACHE=str(tmp_path / "cache")
    )
    assert printed.count("The adapter is in") == 1
    assert cli("train", *flags, "--output_dir", tmp_path / "one").code == 0
    two, one = context_in(tmp_path / "two"), context_in(tmp_path / "one")
    if preset == "deep":  # The keys' first gradients are near zero, where Adam magnifies rounding.
        torch.testing.assert_close(two[:, :, 0], one[:, :, 0], atol=1e-2, rtol=0)
        two, one = two[:, :, 1], one[:, :, 1]
    torch.testing.assert_close(two, one, atol=1e-4 if preset == "deep" else 1e-5, rtol=0)


@pytest.mark.parametrize("with_statistics", [False, True])
def test_a_loss_that_is_not_finite_stops_the_run(clip, tmp_path, with_statistics):
    trainer = clip.trainer(tmp_path, class_statistics=with_statistics)
    trainer.model.get_base_model().text_projection.weight.data.fill_(torch.inf)
    with pytest.raises(FloatingPointError, match="not finite" if with_statistics else "nan at step 1"):
        trainer.train()


def test_a_gradient_that_is_not_finite_stops_the_run(clip, tmp_path):
    trainer = clip.trainer(tmp_path, max_steps=1)
    context_of(trainer.model).register_hook(lambda gradient: gradient / 0)
    with pytest.raises(FloatingPointError, match="step 1"):
        trainer.train()


def test_a_class_that_was_left_out_is_never_an_unseen_name(clip, tmp_path):
    data = LabelledImages.of(rows(["cat", "boat", "owl"])).keep(["cat", "boat"])
    adapter = clip.train(tmp_path, data, unseen_words=["owl", "lamp"], num_unseen=1).adapted
    assert [adapter.text.tokenizer.decode(name) for name in adapter.unseen_candidates([])] == ["lamp"]


def test_codes_work_through_the_statistics_with_a_hint(base, tmp_path):
    data = Dataset.from_dict({"image": list(rows()["image"]), "label": list(rows()["label"])})
    with pytest.warns(UserWarning, match="Say in words what each class shows"):
        classifier = classifier_of(base.train(tmp_path, data))
    assert classifier.predict([picture(name, 99) for name in CLASSES]) == ["0", "1", "2"]


@pytest.mark.parametrize("seed", range(3))
def test_lists_of_labels_train_a_multi_label_prompt(clip, tmp_path, seed):
    tags = {"cat": ["red"], "boat": ["red", "green"], "golden_retriever": ["green"], "AnnualCrop": ["blue"]}
    data = [{"image": picture(name, 8 * seed + n), "tags": labels} for name, labels in tags.items() for n in range(8)]
    clip.train(
        tmp_path, data, max_steps=60, learning_rate=0.1, seed=seed, empl_weight=0, num_unseen=0, class_statistics=False
    )
    classifier = PromptClassifier.from_pretrained(tmp_path)
    for name, labels in tags.items():
        answers = classifier.predict([picture(name, n) for n in range(90, 100)])
        assert sum(set(answer) == set(labels) for answer in answers) >= 9
    assert Adapter.load(tmp_path).config.parts[0]["statistics"] is None


def test_training_goes_on_with_a_changed_class_list(clip, parts, tmp_path):
    model = PeftModel.from_pretrained(clip.model(), parts[0], is_trainable=True)
    trainer = clip.train(tmp_path, rows(["owl", "cat"], 6), model=model)
    assert classifier_of(trainer).classes == ["cat", "golden_retriever", "owl"]
    assert trainer.adapted.config.parts[0]["statistics"]["counts"] == [6, 4, 6]


def test_a_frozen_adapter_says_how_to_train_it(clip, parts, tmp_path):
    with pytest.raises(ValueError, match="is_trainable=True"):
        clip.train(tmp_path, model=PeftModel.from_pretrained(clip.model(), parts[0]))


def test_bfloat16_steps_keep_the_context_in_float32(base, tmp_path):
    options = {"optim": "sgd", "max_steps": 1}
    start = context_of(base.adapted())
    exact, fast = (context_of(base.train(tmp_path, fast_steps=flag, **options).model) - start for flag in (False, True))
    assert fast.dtype == torch.float32
    assert not torch.equal(exact, fast)
    assert torch.cosine_similarity(exact.flatten(), fast.flatten(), 0) > 0.99


@pytest.mark.parametrize(
    ("shots", "given", "steps", "rate"),
    [
        (32, {}, 30, 0.05),
        (4, {}, 15, 0.025),
        (4, {"learning_rate": 0.3}, 15, 0.3),
        (4, {"num_train_epochs": 2}, -1, 0.025),
    ],
)
def test_the_schedule_follows_the_shots_unless_given(clip, tmp_path, shots, given, steps, rate):
    args = clip.trainer(tmp_path, rows(count=shots), max_steps=-1, **given).args
    assert (args.max_steps, args.learning_rate) == (steps, rate)
