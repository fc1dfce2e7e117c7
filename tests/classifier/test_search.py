import csv
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch

from peft_empl import PromptClassifier
from peft_empl.backbones.layers import POOLED
from peft_empl.cache import cache_size, clear_cache
from peft_empl.data import images
from peft_empl.heads import retrieval
from peft_empl.heads.retrieval import Retrieval, Whitening


@pytest.fixture
def pile(tmp_path):
    return tiny.write_folder(tmp_path / "pile", count=5)


@pytest.fixture(scope="module")
def classifier(clip):
    return PromptClassifier.from_pretrained(clip.folder)


@pytest.fixture
def reads(monkeypatch):
    """The names of the files that are read."""
    names, read = [], images.bytes_of

    def noting(source):
        names.append(Path(source).name)
        return read(source)

    monkeypatch.setattr(images, "bytes_of", noting)
    return names


def classes_of(matches):
    return [Path(match["image"]).parent.name for match in matches]


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def z(values):
    return (values - values.mean()) / values.std()


@pytest.mark.parametrize("shape", [(40, 12), (9, 60)])
def test_the_scores_are_those_of_the_formula_with_whole_matrices(shape):
    random = np.random.RandomState(0)
    x, like, unlike = (unit(random.randn(n, shape[1]) * np.linspace(3, 0.2, shape[1]) + 1) for n in (shape[0], 4, 2))
    text, covariance = unit(random.randn(shape[1])), np.cov(x.T)
    root = np.linalg.cholesky(np.linalg.inv(covariance + 0.03 * np.trace(covariance) * np.eye(shape[1])))
    white, white_like, white_unlike = (unit((rows - x.mean(0)) @ root) for rows in (x, like, unlike))
    rest = z(x @ text) / 2 - 0.25 * z(white @ white_unlike.mean(0))
    best = np.argsort(-(rest + z(white @ white_like.mean(0))))[: min(3, len(x) // 4)]
    expected = z(rest + z(white @ (white_like.sum(0) + 0.5 * white[best].mean(0))))

    x, *query = (torch.tensor(one).float() for one in (x, text, like, unlike))
    rows, scores = Retrieval(x, POOLED, shape[1]).ranking(*query)
    assert rows.tolist() == np.argsort(-expected).tolist()
    np.testing.assert_allclose(scores, expected[rows], atol=1e-3)


def test_the_leading_directions_stand_for_the_whole_covariance():
    x = np.random.RandomState(0).randn(600, 300) / np.arange(1, 301) ** 0.5
    covariance = np.cov(x.T)
    white = unit(
        (x - x.mean(0)) @ np.linalg.cholesky(np.linalg.inv(covariance + 0.03 * covariance.trace() * np.eye(300)))
    )
    centred = torch.tensor(x - x.mean(0)).float()
    ours = unit(Whitening(centred)(centred).numpy())
    np.testing.assert_allclose(ours @ ours.T, white @ white.T, atol=0.01)


def test_the_chunks_do_not_show(monkeypatch):
    x = torch.randn(50, 8, generator=torch.Generator().manual_seed(0))
    whole = Retrieval(x.clone(), POOLED, 8).ranking(x[0], x[45:47], x[20:21])
    monkeypatch.setattr(retrieval, "ROWS_AT_ONCE", 7)
    monkeypatch.setattr(retrieval, "EXAMPLES_AT_ONCE", 1)
    torch.testing.assert_close(Retrieval(x.clone(), POOLED, 8).ranking(x[0], x[45:47], x[20:21]), whole)


def test_examples_find_their_class_and_counter_examples_push_theirs_away(base, pile):
    classifier = PromptClassifier.from_pretrained(base.folder)
    matches = classifier.search(pile, like=tiny.picture("cat", 50))
    assert classes_of(matches)[:5] == ["cat"] * 5
    assert len(matches) == 15
    assert classifier.search(str(pile), like=[tiny.picture("cat", 50)], top_k=2) == matches[:2]
    assert classes_of(classifier.search(pile, unlike=tiny.picture("cat", 50)))[-5:] == ["cat"] * 5


def test_a_text_ranks_by_its_cosine_under_the_prompt(trained, pile):
    classifier = PromptClassifier.from_pretrained(trained)
    matches = classifier.search(pile, text="boat")
    cosines = classifier.embed([match["image"] for match in matches]) @ classifier.embed_text("boat")
    np.testing.assert_allclose([match["score"] for match in matches], z(cosines.numpy()), atol=1e-3)
    assert cosines.diff().max() < 1e-6


def test_examples_in_the_pile_come_first_and_counter_examples_last(classifier, pile):
    like, unlike = [*sorted(pile.glob("cat/[012].png")), pile / "AnnualCrop/0.png"], pile / "cat/4.png"
    matches = classifier.search(pile, text="boat", like=like, unlike=unlike)
    assert {match["image"] for match in matches[:4]} == set(map(str, like))
    assert matches[-1]["image"] == str(unlike)
    assert (scores := [match["score"] for match in matches]) == sorted(scores, reverse=True)


def test_piles_of_one_of_two_and_of_copies(classifier, pile):
    cat, crop, example = pile / "cat/0.png", pile / "AnnualCrop/0.png", tiny.picture("cat", 50)
    assert classifier.search([cat, cat], "cat", like=example) == [{"image": str(cat), "score": 0.0}]
    assert classes_of(classifier.search([crop, cat], like=example)) == ["cat", "AnnualCrop"]
    copies = [cat, *(shutil.copy(cat, pile / f"copy-{number}.png") for number in range(6))]
    assert [match["score"] for match in classifier.search(copies, "cat", like=example)] == [0.0] * 7


def test_only_new_and_changed_files_are_read_again(classifier, pile, empty_cache, reads):
    first = classifier.search(pile, "cat")
    reads.clear()
    assert classifier.search(pile, "cat") == first
    assert not reads

    (pile / "cat/1.png").unlink()
    tiny.picture("owl").save(pile / "cat/new.png")
    tiny.picture("boat").save(pile / "cat/2.png")
    second = classifier.search(pile, "cat")
    assert set(reads) == {"new.png", "2.png"}
    assert any((empty_cache / "piles").iterdir())
    clear_cache()
    assert cache_size() == (0, 0)
    assert not (empty_cache / "piles").exists()
    fresh = classifier.search(pile, "cat")
    assert [match["image"] for match in second] == [match["image"] for match in fresh]
    assert [match["score"] for match in second] == pytest.approx([match["score"] for match in fresh], abs=1e-3)


@pytest.mark.skipif(os.name == "nt", reason="Windows gives no time of the last change of status")
def test_another_file_of_the_same_size_and_time_is_noticed(classifier, tmp_path):
    for name in ("cat", "boat", "owl"):
        tiny.picture(name).save(tmp_path / f"{name}.bmp")
        os.utime(tmp_path / f"{name}.bmp", (1e9, 1e9))
    files = [tmp_path / "cat.bmp", tmp_path / "boat.bmp"]
    assert classifier.search(files, like=tiny.picture("cat", 1))[0]["image"] == str(files[0])
    files[0].replace(files[1])
    (tmp_path / "owl.bmp").replace(files[0])
    assert classifier.search(files, like=tiny.picture("cat", 1))[0]["image"] == str(files[1])


def test_another_model_and_a_damaged_entry_are_not_trusted(classifier, other_clip, pile, empty_cache):
    other = PromptClassifier.from_pretrained(other_clip.folder)
    expected = other.search(pile, "cat")
    assert classifier.search(pile, "cat") != expected
    assert other.search(pile, "cat") == expected
    for entry in (empty_cache / "piles").glob("*/*"):
        entry.write_bytes(entry.read_bytes()[:-3])
    assert other.search(pile, "cat") == expected


def test_a_broken_file_costs_only_its_row(cli, classifier, clip, pile):
    expected = classifier.search(pile, "cat")
    (pile / "cat/00.png").write_bytes(b"no image")
    with pytest.warns(UserWarning, match="00.png"):
        assert classifier.search(pile, "cat") == expected
    done = cli("search", pile, "--model", clip.folder, "--text", "cat")
    assert (done.code, len(done.out.splitlines())) == (1, 15)
    assert "00.png': it is not an image" in done.err


def test_the_command_prints_writes_and_copies(cli, classifier, clip, pile, tmp_path):
    tiny.picture("cat", 50).save(example := tmp_path / "example.png")
    search = ("search", pile, "--model", clip.folder, "--like", example)
    assert cli(*search, "--json").json == classifier.search(pile, like=example)

    (folder := pile / "found").mkdir()
    tiny.picture("owl").save(folder / "0.png")
    own, keep = (folder / "0.png").read_bytes(), ("--top_k", 5, "--copy_into", folder, "--output", tmp_path / "a.csv")
    for _ in range(2):  # the second run copies nothing, and does not find its own copies
        assert cli(*search, *keep).code == 0
        assert sorted(path.name for path in folder.iterdir()) == ["0-2.png", *(f"{n}.png" for n in range(5))]
    assert (folder / "0.png").read_bytes() == own
    assert (folder / "0-2.png").read_bytes() == (pile / "cat/0.png").read_bytes()
    with open(tmp_path / "a.csv", encoding="utf-8-sig") as table:
        assert classes_of(csv.DictReader(table)) == ["cat"] * 5


def test_only_our_own_table_is_replaced_and_a_name_stays_text(cli, clip, tmp_path, monkeypatch, empty_cache):
    monkeypatch.chdir(tmp_path)
    tiny.picture("cat").save("=1+1.png")
    search = ("search", "=1+1.png", "--model", clip.folder, "--text", "cat", "--output", "found.csv")
    assert cli(*search).code == 0
    assert Path("found.csv").read_text("utf-8-sig") == "image,score\n'=1+1.png,0.0000\n"
    clear_cache()
    assert cli(*search).code == 0
    Path("found.csv").write_text("image,score\nmine,1\n")
    assert "so it stays" in cli(*search).err
    assert "mine" in Path("found.csv").read_text()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ((), "Say what to search for"),
        (("--text", " "), "`text` is empty"),
        (("--text", "cat", "--top_k", 0), "1 or more"),
        (("--text", "cat", "--output", "found.txt"), "is written as CSV"),
        (("--like", "missing.png"), "Cannot read 'missing.png'"),
        (("--like", "cat/0.png", "--unlike", "cat"), "in both `like` and `unlike`"),
        (("--text", "cat", "--copy_into", "cat"), "name another"),
        (("missing", "--text", "cat"), "There is no file or folder 'missing'"),
    ],
)
def test_bad_input_names_its_cause(cli, clip, pile, monkeypatch, flags, cause):
    monkeypatch.chdir(pile)
    done = cli("search", "cat", *flags, "--model", clip.folder)
    assert (done.code, done.out) == (1, "")
    assert cause in done.err
