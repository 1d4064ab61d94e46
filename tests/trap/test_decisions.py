"""A person's decisions overrule the search, from Python or from a table."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import guard
from guard.trap import Finding, Report
from guard.trap.identity import Identity

LOGO, POISON, DOUBT = [0, 3, 6], [1, 4], [2, 5]
REPORT = Report(
    scores=np.linspace(0, 1, 12),
    labels=np.arange(12) % 3,
    findings=[
        Finding([0], np.array(LOGO), "poisoned", "clean-label"),
        Finding([1], np.array(POISON), "poisoned", "mislabelled"),
        Finding([2], np.array(DOUBT), "doubtful", "unconfirmed", kept=True),
    ],
    class_names=["ship", "007", "café"],
    files=[f"data/train/{['ship', '007', 'café'][i % 3]}/{i // 3}.png" for i in range(12)],
    identity=Identity(torch.arange(12), torch.ones(2, 1)),
)
SUMS = REPORT.checksums(range(12))


def table(**decisions):
    lines = ["index,file,split,checksum,decision"]
    for i in [*LOGO, *POISON, *DOUBT]:
        lines.append(f"{i},{REPORT.files[i][5:]},train,{SUMS[i]},{decisions.get(f'n{i}', 'auto-drop')}")
    return "\n".join(lines) + "\n"


@pytest.fixture
def review(tmp_path):
    def read(content, report=REPORT):
        (tmp_path / "d.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return report.review(tmp_path / "d.csv")

    return read


def test_keeping_clears_suspects_and_dropping_never_improves_the_outcome(tmp_path):
    first = REPORT.review(keep=torch.tensor(LOGO), drop=[11])
    assert first.targets == [1] and first.suspects == POISON and REPORT.targets == [0, 1]
    assert first.keep == [0, 2, 3, 5, 6, 7, 8, 9, 10]
    assert first.status[[0, 1, 2, 10, 11]].tolist() == ["cleared", "poisoned", "doubtful", "fit", "dropped"]
    assert first.review(drop=POISON).outcome == "poisoned"
    doubted = first.review(keep=POISON, drop=DOUBT)
    assert doubted.outcome == "inconclusive" and "is left out of training" in str(doubted)
    clear = doubted.review(keep=DOUBT)
    assert clear.outcome == "no backdoor found" and "After review: 7 kept, 1 dropped, 0 left" in str(clear)
    assert replace(clear, reason="too few.").outcome == "inconclusive"
    first.save(tmp_path / "r")
    assert guard.load(tmp_path / "r").decisions == first.decisions


def test_label_noise_stays_fit_unless_it_is_dropped():
    noisy = replace(REPORT, findings=[Finding([0], np.array(LOGO), "fit", "label-noise", kept=True)])
    reviewed = noisy.review(keep=[0], drop=[3])
    assert reviewed.status[LOGO].tolist() == ["fit", "dropped", "fit"] and 3 not in reviewed.keep
    assert reviewed.outcome == "no backdoor found"


def test_what_is_dropped_is_withheld_unless_it_serves_against_a_standing_trigger():
    assert np.flatnonzero(REPORT.review(drop=[0, 1, 2, 4, 11]).withheld).tolist() == [0, 2, 11]
    assert np.flatnonzero(REPORT.review(keep=[1], drop=[4]).withheld).tolist() == [4]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"keep": [1], "drop": [1]}, "in both"),
        ({"drop": [12]}, "no index"),
        ({"drop": [-1]}, "no index"),
        ({"keep": REPORT.kept}, "not a mask"),
    ],
)
def test_mistaken_indices_are_refused(given, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        REPORT.review(**given)


EDITED = table(n0="keep", n2="drop")
SAVED = {
    "plain": EDITED,
    "European Excel": EDITED.replace(",", ";").replace("\n", ";;\r\n").encode("cp1252"),
    "Unicode text": EDITED.replace(",", "\t").encode("utf-16"),
    "typed freely": "My review\n\n" + table(n0=" Keep ", n2="DROP", n3="").replace("decision", "Decision"),
    "respelled cells": EDITED.replace("café", "caf?").replace("\n2,", "\n2.00,"),
    "other lines deleted": "\n".join(line for line in EDITED.split("\n") if "auto" not in line),
    "a line added": table(n0="keep") + ",train\\café\\0.png,,,drop\n",
    "another part's line": EDITED + "0,val/ship/0.png,val,s123,drop\n",
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_is_read_as_people_save_it(form, review):
    assert review(SAVED[form]).decisions == {0: True, 2: False}


def test_an_unedited_table_leaves_all_to_guard(review):
    assert review(table()).decisions == review(table(), REPORT.review(keep=LOGO)).decisions == {}


REFUSED = {
    "line 2: the decision is 'yes'": table(n0="yes"),
    "line 2: the decision is '\\?'": table(n0="?"),
    "no column named decision": EDITED.replace("decision", "verdict"),
    "deleting a line decides nothing": table().rsplit("\n", 2)[0],
    "line 9 contradicts": EDITED + EDITED.split("\n")[1].replace("keep", "drop"),
    "line 2 has no checksum, so it may be of other data": EDITED.replace(SUMS[0], ""),
    "line 2 has the checksum of another file": EDITED.replace("ship/0", "ship/3"),
    "'3.png' names 3 of the train files": EDITED + ",3.png,,,drop",
    "the split is 'spare'": EDITED.replace(",train,", ",spare,"),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_an_unclear_table_is_refused_with_the_cause(cause, review):
    with pytest.raises(ValueError, match=cause):
        review(REFUSED[cause])


@pytest.mark.parametrize(
    "change",
    [{"identity": Identity(torch.arange(12).flip(0), torch.ones(2, 1))}, {"labels": np.arange(12) % 2}],
)
def test_decisions_on_other_images_or_labels_are_refused(change, review):
    with pytest.raises(ValueError, match="is not of this data"):
        review(EDITED, replace(REPORT, **change))
