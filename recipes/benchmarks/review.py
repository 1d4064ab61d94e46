"""Measure the review page with many suspects: its size, and how long it takes to write, open and use."""

import argparse
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from playwright.sync_api import sync_playwright

import guard
from guard.cli.audit_page import audit_page
from guard.cli.findings import Part
from guard.data import ArrayDataset, as_tensors
from guard.trap import Finding, Report

OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]
PRESSES = 20


def seconds(work: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    start = clock()
    work()
    return clock() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="labelled images, which are repeated as suspects of the first class")
    parser.add_argument("--suspects", type=int, default=5000)
    parser.add_argument("--size", type=int, default=160)
    options = parser.parse_args()
    images, labels = as_tensors(guard.data.read(options.data, size=options.size))
    honest, suspects = (
        np.arange(0, len(labels), 2),
        np.resize(np.flatnonzero(labels[1::2]) * 2 + 1, options.suspects),
    )
    given = torch.cat([labels[honest], torch.zeros(len(suspects), dtype=torch.long)])
    data = ArrayDataset(images.mul(255).round().byte()[np.r_[honest, suspects]], given)
    members = np.arange(len(honest), len(data))
    findings, truth = [Finding([0], members, "poisoned", "mislabelled")], labels[np.r_[honest, suspects]]
    report = Report(np.ones(len(data)), given.numpy(), findings, resembles=truth.numpy())

    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        path, part = Path(folder, "report.html"), Part("train", data, report, options.data)
        writing = seconds(lambda: path.write_bytes(audit_page([part], {})), time.process_time)
        print(f"{path.stat().st_size / 1e6:.1f} MB, written in {writing:.1f} s of CPU.")
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        page = browser.new_page(viewport={"width": 1366, "height": 768})

        def press(key: str) -> None:
            page.keyboard.press(key)
            page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")

        print(f"Opens in {seconds(lambda: page.goto(path.as_uri())):.2f} s.")
        for name, key in {"an image": "d", "a page": "PageDown", "the group": "Shift+K"}.items():
            times = [seconds(lambda key=key: press(key)) for _ in range(PRESSES)]
            print(f"A key for {name}: {1000 * np.median(times):.0f} ms, until it is drawn.")


if __name__ == "__main__":
    main()
