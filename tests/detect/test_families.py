"""What every registered family must do."""

import pytest
import torch

from guard.detect import Trigger
from guard.detect.classifier import EVERY, shipped
from guard.detect.families import FAMILIES, register
from guard.detect.plan import STAGES
from guard.detect.templates import Grid, Templates
from guard.seeding import generator
from tests.support import pictures

every_family = pytest.mark.parametrize("key", FAMILIES)


@every_family
@pytest.mark.parametrize("shape", [(3, 20, 28), (1, 67, 53), (4, 12, 12)])
def test_it_changes_images_the_same_way_in_any_batch(key, shape):
    images, random, family = torch.rand(6, *shape, generator=generator(1)), generator(0), FAMILIES[key](shape)
    prompts = family.sample(4, random)[[0, 0, 1, 2, 3, 3]]
    together = family.apply(prompts, images.clone())
    assert together.min() >= 0 and together.max() <= 1 + 1e-6 and (together != images).flatten(1).any(1).all()
    alone = [family.apply(prompts[i, None], images[i, None].clone()) for i in range(6)]
    assert torch.allclose(together, torch.cat(alone), atol=1e-5)


@every_family
def test_its_suggestions_are_prompts_like_any_other(key):
    family = FAMILIES[key]((3, 20, 28))
    suggested = family.suggest(Templates.blank(Grid(family.shape), 3))
    assert suggested.shape[1] == family.sample(1, generator(0)).shape[1]


@every_family
def test_its_trigger_leaves_the_callers_images_alone(key):
    images = pictures(3)[0]
    prompt = FAMILIES[key]((3, 32, 32)).sample(1, generator(0))[0]
    marked = Trigger(key, tuple(prompt.tolist()), (3, 32, 32), 0, 1).apply(images)
    assert torch.equal(images, pictures(3)[0]) and not torch.equal(marked, images)


def test_each_is_searched_and_has_an_offset_and_a_description_of_its_own():
    assert {key for stage in STAGES for key in stage.efforts} == set(FAMILIES)
    assert all(set(classifier.offsets) == {*FAMILIES, EVERY} for classifier in shipped().values())
    assert len({family.description for family in FAMILIES.values()}) == len(FAMILIES)


def test_a_key_cannot_be_taken_twice():
    with pytest.raises(ValueError, match="already belongs to Patches"):
        register("patch")(FAMILIES["wave"])
