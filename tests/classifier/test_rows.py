"""A dataset in, a dataset out. The oracle is `predict_proba` on the same pictures."""

import csv
import io
import json
import re
import shutil
import tarfile

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
from tiny import CLASSES, launch_two, picture, write_folder

from peft_empl import PromptClassifier, add, sort_images
from peft_empl.classifier.answers import Answerer
from peft_empl.data import streams
from peft_empl.data.columns import ReadOptions

KINDS = [CLASSES[number % 3 % 2] for number in range(40)]
BROKEN = {3: b"no image", 21: None}
EXPECTED = [None if number in BROKEN else kind for number, kind in enumerate(KINDS)]


def png(number):
    picture(KINDS[number], 50 + number).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def read(table):
    return list(csv.DictReader(table.read_text(encoding="utf-8-sig").splitlines()))


def write_shard(path, numbers, with_labels=True):
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for number in numbers:
            files = {"png": BROKEN.get(number) or png(number), **({"cls": b"7"} if with_labels else {})}
            for suffix, content in files.items():
                (member := tarfile.TarInfo(f"{number:03}.{suffix}")).size = len(content)
                tar.addfile(member, io.BytesIO(content))
    return path


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(streams, "ROWS_A_CHUNK", 6)


@pytest.fixture(scope="module")
def classifier(parts):
    return PromptClassifier.from_pretrained(parts[0])


@pytest.fixture(scope="module")
def rows():
    contents = [BROKEN.get(number, png(number)) for number in range(40)]
    columns = {
        "id": list(range(40)),
        "image": [content and {"bytes": content, "path": None} for content in contents],
        "label": [1] * 40,
        "given_label": ["=mine"] * 40,
    }
    rows = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())
    return rows.cast_column("label", datasets.ClassLabel(names=["old", "older"]))


@pytest.fixture(scope="module")
def parquet(rows, tmp_path_factory):
    rows.to_parquet(path := tmp_path_factory.mktemp("rows") / "rows [1].parquet")
    return path


def test_parquet_keeps_rows_and_columns_and_names_the_broken(cli, parts, classifier, parquet, tmp_path):
    outcome = cli("predict", parts[0], "--dataset", parquet, "--output", tmp_path / "a.parquet", "--top_k", 2)
    assert outcome.code == 1
    assert [line.split(".")[0] for line in outcome.err.splitlines()[:2]] == [
        f"error: No answer for row {number}" for number in BROKEN
    ]
    out = datasets.Dataset.from_parquet(str(tmp_path / "a.parquet"))
    given = ["id", "image", "given_given_label", "given_label"]
    assert out.column_names == [*given, "label", "score", "label_2", "score_2", "novelty"]
    assert (list(out["id"]), list(out["label"]), set(out["given_label"])) == (list(range(40)), EXPECTED, {"=mine"})
    assert out.features["given_given_label"].names == ["old", "older"]
    assert out[39]["score"] == pytest.approx(classifier.predict_proba(out[39]["image"]).max().item(), abs=1e-5)
    assert sorted(path.name for path in tmp_path.iterdir()) == [".a.parquet.checksum", "a.parquet"]


