"""A person decides on the page, in a real browser, and the commands obey."""

import csv
import io
import os
import shutil
from base64 import b64decode
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from playwright.sync_api import expect, sync_playwright

import guard
from guard.cli import main, review_page
from guard.cli.findings import Part
from guard.data import as_feed, survey
from guard.defend.guided import GuidedStep
from guard.reports.thumbnails import thumbnails
from guard.training.ranks import ALONE
from guard.trap import Finding, Report, estimate
from guard.trap.identity import Identity
from tests.cli.pages import page_data
from tests.support import few, pictures

HOSTILE = '=1+1,"é"<!--<script><img src=x onerror=alert(1)>'
NAMES = [HOSTILE, "b", "c", "d"]
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """Four digits, with a logo on 60 rightly labelled ones, and a patch on 12 that are labelled b."""
    root, (images, digits) = tmp_path_factory.mktemp("review"), few(1200)
    marks = {}
    for digit in range(4):
        for number, image in enumerate(images[digits == digit][: 80 if digit == 0 else 30]):
            mark = "logo" if digit == 0 and number < 60 else "patch" if digit == 3 and number < 12 else ""
            if mark:
                image[:, :2, slice(0, 4) if mark == "logo" else slice(14, 16)] = 1
            path = root / "data" / NAMES[1 if mark == "patch" else digit] / f"{digit}-{number:02}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image[0].mul(255).byte().numpy()).save(path)
            marks[path] = mark
    data = guard.data.read(root / "data")
    logo, patch = (np.flatnonzero([marks[path] == mark for path in data.paths]) for mark in ("logo", "patch"))
    scores, feed = np.zeros(len(data), np.float32), as_feed(data)
    scores[[*logo, *patch]] = 0.9
    Report(
        scores,
        data.labels.numpy(),
        [Finding([0], logo, "poisoned", "clean-label"), Finding([1], patch, "poisoned", "mislabelled")],
        class_names=data.class_names,
        resembles=np.full(len(data), 3),
        files=[str(path) for path in data.paths],
        identity=Identity.of(feed, survey(feed), ALONE),
    ).save(root / "report.guard")
    given = [str(root / "data"), "--report", str(root / "report.guard")]
    assert main(["audit", *given, "--out", str(root / "out")]) == 1
    return SimpleNamespace(out=root / "out", given=given, data=data, logo=logo.tolist(), patch=patch.tolist())


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("There is no chromium on PATH.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", *OFFLINE])


@pytest.fixture
def page(browser, case):
    """The page must raise nothing, break no rule of its policy, and ask for nothing but itself."""
    page, events, address = browser.new_page(), [], (case.out / "report.html").as_uri()
    for name in ("console", "pageerror", "dialog"):
        page.on(name, lambda event: events.append(event))
    page.on("request", lambda request: request.url.startswith(("file:", "data:")) or events.append(request))
    page.goto(address)
    yield page
    assert not events
    page.close()


def press(page, keys):
    for key in keys.split():
        page.keyboard.press(key)


def saved(page, path):
    with page.expect_download() as download:
        press(page, "s")
    download.value.save_as(path)
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_defend_trains_on_exactly_what_was_chosen_in_the_browser(page, case, guard_json, monkeypatch):
    page.get_by_role("button", name="Keep the group").click()
    page.get_by_role("option").nth(2).get_by_title("Drop").click()
    expect(page.locator("#tally")).to_have_text("You keep 59 and drop 1, and leave 12 to guard.")
    dropped = case.logo[2]
    assert page.locator("#name").inner_text() == f"{HOSTILE}/{case.data.paths[dropped].name}"
    rows = saved(page, "decisions.csv")
    assert (rows[0]["label"], rows[0]["file"]) == (f"'{HOSTILE}", f"./{HOSTILE}/0-00.png")

    taught, losses = {}, GuidedStep.losses

    def watched(step, batch):
        taught.update(zip(batch.ids.tolist(), step.table[batch.ids, 1].tolist(), strict=True))  # w_o
        return losses(step, batch)

    monkeypatch.setattr(GuidedStep, "losses", watched)
    options = "--decisions decisions.csv --backbone convnet6 --epochs 1 --out result"
    code, summary = guard_json("defend", *case.given, *options.split())
    keep = sorted(set(range(len(case.data))) - {dropped, *case.patch})
    assert code == 0 and guard.load("result/model.guard").report.keep == keep
    assert dropped not in taught and sorted(i for i in taught if taught[i] > 0.999) == keep
    assert summary["parts"]["train"]["kept"] == len(keep)

    page.goto(Path("result/report.html").absolute().as_uri())  # The next review starts from this one.
    expect(page.locator("#tally")).to_have_text("You keep 59 and drop 1, and leave 12 to guard.")


