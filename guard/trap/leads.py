"""A second hearing, by the decoy, for a class with many wrong labels in which no probe showed a gap."""

import torch
from torch import Tensor

from guard.data import Feed
from guard.models.decoy import ConvDecoy
from guard.trap.bank import Bank
from guard.trap.decision import LEAST_EXCESS
from guard.trap.experiment import COMPARED
from guard.trap.groups import baseline, regroup
from guard.trap.search import Candidate, Search
from guard.trap.self_training import learn_triggers, trigger_odds

FEWEST_TAUGHT = 5


def promise(group: Candidate) -> float:
    """Return how well a group that was not confirmed deserves a hearing. Below zero it gets none."""
    evidence = group.evidence
    return min(evidence.excess, evidence.surplus) - LEAST_EXCESS if evidence.variety >= 0.6 else -1.0


def hear(lead: Candidate, own: Bank, search: Search, decoy: ConvDecoy, feed: Feed) -> list[Candidate]:
    """Let the decoy learn a lead's wrongly labelled samples, and return the groups that it then sees.

    Each half of the class is scored by a decoy that learned on the other, so memorising cannot fake a gap.
    """
    read, label, context = search.read, lead.label, search.read.context
    taught = (lead.wrongness > 0.6) & (lead.scores > 0.5) | lead.members & (lead.wrongness > 0.3)
    if taught.sum() < 2 * FEWEST_TAUGHT:
        return []
    others = search.reference.bank.ids[search.reference.others(label)[:COMPARED]].cpu()
    order = taught.byte().argsort(stable=True)
    scores, other_scores = torch.empty(len(order)), torch.empty(len(others), 1)
    for turn, tested in enumerate((order[::2], order[1::2])):
        lesson = feed.select(feed.ids[~torch.isin(feed.ids, lead.ids[tested])])
        positives = lead.ids[taught.index_fill(0, tested, False)]
        learned = learn_triggers(decoy, lesson, read.labels, positives, context.seed + turn, context)
        inside, outside = (
            trigger_odds(learned, [read.view], ids, [label], context) for ids in (lead.ids[tested], others)
        )
        centre, spread = baseline(outside)
        scores[tested] = ((inside - centre) / spread)[:, 0]
        other_scores[turn::2] = ((outside - centre) / spread)[turn::2]
    members: Tensor = taught[:, None]
    for _ in range(4):
        members = regroup(scores[:, None], members)
    parts = scores[:, None], members, other_scores
    return search.judge(label, own, *(part.to(context.device) for part in parts))
