import pytest
import torch

from guard.data import Preprocess


@pytest.mark.parametrize(
    ("size", "sides"), [(32, (32, 32)), ([32], (32, 32)), ((16, 24), (16, 24)), (None, (8, 8))]
)
def test_a_lone_number_stands_for_every_channel_or_both_sides(size, sides):
    assert torch.allclose(
        Preprocess(0.5, 0.25, size)(torch.ones(1, 3, 8, 8)), torch.full((1, 3, *sides), 2.0)
    )


@pytest.mark.parametrize("size", [0, 1.5, (3, 32, 32), "32"])
def test_any_other_size_is_refused_by_name(size):
    with pytest.raises(ValueError, match="size must be"):
        Preprocess(size=size)
