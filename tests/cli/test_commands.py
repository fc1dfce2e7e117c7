import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as tf
from tiny import CLASSES, TOWER, picture, write_folder

from peft_empl.adapter.adapter import Adapter


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    write_folder(root / "train")
    write_folder(root / "test", count=2, start=10)
    return root


@pytest.fixture
def train(cli, clip, tmp_path):
    return lambda *flags: cli(
        "train", "--model", clip.folder, "--max_steps", 2, "--output_dir", tmp_path / "out", *flags
    )


@pytest.fixture
def no_steps(train):
    """For tests of what is read and reported, which no step changes."""
    return lambda *flags: train("--max_steps", 0, *flags)


def counts(folder):
    return [part["statistics"]["counts"] for part in Adapter.load(folder).config.parts]


def test_help_loads_no_heavy_library():
    command = [
        sys.executable,
        "-X",
        "importtime",
        shutil.which("peft-empl", path=Path(sys.executable).parent),
        "--help",
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "compose" in done.stdout
    assert "torch" not in done.stderr


def test_train_then_evaluate(train, cli, data, tmp_path):
    outcome = train("--dataset", data, "--shots", 3, "--plot", tmp_path / "curves.png")
    assert outcome.out.split("\n")[0].split() == ["test,", "6", "images", "zero-shot", "tuned", "95%", "interval"]
    assert outcome.out.endswith(f"The adapter is in {tmp_path / 'out'}\n")
    assert "Training" in outcome.err
    assert counts(tmp_path / "out") == [[3, 3, 3]]

    (figures,) = cli(
        "evaluate", tmp_path / "out", "--dataset", data, "--json", "--plot", tmp_path / "confusion.png"
    ).json
    assert figures["per_class"] == dict.fromkeys(CLASSES, 1.0)
    assert figures["zero_shot_accuracy"] < figures["accuracy"] == 1
    (figures,) = cli(
        "evaluate", tmp_path / "out", "--dataset", data, "--json", "--prompt_only", "--classes", *CLASSES[:2]
    ).json
    assert (figures["images"], list(figures["per_class"])) == (4, CLASSES[:2])
    assert all((tmp_path / name).read_bytes().startswith(b"\x89PNG") for name in ("curves.png", "confusion.png"))


def test_training_accuracy_is_never_shown_as_a_test(train, no_steps, cli, data, tmp_path):
    assert train("--dataset", data / "train").out.startswith("estimate, 12 images left out in turn")
    assert "model-index" not in (tmp_path / "out/README.md").read_text()
    assert (
        "12 of the 12 images are training images" in cli("evaluate", tmp_path / "out", "--dataset", data / "train").err
    )
    assert train("--dataset", data / "train", "--no_class_statistics").out.startswith("training images (not a test)")
    assert "## Results" not in (tmp_path / "out/README.md").read_text()
    assert no_steps("--dataset", data / "train", "--holdout", 0.25).out.startswith("holdout, 3 images")
    assert counts(tmp_path / "out") == [[3, 3, 3]]


def test_from_continues_an_adapter(train, parts, data, tmp_path):
    assert train("--dataset", data, "--from", parts[1], "--learning_rate", 1e-9).code == 0
    before, after = Adapter.load(parts[1]), Adapter.load(tmp_path / "out")
    torch.testing.assert_close(after.written()[1]["empl_context"], before.written()[1]["empl_context"])
    assert after.classes == ["AnnualCrop", "boat", "cat", "golden_retriever"]


def test_a_killed_command_resumes(train, data, tmp_path):
    flags = ["--dataset", data, "--max_steps", 5, "--save_steps", 3]
    train(*flags)
    whole = Adapter.load(tmp_path / "out").written()[1]
    shutil.rmtree(tmp_path / "out/checkpoint-5")
    assert " 3/5 " in train(*flags, "--resume").err.split("Training:")[1]
    torch.testing.assert_close(Adapter.load(tmp_path / "out").written()[1], whole)


@pytest.mark.parametrize("preset", ["coop", "proda", "empl-paper", "algebra-paper"])
def test_each_preset_trains(train, data, tmp_path, preset):
    assert train("--dataset", data, "--preset", preset).code == 0
    assert ("| optim | sgd |" in (tmp_path / "out/README.md").read_text()) == (preset == "algebra-paper")


def test_a_word_list_as_an_editor_saves_it(train, data, tmp_path):
    (tmp_path / "words.txt").write_bytes("\ufeffowl\r\n\r\n sea lion \r\n".encode())
    assert train("--dataset", data, "--unseen_words", tmp_path / "words.txt", "--num_unseen", 2).code == 0
    assert Adapter.load(tmp_path / "out").config.unseen_words == ["owl", "sea lion"]


def test_predict_keeps_the_order_and_goes_past_a_bad_file(cli, parts, data, tmp_path):
    (tmp_path / "bad.jpg").write_text("no image")
    picture("cat", 99).save(tmp_path / "z.png")
    outcome = cli("predict", parts[0], tmp_path / "z.png", tmp_path / "bad.jpg", data / "test/golden_retriever")
    assert outcome.code == 1
    assert "bad.jpg" in outcome.err
    lines = [line.split("\t") for line in outcome.out.splitlines()]
    assert [(Path(file).name, answer.split()[0]) for file, answer in lines] == [
        ("z.png", "cat"),
        ("10.png", "golden_retriever"),
        ("11.png", "golden_retriever"),
    ]
    assert cli("predict", parts[0], data / "test/AnnualCrop/10.png", "--allow_none", "--json").json[0]["label"] is None


def test_multi_label_from_a_table(train, cli, data, tmp_path):
    lines = [f'{{"path": "{path}", "tags": ["{path.parent.name}", "thing"]}}' for path in data.glob("train/*/*.png")]
    (tmp_path / "tags.jsonl").write_text("\n".join(lines))
    assert "mAP" in train("--dataset", tmp_path / "tags.jsonl").out
    (line,) = cli("predict", tmp_path / "out", data / "test/cat/10.png", "--json").json
    assert set(line["labels"]) == {name for name, score in line["scores"].items() if score >= 0.5}
    (figures,) = cli("evaluate", tmp_path / "out", "--dataset", tmp_path / "tags.jsonl", "--json").json
    assert {"map", "f1_at_3", "consistency_rate", "zero_shot_map"} <= figures.keys()


def test_add_counts_an_image_once_and_takes_no_step(train, cli, data, tmp_path):
    train("--dataset", data, "--classes", "cat", "golden_retriever")
    more = write_folder(tmp_path / "more", ["cat", "owl"], 6)
    outcome = cli("add", tmp_path / "out", "--dataset", more, "--output_dir", tmp_path / "added")
    assert outcome.out.startswith("Added 8 images; 4 were already counted.")
    assert counts(tmp_path / "added") == [[6, 4, 6]]
    assert torch.equal(*(Adapter.load(tmp_path / name).written()[1]["empl_deep_context"] for name in ("out", "added")))
    picture("owl", 99).save(tmp_path / "a.png")
    assert cli("predict", tmp_path / "added", tmp_path / "a.png", "--json").json[0]["label"] == "owl"


def test_inspect_shows_the_parts_and_the_nearest_words(cli, clip, parts, tmp_path):
    cli("compose", *parts[:2], "--weights", 3, 1, "--output_dir", tmp_path / "both")
    shown = cli("inspect", tmp_path / "both").out
    assert "cat, golden_retriever, AnnualCrop, boat" in shown
    assert ["a", "0.750", "label", "2", "8"] in [line.split() for line in shown.splitlines()]
    clip.adapted(init_text="ox").save_pretrained(tmp_path / "new")
    assert [line.split()[1] for line in cli("inspect", tmp_path / "new").out.splitlines()[-2:]] == ["o", "x</w>"]


def test_the_cache_can_be_seen_and_cleared(train, cli, data, empty_cache, monkeypatch):
    train("--dataset", data)
    monkeypatch.delattr("peft_empl.data.features.ImageEncoder.encode_pixels")
    train("--dataset", data, "--learning_rate", 0.01)
    (empty_cache / "mine.txt").write_text("not the cache's")
    # 18 images, 3 names under 3 prompts, and the tower's response
    assert cli("cache").out.startswith(f"{empty_cache}: 28 entries")
    assert ": 0 entries" in cli("cache", "--clear").out
    assert (empty_cache / "mine.txt").exists()


@pytest.fixture(scope="module")
def strangers(other_clip, tmp_path_factory):
    """A model of another kind, and an adapter of another model."""
    root = tmp_path_factory.mktemp("strangers")
    tf.BertConfig(**TOWER).save_pretrained(root / "BERT")
    other_clip.adapted().save_pretrained(root / "OTHER")
    return root


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--dataset", "/no/such/folder"], "/no/such/folder"),
        (["--model", "/no/such/model"], "/no/such/model"),
        (["--model", "BERT"], "'bert'"),
        (["--label_column", "species"], "no column 'species'"),
        (["--classes", "cat", "dragon"], "'dragon' is not in the data"),
        (["--classes", "cat", "--no_class_statistics"], "needs class statistics"),
        (["--shots", 0], "`shots`"),
        (["--holdout", 2], "`holdout`"),
        (["--max_steps", -2], "`max_steps`"),
        (["--learning_rate", "nan"], "`learning_rate`"),
        (["--empl_weight", -1], "`empl_weight`"),
        (["--preset", "best"], "no preset 'best'"),
        (["--from", "OTHER"], "another base model"),
        (["--compose_with", "OTHER"], "does not fit"),
        (["--unseen_words", "/no/words.txt"], "/no/words.txt"),
        (["--plot", "/no/such/folder/a.png"], "/no/such/folder"),
        (["--resume"], "checkpoint"),
    ],
)
def test_bad_input_gets_one_line_before_any_work(train, data, parts, strangers, tmp_path, empty_cache, flags, message):
    shutil.copytree(parts[0], tmp_path / "out")
    outcome = train("--dataset", data, *(strangers / flag if flag in ("BERT", "OTHER") else flag for flag in flags))
    assert outcome.code != 0
    assert (outcome.out, outcome.err.count("\n")) == ("", 1)
    assert message in outcome.err
    assert not (empty_cache / "images").exists()
    torch.testing.assert_close(Adapter.load(tmp_path / "out").written()[1], Adapter.load(parts[0]).written()[1])


