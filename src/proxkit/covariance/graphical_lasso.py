"""The `GraphicalLasso` estimator."""

import math
from typing import Any, Self

import numpy as np

from proxkit.core import validation
from proxkit.core.labels import is_pandas
from proxkit.core.tolerances import EPS
from proxkit.core.types import Floats
from proxkit.covariance.base import BaseGraphicalLasso, compute_sample_covariance

_SYMMETRY_TOLERANCE = 1e-6  # On the scale of a correlation. It admits a matrix computed in float32.


class GraphicalLasso(BaseGraphicalLasso):
    """Sparse inverse covariance estimation, with the parameters and attributes of scikit-learn's class.

    For the sample covariance ``S``, the precision matrix ``P`` minimizes::

        trace(S @ P) - log det P + alpha * sum(abs(P[i, j]) for i != j)

    A constant column has no finite precision. It gets no edges, and 1e-8 times the smallest positive variance.

    Parameters
    ----------
    alpha : float, default=0.01
        Non-negative weight of the penalty, in the units of ``S``.
    covariance : {"precomputed"} or None, default=None
        With "precomputed", ``X`` is ``S``. It may be indefinite if a positive definite matrix is within ``alpha``.
    tol : float, default=1e-4
        Largest accepted ``dual_gap_``, relative to the objective of the standardized variables. That magnitude is
        clipped to lie between 1 and the number of variables.
    enet_tol, mode, eps
        Accepted for compatibility with scikit-learn, and without effect.
    max_iter : int, default=100
        Maximum number of iterations. Each has up to ``min(max_iter, 20)`` sweeps over the columns, and computes a gap.
    verbose : bool or int, default=False
        Whether to print the objective and the gap of each iteration.
    assume_centered : bool, default=False
        Whether the mean is known to be zero.

    Attributes
    ----------
    precision_ : ndarray of shape (n_features, n_features)
        The symmetric positive definite estimate, with exact zeros.
    covariance_ : ndarray of shape (n_features, n_features)
        The inverse of ``precision_``, computed on first access.
    partial_correlation_ : ndarray of shape (n_features, n_features)
        The correlation of each pair of variables given all others.
    location_ : ndarray of shape (n_features,)
        The mean.
    dual_gap_ : float
        Upper bound on the objective at ``precision_`` minus its minimum.
    costs_ : list of (float, float)
        The objective plus ``2 * n_features * log(2 * pi)``, and its gap, after each iteration.
    n_iter_ : int
        Number of iterations.
    n_features_in_ : int
        Number of variables.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Column names. Defined only if ``X`` has column names that are all strings.

    Examples
    --------
    >>> import numpy as np
    >>> from proxkit import GraphicalLasso
    >>> X = np.random.default_rng(0).standard_normal((500, 4))
    >>> X[:, 1] += X[:, 0]
    >>> edges = GraphicalLasso(0.2).fit(X).edges()
    >>> edges["source"].tolist(), edges["target"].tolist()
    ([0], [1])
    """

    def __init__(
        self, alpha: float = 0.01, *, mode: str = "cd", covariance: str | None = None, tol: float = 1e-4,
        enet_tol: float = 1e-4, max_iter: int = 100, verbose: bool | int = False, eps: float = EPS,
        assume_centered: bool = False,
    ) -> None:  # fmt: skip
        self.alpha, self.mode, self.covariance, self.tol, self.enet_tol = alpha, mode, covariance, tol, enet_tol
        self.max_iter, self.verbose, self.eps, self.assume_centered = max_iter, verbose, eps, assume_centered

    def fit(self, X: Any, y: Any = None) -> Self:
        """Estimate the precision matrix.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            The samples, or their covariance matrix if ``covariance="precomputed"``.
        y : None, default=None
            Ignored.

        Returns
        -------
        self : GraphicalLasso
            The fitted estimator.
        """
        alpha = math.inf if self.alpha == math.inf else validation.validate_number("alpha", self.alpha)
        options, matrix = self._read_options(), self._read_matrix(X)
        if self.covariance is None:
            location, covariance = compute_sample_covariance(matrix, self.assume_centered)
        else:
            validation.validate_choice("covariance", self.covariance, ["precomputed"])
            if is_pandas(X) and set(X.index) == set(X.columns) and list(X.index) != list(X.columns):
                raise ValueError("X has its row and column labels in different orders: pass X.loc[X.columns]")
            location, covariance = np.zeros(matrix.shape[1]), _symmetrize_covariance(matrix)
        self._fit_covariance(covariance, alpha, options._replace(is_semidefinite=self.covariance is None))
        self.location_ = location
        return self


def _symmetrize_covariance(matrix: Floats) -> Floats:
    """Validate a precomputed covariance, and return its symmetric part, which has the same objective."""
    if matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f'X must be square with covariance="precomputed", got shape {matrix.shape}')
    for index in np.flatnonzero(matrix.diagonal() <= 0):
        if matrix[index].any():
            raise ValueError(
                f"X is not a covariance matrix: its nonzero row {index} has the variance {matrix[index, index]:g}"
            )
    if np.array_equal(matrix, matrix.T):
        return matrix.copy()
    scales = np.sqrt(matrix.diagonal())
    if (is_asymmetric := np.abs(matrix - matrix.T) > np.outer(_SYMMETRY_TOLERANCE * scales, scales)).any():
        i, j = np.argwhere(is_asymmetric)[0]
        raise ValueError(f'X must be symmetric with covariance="precomputed", but X[{i}, {j}] differs from X[{j}, {i}]')
    return np.ascontiguousarray(matrix + matrix.T) / 2
