"""A user's changes to a card, across later saves."""

import shutil
import time
from pathlib import Path

import pytest
import yaml
from huggingface_hub import HfApi, ModelCard
from tiny import ROOT

from peft_empl import compose, edit
from peft_empl.adapter.storage.files import card_header, save_adapter

NOTES = "## Data\n\nMy photos.\n\n```python\nprint(1)\n```\n\n| a | b |\n| --- | --- |\n| 1 | 2 |\n"


def card(classes, header=""):
    return (
        f"---\nlibrary_name: peft-empl\npipeline_tag: ours\ntags:\n- peft-empl\n{header}---\n\n# Pets\n\n{classes}.\n"
    )


def save(folder, text):
    save_adapter(folder, {"adapter_config.json": b'{"peft_type": "EMPL"}'}, lambda _: text)
    return (folder / "README.md").read_text(errors="replace")


def header_of(text):
    return yaml.safe_load(text.split("---\n")[1])


def change(folder, old, new):
    text = (folder / "README.md").read_text()
    assert old in text
    (folder / "README.md").write_text(text.replace(old, new, 1))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("<!-- peft-empl adapter: start", f"{NOTES}\n<!-- peft-empl adapter: start"),
        ("library_name -->\n", f"library_name -->\n\n{NOTES}"),
        ("tags:\n- peft-empl\n", "# for the Hub\ntags:\n- peft-empl\n- pets\nlicense: mit  # as agreed\n"),
        ("tags:\n- peft-empl\n", "tags: [\n  pets, peft-empl\n]\nwidget: [not, closed\n"),
        ("pipeline_tag: ours", "pipeline_tag: mine"),
        ("tags:", "base_model: someone/clip\nmodel-index:\n- name: my own figures\ntags:"),
    ],
)
def test_only_our_block_changes(tmp_path, old, new):
    first = save(tmp_path, card("cat, owl"))
    change(tmp_path, old, new)
    for classes in ("cat", "cat, dog"):
        assert save(tmp_path, card(classes)) == first.replace(old, new, 1).replace("cat, owl", classes)


def test_the_licence_stays_until_another_is_given_and_old_figures_go(tmp_path):
    save(tmp_path, card("cat", "license: mit\nmodel-index:\n- name: old figures\n"))
    change(tmp_path, "- peft-empl\n", "- peft-empl\n- pets\nlanguage: no\n")
    assert "old figures" not in save(tmp_path, card("cat"))
    assert card_header(tmp_path) == {"license": "mit", "language": "no", "tags": ["pets"]}
    assert save(tmp_path, card("cat", "license: apache-2.0\n")).count("license") == 1
    assert card_header(tmp_path)["license"] == "apache-2.0"
    assert card_header(tmp_path / "missing") == card_header("someone/adapter") == {}


def test_a_card_as_notepad_saves_it(tmp_path):
    expected = save(tmp_path, card("cat, owl")).replace("cat, owl", "cat").replace("\n", "\r\n").encode()
    readme = tmp_path / "README.md"
    readme.write_bytes(b"\xef\xbb\xbf" + readme.read_bytes().replace(b"\n", b"\r\n") + b"caf\xe9\r\n")
    save(tmp_path, card("cat"))
    assert readme.read_bytes() == expected + b"caf\xe9\r\n"


@pytest.mark.parametrize("name", ["digits", "composite"])
def test_an_unmarked_card_is_moved_aside_once_and_its_header_keys_stay(tmp_path, name):
    text = (ROOT / f"tests/fixtures/unmarked/{name}.md").read_text(encoding="utf-8")
    old = (text.replace("tags:", "license: mit\nmine: 1\ntags:") + f"\n{NOTES}").encode()
    (tmp_path / "README.md").write_bytes(old)
    (tmp_path / "README.md.old").write_text("an older one")
    with pytest.warns(UserWarning, match=r"README\.md\.old1"):
        new = save(tmp_path, card("cat"))
    assert save(tmp_path, card("cat")) == new
    assert [path.read_bytes() for path in sorted(tmp_path.glob("*.old*"))] == [b"an older one", old]
    assert "## Classes" not in new
    assert header_of(new) == {
        "library_name": "peft-empl",
        "pipeline_tag": "zero-shot-image-classification",
        "license": "mit",
        "mine": 1,
        "tags": ["peft-empl", "prompt-tuning"],
    }


def test_a_card_that_was_moved_aside_is_not_pushed(hub, parts, cli, tmp_path):
    folder = Path(shutil.copytree(parts[0], tmp_path / "pets"))
    shutil.copy(ROOT / "tests/fixtures/unmarked/digits.md", folder / "README.md")
    assert "README.md.old" in cli("edit", folder, "--drop", "cat", "--output_dir", folder, "--push_to_hub").err
    assert sorted(hub.files("me/pets")) == ["README.md", "adapter_config.json", "adapter_model.safetensors"]


@pytest.mark.parametrize("kind", ["[{}]", "{{<<: [{}]}}"])
@pytest.mark.parametrize("indent", ["", "  "], ids=["beside the key", "within the key"])
def test_aliases_in_a_header_cost_no_time(tmp_path, kind, indent):
    lines = ["a0: &a0 {x: y}", *(f"a{n}: &a{n} {kind.format(','.join([f'*a{n - 1}'] * 9))}" for n in range(1, 8))]
    body = "".join(f"{indent}{line}\n" for line in lines)
    aliases = f"language:\n{body}" if indent else f"{body}language: *a7\n"
    save(tmp_path, card("cat", "license: mit\n"))
    change(tmp_path, "tags:", f"{aliases}tags:")
    began = time.process_time()
    assert card_header(tmp_path) == {"license": "mit"}
    assert aliases in save(tmp_path, card("dog"))
    assert time.process_time() - began < 1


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
