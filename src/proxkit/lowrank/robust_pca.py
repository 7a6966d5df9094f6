"""The `RobustPCA` estimator."""

from typing import Any, Self

import numpy as np
from narwhals.dependencies import is_into_dataframe
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from proxkit.core import validation
from proxkit.core.arrays import copy_array, get_namespace, make_contiguous, move_to_host
from proxkit.core.certification import Evaluation
from proxkit.core.device_memory import MemoryErrorTranslator
from proxkit.core.driver import make_solver_options, run_solver
from proxkit.core.labels import check_column_labels, get_column_labels
from proxkit.core.result import State
from proxkit.core.types import Floats
from proxkit.engines.low_rank.robust_pca import generate_robust_pca_iterates
from proxkit.engines.piecewise_linear.engine import PiecewiseLinearModel, solve_piecewise_path
from proxkit.engines.piecewise_linear.problem import PiecewiseLinearLoss
from proxkit.lowrank.matrix_validation import move_to_device_of, read_dense_matrix
from proxkit.lowrank.objectives import evaluate_robust_pca
from proxkit.lowrank.outliers import find_large_residuals
from proxkit.terms.penalty import Penalty


class RobustPCA(MemoryErrorTranslator, OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Robust PCA: the decomposition of a matrix ``M`` into a low-rank and a sparse part.

    The low-rank part ``L`` minimizes::

        |L|_* + alpha * |observed(M - L)|_1

    Parameters
    ----------
    alpha : float or None, default=None
        Non-negative weight of the L1 norm. None means ``1 / sqrt(max(M.shape))``.
    tol : float, default=1e-4
        Largest accepted ``dual_gap_``, relative to the objective.
    max_iter : int, default=10000
        Maximum number of iterations.

    Attributes
    ----------
    low_rank_ : ndarray of shape (n_rows, n_columns)
        ``L``, including the entries where ``M`` is NaN.
    sparse_ : ndarray of shape (n_rows, n_columns)
        ``M - L``, and zero where ``M`` is NaN. Its inlier entries are small but not exactly zero.
    outliers_ : ndarray of bool of shape (n_rows, n_columns)
        True where ``L`` does not fit ``M`` and the residual exceeds four standard deviations of any dense noise.
    components_ : ndarray of shape (rank_, n_columns)
        Right singular vectors of ``L``.
    singular_values_ : ndarray of shape (rank_,)
        Nonzero singular values of ``L``.
    rank_ : int
        Rank of ``L``.
    alpha_ : float
        Weight of the L1 norm that was used.
    dual_gap_ : float
        Upper bound on the objective minus its minimum.
    n_iter_ : int
        Number of iterations.
    n_features_in_ : int
        Number of columns.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Column names. Defined only if ``X`` has column names that are all strings.

    Examples
    --------
    >>> import numpy as np
    >>> from proxkit import RobustPCA
    >>> X = np.ones((6, 6))
    >>> X[1, 2] = 10.0
    >>> model = RobustPCA().fit(X)
    >>> model.rank_, round(float(model.sparse_[1, 2]), 1)
    (1, 9.0)
    >>> np.argwhere(model.outliers_).tolist()
    [[1, 2]]
    """

    def __init__(self, alpha: float | None = None, *, tol: float = 1e-4, max_iter: int = 10_000) -> None:
        self.alpha, self.tol, self.max_iter = alpha, tol, max_iter

    def fit(self, X: Any, y: Any = None) -> Self:
        """Decompose ``X``.

        Parameters
        ----------
        X : array-like or data frame of shape (n_rows, n_columns)
            NaN marks a missing entry.
        y : None, default=None
            Ignored.

        Returns
        -------
        self : RobustPCA
            The fitted estimator.
        """
        matrix = read_dense_matrix(X)
        alpha = max(matrix.shape) ** -0.5 if self.alpha is None else validation.validate_number("alpha", self.alpha)
        options = make_solver_options(self.tol, self.max_iter)
        xp = get_namespace(matrix)
        is_wide, observed_mask = matrix.shape[0] < matrix.shape[1], ~xp.isnan(matrix)
        M = xp.where(observed_mask, matrix, 0.0)
        tall_M, tall_mask = (make_contiguous(part.T if is_wide else part) for part in (M, observed_mask))

        def evaluate_state(state: State) -> Evaluation:
            return evaluate_robust_pca(state.x.transpose() if is_wide else state.x, M, observed_mask, alpha)

        iterates = generate_robust_pca_iterates(tall_M, tall_mask, alpha, options.tol, options.max_iter)
        result = run_solver(iterates, None, options, "robust PCA", "", evaluate_state)
        assert result.duals is not None
        validate_data(self, X, skip_check_array=True)
        self._columns = get_column_labels(X)
        factors, self.low_rank_, self.sparse_ = result.x
        self.outliers_ = abs(result.duals[0].T if is_wide else result.duals[0]) == alpha
        self.outliers_ &= find_large_residuals(self.sparse_, observed_mask, factors)
        self.components_, self.singular_values_, self.rank_ = factors.right.T, factors.singular_values, factors.rank
        self.alpha_, self.dual_gap_, self.n_iter_ = alpha, result.gap, max(result.nit, 1)
        return self

    def fit_transform(self, X: Any, y: Any = None) -> Floats:
        """Decompose ``X`` and return its low-rank part.

        Parameters
        ----------
        X : array-like or data frame of shape (n_rows, n_columns)
            NaN marks a missing entry.
        y : None, default=None
            Ignored.

        Returns
        -------
        low_rank : ndarray of shape (n_rows, n_columns)
            A copy of ``low_rank_``.
        """
        return copy_array(self.fit(X).low_rank_)

    def transform(self, X: Any) -> Floats:
        """Return the low-rank part of new rows.

        For each row ``x``, the coefficients ``c`` minimize
        ``alpha_ * |observed(x - c @ components_)|_1 + sum(c^2 / singular_values_) / 2``, as for the fitted rows.

        Parameters
        ----------
        X : array-like or data frame of shape (n_rows, n_columns)
            NaN marks a missing entry.

        Returns
        -------
        low_rank : ndarray of shape (n_rows, n_columns)
            ``c @ components_`` for each row.
        """
        check_is_fitted(self, "rank_")
        if is_into_dataframe(X):  # Wrong column names are reported before wrong values.
            validate_data(self, X, skip_check_array=True, reset=False)
            check_column_labels(X, self._columns)
        matrix, components = move_to_host(read_dense_matrix(X)), move_to_host(self.components_)
        validate_data(self, X, skip_check_array=True, reset=False)
        basis, zeros = np.ascontiguousarray(components.T), np.zeros(self.rank_)
        coefs = np.zeros((len(matrix), self.rank_))
        penalty = Penalty(zeros, 1 / move_to_host(self.singular_values_), zeros - np.inf, zeros + np.inf)
        for row, coef in zip(matrix, coefs, strict=True):
            if self.rank_ and (slopes := self.alpha_ * ~np.isnan(row)).any():
                loss = PiecewiseLinearLoss(np.nan_to_num(row), -slopes, slopes)
                model = PiecewiseLinearModel(basis, loss, penalty, fit_intercept=False)
                *_, solution = solve_piecewise_path(model, np.ones(1), None, 1e-6, self.max_iter)
                coef[solution.columns] = solution.coefs[0]
        return move_to_device_of(coefs @ components, X)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags
