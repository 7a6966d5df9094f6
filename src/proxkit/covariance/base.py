"""What the graphical lasso estimators share: validation, the final fit, and the table of edges."""

import functools
import math
from typing import Any

import narwhals as nw
import numpy as np
from sklearn.covariance import EmpiricalCovariance
from sklearn.utils.validation import check_is_fitted, validate_data

from proxkit.core import validation
from proxkit.core.arrays import move_to_host
from proxkit.core.convergence_warning import warn_unconverged
from proxkit.core.labels import check_column_labels, get_column_labels, require_numeric_dtype
from proxkit.core.threads import limit_blas_threads
from proxkit.core.types import Floats, Mask
from proxkit.covariance.solution import Options, solve_graphical_lasso
from proxkit.engines.graphical_lasso.engine import NoSolutionError

_CONSTANT_VARIANCE_FRACTION = 1e-8  # Of the smallest positive variance.
_REMEDIES = {
    "max_iter": "The iteration limit was reached: raise max_iter.",
    "stalled": "Rounding errors prevent further progress: raise alpha or tol, or standardize the columns.",
}


def compute_sample_covariance(X: Floats, assume_centered: bool) -> tuple[Floats, Floats]:
    """The location and the maximum likelihood covariance, which is exactly zero for a constant column."""
    location = np.zeros(X.shape[1])
    with np.errstate(over="ignore", invalid="ignore"):
        if not assume_centered:
            first_row, X = X[0], X - X[0]
            X -= (shift := X.mean(axis=0))
            location = first_row + shift
        covariance = X.T @ X
    if not np.isfinite(covariance.diagonal()).all():
        raise ValueError("the covariance of X overflows float64: rescale its columns")
    covariance /= len(X)
    return location, covariance


def regularize_constant_columns(covariance: Floats) -> Mask:
    """Give each constant column a small variance in place, since its precision is unbounded. Return their mask."""
    variances = covariance.diagonal()
    if (is_constant := variances == 0).any():
        reference = 1.0 if is_constant.all() else variances[~is_constant].min()
        covariance[is_constant, is_constant] = _CONSTANT_VARIANCE_FRACTION * reference
    return is_constant


def _read_samples(X: Any) -> Any:
    """Reject what scikit-learn's validation would convert to numbers without an error."""
    if np.ma.is_masked(X):
        raise ValueError("X has masked entries; fill or remove them")
    require_numeric_dtype("X", X)
    return move_to_host(X)


