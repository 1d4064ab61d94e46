import pytest
import torch

from guard.detect.judge import Judge
from guard.detect.search import sureness


def judge_of(honest):
    """Its clean shadows hardly move, as those of very few images do."""
    backdoored = torch.arange(40) % 2 == 1
    reach = torch.where(backdoored, 0.95, torch.linspace(0.1, 0.2, 40)).view(40, 1, 1)
    return Judge.fit(reach, torch.tensor([honest]), torch.zeros(40), backdoored)


@pytest.mark.parametrize(
    ("honest", "reach", "flagged"), [(0.6, 0.6, False), (0.6, 0.9, True), (0.15, 0.6, True)]
)
def test_reach_that_clean_models_show_is_not_flagged_however_stiff_the_shadows(honest, reach, flagged):
    judge = judge_of(honest)
    assert (judge.score(torch.tensor([[reach]]), 0) > judge.threshold(0.05)) == flagged


def test_a_margin_just_under_the_usual_counts_nearly_in_full():
    margins, usual = torch.tensor([0.0, 4.5, 9.0]), torch.linspace(4.9, 5.1, 21)
    assert sureness(margins, usual, ranked=False).tolist() == pytest.approx([0, 0.9, 1])
    assert sureness(margins, usual, ranked=True).tolist() == [0, 0, 1]
