"""A column of a table, before it is encoded."""

from __future__ import annotations

from typing import Literal, NamedTuple

import numpy as np

from proxkit.core.types import Array, Mask

VariableKind = Literal["number", "date", "time", "category"]


class Variable(NamedTuple):
    """A column: numbers with NaN for missing values, or indices into ``levels`` with -1 for missing values.

    Dates are in days since 1970, and times are in hours.
    """

    name: str
    kind: VariableKind
    values: Array
    levels: tuple[str, ...] = ()

    @property
    def is_missing(self) -> Mask:
        return self.values < 0 if self.kind == "category" else np.isnan(self.values)

    def select_rows(self, rows: Array) -> Variable:
        """Return the variable restricted to ``rows``, without unused levels."""
        values = self.values[rows]
        if self.kind != "category":
            return self._replace(values=values)
        is_used = np.bincount(values + 1, minlength=len(self.levels) + 1)[1:] > 0
        levels = tuple(level for level, used in zip(self.levels, is_used, strict=True) if used)
        return self._replace(values=np.append(np.cumsum(is_used) - 1, -1)[values], levels=levels)
