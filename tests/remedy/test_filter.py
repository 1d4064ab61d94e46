import pytest
import torch
from scipy.stats import binom

import guard
from guard import storage
from guard.remedy.filter import _allowed
from guard.seeding import generator
from tests.support import TEST, network

# Shuffled, because the digits come by writer, and the rate holds for inputs from the same source.
IMAGES, LABELS = (part[torch.randperm(len(TEST[1]), generator=generator(0))] for part in TEST)
CLEAN, UNSEEN = (IMAGES[:300], LABELS[:300]), IMAGES[300:]


@pytest.fixture(scope="module")
def screen(plain):
    return guard.Filter(plain, encoder=None).fit(CLEAN)


@pytest.fixture(scope="module")
def triggered(attack):
    return attack.apply(UNSEEN[LABELS[300:] != 7])


def test_it_rejects_triggered_images_and_few_clean_ones(screen, triggered):
    assert screen.rejects(triggered).float().mean() > 0.9
    assert screen.rejects(UNSEEN).float().mean() < 0.03
    assert torch.equal(screen.rejects(triggered[:1].mul(255).round().byte()), screen.rejects(triggered)[:1])


def test_the_user_picks_the_false_alarm_rate(plain):
    loose = guard.Filter(plain, false_alarm_rate=0.3, encoder=None).fit(CLEAN)
    assert 0.15 < loose.rejects(UNSEEN).float().mean() < 0.33
    with pytest.raises(ValueError, match="at least 460 distinct clean images"):
        guard.Filter(plain, false_alarm_rate=0.005, encoder=None).fit(CLEAN)
    with pytest.raises(ValueError, match="false_alarm_rate must lie"):
        guard.Filter(plain, false_alarm_rate=2)


@pytest.mark.parametrize(("count", "rate"), [(113, 0.02), (114, 0.02), (1000, 0.02), (2000, 0.3)])
def test_the_threshold_is_the_lowest_that_holds_the_rate_nine_times_in_ten(count, rate):
    above = _allowed(count, rate)
    assert binom.cdf(above, count, rate) <= 0.1 < binom.cdf(above + 1, count, rate)


def test_a_wrapped_model_abstains_at_one_query_an_image(plain, triggered, attack):
    sent = []
    screen = guard.Filter(lambda x: sent.append(len(x)) or plain(x), encoder=None).fit(CLEAN)
    images, guarded = torch.cat([UNSEEN, triggered]), screen.wrap()
    rejected = screen.rejects(images)
    sent.clear()
    answers = guarded(images)
    assert sum(sent) == len(images) and torch.equal(answers.argmax(1) == 10, rejected)
    assert torch.allclose(answers[~rejected, :10], plain.predict(images[~rejected]), atol=0.02)
    result = guard.evaluate(guarded, (UNSEEN, LABELS[300:]), attack=attack)
    assert result.accuracy > 0.9 and result.attack_success < 0.1


def test_a_saved_filter_remembers_how_to_read_the_model(plain, triggered, encoder, tmp_path):
    def percentages(images):
        return 100 * plain(images).softmax(1)

    screen = guard.Filter(percentages, encoder=encoder).fit(CLEAN)
    screen.save(path := tmp_path / "filter.guard")
    loaded = guard.load(path, query_fn=percentages, encoder=encoder)
    for images in (triggered[:1], UNSEEN):
        assert torch.allclose(loaded.scores(images), screen.scores(images), atol=1e-3)
    for options, cause in [
        ({}, "as query_fn="),
        ({"query_fn": network().eval(), "encoder": encoder}, "another model"),
        ({"query_fn": percentages, "encoder": None}, "another encoder"),
        ({"query_fn": percentages, "encoder": torch.nn.Flatten()}, "another encoder"),
    ]:
        with pytest.raises(ValueError, match=cause):
            guard.load(path, **options)
    with pytest.raises(OSError, match="could not be had"):
        guard.load(path, query_fn=percentages)
    storage.save(path, "filter", storage.load(path, "filter")[0], {})
    with pytest.raises(ValueError, match="damaged"):
        guard.load(path, query_fn=percentages)


def test_inputs_that_it_cannot_judge_are_refused(plain, screen):
    for images, cause in [(UNSEEN[..., :8], "shape"), (UNSEEN * 255, "0-255"), (UNSEEN * torch.nan, "NaN")]:
        with pytest.raises(ValueError, match=cause):
            screen.rejects(images)
    with pytest.raises(RuntimeError, match=r"fit\(\)"):
        guard.Filter(plain).rejects(UNSEEN)
    with pytest.raises(ValueError, match="chance is"):
        guard.Filter(plain, encoder=None).fit((CLEAN[0], CLEAN[1].roll(1)))
