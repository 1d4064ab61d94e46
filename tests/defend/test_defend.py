import numpy as np
import pytest
import timm
import torch
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler
from torchvision import transforms

import guard
from guard.data import ArrayDataset, as_tensors
from guard.seeding import seeded
from tests.support import TEST, TRAIN, Operations, few, network, same_weights, tiny_network

AUGMENT = transforms.Compose([transforms.RandomCrop(16, padding=2), transforms.Normalize([0.3], [0.3])])


def assert_names(report, poison):
    caught = len(set(report.suspects) & set(poison))
    assert caught >= 0.95 * len(poison) and caught >= 0.9 * len(report.suspects)


def test_the_backdoor_that_plain_training_learns_is_kept_out(plain, defended, attack):
    assert plain.evaluate(TEST, attack=attack).attack_success > 0.9
    result = defended.evaluate(TEST, attack=attack)
    assert result.attack_success < 0.05
    assert result.accuracy > 0.93 and result.target_accuracy > 0.9 and result.recovery > 0.8


def test_the_report_names_the_target_and_the_samples(defended, poisoned):
    report = defended.report
    assert report.poisoned and report.targets == [7] and not report.inconclusive
    assert report.scores.shape == (len(poisoned),)
    assert_names(report, poisoned.indices)


def test_the_result_is_the_backbone_alone(defended):
    assert not defended.training and torch.equal(defended(TEST[0]), defended.backbone(TEST[0]))
    assert list(defended.state_dict()) == [f"backbone.{key}" for key in network().state_dict()]


def test_with_no_poison_it_is_exactly_plain_training():
    loader = DataLoader(ArrayDataset(*TRAIN, AUGMENT), batch_size=50, shuffle=True)
    model = guard.Defend(tiny_network()).fit(loader, epochs=2, verbose=0)
    assert not model.report.poisoned and not model.report.inconclusive and model.report.suspects == []
    assert str(model.report).startswith("No backdoor found")
    assert same_weights(model, guard.Plain(tiny_network()).fit(loader, epochs=2, verbose=0))


def test_suspects_index_the_loaders_subset_through_augmentation_and_a_sampler():
    poisoned = guard.attacks.Blend(target=2, seed=3).poison(TRAIN, 0.1, transform=AUGMENT)
    loader = DataLoader(Subset(poisoned, range(100, 1200)), 32, sampler=SubsetRandomSampler(range(1000)))
    report = guard.audit(loader, verbose=0)
    assert_names(report, [index - 100 for index in poisoned.indices if 100 <= index < 1100])
    assert np.isnan(report.scores[1000:]).all() and not np.isnan(report.scores[:1000]).any()
    assert set(report.status[1000:]) == {"unread"} and max(report.keep) < 1000


def test_a_vit_is_defended(poisoned, defended, attack):
    success = {}
    for kind, options in ((guard.Plain, {}), (guard.Defend, {"report": defended.report})):
        with seeded(0):
            sizes = {"img_size": 16, "patch_size": 4, "embed_dim": 32, "depth": 2, "num_heads": 2}
            vit = timm.create_model("vit_tiny_patch16_224", in_chans=1, num_classes=10, **sizes)
        model = kind(vit).fit(as_tensors(poisoned), epochs=15, batch_size=32, verbose=0, **options)
        success[kind] = model.evaluate(TEST, attack=attack).attack_success
    assert success[guard.Plain] > 0.8 and success[guard.Defend] < 0.15


def test_the_paper_objective_trains_both_branches_and_keeps_one():
    backbone = tiny_network()
    optimizer = torch.optim.SGD(backbone.parameters(), 0.01, momentum=0.9)
    model = guard.Defend(backbone, objective="paper", alpha=guard.defend.linear_alpha(2, 0, 1))
    seen = []
    watch = guard.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(model.decoy_logits(few(4)[0])))
    history = model.compile(optimizer).fit(few(), epochs=3, callbacks=[watch], verbose=0).history.history
    # Alpha has reached 0 by the end of the warm-up, so the decoupling terms never count.
    assert history["loss"] == pytest.approx(
        [c + h for c, h in zip(history["L_c"], history["L_h"], strict=True)]
    )
    assert history["L_dpp"][1] == 0 < history["L_dpp"][2] and not torch.equal(seen[1], seen[2])
    with pytest.raises(RuntimeError, match="only while fit"):
        model.decoy_logits(few(4)[0])
    assert len(optimizer.param_groups) == 1 and len(optimizer.state) == len(list(backbone.parameters()))


@pytest.mark.parametrize("options", [{"objective": "best"}, {"alpha": -1}])
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        guard.Defend(tiny_network(), **options)


def test_inference_runs_exactly_the_backbones_operations(defended):
    def operations(module):
        with Operations() as recorded:
            module(images)
        return recorded.seen

    images = TEST[0][:4]
    assert operations(defended) == operations(defended.backbone) != []
    assert len(list(defended.parameters())) == len(list(network().parameters()))
