"""The linear support vector classifier."""

from typing import Any

from proxkit.core import validation
from proxkit.estimators.base import LinearClassifier, PathEstimator
from proxkit.glm.data import Dataset
from proxkit.glm.path_solution import PathSolution
from proxkit.glm.problems.base import GLMProblem
from proxkit.glm.settings import MAX_ITER, Settings, read_penalty, read_settings
from proxkit.losses.hinge import HingeFamily


class LinearSVC(LinearClassifier, PathEstimator):
    """Linear support vector classifier with the hinge loss and an unpenalized intercept.

    For labels ``y`` of -1 and 1, minimizes::

        |w|_2^2 / 2 + C * sum(max(0, 1 - y * (X w + b)))

    Three or more classes are fitted one-vs-rest. `fit_path` and `PathCV` divide this objective by ``n C`` and vary
    ``alpha = 1 / (n C)``, where ``n`` is the sum of the sample weights.

    Parameters
    ----------
    C : float, default=1.0
        Positive multiplier of the loss. A smaller value regularizes more strongly.
    penalty : {"l2", "l1"}, default="l2"
        "l1" replaces ``|w|_2^2 / 2`` by ``|w|_1``, which selects features.
    loss : {"hinge"}, default="hinge"
        Only the hinge loss is supported. For scikit-learn's default, the squared hinge, use `SparseGLM` with
        `SquaredHinge`.
    class_weight : dict or "balanced", default=None
        Multiplier of the sample weights of each class. "balanced" gives all classes the same total weight.
    fit_intercept : bool, default=True
        Whether to fit an intercept, which is never penalized.
    standardize : bool, default=False
        Whether to penalize as if each column had unit standard deviation. ``coef_`` keeps the original units.
    penalty_factor : array-like of shape (n_features,) or mapping, default=None
        Non-negative multiplier of each feature's penalty, used without normalization; 0 leaves the feature unpenalized.
        A mapping or a Series is keyed by column name, and an omitted column has the factor 1; inf excludes a column.
    positive : bool, default=False
        Whether to constrain the coefficients to be non-negative.
    bounds : tuple of (lower, upper), default=None
        Bounds on ``coef_``, which hold exactly. Each is None, a number, an array of shape (n_features,), or a mapping
        or Series keyed by column name.
    relax : bool, default=False
        Whether to refit the selected features without the penalty, which removes their shrinkage (the relaxed lasso).
        ``dual_gap_`` then refers to the refit.
    warm_start : bool, default=False
        Whether to initialize the solver with the ``coef_`` of the previous call to ``fit``.
    tol : float, default=1e-6
        The largest accepted ``dual_gap_``, relative to the objective. A fit that does not reach it emits a
        ``ConvergenceWarning``.
    max_iter : int or None, default=10000
        The maximum number of solver iterations per alpha; None is the default.
    dual : bool or "auto", default="auto"
        Ignored. Accepted for compatibility with scikit-learn.
    random_state : int, RandomState instance or None, default=None
        Ignored. Accepted for compatibility with scikit-learn.

    Attributes
    ----------
    coef_ : ndarray of shape (1, n_features) or (n_classes, n_features)
        The coefficients ``w``, in the original units of the features. With two classes, the row is for ``classes_[1]``.
    sparse_coef_ : sparse matrix or array of shape (n_outputs, n_features)
        ``coef_`` in CSR format.
    intercept_ : ndarray of shape (1,) or (n_classes,)
        The intercept ``b``; zero if ``fit_intercept=False``.
    alpha_ : float
        ``1 / (n C)``.
    dual_gap_ : float or ndarray of shape (n_classes,)
        The duality gap: an upper bound on the objective above minus its minimum.
    n_iter_ : int or list of int
        The number of iterations; a list if several outputs are fitted independently.
    selected_ : ndarray of shape (n_selected,)
        The features with a non-zero coefficient: names if ``feature_names_in_`` is defined, else indices.
    classes_ : ndarray of shape (n_classes,)
        The sorted class labels.
    n_features_in_ : int
        The number of features seen during ``fit``.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The column names seen during ``fit``. Defined only if ``X`` is a frame whose column names are all strings.
    n_rounds_ : int
        The number of communication rounds. Defined only after a fit on Dask collections or by `fit_sites`.
    bytes_sent_ : int
        The total size of the workers' responses. Defined together with ``n_rounds_``.

    References
    ----------
    Cortes and Vapnik (1995), "Support-Vector Networks".

    Examples
    --------
    >>> import numpy as np
    >>> from proxkit import LinearSVC
    >>> X = np.array([[-2.0], [-1.0], [1.0], [2.0]])
    >>> model = LinearSVC(C=10.0).fit(X, [0, 0, 1, 1])
    >>> model.coef_.round(2)
    array([[1.]])
    >>> model.predict([[-0.5], [3.0]])
    array([0, 1])
    """

    def __init__(
        self,
        C: float = 1.0,
        *,
        penalty: str = "l2",
        loss: str = "hinge",
        class_weight: Any = None,
        fit_intercept: bool = True,
        standardize: bool = False,
        penalty_factor: Any = None,
        positive: bool = False,
        bounds: Any = None,
        relax: bool = False,
        warm_start: bool = False,
        tol: float = 1e-6,
        max_iter: int | None = MAX_ITER,
        dual: Any = "auto",
        random_state: Any = None,
    ) -> None:
        self._store_parameters(locals())

    def _read_alpha(self, data: Dataset) -> float:
        return 1 / (data.weight_sum * validation.validate_number("C", self.C, positive=True))

    def _get_alpha_parameters(self, alpha: float, data: Dataset) -> dict[str, Any]:
        if alpha == 0:
            raise ValueError("alphas must be positive for LinearSVC, whose C is 1 / (n alpha)")
        return {"C": 1 / (data.weight_sum * alpha)}

    def _read_settings(self, data: Dataset) -> Settings:
        if not isinstance(self.loss, str) or self.loss != "hinge":
            raise ValueError(f"loss must be 'hinge', got {self.loss!r}; for its square, use SparseGLM(SquaredHinge())")
        is_sparse = validation.validate_choice("penalty", self.penalty, ("l2", "l1")) == "l1"
        return read_settings(self, HingeFamily(), read_penalty(self, data, float(is_sparse)))

    def _store_solution(self, solution: PathSolution, index: int, alpha: float, problem: GLMProblem) -> None:
        # Convert the gaps to the scale of the objective with C, which is n C = 1 / alpha times larger.
        super()._store_solution(solution._replace(gaps=solution.gaps / (alpha or 1.0)), index, alpha, problem)
