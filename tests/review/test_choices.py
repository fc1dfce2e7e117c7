"""The choices that the browser keeps: which page they count on, and what outranks them."""

import shutil

import datasets
import pytest
from playwright.sync_api import expect
from tiny import picture, write_folder

pytestmark = pytest.mark.filterwarnings("ignore:Left out")


def test_two_tabs_share_their_choices(review, open_page, messy, tmp_path):
    first, second = review(messy), open_page(tmp_path / "review.html")
    first.card("all", "cat/1.png").get_by_text("Drop").click()
    second.cards("suspects").get_by_text("cat?").click()
    for tab in (first, second):
        expect(tab.page.locator("#tally")).to_have_text("1 labelled, 1 dropped")
    first.press("Control+z")
    second.page.reload()
    expect(second.page.locator("#tally")).to_have_text("1 labelled")


def test_choices_follow_the_content(review, messy, tmp_path):
    tab = review(messy, unlabelled=tmp_path / "pile")
    for name in ("cat/8.png", "cat/9.png"):
        tab.select(name, "next")
        tab.type("golden\t")
    tab.card("duplicates", "copy.png").get_by_text("Drop").click()
    tab.card("all", "cat/2.png").get_by_text("Drop").click()

    (tmp_path / "pile/cat/8.png").rename(tmp_path / "pile/cat/moved.png")
    picture("cat", 70).save(tmp_path / "pile/cat/9.png")
    picture("cat", 71).save(messy / "cat/2.png")
    write_folder(tmp_path / "pile", ["owl", "boat", "lamp"], count=15)
    saved = review(messy, unlabelled=tmp_path / "pile").saved_rows()
    decided = {name: (row["label"], row["empl_review"][:7]) for name, row in saved.items() if row["empl_review"]}
    assert decided == {"cat/moved.png": ("golden_retriever", "confirm"), "cat/<b>copy.png": ("cat", "dropped")}


def test_a_full_storage_is_named_and_loses_no_choice(review, messy):
    tab = review(messy)
    tab.page.evaluate("() => { Storage.prototype.setItem = () => { throw new Error('full'); }; }")
    tab.cards("suspects").get_by_text("cat?").click()
    assert "save before you leave" in tab.page.inner_text("#warnings")
    assert tab.saved_rows()["golden_retriever/wrong.png"]["label"] == "cat"


def test_two_filters_with_one_folder_keep_their_choices_apart(review, tmp_path):
    pile = write_folder(tmp_path / "pile", ["lamp"])
    for name in ("cat", "owl"):
        (write_folder(tmp_path / name, [name, "boat"]) / "boat").rename(tmp_path / name / "other")
    cats = review(tmp_path / "cat", unlabelled=pile)
    cats.select("lamp/0.png", "next")
    cats.type("cat")
    cats.card("all", "other/1.png").get_by_text("Drop").click()

    owls = review(tmp_path / "owl", unlabelled=pile)
    assert owls.offer.startswith(f"Choices from {tmp_path / 'cat'} (cat, other), ")
    assert "1 labelled, 1 dropped" in owls.offer
    assert {row["empl_review"] for row in owls.saved_rows().values()} == {""}
    owls.page.click("#take")
    assert (owls.tally, owls.offer) == ("1 labelled, 1 dropped", "")
    owls.press("Control+z")
    owls.page.click("#decline")
    owls.page.reload()
    assert (owls.tally, owls.offer) == ("", "")
    assert review(owls.save(), unlabelled=pile).offer == ""  # nor is it asked in the next round

    cats = review(tmp_path / "cat", unlabelled=pile)
    assert cats.tally == "1 labelled, 1 dropped"
    assert str(tmp_path / "cat") in cats.page.inner_text("#restored")
    cats.page.click("#discard")
    cats.page.reload()
    assert (cats.tally, cats.page.is_visible("#restored")) == ("", False)


def test_a_folder_that_is_filled_anew_is_another_dataset(review, tmp_path):
    data = write_folder(tmp_path / "data", ["cat", "boat"])
    review(data).card("all", "boat/0.png").get_by_text("Drop").click()
    for path in data.glob("cat/*"):
        picture("owl", int(path.stem)).save(path)
    tab = review(data)
    assert (tab.tally, "1 dropped" in tab.offer) == ("", True)


def test_choices_that_an_earlier_release_stored_are_offered(review, messy):
    tab = review(messy)
    tab.page.evaluate("""localStorage.setItem(
        `peft-empl/0/${JSON.stringify([data.rows[0].id, "", "dropped"])}`, '{"value": true, "was": false}')""")
    tab.page.reload()
    assert (tab.tally, tab.offer.partition(".")[0]) == ("", "Choices from an earlier page: 1 dropped")


def test_datasets_in_memory_keep_their_choices_apart(review, tmp_path):
    paths = sorted(map(str, write_folder(tmp_path / "data", ["cat", "owl"], count=2).glob("*/*")))
    tab = review(datasets.Dataset.from_dict({"image": paths, "label": ["yes", "yes", "no", "no"]}))
    tab.card("all", "cat/0.png").get_by_text("Drop").click()
    tab = review(datasets.Dataset.from_dict({"image": paths, "label": ["yes", "no", "yes", "no"]}))
    assert (tab.tally, "1 dropped" in tab.offer) == ("", True)


@pytest.mark.filterwarnings("ignore:The estimate lacks")
def test_choices_follow_a_renamed_class_and_a_moved_dataset(review, messy, tmp_path):
    tab = review(messy)
    tab.cards("suspects").get_by_text("cat?").click()
    tab.card("duplicates", "copy.png").get_by_text("Drop").click()
    tab.card("all", "cat/1.png").get_by_text("This is right").click()
    tab.select("cat/2.png")
    tab.type("golden_retriever")
    tab.select("cat/3.png")
    tab.type("golden_retriever")

    (messy / "cat").rename(messy / "feline")
    (messy / "owl").mkdir()
    (messy / "feline/3.png").rename(messy / "owl/3.png")  # which is the later word
    tab = review(messy.rename(tmp_path / "moved"))
    tab.page.click("#take")
    decided = {name: (row["label"], row["empl_review"][:7]) for name, row in tab.saved_rows().items()}
    assert {name: one for name, one in decided.items() if one[1]} == {
        "golden_retriever/wrong.png": ("feline", "confirm"),
        "feline/<b>copy.png": ("feline", "dropped"),
        "feline/1.png": ("feline", "confirm"),
        "feline/2.png": ("golden_retriever", "confirm"),
    }


def test_an_image_that_was_moved_since_keeps_its_new_class(review, messy, odd_name):
    tab = review(messy)
    tab.cards("suspects").get_by_text("cat?").click()
    tab.card("all", "cat/1.png").get_by_text("Drop").click()
    (messy / "golden_retriever/wrong.png").rename(messy / odd_name / "wrong.png")
    assert review(messy).tally == "1 dropped"


def test_a_table_that_was_edited_by_hand_outranks_older_choices(review, messy):
    table = review(messy).save()
    original = table.read_bytes()
    tab = review(table)
    tab.cards("suspects").get_by_text("cat?").click()
    shutil.copy(tab.save(), table)
    tab.card("all", "cat/1.png").get_by_text("Drop").click()  # which is not saved
    table.write_bytes(original)  # the label is changed back by hand

    tab = review(table)
    assert tab.tally == ""
    tab.page.click("#take")
    assert tab.tally == "1 dropped"
    table = tab.save()
    table.write_bytes(original)
    tab = review(table)
    assert (tab.tally, tab.offer) == ("", "")