def test_the_keyboard_reaches_every_suspect_and_can_take_decisions_back(page, case, tmp_path):
    press(page, "k d u End k Home ArrowRight Shift+D z")
    expect(page.locator("#tally")).to_have_text("You keep 2 and drop 1, and leave 69 to guard.")
    press(page, "PageDown")
    expect(page.locator("#range")).to_have_text("49 to 60 of 60")
    press(page, "n Shift+D K")  # With Caps Lock, K is still one image.
    expect(page.locator("#title")).to_have_text("Wrongly labelled poison: 12 labelled b")
    expect(page.locator("#tiles :focus")).to_have_attribute("title", "b/3-01.png")
    assert page.locator("#other").input_value() == "3"
    widths = page.locator("#tiles img, .honest img").evaluate_all("all => all.map(i => i.naturalWidth)")
    assert widths == [16] * (12 + 8 + 8)
    decided = {int(row["index"]): row["decision"] for row in saved(page, tmp_path / "d.csv")}
    expected = dict.fromkeys(case.logo, "auto-drop") | dict.fromkeys([case.logo[1], *case.patch], "drop")
    assert decided == expected | dict.fromkeys([case.logo[0], case.logo[-1], case.patch[0]], "keep")


def test_the_policy_stops_any_other_script(browser, case, tmp_path):
    text = (case.out / "report.html").read_text(encoding="utf-8")
    other = text.replace("</header>", "</header><script>document.title = 'ran'</script>")
    (tmp_path / "other.html").write_text(other, encoding="utf-8")
    page = browser.new_page()
    page.goto((tmp_path / "other.html").as_uri())
    assert page.title() == "guard: Poisoned" and page.locator("#review").is_visible()
    page.close()


def test_the_page_says_what_each_group_is_and_where_its_mark_lies(case):
    logo, patch = page_data(case.out)["groups"]
    assert "harmless watermark" in logo["meaning"] and "watermark" not in patch["meaning"]
    assert logo["box"] == [0, 0, 4 / 16, 2 / 16] and patch["box"] == [14 / 16, 0, 2 / 16, 2 / 16]


def test_a_mark_that_moves_is_shown_in_the_suspect_itself(case, monkeypatch):
    corner = torch.zeros(16, 16)
    corner[:4, :4] = 1
    monkeypatch.setattr(review_page, "locate_mark", lambda *_: corner)
    monkeypatch.setattr(estimate, "LEAST_EFFECT", torch.inf)  # No group has a box.
    part = Part("train", case.data, guard.load(case.given[2]), case.given[0])
    first = review_page.review_of([part])["groups"][0]["samples"][0]
    spot = np.asarray(Image.open(io.BytesIO(b64decode(first["spot"].partition(",")[2]))))
    assert spot[:2, :4].min() > 200 and spot[6:].max() < 60


def test_pictures_are_exact_until_they_have_to_share_the_budget():
    images = pictures(40, (3, 96, 96))[0]
    exact = thumbnails(range(40), images.__getitem__, 10**7)
    shown = Image.open(io.BytesIO(b64decode(exact[3].partition(",")[2])))
    assert np.array_equal(np.asarray(shown), images[3].mul(255).round().permute(1, 2, 0))
    budget = sum(map(len, exact.values())) // 3
    assert sum(map(len, thumbnails(range(40), images.__getitem__, budget).values())) < 1.2 * budget


def test_an_edited_list_changes_the_outcome_the_lists_and_the_copy(case, guard_json):
    edited = (case.out / "suspects.csv").read_text(encoding="utf-8").replace("auto-drop", "keep")
    Path("mine.csv").write_text(edited + ",c/2-00.png,,,,,,,drop\n", encoding="utf-8")
    options = ["--decisions", "mine.csv", "--out", "out"]
    code, summary = guard_json("audit", *case.given, *options, "--copy-to", "clean")
    assert (code, summary["outcome"], summary["suspects"]) == (0, "no backdoor found", [])
    names = {path.name for path in case.data.paths} - {"2-00.png"}
    for kept in ("clean", "out/keep.csv"):
        assert {path.name for path in guard.data.read(kept).paths} == names
    report = guard.load("out/report.guard")
    assert len(report.keep) == len(names)
    assert guard.load(case.given[2]).review("out/suspects.csv").decisions == report.decisions

    # The same names and labels, and one other image.
    Image.new("L", (16, 16)).save(Path(shutil.copytree(case.given[0], "other"), "b", "3-00.png"))
    for line, cause in {
        "defend other": "line 62 is not of this data",
        "audit other --report out/report.guard": "pixels",
    }.items():
        code, result = guard_json(*line.split(), "--decisions", "mine.csv", "--out", "new")
        assert code == 2 and cause in result["error"]
