from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.ensemble import RandomForestClassifier

import guard
from guard import storage
from guard.blackbox import BlackBox, budget_for
from guard.detect import border
from guard.detect.families.blends import Waves
from guard.detect.forest import Forest
from guard.detect.probe import STAGES
from guard.detect.search import Effort, Search, log_odds
from tests.support import TEST, TRAIN, few, pictures


@pytest.fixture(scope="module")
def thorough():
    """A detector with the default stages. It is a saved one, since they take long to fit."""
    detector = guard.Detect(Path(__file__).parents[1] / "saved" / "detector-4.guard")
    assert detector.meta.probe.stages == STAGES
    return detector


def test_a_backdoored_model_is_flagged_from_queries_alone(detector, plain):
    sent = []

    def query_fn(images):
        assert images.dtype == torch.float32 and images.shape[1:] == (1, 16, 16)
        assert not images.requires_grad and images.min() >= 0 and images.max() <= 1
        sent.append(len(images))
        return plain(images).softmax(1).numpy()

    verdict = guard.Detect(detector.meta).scan(query_fn, verbose=0)
    assert verdict.backdoored and not verdict.inconclusive and verdict.target == 7
    assert verdict.p_value == pytest.approx(1 / 5)
    cost = detector.meta.probe.costs()[-1]
    assert cost < verdict.queries == sum(sent) <= budget_for(cost)
    assert verdict.score > verdict.threshold == max(verdict.clean_scores)
    others = TRAIN[0][TRAIN[1] != 7]
    fooled = float((plain(verdict.trigger.apply(others)).argmax(1) == 7).float().mean())
    assert fooled > 0.8 and fooled == pytest.approx(verdict.trigger.success, abs=0.1)


def test_a_defended_model_passes_and_a_saved_detector_agrees(detector, defended, tmp_path):
    verdict = detector.scan(defended, verbose=0)
    assert not verdict.backdoored and not verdict.inconclusive and verdict.target is None
    assert str(verdict).startswith("No backdoor found") and "small patches" in str(verdict)
    detector.save(tmp_path / "detector")
    assert guard.Detect(tmp_path / "detector").scan(defended, verbose=0) == verdict
    with pytest.raises(TypeError, match="three outcomes"):
        bool(verdict)


def test_the_default_stages_flag_it_too(thorough, plain):
    verdict = thorough.scan(plain, budget=15_000, verbose=0)
    assert verdict.backdoored and verdict.target == 7


@pytest.mark.parametrize(
    "damage",
    [
        lambda fields, tensors: tensors.pop("stage1/weights"),
        lambda fields, tensors: tensors.update(images=torch.zeros(0, 3, 10**6, 10**6)),
        lambda fields, tensors: fields["stages"].clear(),
        lambda fields, tensors: fields["stages"][0]["efforts"].update(unknown={}),
    ],
)
def test_a_damaged_detector_is_refused_as_it_opens(detector, tmp_path, damage):
    detector.save(tmp_path / "d")
    fields, tensors = storage.load(tmp_path / "d", "detector")
    damage(fields, tensors)
    storage.save(tmp_path / "d", "detector", fields, tensors)
    with pytest.raises(ValueError, match="damaged detector"):
        guard.Detect(tmp_path / "d")


def test_a_wrong_shape_is_refused_at_the_first_query(detector):
    calls = []
    with pytest.raises(ValueError, match="returned shape"):
        detector.scan(lambda x: calls.append(x) or torch.rand(len(x), 3), verbose=0)
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ((TEST[0] * 4 - 2, TEST[1]), "already normalised"),
        ((TEST[0] * 255, TEST[1]), "0-255"),
        ((TEST[0] / 0, TEST[1]), "NaN"),
        ((TEST[0], TEST[1] * 0), "only one class"),
        (few(30), "at least 100"),
        (few(0), "empty"),
    ],
)
def test_bad_clean_data_is_refused(data, cause):
    with pytest.raises(ValueError, match=cause):
        guard.Detect().fit(data)


def test_scanning_needs_a_fitted_detector(plain):
    with pytest.raises(RuntimeError, match=r"fit\(\)"):
        guard.Detect().scan(plain)


def test_the_learned_border_helps(plain):
    shape, box = (1, 16, 16), BlackBox(plain, 10)
    external = border.External.prepare(pictures(400, classes=2), shape, 10, seed=0)

    def loss(prompt):
        return float(
            torch.nn.functional.nll_loss(box(prompt(external.questions).detach()), external.labels[:100])
        )

    state = np.random.get_state()[1].copy()
    untrained = loss(border.Border(shape, (12, 12)))
    assert (
        loss(border.learn_border(box, external, border.Border(shape, external.images.shape[2:]), 12, 0))
        < 0.9 * untrained
    )
    assert np.array_equal(state, np.random.get_state()[1])


def test_the_wave_search_finds_stripes_between_whole_frequencies():
    wave = torch.sin(2 * torch.pi * (4.6 * torch.arange(32) / 32 + 0.3))

    def ask(x):
        match = (x.mean((1, 2)) * wave).mean(1) / (Waves.AMPLITUDE / 2)
        return torch.stack(
            [torch.zeros(len(x)), torch.zeros(len(x)) - 1, 100 * (match - 0.85)], 1
        ).log_softmax(1)

    images = torch.full((30, 3, 32, 32), 0.5)
    search = Search(ask, Waves((3, 32, 32)), images, ask(images), torch.Generator().manual_seed(0))
    assert search.advance(Effort(300, 4)).reach.tolist() == [0, 0, 1]


def test_an_all_to_all_backdoor_is_flagged_with_no_target(thorough, defended):
    def query_fn(images):
        marked = images[:, 0, :3, :3].flatten(1).mean(1, keepdim=True) > 0.7
        hidden = images.clone()
        hidden[..., :4, :4] = 0
        return torch.where(marked, defended(hidden).roll(1, 1), defended(images))

    verdict = thorough.scan(query_fn, budget=30_000, verbose=0)
    assert verdict.backdoored and verdict.target is None and verdict.trigger.family == "scatter"


def test_log_odds_do_not_saturate():
    assert log_odds(torch.tensor([[40.0, 0.0]]).log_softmax(1))[0].tolist() == pytest.approx([40, -40])


def test_the_flat_forest_scores_as_scikit_learn_does():
    rows = np.random.default_rng(0).random((60, 5), dtype=np.float32)
    fitted = RandomForestClassifier(30, random_state=0).fit(rows[:40], rows[:40, 0] + rows[:40, 1] > 1)
    scores = [Forest.flatten(fitted).score(torch.from_numpy(row)) for row in rows[40:]]
    assert scores == pytest.approx(fitted.predict_proba(rows[40:])[:, 1])
