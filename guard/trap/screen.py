"""What a trap has learned: enough to recognise its triggers in any images, and to be saved."""

import copy
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from guard import storage
from guard.data import Batch, Feed
from guard.data.views import can_show
from guard.models.decoy import ConvDecoy
from guard.trap.context import Context
from guard.trap.file_views import file_view
from guard.trap.groups import Probes
from guard.trap.lenses import extract_features
from guard.trap.pixels import PixelScale
from guard.trap.search import EVERY_CLASS
from guard.trap.self_training import trigger_odds
from guard.trap.views import steady_view
from guard.trap.whitening import Whitener

NEVER = -30.0


@dataclass(frozen=True, eq=False)
class Screen:
    """The probes and the decoy of one view of the data. It needs no encoder.

    Attributes:
        scale: The images that it looks at.
        decoy: Its output c is the log-odds of class c's trigger, for the classes in ``margins``.
        margins: For those classes, the log-odds at which ``decoy`` is believed.
        whiteners: Those of the lenses that the probes use.
        probes: For each confirmed group, its class or ``EVERY_CLASS``, and a probe that is positive on it.
        file_view: The name of the view of the files that it looks at, or none for the data as given.
    """

    scale: PixelScale
    decoy: ConvDecoy
    margins: dict[int, float] = field(default_factory=dict)
    whiteners: list[Whitener] = field(default_factory=list)
    probes: list[tuple[int, Probes]] = field(default_factory=list)
    file_view: str = ""

    @property
    def shape(self) -> tuple[int, ...]:
        """The C×H×W of the images that it looks at."""
        return self.scale.shape

    @property
    def catches(self) -> bool:
        """Whether it knows any trigger."""
        return bool(self.margins or self.probes)

    def probe_scores(self, pixels: Tensor, labels: Tensor) -> Tensor:
        """Return each image's highest score among the probes that apply to its class."""
        raw, scores = extract_features(pixels), [torch.full_like(labels, NEVER, dtype=torch.float32)]
        vectors = {whitener.lens: whitener(raw[whitener.lens]) for whitener in self.whiteners}
        for label, probe in self.probes:
            scores.append(probe(vectors).where((labels == label) | (label == EVERY_CLASS), NEVER))
        return torch.stack(scores).amax(0)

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
            if not can_show(feed.dataset, self.file_view):
                return feed.ids
            feed = file_view(feed, labels, self.shape, self.file_view)
        view, here = steady_view(feed.on(context.device)), self.to(context.device)

        def highest(batch: Batch) -> Tensor:  # The training data may have been searched in a mirrored view.
            pixels, given = self.scale(batch), labels[batch.ids.cpu()].to(context.device)
            return here.probe_scores(pixels, given).maximum(here.probe_scores(pixels.flip(-1), given))

        odds, probed = here.decoy_odds([view], labels, context), [label for label, _ in self.probes]
        ids = view.ids[torch.isin(labels[view.ids], torch.tensor(probed)) | (EVERY_CLASS in probed)]
        if len(ids):
            odds[ids] = odds[ids].maximum(context.collect(view.select(ids), highest))
        return feed.ids[odds[feed.ids] <= 0]

    def to(self, device: torch.device) -> Self:
        """Return a copy that is on this device."""
        return replace(
            self,
            decoy=copy.deepcopy(self.decoy).to(device),
            whiteners=[whitener.to(device) for whitener in self.whiteners],
            probes=[(label, probe.to(device)) for label, probe in self.probes],
        )

    def to_parts(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The fields and the tensors that a report's file holds of it."""
        tensors = storage.nest("decoy", self.decoy.state_dict())
        for whitener in self.whiteners:
            tensors |= storage.nest(f"whiteners/{whitener.lens}", whitener.tensors)
        for index, (_, probe) in enumerate(self.probes):
            tensors |= storage.nest(f"probes/{index}", {"bias": probe.bias, **probe.directions})
        fields = asdict(self.scale) | {
            "widths": [block.conv.out_channels for block in self.decoy.blocks],  # type: ignore[union-attr]
            "classes": self.decoy.head.out_features,
            "margins": list(self.margins.items()),
            "lenses": [whitener.lens for whitener in self.whiteners],
            "probes": [label for label, _ in self.probes],
            "file_view": self.file_view,
        }
        return fields, tensors

    @classmethod
    def from_parts(cls, fields: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        with torch.device("meta"):  # The file's weights take the memory, not the sizes that it declares.
            decoy = ConvDecoy(fields["shape"][0], fields["widths"], fields["classes"])
        decoy.load_state_dict(storage.unnest("decoy", tensors), assign=True)
        lenses, probes = fields["lenses"], []
        for index, label in enumerate(fields["probes"]):
            saved = storage.unnest(f"probes/{index}", tensors)
            probes.append((label, Probes({name: saved[name] for name in lenses}, saved["bias"])))
        whiteners = [Whitener(name, storage.unnest(f"whiteners/{name}", tensors)) for name in lenses]
        scale = PixelScale(tuple(fields["shape"]), fields["black"], fields["white"])
        return cls(scale, decoy.eval(), dict(fields["margins"]), whiteners, probes, fields["file_view"])
