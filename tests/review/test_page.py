"""The review page in a real browser: its choices, its keys and its layout."""

import shutil

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect
from tiny import picture, write_folder

from peft_empl.review import cards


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
        tab.type("golden")
    tab.card("duplicates", "copy.png").get_by_text("Drop").click()
    tab.card("all", "cat/2.png").get_by_text("Drop").click()

    (tmp_path / "pile/cat/8.png").rename(tmp_path / "pile/cat/moved.png")
    picture("cat", 70).save(tmp_path / "pile/cat/9.png")
    picture("cat", 71).save(messy / "cat/2.png")
    write_folder(tmp_path / "pile", ["owl", "boat", "lamp"], count=15)
    saved = review(messy, unlabelled=tmp_path / "pile").saved_rows()
    decided = {name: (row["label"], row["empl_review"][:7]) for name, row in saved.items() if row["empl_review"]}
    assert decided == {"cat/moved.png": ("golden_retriever", "confirm"), "cat/<b>copy.png": ("cat", "dropped")}


def test_choices_stay_out_of_another_project_and_of_a_table_changed_since(review, messy, tmp_path):
    tab = review(messy, unlabelled=tmp_path / "pile")
    tab.cards("next").first.get_by_text("Drop").click()
    tab.cards("suspects").get_by_text("cat?").click()
    assert review(write_folder(tmp_path / "other", ["owl", "boat"]), unlabelled=tmp_path / "pile").tally == ""
    (messy / "owl").mkdir()
    (messy / "golden_retriever/wrong.png").rename(messy / "owl/wrong.png")
    assert review(messy, unlabelled=tmp_path / "pile").tally == "1 dropped"


def test_a_full_storage_is_named_and_loses_no_choice(review, messy):
    tab = review(messy)
    tab.page.evaluate("() => { Storage.prototype.setItem = () => { throw new Error('full'); }; }")
    tab.cards("suspects").get_by_text("cat?").click()
    assert "save before you leave" in tab.page.inner_text("#warnings")
    assert tab.saved_rows()["golden_retriever/wrong.png"]["label"] == "cat"


@pytest.mark.parametrize("width", [1280, 360])
def test_an_image_is_large_beside_the_nearest_of_both_classes(review, messy, width):
    twin = np.array(picture("cat", 50))
    twin[:2] = np.array(picture("cat", 51))[:2]
    Image.fromarray(twin).save(messy / "cat/twin.png")
    tab = review(messy, width)
    tab.select("wrong.png", "suspects")
    assert min(map(tab.page.locator("#large img").bounding_box().get, ("width", "height"))) > 300
    assert tab.page.locator("figcaption").all_inner_texts() == ["Nearest in golden_retriever", "Nearest in cat"]
    own, other = (figure.locator("img") for figure in tab.page.locator("figure").all())
    assert [image.get_attribute("title").split("/")[-2] for image in own.all()] == ["golden_retriever"] * 4
    assert other.first.get_attribute("alt") == "twin.png"
    expect(other.first).to_be_in_viewport()

    tab.page.click("#name")  # with no keyboard
    tab.page.locator("#names").get_by_text("cat", exact=True).click()
    assert tab.card("suspects", "wrong.png").inner_text().split("\n")[1:3] == ["cat", "was golden_retriever"]


def test_any_image_is_found_and_moved_to_a_new_class(review, messy, tmp_path):
    tab = review(messy, unlabelled=tmp_path / "pile")
    tab.page.locator(".matrix").get_by_text("cat", exact=True).click()
    assert tab.labels("all") == ["cat"] * 9
    tab.page.fill("#search", "3.PNG")
    tab.select("3.png")
    tab.type("lynx")
    assert tab.tally == ""  # a new class takes a second Enter
    tab.press("Enter")
    tab.page.fill("#search", "4.png")
    tab.select("4.png")
    tab.type("LYNX")
    tab.page.fill("#search", "")
    tab.page.select_option("#shelf", label="lynx · 2")
    assert tab.labels("all") == ["lynx"] * 2
    tab.select("4.png")
    tab.type("?")
    assert [tab.saved_rows()[f"cat/{n}.png"]["label"] for n in (3, 4)] == ["lynx", "?"]


