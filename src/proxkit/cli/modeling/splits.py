"""Shuffled, stratified, grouped and forward-chaining cross-validation splits."""

import itertools
import warnings
from typing import NamedTuple

import numpy as np
from sklearn.model_selection import GroupKFold, KFold, StratifiedGroupKFold, StratifiedKFold

from proxkit.core.types import Array, Indices

Split = tuple[Indices, Indices]


class Splitter(NamedTuple):
    """A splitting rule. ``classes``, ``groups`` and ``times`` have one entry per row of the table."""

    fold_count: int = 5
    seed: int = 0
    classes: Indices | None = None
    groups: Array | None = None
    times: Array | None = None

    def select_rows(self, rows: Indices) -> "Splitter":
        labels = (None if labels is None else labels[rows] for labels in (self.classes, self.groups, self.times))
        return Splitter(self.fold_count, self.seed, *labels)

    def split_rows(self, rows: Indices, max_count: int | None = None) -> list[Split]:
        """Split ``rows`` into training and test rows, in at most ``max_count`` ways.

        With ``times``, the test rows follow the training rows, and a limit retains the latest splits.
        """
        if self.times is not None:
            times = self.times[rows]
            quantiles = np.arange(1, self.fold_count + 1) / (self.fold_count + 1)
            bounds = np.unique(np.quantile(times, quantiles, method="higher"))
            bounds = np.append(bounds[bounds > times.min()], np.inf)
            intervals = list(itertools.pairwise(bounds))[-(max_count or 0) :]
            return [(rows[times < start], rows[(times >= start) & (times < stop)]) for start, stop in intervals]
        classes, groups = (None if labels is None else labels[rows] for labels in (self.classes, self.groups))
        fold_count = min(self.fold_count, len(rows) if groups is None else len(np.unique(groups)))
        if groups is None:
            cv_class = KFold if classes is None else StratifiedKFold
        else:  # StratifiedGroupKFold loops over the groups in Python.
            cv_class = GroupKFold if classes is None or groups.max() > 2000 else StratifiedGroupKFold
        fold_count = fold_count if classes is None else min(fold_count, int(np.bincount(classes).max()))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The least populated class")
            splits = cv_class(fold_count, shuffle=True, random_state=self.seed).split(rows, classes, groups)
            return list(itertools.islice(((rows[train], rows[test]) for train, test in splits if len(test)), max_count))