class BaseGraphicalLasso(EmpiricalCovariance):
    """Inherits ``score``, ``mahalanobis``, ``error_norm`` and ``get_precision`` from scikit-learn."""

    store_precision = True
    tol: float
    enet_tol: float
    max_iter: int
    mode: str
    verbose: bool | int
    eps: float
    assume_centered: bool

    def _read_options(self) -> Options:
        validation.validate_choice("mode", self.mode, ("cd", "lars"))
        validation.validate_number("enet_tol", self.enet_tol, positive=True)
        validation.validate_number("eps", self.eps)
        validation.validate_bool("assume_centered", self.assume_centered)
        max_iter = validation.validate_integer("max_iter", self.max_iter, min_value=0)
        return Options(validation.validate_number("tol", self.tol), max_iter)

    def _read_matrix(self, X: Any) -> Floats:
        options = {"dtype": np.float64, "ensure_min_samples": 2, "ensure_all_finite": False}
        matrix = validate_data(self, _read_samples(X), **options)
        self._column_labels = get_column_labels(X)
        if not validation.is_finite(matrix):
            label = (self._column_labels or range(matrix.shape[1]))[np.isfinite(matrix).all(axis=0).argmin()]
            raise ValueError(f"column {label!r} of X contains NaN or infinity: impute the values or drop their rows")
        is_frame = nw.dependencies.is_into_dataframe(X)
        self._frame_backend = nw.from_native(X[:0]).implementation.value if is_frame else None
        return matrix

    def _fit_covariance(self, covariance: Floats, alpha: float, options: Options) -> None:
        """``covariance`` is modified."""
        regularize_constant_columns(covariance)
        with limit_blas_threads():  # NumPy's and SciPy's thread pools would compete.
            try:
                solution = solve_graphical_lasso(covariance, alpha, options)
            except NoSolutionError:
                raise ValueError(
                    f"alpha={alpha:g} is too small for this singular or indefinite covariance: no numerically positive "
                    "definite matrix is within alpha of it. Raise alpha, or standardize the columns."
                ) from None
        self.precision_, self._precision_factors = solution.build_precision(), solution.get_factors()
        self.__dict__.pop("covariance_", None)
        constant = 2 * len(covariance) * math.log(2 * math.pi)  # As in scikit-learn.
        self.costs_ = [(fun + constant, gap) for fun, gap in solution.get_history()]
        self.n_iter_, self.dual_gap_ = min(len(self.costs_), options.max_iter), self.costs_[-1][1]
        for iteration, (cost, gap) in enumerate(self.costs_ if self.verbose else ()):
            print(f"[{type(self).__name__}] Iteration {iteration + 1}: cost {cost:.6e}, duality gap {gap:.2e}")
        if solution.status != "converged":
            detail = f"The certified gap is {self.dual_gap_:.2g}, with tol={options.tol:g}."
            warn_unconverged(f"{type(self).__name__}: {_REMEDIES[solution.status]} {detail}")

    def score(self, X_test: Any, y: Any = None) -> float:
        return float(super().score(self._check_new_samples(X_test)))

    def mahalanobis(self, X: Any) -> Floats:
        """Return the squared Mahalanobis distance of each sample from ``location_``.

        Parameters
        ----------
        X : {array-like, frame} of shape (n_samples, n_features)
            The samples. The columns of a frame must be those of ``fit``, in the same order.

        Returns
        -------
        distances : ndarray of shape (n_samples,)
            The squared distances under ``precision_``.
        """
        return super().mahalanobis(self._check_new_samples(X))

    def _check_new_samples(self, X: Any) -> Any:
        check_is_fitted(self, "precision_")
        check_column_labels(X, self._column_labels)
        return _read_samples(X)

    @functools.cached_property
    def covariance_(self) -> Floats:
        check_is_fitted(self, "precision_")
        with limit_blas_threads():  # The caller may have modified `precision_` since the fit.
            return self._precision_factors.build_covariance()

    @property
    def partial_correlation_(self) -> Floats:
        scales = np.sqrt(self.precision_.diagonal())
        correlation = 0.0 - self.precision_ / np.outer(scales, scales)  # Negation would give negative zeros.
        np.fill_diagonal(correlation, 1.0)
        return correlation

    def edges(self) -> Any:
        """List the pairs of variables with a nonzero precision, by decreasing absolute partial correlation.

        Returns
        -------
        edges : data frame or dict of ndarray
            The columns ``source``, ``target``, ``partial_correlation`` and ``precision``. After a fit to a frame, it is
            a frame of the same library that names the variables. Otherwise it is a dict with column indices.
        """
        check_is_fitted(self, "precision_")
        rows, columns = np.nonzero(np.triu(self.precision_, 1))
        correlations = self.partial_correlation_[rows, columns]
        order = np.argsort(-np.abs(correlations), kind="stable")
        rows, columns, labels = rows[order], columns[order], np.arange(len(self.precision_))
        if self._column_labels is not None:
            is_uniform = set(map(type, self._column_labels)) in ({str}, {int})
            labels = np.array(self._column_labels) if is_uniform else np.fromiter(self._column_labels, object)
        table = {
            "source": labels[rows],
            "target": labels[columns],
            "partial_correlation": correlations[order],
            "precision": self.precision_[rows, columns],
        }
        return table if self._frame_backend is None else nw.from_dict(table, backend=self._frame_backend).to_native()
