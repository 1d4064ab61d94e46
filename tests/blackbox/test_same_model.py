"""One model must give all of a scan's answers, and the saved ones."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import torch

from guard.blackbox import BlackBox, ModelChangedError, budget_for, journal
from guard.blackbox.box import CHECK_EVERY, BudgetSpentError
from guard.blackbox.journal import Journal
from tests.blackbox.toys import IMAGES, logits
from tests.blackbox.unsynced import unsynced  # noqa: F401

QUESTIONS = torch.rand(2 * CHECK_EVERY + 500, 1, 8, 8, generator=torch.Generator().manual_seed(0))


class Server:
    """Answers as ``later`` does while its count of images is in ``during``."""

    def __init__(self, later=None, during=(), form=lambda z: z.softmax(1), noise=0.0, seed=0):
        self.later, self.during, self.form, self.noise, self.sent = later, during, form, noise, 0
        self.random = torch.Generator().manual_seed(seed)

    def __call__(self, images):
        z = logits(images)
        late = torch.tensor([self.sent + i in self.during for i in range(len(z))])
        self.sent += len(z)
        z = torch.where(late[:, None], self.later(z), z) if self.later else z
        return self.form(z + self.noise * torch.randn(z.shape, generator=self.random))


def scan(model, path=None, questions=QUESTIONS, **options):
    with closing(Journal(path or ":memory:")) as answers:
        box = BlackBox(model, 10, journal=answers, **options)
        box.watch(IMAGES)
        box(IMAGES), box(questions)
        box.confirm()
    return box


@pytest.mark.parametrize("start", [100, 3000, len(QUESTIONS)])
@pytest.mark.parametrize("later", [torch.zeros_like, lambda z: z.roll(1, 1), lambda z: z / 2])
def test_a_change_is_noticed_whenever_it_comes_and_its_answers_are_dropped(later, start, tmp_path):
    with pytest.raises(ModelChangedError, match="no longer answers"):
        scan(Server(later, range(start, 10**6)), tmp_path / "a")
    with pytest.raises(BudgetSpentError):
        scan(None, tmp_path / "a")
    scan(Server(), tmp_path / "a")
    with closing(Journal(tmp_path / "a")) as answers:
        saved = BlackBox(None, 10, journal=answers)
        assert torch.allclose(saved(QUESTIONS), BlackBox(Server(), 10)(QUESTIONS), atol=1e-4)


@pytest.mark.parametrize("form", [lambda z: z, lambda z: z.softmax(1).softmax(1), lambda z: z.sigmoid()])
@pytest.mark.parametrize("noise", [0, 0.1])
def test_that_holds_for_other_forms_and_with_no_journal(form, noise):
    box = BlackBox(Server(torch.zeros_like, range(1000, 10**6), form, noise), 10)
    box.watch(IMAGES)
    box(IMAGES)
    with pytest.raises(ModelChangedError):
        box(QUESTIONS)


def test_an_outage_between_two_checks_is_a_doubt_in_the_replay_too(tmp_path):
    box = scan(Server(torch.zeros_like, range(1000, 1100)), tmp_path / "a")
    assert "same score" in box.doubts[0] and scan(None, tmp_path / "a").doubts == box.doubts


@pytest.mark.parametrize("seed", range(5))
def test_a_slightly_random_model_resumes_within_the_budget(seed, tmp_path):
    budget = budget_for(len(IMAGES) + len(QUESTIONS))
    scan(Server(noise=0.2, seed=seed), tmp_path / "a", QUESTIONS[:1280], budget=budget)
    assert not scan(Server(noise=0.2, seed=seed + 10), tmp_path / "a", budget=budget).doubts
    with pytest.raises(ModelChangedError, match="another model"):
        scan(Server(lambda z: z.roll(1, 1), range(10**6), noise=0.2), tmp_path / "a")


def test_a_very_random_model_is_refused_by_its_cause():
    with pytest.raises(ModelChangedError, match="dropout"):
        scan(Server(noise=3))


def test_the_last_check_is_never_crowded_out_of_the_budget():
    model = Server()
    needed = scan(model).queries
    assert model.sent == needed and not scan(Server(), budget=needed).doubts
    with pytest.raises(BudgetSpentError):
        scan(Server(), budget=needed - 1)


@pytest.mark.parametrize("name", ["rounded", "sigmoids"])
def test_answers_saved_by_0_4_0_replay_and_resume(name, tmp_path):
    path = shutil.copy(Path(__file__).with_name("saved") / f"{name}-0.4.0.db", tmp_path)
    form = torch.sigmoid if name == "sigmoids" else lambda z: z.softmax(1).round(decimals=6)
    for model, queries in ((None, 44), (Server(form=form), 48)):
        with closing(Journal(path)) as answers:
            box = BlackBox(model, 10, journal=answers)
            box.watch(IMAGES)
            box(IMAGES[:20] * box(IMAGES[:20]).amin(1).div(-80).view(-1, 1, 1, 1))
            assert box.queries == queries and answers.notes == {}
            assert bool(box.resolution) == (not box.doubts) == (name == "rounded")


def altered(path, script):
    Journal(path).close()
    with closing(sqlite3.connect(path)) as db:
        db.executescript(script)
    return path


ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT max(i) AS images FROM n"


@pytest.mark.parametrize(
    "script",
    [
        f"DROP TABLE spent; CREATE VIEW spent AS {ENDLESS}",
        f"DROP TABLE answers; CREATE VIEW answers AS SELECT images, 0 AS scores FROM ({ENDLESS})",
        f"CREATE TRIGGER t AFTER UPDATE ON spent BEGIN SELECT * FROM ({ENDLESS}); END",
        "UPDATE spent SET images = 'many'",
        "DELETE FROM spent",
        "PRAGMA application_id = 1",
    ],
)
def test_a_file_with_anything_but_the_tables_is_refused_before_it_is_read(script, tmp_path):
    with pytest.raises(ValueError, match="not a file of answers"):
        Journal(altered(tmp_path / "a", script))


def test_a_damaged_answer_and_a_newer_file_are_named(tmp_path):
    scan(Server(), tmp_path / "a", IMAGES)
    with pytest.raises(ValueError, match="damaged"):
        scan(None, altered(tmp_path / "a", "UPDATE answers SET scores = x'00'"), IMAGES)
    with pytest.raises(ValueError, match="newer release"):
        Journal(altered(tmp_path / "a", "PRAGMA user_version = 99"))


def test_a_locked_file_is_called_locked(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "LOCK_WAIT", 0.01)
    with closing(Journal(tmp_path / "a")) as opened, closing(sqlite3.connect(tmp_path / "a")) as other:
        other.execute("BEGIN EXCLUSIVE")
        for use in (lambda: Journal(tmp_path / "a"), lambda: opened.spend(1)):
            with pytest.raises(OSError, match="is locked"):
                use()
