"""One browser for all the tests of the page."""

import csv
import shutil

import pytest
from playwright.sync_api import sync_playwright
from tiny import picture, write_folder

from peft_empl import check


@pytest.fixture
def odd_name():
    return '=<img src=x onerror="alert(1)">, é'


@pytest.fixture
def messy(tmp_path, odd_name):
    """A cat among the dogs, a copy, and an unlabelled pile that holds labelled images too."""
    data = write_folder(tmp_path / "data", count=8)
    (data / "AnnualCrop").rename(data / odd_name)
    picture("cat", 50).save(data / "golden_retriever/wrong.png")
    shutil.copy(data / "cat/0.png", data / "cat/<b>copy.png")
    write_folder(tmp_path / "pile", count=3, start=7)
    return data


@pytest.fixture(scope="session")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium).new_context()


class Tab:
    """A review page, as a person uses it."""

    def __init__(self, page, downloads):
        self.page, self.downloads = page, downloads

    def cards(self, section):
        return self.page.locator(f"#{section} .card")

    def card(self, section, name):
        return self.cards(section).filter(has=self.page.locator(f'.file[title$="{name}"]'))

    def select(self, name, section="all"):
        self.card(section, name).locator("img").click()

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def type(self, name):
        """And then Enter. A tab at the end is the key that completes the name."""
        self.page.keyboard.type(name.removesuffix("\t"))
        self.press(*["Tab"] * name.endswith("\t"), "Enter")

    def labels(self, section):
        return self.cards(section).locator(".label").all_inner_texts()

    @property
    def tally(self):
        return self.page.inner_text("#tally")

    @property
    def offer(self):
        return "".join(self.page.locator("#offer-from:visible").all_inner_texts())

    def save(self):
        with self.page.expect_download() as download:
            self.page.click("#save")
        download.value.save_as(path := self.downloads / download.value.suggested_filename)
        return path

    def saved_rows(self):
        """By the last two parts of each path."""
        with self.save().open(encoding="utf-8-sig", newline="") as file:
            header, *lines = csv.reader(file)
        return {"/".join(line[0].split("/")[-2:]): dict(zip(header[1:], line[1:], strict=True)) for line in lines}


@pytest.fixture
def open_page(browser, tmp_path, monkeypatch):
    """Opens a page in a new tab, with `~` as the test's folder. A script's error or a request fails the test."""
    monkeypatch.setenv("HOME", str(tmp_path))
    problems = []

    def opened(path, width=1280, height=800):
        page = browser.new_page()
        page.set_default_timeout(10_000)
        page.set_viewport_size({"width": width, "height": height})
        page.on("pageerror", lambda error: problems.append(error))
        page.on("dialog", lambda dialog: problems.append(dialog.dismiss()))
        page.on(
            "request", lambda request: request.url.startswith(("file:", "data:", "blob:")) or problems.append(request)
        )
        page.goto(path.as_uri())
        return Tab(page, tmp_path / "Downloads")

    yield opened
    for page in browser.pages:
        page.evaluate("localStorage.clear()")
        page.close()
    assert problems == []


@pytest.fixture
def review(clip, open_page, tmp_path):
    """Checks a dataset, and opens its page. What `check` returned is the tab's `found`."""

    def reviewed(dataset, width=1280, **flags):
        found = check(dataset, model=clip.folder, report=tmp_path / "review.html", **flags)
        tab = open_page(tmp_path / "review.html", width)
        tab.found = found
        return tab

    return reviewed
