"""A mean with ridge-shrunk row and column offsets."""

from typing import NamedTuple

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg

from proxkit.backends.device_matrix import DeviceMatrix
from proxkit.core.arrays import move_to_host
from proxkit.core.types import Array, Floats
from proxkit.engines.low_rank.subspace import Factors, compute_product_svd
from proxkit.lowrank.observed_entries import ObservedEntries, gather_values


class Offsets(NamedTuple):
    mean: float
    rows: Floats
    columns: Floats

    def compute_entries(self, rows: Array, columns: Array) -> Array:
        return self.mean + gather_values(self.rows, rows) + gather_values(self.columns, columns)

    def subtract_from(self, entries: ObservedEntries) -> ObservedEntries:
        values = (entries.values - self.mean) - gather_values(self.rows, entries.rows)
        return entries._replace(values=values - gather_values(self.columns, entries.columns))

    def absorb_factor_means(self, factors: Factors) -> tuple["Offsets", Factors]:
        """Move the row and column means of ``factors`` into the offsets, leaving their sum unchanged."""
        left, values, right = factors
        rows, columns = compute_column_means(factors.transpose()), compute_column_means(factors)
        grand_mean = float(rows.mean())
        offsets = Offsets(self.mean + grand_mean, self.rows + rows - grand_mean, self.columns + columns - grand_mean)
        return offsets, compute_product_svd((left - left.mean(axis=0)) * values, right - right.mean(axis=0))

    def transpose(self) -> "Offsets":
        return Offsets(self.mean, self.columns, self.rows)


def compute_column_means(factors: Factors) -> Floats:
    return move_to_host(factors.right @ (factors.singular_values * factors.left.mean(axis=0)))


def fit_offsets(entries: ObservedEntries, ridge: float, start: Offsets | None = None) -> Offsets:
    """Minimize ``|values - mean(values) - a[rows] - b[columns]|^2 + ridge * (|a|^2 + |b|^2)`` by Jacobi CG."""
    values, (n, m) = entries.values, entries.shape
    mean, counts = float(values[0] + (values - values[0]).mean()), entries.build_count_matrix()
    apply_counts, apply_transposed = DeviceMatrix(counts), DeviceMatrix(counts.T)

    def apply_coupling(x: Floats) -> Floats:
        return np.append(apply_counts(x[n:]), apply_transposed(x[:n]))

    diagonal, shape = np.maximum(apply_coupling(np.ones(n + m)) + ridge, 1e-300), (n + m, n + m)
    system = LinearOperator(shape, lambda x: diagonal * x + apply_coupling(x), dtype=float)
    margins = np.append(entries.sum_rows(centered := values - mean), entries.sum_columns(centered))
    x0 = None if start is None else np.append(start.rows, start.columns)
    preconditioner = LinearOperator(shape, lambda x: x / diagonal, dtype=float)
    solution = cg(system, margins, x0, rtol=1e-10, maxiter=10 * (n + m), M=preconditioner)[0]
    return Offsets(mean, solution[:n], solution[n:])