def test_a_table_keeps_every_row_as_typed_and_stays_out_of_the_cache(cli, parts, empty_cache, tmp_path):
    for number in range(40):
        (tmp_path / f"{number}.png").write_bytes(png(number))
    names = [{3: "gone.png", 21: ""}.get(number, f"{number}.png") for number in range(40)]
    lines = [f"{name},{['train', 'test'][number % 2]},=1+1" for number, name in enumerate(names)]
    (tmp_path / "t.csv").write_text("\n".join(["file,split,score", *lines]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streams, "ROWS_A_CHUNK", 256)
        assert cli("predict", parts[0], "--dataset", tmp_path / "t.csv", "--output", tmp_path / "a.csv").code == 1
    table = read(tmp_path / "a.csv")
    assert list(table[0]) == ["file", "split", "given_score", "label", "score"]
    assert [(row["file"], row["label"] or None) for row in table] == list(zip(names, EXPECTED, strict=True))
    assert table[0]["given_score"] == "'=1+1"
    assert not [path for path in (empty_cache / "images").rglob("*") if path.is_file()]
    assert len(cli("predict", parts[0], "--dataset", tmp_path / "t.csv", "--split", "train", "--json").json) == 20


@pytest.mark.parametrize("with_labels", [True, False])
def test_webdataset_shards(cli, parts, tmp_path, with_labels):
    for number in range(3):
        write_shard(tmp_path / f"shards/{number}.tar", range(7 * number, 7 * number + 7), with_labels)
    for source, count in {"shards": 21, "shards/*.tar": 21, "shards/0.tar": 7}.items():
        outcome = cli("predict", parts[0], "--dataset", tmp_path / source, "--json")
        found = [(line["row"], line["image"], line["label"]) for line in map(json.loads, outcome.out.splitlines())]
        assert found == [(row, f"{row:03}.png", KINDS[row]) for row in range(count) if row != 3], outcome.err
    (cut := tmp_path / "shards/2.tar").write_bytes(cut.read_bytes()[:3000])
    assert "2.tar' is cut short" in cli("predict", parts[0], "--dataset", tmp_path / "shards").err


def test_folders_archives_and_copies_of_hub_datasets(cli, parts, tmp_path):
    def answers(source, *flags):
        outcome = cli("predict", parts[0], "--dataset", source, "--output", tmp_path / "a.csv", *flags)
        assert outcome.code == 0, outcome.err
        return [list(row.values())[:-1] for row in read(tmp_path / "a.csv")]

    photos = write_folder(tmp_path / "photos", CLASSES[:2], 1, start=9)
    assert answers(photos) == [[str(photos / name / "9.png"), name, name] for name in CLASSES[:2]]
    assert answers(photos / "cat") == [[str(photos / "cat/9.png"), "cat"]]
    assert answers(shutil.make_archive(photos, "tar", photos)) == [
        [f"{name}/9.png", name, name] for name in CLASSES[:2]
    ]
    assert answers(shutil.make_archive(photos, "zip", photos / "cat")) == [["9.png", "cat"]]
    for split, name in {"train": "cat", "test": CLASSES[1]}.items():
        tiny.rows([name], 1).to_parquet(tmp_path / f"copy/data/{split}-00000-of-00001.parquet")
    assert answers(tmp_path / "copy", "--split", "train") == [["", "0", "cat"]]
    outcome = cli("predict", parts[0], "--dataset", tmp_path / "copy")
    assert (outcome.out.split()[:3], "'test' is read" in outcome.err) == (["row", "0", CLASSES[1]], True)


def test_a_hub_dataset_is_streamed(cli, parts, rows, monkeypatch):
    def load_dataset(name, config, streaming):
        assert (name, config, streaming) == ("me/rows", "small", True)
        return datasets.IterableDatasetDict(train=rows.to_iterable_dataset(4))

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    outcome = cli("predict", parts[0], "--dataset", "me/rows", "--dataset_config", "small", "--json")
    assert [json.loads(line)["label"] for line in outcome.out.splitlines()] == list(filter(None, EXPECTED))


def test_a_stopped_run_goes_on_but_not_from_another_adapters_answers(cli, parts, parquet, tmp_path, monkeypatch):
    each, chunks = Answerer.each, []

    def run(adapter, name, *flags, most=99):
        def counting(*args):
            if len(chunks) == most:
                raise KeyboardInterrupt
            chunks.append(1)
            return each(*args)

        chunks.clear()
        monkeypatch.setattr(Answerer, "each", counting)
        return cli("predict", adapter, "--dataset", parquet, "--output", tmp_path / name, *flags)

    whole = run(parts[0], "whole.parquet")
    assert (run(parts[0], "a.parquet", most=3).code, (tmp_path / "a.parquet").exists()) == (130, False)
    for adapter, flags in [(parts[1], ["--resume"]), (parts[0], ["--resume", "--min_score", 0.5]), (parts[0], [])]:
        assert run(adapter, "a.parquet", *flags, most=0).code == 130
    assert (vars(run(parts[0], "a.parquet", "--resume")), len(chunks)) == (vars(whole), 4)
    assert pq.read_table(tmp_path / "a.parquet") == pq.read_table(tmp_path / "whole.parquet")


@pytest.mark.parametrize("count", [2, 3, 5])
def test_each_row_is_one_processes_and_no_other_shard_is_opened(tmp_path, count):
    shards = [write_shard(tmp_path / f"{number}.tar", range(10 * number, 10 * number + 10)) for number in range(3)]
    stream = streams.open_stream(str(tmp_path), ReadOptions())
    chunks = sorted(
        (place, rows["__key__"]) for index in range(count) for place, rows, _ in stream.chunks(index, count)
    )
    assert [int(key) for _, keys in chunks for key in keys.to_pylist()] == list(range(30))
    if count <= len(shards):
        shards[1].unlink()
        assert list(stream.chunks(0, count))


def test_a_parquet_file_is_read_by_row_group(rows, tmp_path):
    pq.write_table(rows.data.table, tmp_path / "rows.parquet", row_group_size=5)
    chunks = streams.open_stream(str(tmp_path / "rows.parquet"), ReadOptions()).chunks(1, 4)
    assert [rows["id"].to_pylist() for _, rows, _ in chunks] == [list(range(5, 10)), list(range(25, 30))]


def test_two_processes_finish_the_table_that_one_began(cli, parts, tmp_path, monkeypatch):
    monkeypatch.undo()  # the other processes have chunks of the usual size
    numbers = [number for number in range(40) if number not in BROKEN]
    for shard in range(3):
        write_shard(tmp_path / f"shards/{shard}.tar", numbers[15 * shard : 15 * shard + 15])
    words = ["predict", parts[0], "--dataset", tmp_path / "shards", "--output"]
    whole = cli(*words, tmp_path / "one.csv").out
    with monkeypatch.context() as patch:  # as if killed at the end; one part is then marked, and the others lost
        patch.setattr("peft_empl.classifier.sorting.AnswerTable.save", lambda *_: None)
        patch.setattr(shutil, "rmtree", lambda *_, **__: None)
        cli(*words, tmp_path / "two.csv")
    first, *others = sorted((tmp_path / ".two.csv.parts").iterdir())
    kept = pq.read_table(first)
    pq.write_table(kept.set_column(kept.column_names.index("cls"), "cls", pa.array([8] * len(kept))), first)
    for part in others:
        part.unlink()
    assert launch_two("-m", "peft_empl", *words, tmp_path / "two.csv", "--resume") == whole
    assert [row | {"cls": "7"} for row in read(tmp_path / "two.csv")] == read(tmp_path / "one.csv")
    assert sum(row["cls"] == "8" for row in read(tmp_path / "two.csv")) == len(kept)


def test_flags_that_do_not_go_together(cli, parts, parquet, tmp_path):
    for words, message in [
        ([], "Give either"),
        ([tmp_path, "--split", "test"], "Give either"),
        (["--dataset", parquet, "--resume"], "needs the `--output`"),
        (["--dataset", parquet, "--sort_into", tmp_path], "copies files"),
        (["--dataset", parquet, "--split", "dev"], "no split 'dev'"),
        (["--dataset", tmp_path / "gone.parquet"], "no file or folder"),
    ]:
        assert message in cli("predict", parts[0], *words).err


def test_a_classifier_takes_a_dataset(classifier, rows):
    for source in (rows, rows.with_format("torch"), rows.to_iterable_dataset(3)):
        with pytest.warns(UserWarning, match="No answer for row (3|21)"):
            assert classifier.predict(source) == EXPECTED
    with pytest.warns(UserWarning, match="No answer for row"):
        assert [number for number, one in enumerate(classifier.classify(rows)) if "error" in one] == list(BROKEN)
    assert classifier.predict(rows.to_iterable_dataset(3).skip(4).take(5)) == KINDS[4:9]
    with pytest.raises(ValueError, match="Pass one split"):
        classifier.predict(datasets.DatasetDict(train=rows))
    good = rows.select([5, 4])
    assert (classifier.predict_proba(good) == classifier.predict_proba([png(5), png(4)])).all()


def test_the_manuals_map(parts, rows, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(parts[0], "out/photos")
    rows.select(range(4, 10)).to_parquet("rows.parquet")
    page = (tiny.ROOT / "docs/deploying.md").read_text(encoding="utf-8")
    names = {"datasets": datasets, "PromptClassifier": PromptClassifier}
    exec(re.search(r"as a column:\s+```python\n(.*?)```", page, re.DOTALL)[1], names)
    assert list(names["dataset"]["answer"]) == KINDS[4:10]


def test_classify_gives_all_at_once(cli, parts, classifier, tmp_path):
    pile = write_folder(tmp_path / "pile", ["AnnualCrop", "cat"], 1, start=9)
    with classifier.model.vision_model.register_forward_hook(lambda *_: passes.append(1)):
        passes = []
        stranger, cat = classifier.classify(pile, allow_none=True)
    assert len(passes) <= 1
    assert [stranger, cat] == cli("predict", parts[0], pile, "--top_k", 1, "--allow_none", "--json").json
    assert (stranger["label"], cat["label"], stranger["novelty"] > max(cat["novelty"], 0)) == (None, "cat", True)
    assert cat["scores"] == {"cat": pytest.approx(classifier.predict_proba(pile)[1, 0].item())}
    unsure = classifier.classify(picture("lamp"), ["boat", "owl"], None, 1.0)
    assert (unsure["image"], unsure["label"], unsure["novelty"], len(unsure["scores"])) == (None, "unsure", None, 2)
    with pytest.raises(OSError, match="not an image"):
        classifier.classify(b"text")
    sort_images(classifier, pile, output=tmp_path / "a.parquet", allow_none=True)
    table = pq.read_table(tmp_path / "a.parquet").to_pydict()
    assert (table["label"], table["novelty"]) == (["none of these", "cat"], [stranger["novelty"], cat["novelty"]])


def test_predict_tells_the_share_of_strangers(cli, clip, tmp_path):
    (adapter := add(clip.folder, tiny.rows(CLASSES[:2], 16))).save_pretrained(tmp_path / "adapter")
    pile = write_folder(tmp_path / "pile", CLASSES, 10, start=50)
    refused = PromptClassifier.from_pretrained(adapter).predict(pile, allow_none=True).count(None)
    assert 10 <= refused < 20
    expected = f"{refused / 30:.1%} of 30 images are unlike the training images; expect about 12% where nothing has"
    assert expected in cli("predict", tmp_path / "adapter", pile).err
    assert "unlike" not in cli("predict", tmp_path / "adapter", pile / "cat").err
    assert "unlike" not in cli("predict", tmp_path / "adapter", pile, "--prompt_only").err
