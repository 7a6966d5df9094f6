"""The `MatrixCompletion` estimator."""

import functools
from typing import Any, Self

import numpy as np
from narwhals.dependencies import is_into_dataframe
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from proxkit.backends import get_backend
from proxkit.core import labels, validation
from proxkit.core.arrays import compute_nonnegative_max, make_zeros, move_to_device, move_to_host
from proxkit.core.device_memory import MemoryErrorTranslator
from proxkit.core.driver import make_solver_options
from proxkit.core.types import Array, Floats
from proxkit.engines.low_rank.device_pattern import make_sparsity_pattern
from proxkit.engines.low_rank.sparsity_pattern import RowSolverOptions
from proxkit.engines.low_rank.subspace import Factors, stack_columns
from proxkit.lowrank.fitting import fit_completion
from proxkit.lowrank.labels import factorize_labels, find_label_indices
from proxkit.lowrank.matrix_validation import check_dense_size, move_to_device_of, read_entries
from proxkit.lowrank.observed_entries import ObservedEntries, check_dense_shape, compute_factor_entries, gather_values
from proxkit.lowrank.offsets import Offsets
from proxkit.lowrank.selection import select_hyperparameters
from proxkit.lowrank.standardization import ColumnScaler


class MatrixCompletion(MemoryErrorTranslator, OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Low-rank matrix completion with a nuclear-norm penalty.

    After fitting a mean and row and column offsets, it finds the ``Z`` that minimizes::

        |observed(M - offsets - Z)|^2 / 2 + alpha * |Z|_*

    Parameters
    ----------
    alpha : float or None, default=None
        Non-negative weight of the nuclear norm. None selects it on a seeded validation set of 10% of the observed
        entries, and then refits on all entries.
    center : bool, default=True
        Whether to fit the mean and the row and column offsets.
    offset_alpha : float or None, default=None
        Ridge penalty on the offsets, equivalent to that many extra entries at the mean in each row and column.
        None selects it on the validation set.
    standardize : bool or None, default=None
        Whether ``M`` is the data with standardized columns. None means False if ``alpha`` is given. Otherwise the
        scaling is selected together with ``alpha``, so the columns may have any units.
    tol : float, default=1e-4
        Largest accepted ``dual_gap_``, relative to the objective.
    max_iter : int, default=5000
        Maximum number of iterations.

    Attributes
    ----------
    row_factors_ : ndarray of shape (n_rows, rank_)
        Left singular vectors of ``Z``.
    singular_values_ : ndarray of shape (rank_,)
        Nonzero singular values of ``Z``.
    column_factors_ : ndarray of shape (n_columns, rank_)
        Right singular vectors of ``Z``.
    rank_ : int
        Rank of ``Z``.
    mean_ : float
        Global offset.
    row_offsets_ : ndarray of shape (n_rows,)
        Offset of each row.
    column_offsets_ : ndarray of shape (n_columns,)
        Offset of each column.
    column_means_, column_scales_ : ndarray of shape (n_columns,) or None
        The data are ``column_means_ + column_scales_ * M``. None if the columns were not standardized.
    row_labels_, column_labels_ : ndarray
        Labels from `fit_triples` or from a data frame; otherwise indices from zero.
    alpha_ : float
        Weight of the nuclear norm that was used.
    offset_alpha_ : float or None
        Ridge penalty that was used. None if ``center=False``, or if the offsets were fitted jointly with the factors.
    validation_rmse_, baseline_rmse_ : float or None
        Validation error of the full model, and of the offsets alone. None if ``alpha`` was given.
    dual_gap_ : float
        Upper bound on the objective minus its minimum.
    n_iter_ : int
        Number of iterations of the final fit.
    n_features_in_ : int
        Number of columns.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Column names. Defined only if ``X`` has column names that are all strings.

    Examples
    --------
    >>> import numpy as np
    >>> from proxkit import MatrixCompletion
    >>> X = np.outer([1.0, 2.0, 3.0], [1.0, 2.0, 3.0])
    >>> X[0, 1] = np.nan
    >>> model = MatrixCompletion(alpha=0.01, center=False)
    >>> model.fit_transform(X).round(1)
    array([[1., 2., 3.],
           [2., 4., 6.],
           [3., 6., 9.]])
    >>> model.rank_
    1
    """

    # Defaults for estimators that were pickled without these attributes.
    standardize: bool | None = None
    column_means_: Array = None
    column_scales_: Array = None

    def __init__(
        self,
        alpha: float | None = None,
        center: bool = True,
        offset_alpha: float | None = None,
        *,
        standardize: bool | None = None,
        tol: float = 1e-4,
        max_iter: int = 5000,
    ) -> None:
        self.alpha, self.center, self.offset_alpha, self.tol, self.max_iter = alpha, center, offset_alpha, tol, max_iter
        self.standardize = standardize

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit the model to the observed entries of ``X``.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_rows, n_columns)
            NaN marks a missing entry. The observed entries of a sparse matrix are its stored entries.
        y : None, default=None
            Ignored.

        Returns
        -------
        self : MatrixCompletion
            The fitted estimator.
        """
        if np.isscalar(self.alpha) and self.alpha == 0:  # This fit builds the dense matrix.
            check_dense_size(X)
        entries = read_entries(X)
        self._fit_entries(entries, "X", X if get_backend(entries.values).is_host else entries.values)
        validate_data(self, X, skip_check_array=True)
        if labels.is_pandas(X):
            self.row_labels_, self.column_labels_ = np.asarray(X.index), np.asarray(X.columns)
        else:
            self.row_labels_ = np.arange(entries.shape[0])
            self.column_labels_ = np.asarray(labels.get_column_labels(X) or range(entries.shape[1]))
        return self

    def fit_triples(self, rows: Any, cols: Any, values: Any) -> Self:
        """Fit the model to (row, column, value) observations. An entry may be observed more than once.

        Parameters
        ----------
        rows, cols : array-like of shape (n_observations,)
            Row and column labels, of any hashable type.
        values : array-like of shape (n_observations,)
            Observed values. NaN is skipped.

        Returns
        -------
        self : MatrixCompletion
            The fitted estimator.
        """
        labels.require_same_row_order(rows=rows, cols=cols, values=values)
        labels.require_numeric_dtype("values", values)
        values = np.asarray(validation.validate_array("values", values, real=True, check_finite=False), np.float64)
        (row_labels, i), (column_labels, j) = factorize_labels("rows", rows), factorize_labels("cols", cols)
        if not values.shape == i.shape == j.shape:
            raise ValueError(f"rows, cols and values must be equally long, got {i.shape}, {j.shape} and {values.shape}")
        entries = ObservedEntries(i, j, values, (len(row_labels), len(column_labels))).take(~np.isnan(values))
        validation.validate_array("values", entries.values)
        self._fit_entries(entries, "values", None)
        self.row_labels_, self.column_labels_, self.n_features_in_ = row_labels, column_labels, len(column_labels)
        if hasattr(self, "feature_names_in_"):
            del self.feature_names_in_
        return self

    def _fit_entries(self, entries: ObservedEntries, name: str, template: Array) -> None:
        """``name`` is the argument that errors cite. The fitted arrays go to the device of ``template``."""
        alpha = None if self.alpha is None else validation.validate_number("alpha", self.alpha)
        ridge = None if self.offset_alpha is None else validation.validate_number("offset_alpha", self.offset_alpha)
        center, options = validation.validate_bool("center", self.center), make_solver_options(self.tol, self.max_iter)
        if not len(entries.values):
            raise ValueError(f"{name} has no observed entry")
        if abs(entries.values).max() > 1e100:
            raise ValueError(f"{name} has values too large to square and sum")
        standardize = None if self.standardize is None else validation.validate_bool("standardize", self.standardize)
        selection, scaler = select_hyperparameters(entries, alpha, center, ridge, standardize)
        fit = fit_completion(scaler.standardize(entries) if scaler else entries, alpha, selection, options)
        move = functools.partial(move_to_device, x=template)
        self.column_means_, self.column_scales_ = map(move, scaler) if scaler else (None, None)
        self.row_factors_, self.singular_values_, self.column_factors_ = map(move, fit.factors)
        self.row_offsets_, self.column_offsets_ = move(fit.offsets.rows), move(fit.offsets.columns)
        self.mean_, self.rank_ = fit.offsets.mean, fit.factors.rank
        self.alpha_, self.offset_alpha_ = fit.alpha, selection.ridge
        self.dual_gap_, self.n_iter_, search = fit.gap, fit.iteration_count, selection.search
        self.validation_rmse_ = search.rmse if search else None
        self.baseline_rmse_ = search.baseline_rmse if search else None

    def _get_model(self) -> tuple[Offsets, Factors, ColumnScaler | None]:
        """The factors stay on their device, and the rest is on the host."""
        check_is_fitted(self, "rank_")
        offsets = Offsets(self.mean_, move_to_host(self.row_offsets_), move_to_host(self.column_offsets_))
        factors = Factors(self.row_factors_, self.singular_values_, self.column_factors_)
        means, scales = move_to_host(self.column_means_), move_to_host(self.column_scales_)
        return offsets, factors, None if scales is None else ColumnScaler(means, scales)

    def predict(self, rows: Any, cols: Any) -> Floats:
        """Predict the entries at pairs of labels.

        Parameters
        ----------
        rows, cols : array-like of shape (n_entries,)
            Row and column labels. An unseen label has a zero offset and zero factors, so the prediction is the mean
            plus the offset of the other label.

        Returns
        -------
        predictions : ndarray of shape (n_entries,)
            Predicted values, in the units of the data.
        """
        offsets, factors, scaler = self._get_model()
        labels.require_same_row_order(rows=rows, cols=cols)
        i, j = find_label_indices("rows", rows, self.row_labels_), find_label_indices("cols", cols, self.column_labels_)
        if i.shape != j.shape:
            raise ValueError(f"rows and cols must be equally long, got {len(i)} and {len(j)}")
        # An unseen label has the index -1, which selects the appended zero.
        offsets = Offsets(offsets.mean, np.append(offsets.rows, 0.0), np.append(offsets.columns, 0.0))
        predictions, fitted_mask = offsets.compute_entries(i, j), (i >= 0) & (j >= 0)
        predictions[fitted_mask] += compute_factor_entries(factors, i[fitted_mask], j[fitted_mask])
        return move_to_device_of(scaler.unstandardize(predictions, j) if scaler else predictions, self.row_factors_)

    def reconstruct(self) -> Floats:
        """Build the dense fitted matrix.

        Returns
        -------
        matrix : ndarray of shape (n_rows, n_columns)
            Fitted values of all entries, including the observed ones, in the order of the labels.
        """
        offsets, (left, values, right), scaler = self._get_model()
        check_dense_shape((left.shape[0], right.shape[0]))
        return _build_matrix(offsets, left * values, right, scaler)

    def fit_transform(self, X: Any, y: Any = None) -> Floats:
        """Fit the model to ``X`` and impute its missing entries.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_rows, n_columns)
            NaN marks a missing entry. The observed entries of a sparse matrix are its stored entries.
        y : None, default=None
            Ignored.

        Returns
        -------
        filled : ndarray of shape (n_rows, n_columns)
            ``X`` with its missing entries imputed and its observed entries unchanged.
        """
        check_dense_size(X)
        rows, columns, values, _ = read_entries(X)
        filled = move_to_device(self.fit(X).reconstruct(), values)
        filled[rows, columns] = values
        return move_to_device_of(filled, X)

    def transform(self, X: Any) -> Floats:
        """Impute the missing entries of new rows by ridge regression on the fitted column factors.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_rows, n_columns)
            NaN marks a missing entry. The observed entries of a sparse matrix are its stored entries.

        Returns
        -------
        filled : ndarray of shape (n_rows, n_columns)
            ``X`` with its missing entries imputed and its observed entries unchanged.
        """
        offsets, (_, values, right), scaler = self._get_model()
        check_dense_size(X)
        if is_into_dataframe(X):  # Wrong column names are reported before wrong values.
            validate_data(self, X, skip_check_array=True, reset=False)
            labels.check_column_labels(X, self.column_labels_)
        rows, columns, observed, shape = entries = read_entries(X)
        validate_data(self, X, skip_check_array=True, reset=False)
        target = (scaler.standardize(entries).values if scaler else observed) - offsets.mean
        target -= gather_values(offsets.columns, columns)
        row_offsets, ridge = np.zeros(shape[0]), max(self.alpha_, 1e-12 * compute_nonnegative_max(values))
        right = move_to_device(right * values**0.5, observed)
        if self.offset_alpha_ is not None:
            row_offsets = entries.sum_rows(target) / np.maximum(entries.sum_rows() + self.offset_alpha_, 1e-300)
        elif offsets.rows.any():  # The row offsets were fitted jointly with the factors, as a constant factor.
            scale = ridge**0.5 * offsets.rows.std() / max(self.validation_rmse_ or 0.0, 1e-6 * offsets.rows.std())
            right = stack_columns(right, move_to_device(np.full((len(right), 1), scale), right))
        pattern, left = make_sparsity_pattern(rows, columns, shape), make_zeros((shape[0], right.shape[1]), right)
        options = RowSolverOptions(ridge, step_count=2 * right.shape[1] + 5, relaxation=1.0)
        pattern.solve_rows((target - gather_values(row_offsets, rows))[pattern.permutation], left, right, options)
        filled = _build_matrix(offsets._replace(rows=row_offsets), left, right, scaler)
        filled[rows, columns] = observed
        return move_to_device_of(filled, X)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = True
        return tags


def _build_matrix(offsets: Offsets, left: Array, right: Array, scaler: ColumnScaler | None) -> Array:
    matrix = left @ right.T
    matrix += move_to_device(offsets.columns, matrix)
    matrix += move_to_device(offsets.mean + offsets.rows[:, None], matrix)
    if scaler:
        matrix *= move_to_device(scaler.scales, matrix)
        matrix += move_to_device(scaler.means, matrix)
    return matrix
