import ast
import re
from dataclasses import replace
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from tiny import picture, rows

from peft_empl import PromptClassifier, compose, fit
from peft_empl.adapter.adapter import Adapter
from peft_empl.adapter.storage.card import Figure, Result, public_name


def snippet(card):
    return re.search(r"```python\n(.*?)\n```", card, re.DOTALL)[1]


def test_the_hub_understands_the_card(clip, tmp_path):
    trainer = clip.train(tmp_path)
    accuracy = trainer.evaluate(rows(start=10))["eval_accuracy"]
    saved = trainer.saved_adapter()
    saved.config.base_model_name_or_path = "someone/clip"
    saved.save_pretrained(tmp_path)
    card = ModelCard.load(tmp_path / "README.md")
    assert (card.data.library_name, card.data.base_model) == ("peft-empl", "someone/clip")
    assert "local folder" not in card.text
    assert card.data.pipeline_tag == "zero-shot-image-classification"
    assert [(result.metric_type, result.metric_value) for result in card.data.eval_results] == [("accuracy", accuracy)]
    for expected in ("cat, golden_retriever, AnnualCrop", "| learning_rate |", "statistics of 12 images"):
        assert expected in card.text


def test_training_accuracy_stays_off_the_card(clip, tmp_path):
    trainer = clip.train(tmp_path, class_statistics=False)
    trainer.evaluate(rows())
    trainer.save_model()
    card = ModelCard.load(tmp_path / "README.md")
    assert card.data.eval_results is None
    assert "What it reveals" not in card.text


def test_the_snippet_of_a_pushed_card_runs(hub, parts, tmp_path, monkeypatch, capsys):
    compose(parts).push_to_hub("me/all")
    monkeypatch.chdir(tmp_path)
    picture("boat", 99).save("image.jpg")
    card = hub.files("me/all")["README.md"].decode()
    assert 'pass `base_model="' in card
    exec(snippet(card), {})
    assert capsys.readouterr().out.startswith("boat\n")


@pytest.mark.parametrize("text", ['a"); print("b', "yes: [no] | #1\n---", "<b>*x*</b> {{ 7 * 7 }} ```"])
def test_users_text_stays_text(parts, tmp_path, text):
    saved, folder = Adapter.load(parts[0]), tmp_path / text.replace("/", "")
    (part,), results = saved.parts, [Result(text, "test", "accuracy", 4, Figure(0.5, 0, 1), Figure(0.25, 0, 1))]
    part = replace(part, classes=(replace(part.classes[0], label=text), *part.classes[1:]))
    saved = replace(saved, parts=(part,), results=results)
    saved.save_pretrained(folder)
    card = ModelCard.load(Path(folder, "README.md"))
    assert card.data.eval_results[0].dataset_name == text.replace("\n", "\\n")
    assert ast.parse(snippet(card.text)).body[1].value.args[0].value == folder.name
    line = next(line for line in card.text.splitlines() if line.endswith("golden_retriever."))
    assert not re.search(r"(?<!\\)[<*`|\[]", line)
    assert " ".join(text.split()) in line.replace("\\", "")


def test_control_characters_reach_neither_the_card_nor_the_terminal(clip, cli, tmp_path):
    name = "cat\x1b[2J\u202e"
    data = [
        {"image": picture(kind, seed), "label": label}
        for kind, label in [("cat", name), ("owl", "owl")]
        for seed in range(2)
    ]
    clip.train(tmp_path / "out", data, max_steps=0)
    picture("cat", 99).save(tmp_path / "a\x07.png")
    shown = [cli("predict", tmp_path / "out", tmp_path / "a\x07.png").out, cli("inspect", tmp_path / "out").out]
    for text in (*shown, (tmp_path / "out/README.md").read_text().replace("\\\\", "\\")):
        assert "cat\\x1b" in text
        assert not re.search("[\x07\x1b\u202e]", text)
    assert PromptClassifier.from_pretrained(tmp_path / "out").predict(picture("cat", 99)) == name


def test_a_figure_has_its_count_and_interval_and_an_estimate_stays_out_of_the_index(clip, tmp_path):
    unlike = ["cat", "golden_retriever"]  # to this model, the third class's images are near copies
    fit(
        {"train": rows(unlike), "test": rows(unlike, 6, start=10)},
        model=clip.folder,
        max_steps=0,
        output_dir=tmp_path / "test",
    )
    fit(rows(unlike), model=clip.folder, max_steps=0, output_dir=tmp_path / "estimate")
    tested, estimated = (ModelCard.load(tmp_path / name / "README.md") for name in ("test", "estimate"))
    # Wilson's for 11 of 11, as two of the test images are near copies.
    assert re.search(r"\| test \| 12 \| Accuracy .* 100.0% \(74 to 100\) \|", tested.text)
    assert re.search(r"\| left out \| 8 \| Accuracy .* 100.0% \(68 to 100\) \|", estimated.text)
    assert (len(tested.data.eval_results), estimated.data.eval_results) == (1, None)


def test_a_wrong_license_is_found_before_the_work_and_before_a_repository_is_made(hub, parts, cli, tmp_path):
    for command in (["train", "--dataset", "missing"], ["export", "missing"], ["compose", "missing"]):
        outcome = cli(*command, "--license", "Apache 2.0", "--output_dir", tmp_path / "out", "--push_to_hub")
        assert (outcome.code, "such as 'apache-2.0'" in outcome.err) == (1, True)
    with pytest.raises(ValueError, match="no license 'MIT'"):
        replace(Adapter.load(parts[0]), card_header={"license": ["apache-2.0", "MIT"]}).push_to_hub("me/pets")
    with pytest.raises(ValueError, match="no license 'MIT'"):
        fit("missing", license="MIT")
    assert hub.commits == {}


@pytest.mark.parametrize("folder", ["/home/ann/clients/clip", "C:\\Users\\ann\\clip\\", "../ann/clip", "clip"])
def test_a_local_model_goes_by_its_last_name(folder):
    assert public_name(folder) == "clip"