def test_one_undo_stack_and_keys_that_do_no_harm(review, messy, tmp_path):
    tab = review(messy, unlabelled=tmp_path / "pile")
    tab.press("Space", "Delete", "Enter")  # nothing is selected
    assert tab.tally == ""
    tab.cards("next").nth(2).locator(".accept").click()
    tab.press("ArrowLeft", "ArrowLeft", "Enter", "Delete")  # the keys live after a click
    assert tab.tally == "2 labelled, 1 dropped"
    tab.press("Control+z")
    assert [label != "not labelled yet" for label in tab.labels("next")[:3]] == [True, False, True]
    assert tab.tally == "2 labelled"

    tab.page.click("#name")
    tab.page.locator("#names").get_by_text("cat", exact=True).click()
    before = tab.labels("next")
    tab.press("ArrowDown", "ArrowUp", "x", "u", "Backspace", "Delete", "ArrowDown", "Escape")
    assert (tab.labels("next"), tab.tally) == (before, "3 labelled")
    tab.page.click("#undo")
    tab.press("Delete")
    assert tab.tally == "2 labelled, 1 dropped"
    tab.press(*["Control+z"] * 4)
    assert tab.tally == ""

    tab.select("cat/3.png")
    tab.press("Enter")  # its label is not in doubt, so nothing is suggested
    tab.page.keyboard.down("Delete")
    tab.page.keyboard.down("Delete")  # held down
    tab.page.keyboard.up("Delete")
    assert tab.tally == "1 dropped"


def test_dropping_every_copy_is_warned_of(review, messy):
    tab = review(messy)
    tab.card("duplicates", "cat/0.png").get_by_text("Drop").click()
    assert tab.page.locator(".warning:visible").count() == 0
    tab.card("all", "copy.png").get_by_text("Drop").click()
    assert "Every copy is dropped" in tab.page.inner_text("header")
    assert "Every copy is dropped" in tab.page.inner_text("#duplicates")


def noise_folder(folder, classes, count):
    pixels = np.random.RandomState(0).randint(256, size=(count, 16, 16, 3), dtype=np.uint8)
    for number, image in enumerate(pixels):
        (folder / str(number % classes)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / str(number % classes) / f"#{number} 5%.png")
    return folder


def test_sixty_numbered_classes_are_typed_by_name(review, tmp_path):
    tab = review(noise_folder(tmp_path / "data", 60, 120))
    pairs = [" / ".join(one["classes"]) for one in tab.found["confused"]]
    assert tab.page.locator(".confused th").all_inner_texts() == pairs != []
    tab.page.click("nav >> text=All")
    before = tab.labels("all")
    for name in ("7", "12", "1"):
        tab.type(name)
    assert tab.labels("all") == ["7", "12", "1", *before[3:]]


def test_a_large_dataset_fits_a_phone(review, tmp_path, monkeypatch):
    monkeypatch.setattr(cards, "MAX_PICTURES", 50)
    data = noise_folder(tmp_path / "data", 40, 400)
    shutil.copy(data / "0/#0 5%.png", data / "0/copy.png")
    tab = review(data, width=360)
    assert tab.page.evaluate("document.documentElement.scrollWidth") <= 360
    last = tab.page.locator(".matrix td").last.bounding_box()
    assert 300 < last["x"] + last["width"] <= 360

    for words, section in {"All": "all", "Duplicates": "duplicates", "Doubtful": "suspects"}.items():
        tab.page.click(f"nav >> text={words}")
        expect(tab.cards(section).first).to_be_in_viewport()
    assert tab.cards("suspects").count() == 120
    tab.cards("suspects").last.focus()
    tab.press("ArrowRight")
    assert tab.cards("suspects").count() == 240
    image = tab.cards("suspects").nth(120).locator("img")  # beyond those in the page, it is the file itself
    assert image.get_attribute("src").startswith("file:")
    expect(image).to_have_js_property("naturalWidth", 16)
