"""`check`, and its page in a real browser."""

import shutil

import pytest
import torch
from PIL import Image
from playwright.sync_api import sync_playwright
from tiny import CLASSES, picture, rows, write_folder

from peft_empl import add, check
from peft_empl.data.sources import read_training_rows
from peft_empl.data.splits import ReadOptions
from peft_empl.evaluation.intervals import jackknife, wilson
from peft_empl.heads.picking import pick

ODD_NAME = '=<img src=x onerror="alert(1)">, é'


@pytest.fixture
def messy(tmp_path):
    """A cat among the dogs, a copy, and an unlabelled pile that holds a labelled image too."""
    data = write_folder(tmp_path / "data", count=8)
    (data / "AnnualCrop").rename(data / ODD_NAME)
    picture("cat", 50).save(data / "golden_retriever/wrong.png")
    shutil.copy(data / "cat/0.png", data / "cat/<b>copy.png")
    write_folder(tmp_path / "pile", count=3, start=7)
    return data


def test_check_finds_the_wrong_label_and_the_copy(clip, cli, messy, tmp_path):
    (found,) = cli(
        "check", "--dataset", messy, "--model", clip.folder, "--unlabelled", tmp_path / "pile", "--json"
    ).json
    worst = found["suspects"][0]
    assert (worst["image"], worst["label"], worst["suggested"]) == (
        f"{messy}/golden_retriever/wrong.png",
        "golden_retriever",
        "cat",
    )
    assert [f"{messy}/cat/0.png", f"{messy}/cat/<b>copy.png"] in [sorted(group) for group in found["duplicates"]]
    assert found["accuracy"] == pytest.approx(25 / 26)
    assert found["interval"][0] < 0.85 < found["accuracy"] < found["interval"][1] < 1
    assert found["recall"] == {ODD_NAME: 1, "cat": 1, "golden_retriever": pytest.approx(8 / 9)}
    assert found["confused"] == [{"classes": ["cat", "golden_retriever"], "images": 1}]
    assert sorted(path.rpartition("/")[2] for path in found["label_next"]) == ["8.png"] * 3 + ["9.png"] * 3
    assert "wrong.png" in cli("check", "--dataset", messy, "--model", clip.folder).out


def test_one_image_a_class_gives_picks_and_no_estimate(clip):
    found = check(rows(count=1), model=clip.folder, unlabelled=[picture("owl", 1)])
    assert (found["accuracy"], found["suspects"], found["label_next"]) == (None, [], ["unlabelled image 0"])


def test_picks_spread_over_what_is_doubtful_and_unlabelled():
    centres = torch.eye(4).repeat_interleave(10, 0) + 0.01 * torch.randn(40, 4)
    probabilities = torch.tensor([[0.5, 0.5]] * 30 + [[1.0, 0.0]] * 10)
    assert sorted(row // 10 for row in pick(centres, torch.eye(4)[:1], probabilities, 2)) == [1, 2]


def test_intervals_against_known_values():
    assert wilson(0.8, 10)[1:] == pytest.approx((0.490, 0.943), abs=1e-3)
    values = torch.rand(4000, generator=torch.Generator().manual_seed(0)).numpy()
    figure = jackknife(lambda rows: {"mean": values[rows].mean()}, ["mean"], 4000)["mean"]
    assert figure.high - figure.value == pytest.approx(2.26 * (1 / 12 / 4000) ** 0.5, rel=0.5)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


def opened(browser, path, **options):
    page, problems = browser.new_page(**options), []
    page.on("pageerror", problems.append)
    page.on("dialog", lambda dialog: problems.append(dialog.dismiss()))
    page.on("request", lambda request: request.url.startswith(("file:", "data:", "blob:")) or problems.append(request))
    page.goto(path.as_uri())
    return page, problems


def test_the_page_saves_a_table_that_trains(clip, browser, messy, tmp_path):
    found = check(messy, model=clip.folder, unlabelled=tmp_path / "pile", report=tmp_path / "review.html")
    page, problems = opened(browser, tmp_path / "review.html")
    assert ODD_NAME in page.inner_text("table")
    page.locator("#suspects .card").first.press("Enter")
    page.locator("#duplicates .card", has_text="<b>copy.png").get_by_text("Drop").click()
    page.locator("#next .card").first.press("1")
    page.locator("#next select").nth(1).focus()
    page.locator("#next select").nth(1).select_option(label="cat")
    page.reload()
    assert page.inner_text("#tally") == "3 labels set, 1 dropped"
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as(table := tmp_path / "elsewhere/corrected.csv")

    assert "\"'=<img" in table.read_text(encoding="utf-8-sig")
    data = read_training_rows(table, ReadOptions())
    expected = {str(path): path.parent.name for path in messy.glob("*/*") if "copy" not in path.name}
    expected |= {
        f"{messy}/golden_retriever/wrong.png": "cat",
        **dict(zip(found["label_next"], [ODD_NAME, "cat"], strict=False)),
    }
    assert {data.name_of(row): data.label_of(row) for row in range(len(data))} == expected
    assert add(clip.folder, table).counts("label").sum() == 27
    assert problems == []


def test_the_page_holds_a_thousand_thumbnails_in_a_narrow_window(clip, browser, tmp_path):
    noise = torch.randint(256, (700, 16, 16, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)).numpy()
    data = [{"image": Image.fromarray(noise[row % 700]), "label": CLASSES[row % 700 % 3]} for row in range(1000)]
    check(data, model=clip.folder, report=tmp_path / "review.html")
    page, problems = opened(browser, tmp_path / "review.html", viewport={"width": 360, "height": 640})
    assert page.locator(".card").count() == 1000
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.locator(".card").last.press("x")
    assert page.inner_text("#tally") == "0 labels set, 1 dropped"
    assert (page.locator("#save").count(), problems) == (0, [])
