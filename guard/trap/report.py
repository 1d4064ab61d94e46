"""What a search found in a data set."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from guard import storage
from guard.data import Feed
from guard.seeding import digest
from guard.text import html_block
from guard.training.ranks import joined
from guard.trap import saving
from guard.trap.context import Context
from guard.trap.decisions import Row, Samples, read_decisions
from guard.trap.findings import (
    CLEAN_LABEL,
    CLEARED,
    DOUBTFUL,
    DROPPED,
    FIT,
    POISONED,
    UNREAD,
    Finding,
    classes_of,
)
from guard.trap.identity import Identity
from guard.trap.screen import Screen
from guard.trap.summary import summary


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """What ``guard.audit`` or ``Defend.fit`` found. Print it for a summary.

    Attributes:
        scores: One per sample, from 0 to 1: how strongly it shows a trigger. ``status`` has the decision.
            Samples that the loader's sampler never draws have NaN.
        labels: One per sample, or -1 where it was not read or is not known.
        findings: The groups of samples that stand apart, as the search found them.
        reason: Why the data could not be judged, if it could not.
        notes: What the search had to do without, and what training added.
        screens: They recognise the triggers that were found, in other data.
        class_names: Each class's name, if the data had any.
        files: Each sample's file, if the data set is known to read files.
        unindexed: Why samples cannot be named, if they cannot.
        identity: What tells the data that was searched from any other.
        resembles: One per sample: the class, other than its label, that it looks most like, or -1.
        decisions: Whether to keep each sample that a person has decided on, by its index. See ``review``.
    """

    scores: np.ndarray
    labels: np.ndarray
    findings: list[Finding] = field(default_factory=list)
    reason: str = ""
    notes: list[str] = field(default_factory=list)
    screens: list[Screen] = field(default_factory=list)
    class_names: list[str] | None = None
    files: list[str] | None = None
    unindexed: str = ""
    identity: Identity | None = None
    resembles: np.ndarray | None = None
    decisions: dict[int, bool] = field(default_factory=dict)

    @property
    def poisoned(self) -> bool:
        """Whether a backdoor was confirmed. False means none was found, not that there is none."""
        return bool(self.targets)

    @property
    def inconclusive(self) -> bool:
        """Whether some class is doubtful, or there is a ``reason`` why the data could not be judged."""
        return bool(self.doubtful or self.reason)

    @property
    def outcome(self) -> str:
        """One of "poisoned", "inconclusive" and "no backdoor found"."""
        return "poisoned" if self.poisoned else "inconclusive" if self.inconclusive else "no backdoor found"

    @property
    def targets(self) -> list[int]:
        """The classes that a confirmed trigger leads to."""
        return classes_of(self.standing(POISONED))

    @property
    def clean_label_targets(self) -> list[int]:
        """The targets whose poisoned samples all seem to be labelled correctly."""
        wrong = classes_of([finding for finding in self.standing(POISONED) if finding.kind != CLEAN_LABEL])
        return [label for label in self.targets if label not in wrong]

    @property
    def doubtful(self) -> list[int]:
        """The classes with a group that stands sharply apart, but could not be confirmed as poison."""
        return classes_of(self.standing(DOUBTFUL))

    @property
    def status(self) -> np.ndarray:
        """One word per sample: "fit" to train on, "poisoned", "doubtful", or "unread" by the sampler.

        After a review, a suspect that was kept is "cleared", and a fit sample that was not is "dropped".
        """
        status = np.where(np.isnan(self.scores), UNREAD, FIT).astype(f"U{len(POISONED)}")
        status[self.decided(False)] = DROPPED
        for finding in (each for each in self.findings if each.status != FIT):
            status[finding.members] = CLEARED  # Unless it is still a suspect.
        for finding in [*self.standing(DOUBTFUL), *self.standing(POISONED)]:
            status[finding.members] = finding.status
        return status

    @property
    def kept(self) -> np.ndarray:
        """One bool per sample: whether to train on it."""
        kept = ~np.isnan(self.scores)
        for finding in self.findings:
            kept[finding.members] &= finding.kept
        return (kept | self.decided(True)) & ~self.decided(False)

    @property
    def set_apart(self) -> np.ndarray:
        """One bool per sample: whether it is in any of the ``findings``, whatever was decided since."""
        mask = np.zeros(len(self.scores), bool)
        for finding in self.findings:
            mask[finding.members] = True
        return mask

    @property
    def withheld(self) -> np.ndarray:
        """One bool per sample: whether a person dropped it, so that training must not even read it.

        Wrongly labelled poison is the exception, unless most of its class's was cleared. Training uses it
        only against the trigger, so to agree with guard never weakens the defence.
        """
        withheld, status = self.decided(False), self.status
        for target in set(self.targets) - set(self.clean_label_targets):
            poison = (status == POISONED) & (self.labels == target)
            if poison.sum() > (status[self.labels == target] == CLEARED).sum():
                withheld &= ~poison
        return withheld

    @property
    def suspects(self) -> list[int]:
        """Indices into the data set, in order, of the samples that seem to be poisoned."""
        return self._indices(self.status == POISONED)

    @property
    def keep(self) -> list[int]:
        """Indices into the data set, in order, of the samples to train on."""
        return self._indices(self.kept)

    def filter(self, data: Any) -> Any:
        """Return ``data`` without the samples that are left out. Data that was not searched is refused.

        It takes a torch Dataset, arrays, a path, a Hugging Face data set or a WebDataset, with any transform
        and in any order, and returns one of the same kind: for a torch Dataset or a path, a ``Subset``.
        """
        from guard.trap.selection import filtered

        return filtered(self, data)

    def review(
        self,
        path: storage.StrPath | None = None,
        *,
        keep: Iterable[int] = (),
        drop: Iterable[int] = (),
        split: str = "train",
    ) -> Self:
        """Return a report in which a person's decisions overrule the search, and any earlier ones.

        Args:
            path: The CSV file that ``report.html`` saves, or an edited ``suspects.csv``. A file of other data
                is refused.
            keep: Indices of samples to train on as they are. They are suspects no longer.
            drop: Indices of samples to leave out, suspects or not.
            split: The part of the data, in the file, that this is the report of.

        Example::

            report = report.review(keep=report.findings[0].members, drop=[12])
        """
        report = self if path is None else self.with_rows(read_decisions(path), split)
        kept, dropped = self._checked(keep, "keep"), self._checked(drop, "drop")
        if both := kept & dropped:
            raise ValueError(f"Sample {min(both)} is in both keep and drop.")
        decisions = report.decisions | dict.fromkeys(kept, True) | dict.fromkeys(dropped, False)
        return replace(self, decisions=decisions)

    def with_rows(self, rows: Sequence[Row], split: str) -> Self:
        """As ``review``, for a file that has been read."""
        samples = Samples(self.checksums(range(len(self.labels))), self.files or [])
        decided = samples.decided([row for row in rows if row.split == split])
        if all(row.keep is None for row in rows) and set(np.flatnonzero(self.set_apart)) - set(decided):
            raise ValueError(
                "The file holds no decision, and deleting a line decides nothing. Write keep or drop in "
                "the decision column."
            )
        decisions = self.decisions | decided
        return replace(self, decisions={i: keep for i, keep in decisions.items() if keep is not None})

    def checksums(self, indices: Iterable[int]) -> list[str]:
        """Return a code for each of these samples, from its index, its class and its image as stored.

        It starts with a letter, so that no spreadsheet takes it for a number.
        """
        if self.identity is None or self.identity.checksums is None:
            return ["" for _ in indices]
        sums, labels = self.identity.checksums.tolist(), self.labels.tolist()
        names = dict(enumerate(self.class_names or []))
        return [
            "s" + digest(index, names.get(labels[index], str(labels[index])), sums[index])
            for index in indices
        ]

    def untriggered(self, feed: Feed, labels: Tensor, context: Context) -> Tensor:
        """Return the indices of the samples of other data that show none of the triggers found here."""
        ids = feed.ids
        for screen in self.screens if self.poisoned else []:
            ids = screen.passes(feed.select(ids), labels, context) if len(ids) else ids
        cleared = set(classes_of([each for each in self.findings if each.status == POISONED])) - set(
            self.targets
        )
        harmless = torch.isin(labels[feed.ids], torch.tensor([*cleared], dtype=labels.dtype))
        return feed.ids[harmless | torch.isin(feed.ids, ids)]

    def mismatch(self, labels: Tensor, identity: Identity) -> str:
        """Return why this is not the report of data with these labels and this identity, if it is not."""
        if self.identity is None:
            return "it does not record which data it is of"
        if len(labels) != len(self.labels):
            return f"it is of {len(self.labels):,} samples, and the data has {len(labels):,}"
        drawn, known = labels >= 0, torch.from_numpy(self.labels)
        if (unread := drawn & (known < 0)).any():
            return f"sample {int(unread.nonzero()[0])} was not searched"
        if (other := drawn & (labels != known)).any():
            return f"sample {int(other.nonzero()[0])} has another label, or the order differs"
        if self.identity.checksums is None or identity.checksums is None:
            return "the data gives other pixels each time it is read, so it cannot be recognised"
        if (other := drawn & (identity.checksums != self.identity.checksums)).any():
            first = int(other.nonzero()[0])
            return f"the pixels of {int(other.sum()):,} of the samples differ, starting with sample {first}"
        return ""

    def save(self, path: storage.StrPath) -> None:
        """Write the report to one file, which ``guard.load`` opens."""
        joined().write_once(path, lambda: storage.save(path, "report", *self._to_parts()))

    def __str__(self) -> str:
        return summary(self)

    def __repr__(self) -> str:
        return f"<Report: {self}>"

    def _repr_html_(self) -> str:
        return html_block(str(self))

    def standing(self, status: str) -> list[Finding]:
        """The findings of this status, without the members that a person has cleared."""
        standing, cleared = [], self.decided(True)
        for finding in (each for each in self.findings if each.status == status):
            if not cleared[finding.members].any():
                standing.append(finding)
            elif len(members := finding.members[~cleared[finding.members]]):
                classes = sorted(set(finding.classes) & set(self.labels[members].tolist()))
                standing.append(replace(finding, classes=classes or finding.classes, members=members))
        return standing

    def decided(self, keep: bool) -> np.ndarray:
        """One bool per sample: whether a person decided to keep it, or, with False, to drop it."""
        mask = np.zeros(len(self.scores), bool)
        mask[[index for index, decision in self.decisions.items() if decision == keep]] = True
        return mask

    def _checked(self, indices: Iterable[int], name: str) -> set[int]:
        given = [np.asarray(index).item() for index in indices]
        if any(isinstance(index, bool) for index in given):
            raise TypeError(f"{name} takes indices, not a mask. Pass numpy.flatnonzero(mask).")
        checked = set(map(operator.index, given))
        if checked and (unread := checked - set(self._indices(~np.isnan(self.scores)))):
            raise ValueError(f"{name} holds {min(unread)}, which is no index of a sample that was searched.")
        return checked

    def _indices(self, mask: np.ndarray) -> list[int]:
        if self.unindexed:
            raise RuntimeError(f"The samples cannot be named, because {self.unindexed}")
        return np.flatnonzero(mask).tolist()

    def _to_parts(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        return saving.to_parts(self)

    @classmethod
    def _from_parts(cls, fields: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        return cls(**saving.from_parts(fields, tensors))
