"""The review page in a real browser: its keys, its clicks and its layout."""

import shutil

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect
from tiny import picture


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


def test_a_double_click_is_one_decision(review, messy, tmp_path):
    tab = review(messy, unlabelled=tmp_path / "pile")
    tab.card("all", "cat/1.png").get_by_text("Drop").dblclick()
    assert tab.tally == "1 dropped"
    tab.cards("next").first.locator(".accept").dblclick()
    assert tab.tally == "1 labelled, 1 dropped"
    tab.select("cat/3.png")
    tab.page.locator("#decisions .drop").dblclick()  # which moves on to the next image
    assert tab.tally == "1 labelled, 2 dropped"
    tab.select("cat/4.png")
    tab.page.click("#name")
    tab.page.keyboard.type("golden_retriever")
    name = tab.page.locator("#names li").bounding_box()
    drop = tab.page.locator("#decisions .drop").bounding_box()
    assert name["y"] < drop["y"] + drop["height"] / 2 < name["y"] + name["height"]  # the list covers the button
    tab.page.mouse.dblclick(drop["x"] + 5, drop["y"] + drop["height"] / 2)
    assert tab.tally == "2 labelled, 2 dropped"
    tab.page.dblclick("#undo")
    assert tab.tally == "1 labelled, 2 dropped"


def test_a_name_and_two_enters_label_one_image_with_that_name(review, messy, tmp_path):
    (messy / "cat").rename(messy / "medium residential area")
    tab = review(messy, unlabelled=tmp_path / "pile")
    tab.page.evaluate("() => { window.now = 0; performance.now = () => now; }")
    tab.page.click("nav >> text=Label next")
    for name in ("residential", "medium", "Residential", "area\t"):
        tab.type(name)
        tab.press("Enter")
    labels = ["residential", "medium", "residential", "medium residential area", "not labelled yet"]
    assert tab.labels("next")[:5] == labels
    tab.page.evaluate("now = 1000")  # time enough to look at the next image
    tab.press("Enter")
    assert tab.tally == "5 labelled"
    tab.page.click("#name")
    tab.press("Enter", "Enter")  # no name is typed
    assert tab.tally == "5 labelled"


def test_keys_decide_only_on_an_image_in_view(review, messy):
    tab = review(messy)
    for look_elsewhere in (
        tab.page.locator(".matrix").get_by_text("cat", exact=True).click,
        tab.page.locator("nav >> text=Estimate").click,
        lambda: tab.page.select_option("#shelf", "all"),
        lambda: tab.page.evaluate("scrollTo(0, document.body.scrollHeight)"),
    ):
        tab.select("wrong.png", "suspects")
        look_elsewhere()
        tab.press("Space")
        assert tab.tally == ""
    expect(tab.card("suspects", "wrong.png")).to_be_in_viewport()

    tab.page.locator(".matrix").get_by_text("cat", exact=True).click()
    tab.press("ArrowRight")
    assert tab.page.locator("#all .current").count() == 1
    tab.press("Backspace")
    assert tab.tally == "1 dropped"


@pytest.mark.parametrize("width", [1280, 360])
def test_an_example_is_enlarged(review, messy, width):
    tab = review(messy, width)
    tab.select("wrong.png", "suspects")
    example = tab.page.locator("figure img").first
    example.dblclick()
    large = tab.page.locator("#enlarged img").last
    assert large.get_attribute("alt") == example.get_attribute("alt")
    assert min(map(large.bounding_box().get, ("width", "height"))) > 250
    tab.press("Delete", "Enter")  # which only closes it
    assert (tab.page.is_visible("#enlarged"), tab.tally) == (False, "")
    tab.press("Enter")
    assert tab.tally == "1 labelled"


def test_decisions_are_taken_back_after_a_reload_and_in_the_next_round(review, messy):
    tab = review(messy)
    untouched = tab.saved_rows()

    def decide():
        tab.cards("suspects").get_by_text("This is right").click()
        tab.page.locator(".group", has_text="copy.png").get_by_text("Keep all").click()

    decide()
    tab.select("cat/3.png")
    tab.type("golden_retriever")
    tab.page.reload()
    for section, name in {"suspects": "wrong.png", "duplicates": "copy.png", "all": "cat/3.png"}.items():
        tab.card(section, name).get_by_text("Take back").click()
    assert (tab.tally, tab.saved_rows()) == ("", untouched)

    decide()
    tab = review(tab.save())
    for shelf in ("(confirmed) · 1", "(kept as duplicates) · 2"):
        tab.page.select_option("#shelf", label=shelf)
        for card in tab.cards("all").all():
            card.get_by_text("Take back").click()
    assert (tab.tally, tab.saved_rows()) == ("3 taken back", untouched)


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
    monkeypatch.setattr("peft_empl.review.page.MAX_PICTURES", 50)
    # In pure noise no label is doubtful, and the page is to hold hundreds that are.
    monkeypatch.setattr("peft_empl.review.findings.doubts_of_labels", lambda _, labels: 0.9 + 0 * labels)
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
