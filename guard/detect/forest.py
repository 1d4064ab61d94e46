"""scikit-learn's random forest, kept as plain arrays so that it saves with no pickle."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

TREES = 1000


@dataclass(frozen=True)
class Forest:
    """The nodes of all the trees, end to end. A leaf is its own left and right child."""

    roots: Tensor
    left: Tensor
    right: Tensor
    feature: Tensor
    threshold: Tensor
    value: Tensor

    @classmethod
    def fit(cls, x: Tensor, backdoored: Tensor, seed: int) -> tuple["Forest", Tensor]:
        """Fit a forest, and return it with each row's score from the trees that did not see that row."""
        from sklearn.ensemble import RandomForestClassifier

        forest = RandomForestClassifier(TREES, oob_score=True, random_state=seed).fit(
            x.numpy(), backdoored.numpy()
        )
        return cls.flatten(forest), torch.from_numpy(forest.oob_decision_function_[:, 1].copy())

    @classmethod
    def flatten(cls, forest: object) -> "Forest":
        trees = [estimator.tree_ for estimator in forest.estimators_]  # type: ignore[attr-defined]
        roots = np.cumsum([0] + [tree.node_count for tree in trees[:-1]])
        columns = []
        for root, tree in zip(roots, trees, strict=True):
            leaf, own = tree.children_left < 0, np.arange(tree.node_count)
            left, right = (
                root + np.where(leaf, own, side) for side in (tree.children_left, tree.children_right)
            )
            columns.append((left, right, tree.feature.clip(0), tree.threshold, tree.value[:, 0, 1]))
        return cls(
            torch.from_numpy(roots),
            *(torch.from_numpy(np.concatenate(c)) for c in zip(*columns, strict=True)),
        )

    def score(self, row: Tensor) -> float:
        """Return the probability that one model's features belong to a backdoored model."""
        nodes = self.roots
        for _ in range(len(self.left)):
            goes_left = row.float()[self.feature[nodes]] <= self.threshold[nodes]
            nodes, previous = torch.where(goes_left, self.left[nodes], self.right[nodes]), nodes
            if torch.equal(nodes, previous):
                break
        return float(self.value[nodes].mean())
