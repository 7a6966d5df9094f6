"""The arguments of an estimator's ``fit``, which have one entry per row."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from proxkit.cli.modeling.auxiliary import compute_offset
from proxkit.core.types import Array, Floats, Indices
from proxkit.tabular.variable import Variable

_MAX_STORED_COLUMNS_PER_VARIABLE = 8  # The encoder stores a wider matrix as sparse.


class Sample(NamedTuple):
    X: Any  # A Polars frame, which the estimators encode per fold, or a sparse matrix.
    y: Array  # Numbers, a column per target, class indices, or the structured array of a survival outcome.
    sample_weight: Floats | None = None
    offset: Floats | None = None
    trials: Floats | None = None

    @property
    def row_count(self) -> int:
        return len(self.y)

    @property
    def weights(self) -> Floats:
        return np.ones(self.row_count) if self.sample_weight is None else self.sample_weight

    @property
    def fit_params(self) -> dict[str, Any]:
        return {name: values for name, values in zip(self._fields[2:], self[2:], strict=True) if values is not None}

    @property
    def entry_count(self) -> int:
        """The approximate storage of the encoded matrix, in numbers."""
        if not isinstance(self.X, pl.DataFrame):
            return 2 * self.X.nnz
        return self.row_count * min(self.count_encoded_columns(), _MAX_STORED_COLUMNS_PER_VARIABLE * self.X.width)

    def count_encoded_columns(self) -> int:
        """A factor has a column per level that occurs, including the missing value, other than its reference."""
        factors = self.X.select(pl.selectors.enum()) if isinstance(self.X, pl.DataFrame) else ()
        return self.X.shape[1] + sum(max(factor.alias("").n_unique() - 2, 0) for factor in factors)

    def select_rows(self, rows: Indices) -> "Sample":
        return Sample(*(None if values is None else values[rows] for values in self))


def create_sample(
    predictors: Sequence[Variable], targets: Sequence[Variable], auxiliary: Mapping[str, Variable]
) -> Sample:
    X, values = pl.DataFrame(list(map(_create_series, predictors))), {k: v.values for k, v in auxiliary.items()}
    y = np.column_stack([target.values for target in targets]) if len(targets) > 1 else targets[0].values
    if "event" in values:
        fields = {"start": values.get("start"), "stop" if "start" in values else "time": targets[0].values}
        fields |= {"event": values["event"] > 0, "strata": values.get("strata")}
        fields = {name: field for name, field in fields.items() if field is not None}
        y = np.asarray(np.rec.fromarrays(list(fields.values()), names=",".join(fields)))
    return Sample(X, y, values.get("weights"), compute_offset(auxiliary), values.get("trials"))


def _create_series(variable: Variable) -> pl.Series:
    """An Enum keeps the order of the levels, whose first is the reference."""
    if variable.kind != "category":
        return pl.Series(variable.name, variable.values)
    levels = pl.Series([*variable.levels, None], dtype=pl.Enum(variable.levels))
    return levels.gather(variable.values).alias(variable.name)  # Named last, since Polars reads "^a$" as a pattern.