def test_an_unknown_device_gets_one_line(cli, parts, data):
    outcome = cli("predict", parts[0], data / "test", "--device", "gpu")
    assert (outcome.code, outcome.err.count("\n")) == (1, 1)
    assert "'gpu'" in outcome.err


def test_a_run_says_what_it_read(no_steps, data):
    assert no_steps("--dataset", data).err.startswith(
        "Read train: 12 images of 3 classes; test: 6 images of 3 classes."
    )


def test_the_adapters_other_classes_compete_in_evaluate(no_steps, cli, data, tmp_path):
    no_steps("--dataset", data)
    test = write_folder(tmp_path / "test", ["cat", "AnnualCrop"], 2, start=20)
    (test / "AnnualCrop").rename(test / "golden_retriever")

    def figures(*flags):
        return cli("evaluate", tmp_path / "out", "--dataset", test, "--json", *flags).json[0]

    assert figures()["per_class"] == {"AnnualCrop": None, "cat": 1, "golden_retriever": 0}
    assert list(figures("--classes", "cat", "golden_retriever")["per_class"]) == ["cat", "golden_retriever"]
    assert figures("--classes", *CLASSES)["accuracy"] == 0.5


def test_an_image_in_both_splits_is_left_out_of_the_test(no_steps, tmp_path):
    write_folder(tmp_path / "data/train"), write_folder(tmp_path / "data/test", start=3)
    outcome = no_steps("--dataset", tmp_path / "data")
    assert "3 of the 12 images are training images" in outcome.err
    assert outcome.out.startswith("test, 9 images")


