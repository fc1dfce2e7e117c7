"""A user's changes to a card, across later saves."""

import json
import re
import shutil
from pathlib import Path

import pytest
from huggingface_hub import HfApi, ModelCard
from tiny import ROOT

from peft_empl import compose, edit
from peft_empl.adapter.storage.files import card_header, save_adapter

NOTES = "## Data\n\nMy photos.\n\n```python\nprint(1)\n```\n\n| a | b |\n| --- | --- |\n| 1 | 2 |\n"


def card(classes, header="tags:\n- peft-empl\n", more=""):
    return f"---\n{header}---\n\n# Pets\n\nIntro.\n\n## Classes\n\n{classes}.\n\n## Use\n\nRun it.\nTwice.\n{more}"


def save(folder, text, config=None):
    save_adapter(folder, {"adapter_config.json": json.dumps(config or {"peft_type": "EMPL"}).encode()}, lambda _: text)
    return re.sub(r"\n<!-- peft-empl.*-->\n", "", (folder / "README.md").read_text(), flags=re.DOTALL)


def change(folder, old, new):
    text = (folder / "README.md").read_text()
    assert old in text
    (folder / "README.md").write_text(text.replace(old, new, 1))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("Intro.\n", "Intro.\nMore of it.\n"),
        ("Intro.", "My own intro."),
        ("# Pets", "# My pets"),
        ("\n## Use\n\nRun it.\nTwice.\n", ""),
        (".\n\n## Use", f".\nAll are mine.\n\n{NOTES}\n## Use"),
        ("tags:\n- peft-empl\n", "# for the Hub\ntags:\n- peft-empl\n- pets\nlicense: mit  # as agreed\n"),
    ],
)
def test_the_users_change_and_ours_both_count(tmp_path, old, new):
    save(tmp_path, card("cat, owl"))
    change(tmp_path, old, new)
    for classes in ("cat", "cat", "cat, dog"):
        assert save(tmp_path, card(classes)) == card(classes).replace(old, new, 1)


def test_a_section_that_was_moved_is_renewed_and_one_that_was_removed_stays_away(tmp_path):
    save(tmp_path, card("cat, owl"))
    change(tmp_path, "\n## Classes\n\ncat, owl.\n", "")
    change(tmp_path, "Twice.\n", "Twice.\n\n## Classes\n\ncat, owl.\n")
    assert save(tmp_path, card("cat")).endswith("Intro.\n\n## Use\n\nRun it.\nTwice.\n\n## Classes\n\ncat.\n")
    change(tmp_path, "\n## Classes\n\ncat.\n", "")
    assert save(tmp_path, card("dog")).endswith("Intro.\n\n## Use\n\nRun it.\nTwice.\n")


def test_the_licence_stays_until_another_is_given_and_old_figures_go(tmp_path):
    save(tmp_path, card("cat", "license: mit\nmetrics:\n- accuracy\ntags:\n- peft-empl\n"))
    change(tmp_path, "- peft-empl\n", "- peft-empl\n- pets\nlanguage: en\n")
    assert "accuracy" not in save(tmp_path, card("cat"))
    assert card_header(tmp_path) == {"license": "mit", "language": "en", "tags": ["pets"]}
    save(tmp_path, card("cat", "license: apache-2.0\n"))
    assert card_header(tmp_path)["license"] == "apache-2.0"
    assert card_header(tmp_path / "missing") == card_header("someone/adapter") == {}


def test_a_card_as_notepad_saves_it(tmp_path):
    save(tmp_path, card("cat, owl"))
    readme = tmp_path / "README.md"
    readme.write_bytes(b"\xef\xbb\xbf" + readme.read_bytes().replace(b"\n", b"\r\n") + b"caf\xe9\r\n")
    save_adapter(tmp_path, {}, lambda _: card("cat"))
    assert readme.read_bytes().startswith(card("cat").replace("\n", "\r\n").encode() + b"\r\ncaf\xe9\r\n")


@pytest.mark.parametrize("name", ["digits", "composite"])
def test_of_an_unmarked_card_only_the_users_text_stays(tmp_path, name):
    text = (ROOT / f"tests/fixtures/unmarked/{name}.md").read_text(encoding="utf-8")
    config = {"peft_type": "EMPL", "classes": re.search(r"## Classes\n\n(.*)\.", text)[1].split(", ")}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    (tmp_path / "README.md").write_text(text.replace("tags:", "license: mit\ntags:") + f"\n{NOTES}", encoding="utf-8")
    header = "library_name: peft\npipeline_tag: zero-shot-image-classification\nlicense: mit\n"
    assert save(tmp_path, card("cat")) == card("cat", f"{header}tags:\n- peft-empl\n- prompt-tuning\n", f"\n{NOTES}")


def test_notes_survive_an_edit_in_place_and_the_dropped_class_goes(parts, clip, cli, tmp_path):
    folder = Path(shutil.copytree(parts[0], tmp_path / "adapter"))
    with open(folder / "README.md", "a") as file:
        file.write(f"\n{NOTES}")
    assert cli("edit", folder, "--drop", "golden_retriever", "--output_dir", folder).code == 0
    text = ModelCard.load(folder / "README.md").text
    assert (NOTES in text, "retriever" in text, clip.folder in text) == (True, False, False)


def test_a_push_keeps_the_notes_on_the_hub_and_another_kind_of_adapter(hub, parts):
    def put(repo, name, content):
        HfApi().create_repo(repo, exist_ok=True)
        HfApi().upload_file(path_or_fileobj=content, path_in_repo=name, repo_id=repo)

    compose(parts[:1]).push_to_hub("me/pets")
    put("me/pets", "README.md", hub.files("me/pets")["README.md"] + NOTES.encode())
    edit(parts[0], drop=["golden_retriever"]).push_to_hub("me/pets")
    text = hub.files("me/pets")["README.md"].decode()
    assert (NOTES in text, "retriever" in text) == (True, False)
    put("me/lora", "adapter_config.json", b'{"peft_type": "LORA"}')
    with pytest.raises(FileExistsError, match="LoRA"):
        compose(parts[:1]).push_to_hub("me/lora")
