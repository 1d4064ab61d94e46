"""What a trap has learned: enough to recognise its triggers in any images, and to be saved."""

import copy
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from guard import storage
from guard.data import Batch, Feed
from guard.data.corners import paths_of
from guard.models.decoy import ConvDecoy
from guard.trap.context import Context
from guard.trap.file_views import file_view
from guard.trap.lenses import Features, Whitener, extract_features
from guard.trap.self_training import trigger_odds
from guard.trap.views import steady_view

EVERY_CLASS = -1
STEEPNESS = 16.0  # The log-odds of a group's median member.
NEVER = -30.0


@dataclass(frozen=True, eq=False)
class LinearProbe:
    """Picks one group out of one class, or out of ``EVERY_CLASS``, through one lens.

    An image's score is its whitened features times ``direction``, plus ``bias``. Members score above
    ``cut``, and their median is ``top``.
    """

    label: int
    whitener: Whitener
    direction: Tensor
    bias: float
    cut: float
    top: float

    def log_odds(self, features: Features) -> Tensor:
        """Return the log-odds that each image belongs to the group."""
        scores = self.whitener(features[self.whitener.lens]) @ self.direction + self.bias
        return STEEPNESS * (scores - self.cut) / max(self.top - self.cut, 1e-3)


@dataclass(frozen=True, eq=False)
class Screen:
    """The networks and the probes of one view of the data.

    Attributes:
        shape: The C×H×W of the images that it looks at.
        pixel_std: The standard deviation of their pixels.
        scout: The decoy after it has learned the labels. It serves as a lens.
        decoy: The decoy after it has learned the triggers. Its output c is the log-odds of class c's.
        margins: For each target class, the log-odds at which ``decoy`` is believed.
        probes: Those of the groups that were confirmed as poison.
        file_view: The name of the view of the files that it looks at, or none for the data as given.
    """

    shape: tuple[int, ...]
    pixel_std: float
    scout: ConvDecoy
    decoy: ConvDecoy
    margins: dict[int, float] = field(default_factory=dict)
    probes: list[LinearProbe] = field(default_factory=list)
    file_view: str = ""

    @property
    def catches(self) -> bool:
        """Whether it knows any trigger."""
        return bool(self.margins or self.probes)

    def features(self, batch: Batch) -> Features:
        return extract_features(batch.resized(self.shape[1:]).x, self.scout, self.pixel_std)

    def probe_odds(self, probes: list[LinearProbe], view: Feed, labels: Tensor, context: Context) -> Tensor:
        """Return each sample's highest log-odds among the probes that apply to its class."""
        odds = torch.full((len(labels),), NEVER)
        for label in dict.fromkeys(probe.label for probe in probes):

            def highest(batch: Batch, label: int = label) -> Tensor:
                features = self.features(batch)
                return torch.stack([p.log_odds(features) for p in probes if p.label == label]).amax(0)

            if len(ids := view.ids if label == EVERY_CLASS else view.ids[labels[view.ids] == label]):
                odds[ids] = odds[ids].maximum(context.collect(view.select(ids), highest))
        return odds

    def decoy_odds(self, views: list[Feed], labels: Tensor, context: Context) -> Tensor:
        """Return the decoy's log-odds, less its margin, for the samples of the target classes."""
        odds = torch.full((len(labels),), NEVER)
        for label, margin in self.margins.items():
            ids = views[0].ids[labels[views[0].ids] == label]
            odds[ids] = trigger_odds(self.decoy, views, ids, [label], context)[:, 0] - margin
        return odds

    def passes(self, feed: Feed, labels: Tensor, context: Context) -> Tensor:
        """Return the indices of the samples of other data, such as validation data, that show no trigger."""
        if self.file_view:
            if not paths_of(feed.dataset):
                return feed.ids
            feed = file_view(feed, labels, self.shape, self.file_view)
        view, here = steady_view(feed.on(context.device)), self.to(context.device)
        # The training data may have been searched in a mirrored view.
        mirrored = view.mapped(lambda images: images.flip(-1))
        odds = [here.probe_odds(self.probes, each, labels, context) for each in (view, mirrored)]
        trapped = torch.stack([*odds, here.decoy_odds([view], labels, context)]).amax(0) > 0
        return feed.ids[~trapped[feed.ids]]

    def to(self, device: torch.device) -> Self:
        """Return a copy whose networks are on this device."""
        scout, decoy = (copy.deepcopy(network).to(device) for network in (self.scout, self.decoy))
        return replace(self, scout=scout, decoy=decoy)

    def to_parts(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The fields and the tensors that a report's file holds of it."""
        tensors = storage.nest("scout", self.scout.state_dict()) | storage.nest(
            "decoy", self.decoy.state_dict()
        )
        for index, probe in enumerate(self.probes):
            tensors |= storage.nest(
                f"probes/{index}", {"direction": probe.direction, **probe.whitener.tensors}
            )
        fields = {
            "shape": self.shape,
            "pixel_std": self.pixel_std,
            "widths": [block.conv.out_channels for block in self.scout.blocks],  # type: ignore[union-attr]
            "classes": self.scout.head.out_features,
            "margins": list(self.margins.items()),
            "probes": [
                {"label": p.label, "lens": p.whitener.lens, "bias": p.bias, "cut": p.cut, "top": p.top}
                for p in self.probes
            ],
            "file_view": self.file_view,
        }
        return fields, tensors

    @classmethod
    def from_parts(cls, fields: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        def network(name: str) -> ConvDecoy:
            with torch.device("meta"):  # The file's weights take the memory, not the sizes that it declares.
                decoy = ConvDecoy(fields["shape"][0], fields["widths"], fields["classes"])
            decoy.load_state_dict(storage.unnest(name, tensors), assign=True)
            return decoy.eval()

        probes = []
        for index, each in enumerate(fields["probes"]):
            saved = storage.unnest(f"probes/{index}", tensors)
            direction, whitener = saved.pop("direction"), Whitener(each["lens"], saved)
            probes.append(
                LinearProbe(each["label"], whitener, direction, each["bias"], each["cut"], each["top"])
            )
        networks, margins = (network("scout"), network("decoy")), dict(fields["margins"])
        return cls(
            tuple(fields["shape"]), fields["pixel_std"], *networks, margins, probes, fields["file_view"]
        )