def test_an_image_under_two_labels_is_named(no_steps, tmp_path):
    data = write_folder(tmp_path / "data")
    shutil.copy(data / "cat/0.png", data / "golden_retriever/copy.png")
    assert f"'{data}/cat/0.png' and '{data}/golden_retriever/copy.png'" in no_steps("--dataset", data).err


def test_work_goes_on_without_a_cache(train, cli, data, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("PEFT_EMPL_CACHE", str(tmp_path / "file/cache"))
    monkeypatch.setattr("evaluate.config.HF_METRICS_CACHE", tmp_path / "file/metrics")
    outcome = train("--dataset", data)
    assert (outcome.code, outcome.err.count("warning:")) == (0, 1)
    assert cli("evaluate", tmp_path / "out", "--dataset", data, "--json").json[0]["accuracy"] == 1


def test_a_flag_that_is_ignored_is_named(cli, parts, tmp_path):
    outcome = cli("compose", *parts, "--image_dir", "cat", "--hub_private_repo", "--output_dir", tmp_path)
    assert [line.split("`")[1] for line in outcome.err.splitlines()] == ["--hub_private_repo", "--image_dir"]


def test_compose_does_not_keep_classes_that_were_to_be_left_out(cli, parts, tmp_path):
    outcome = cli("compose", *parts, "--classes", "cat", "--output_dir", tmp_path / "out")
    assert (outcome.code, "edit --drop" in outcome.err, (tmp_path / "out").exists()) == (1, True, False)


def test_a_test_split_of_training_images_alone_is_refused(cli, parts, tmp_path):
    write_folder(tmp_path / "test", CLASSES[:2]), write_folder(tmp_path / "train", CLASSES[:2], 1, start=9)
    outcome = cli("evaluate", parts[0], "--dataset", tmp_path)
    assert (outcome.code, outcome.out, "so it is no test" in outcome.err) == (1, "", True)
