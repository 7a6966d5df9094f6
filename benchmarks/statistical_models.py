"""Cox, Gamma, Tweedie, MCP, sorted-L1 and graphical-lasso benchmarks. Paths end as in `lasso.py`.

Survival times are exponential, a third censored, and without ties. The Gamma response is `median_house_value` of
california_housing, and the Tweedie response (power 1.5) is the frequency of "you" in spambase; both tables are
standardized beforehand. The sorted-L1 path has 50 alphas and Benjamini-Hochberg weights at q = 0.1.

MCP has gamma = 3. Its solvers may reach different local minima, so its error is the largest violation of stationarity
relative to alpha, at most 1e-4, and proxkit gets its loosest sufficient `tol` too. The graphical lasso runs on
standardized columns, and its error is the absolute error of the objective per variable.
"""

import functools

import numpy as np
from scipy.stats import norm, zscore

from benchmarks import r_adapters
from benchmarks.data import load_dataset, load_housing, load_table, make_dense
from benchmarks.linear_models import Job, build_alphas, build_case, build_tolerances, fit_proxkit
from benchmarks.runner import BenchmarkCase, SolverAdapter, define_benchmark

_MCP_GAMMA, _MCP_ACCURACY = 3.0, 1e-4


def solve_proxkit(job, tol):
    import proxkit as pk

    options = {"standardize": False, "tol": tol}
    make_model = {
        "cox": lambda: pk.CoxLasso(**options),
        "tweedie": lambda: pk.TweedieLasso(power=job.power, **options),
        "mcp": lambda: pk.Lasso(penalty="mcp", **options),
        "lasso": lambda: pk.SparseGLM("squared", pk.SortedL1(job.sorted_weights), **options),
    }[job.model]
    return fit_proxkit(make_model(), job)


def solve_glum(job, tol):
    from glum import GeneralizedLinearRegressor, TweedieDistribution

    model = GeneralizedLinearRegressor(
        family=TweedieDistribution(job.power), link="log", alpha=job.alphas.tolist(), alpha_search=True, l1_ratio=1,
        gradient_tol=tol * job.alphas[0], max_iter=1000,
    )  # fmt: skip
    model.fit(job.X, job.y)
    return model.coef_path_, model.intercept_path_


def solve_skglm(job, tol):
    from skglm import MCPRegression

    model = MCPRegression(gamma=_MCP_GAMMA, tol=tol * job.alphas[-1], max_iter=1000)
    coefs = model.path(np.asfortranarray(job.X), job.y, job.alphas)[1].T
    return coefs[:, :-1], coefs[:, -1]


def solve_sortedl1(job, tol):
    from sortedl1 import Slope

    limits = {"tol_dev_change": 0.0, "tol_dev_ratio": 1.0, "max_clusters": job.X.shape[1] + 1}
    path = Slope(lam=job.sorted_weights, tol=tol).path(job.X, job.y, job.alphas, **limits)
    return np.squeeze(path.coefs).T, np.ravel(path.intercepts)


def solve_graphical_lasso(job, tol):
    import proxkit as pk

    return pk.GraphicalLasso(job[1], tol=tol, max_iter=10_000).fit(job[0]).precision_


def _build_cox_job(X, response):
    rng = np.random.default_rng(1)
    times, limits = rng.exponential(np.exp(-zscore(response))), rng.exponential(2.5, len(X))
    job = Job("path", X, np.c_[np.minimum(times, limits), times <= limits], None, model="cox")
    order = np.argsort(job.y[:, 0])
    events = job.y[order, 1]
    residuals = events - np.cumsum(events / np.arange(len(X), 0, -1))
    alpha_max = np.abs(residuals @ X[order]).max() / len(X)
    return job._replace(alphas=alpha_max * np.geomspace(1, 0.05 if X.shape[1] > len(X) else 1e-3, 100))


def _build_tweedie_job(X, y, power):
    job = Job("path", zscore(X), y, None, model="tweedie", power=power)
    return job._replace(alphas=build_alphas(job, 1e-3) * y.mean() ** (1 - power))


def _build_sorted_job(X, y):
    weights = norm.ppf(1 - 0.1 * np.arange(1, X.shape[1] + 1) / (2 * X.shape[1]))
    correlations = np.sort(np.abs((y - y.mean()) @ X))[::-1] / len(y)
    alpha_max = (correlations.cumsum() / weights.cumsum()).max()
    return Job("path", X, y, alpha_max * np.geomspace(1, 0.01, 50), sorted_weights=weights)


def _load_word_frequencies():
    columns, _ = load_table("spambase.csv")
    y = columns.pop("you")
    return np.column_stack([*columns.values()]), y


def _build_path_case(make_job, make_data, baselines, **options):
    X, y = make_dense(60, 40, support=5)
    warm_up_job = make_job(X, np.exp(zscore(y)), **options)
    return build_case(make_job(*make_data(), **options), warm_up_job, solve_proxkit, baselines, 1e-10, 40.0)


def _compute_mcp_violation(job, solution):
    coefs, alphas = solution[0].toarray() if hasattr(solution[0], "toarray") else solution[0], job.alphas[:, None]
    residuals = job.y - coefs @ job.X.T - np.reshape(solution[1], (-1, 1))
    correlations, slopes = residuals @ job.X / len(job.y), np.maximum(alphas - np.abs(coefs) / _MCP_GAMMA, 0)
    violations = np.where(coefs == 0, np.abs(correlations) - alphas, np.abs(correlations - slopes * np.sign(coefs)))
    return (violations / alphas).max()


def _build_mcp_case(make_data, min_ratio):
    job, warm_up_job = (
        (job := Job("path", zscore(X), y, None, model="mcp"))._replace(alphas=build_alphas(job, min_ratio))
        for X, y in (make_data(), make_dense(60, 900, support=5))
    )
    proxkit, skglm = (SolverAdapter(*solver, build_tolerances(3)) for solver in _MCP_SOLVERS)
    compute_error = functools.partial(_compute_mcp_violation, job)
    return BenchmarkCase(job, compute_error, proxkit, [skglm], warm_up_job, _MCP_ACCURACY, search_timeout=40.0)


def _compute_graphical_objective(job, precision):
    (X, alpha), (sign, log_determinant) = job, np.linalg.slogdet(precision)
    penalty = alpha * (np.abs(precision).sum() - np.trace(precision))
    return np.sum(X @ precision * X) / len(X) - log_determinant + penalty if sign > 0 else np.inf


def _build_graphical_case(make_samples, alpha):
    job = zscore(make_samples()), alpha
    optimum = _compute_graphical_objective(job, solve_graphical_lasso(job, 1e-10))

    def compute_error(precision):
        return (_compute_graphical_objective(job, precision) - optimum) / len(precision)

    proxkit, warm_up_job = SolverAdapter("proxkit", solve_graphical_lasso, [1e-6]), (job[0][:, :30], alpha)
    return BenchmarkCase(job, compute_error, proxkit, [r_adapters.GLASSO_FAST], warm_up_job)


_MCP_SOLVERS = ("proxkit", solve_proxkit), ("skglm", solve_skglm)
_TWEEDIE_BASELINES = [SolverAdapter("glum", solve_glum, build_tolerances(2)), r_adapters.GLMNET]
_define_path = functools.partial(define_benchmark, _build_path_case)
BENCHMARKS = [
    _define_path("Cox path, wide 400 x 5,000", 3, _build_cox_job, lambda: make_dense(400, 5000, support=20, seed=7),
                 [r_adapters.GLMNET]),
    _define_path("Cox path, tall 8,000 x 30", 2, _build_cox_job, lambda: make_dense(8000, 30, support=10, seed=7),
                 [r_adapters.GLMNET]),
    _define_path("Gamma path, california_housing", 3, _build_tweedie_job, lambda: load_housing("median_house_value"),
                 _TWEEDIE_BASELINES, power=2.0),
    _define_path("Tweedie path, spambase", 3, _build_tweedie_job, _load_word_frequencies, _TWEEDIE_BASELINES,
                 power=1.5),
    define_benchmark(_build_mcp_case, "MCP path, wide 500 x 10,000", 2, lambda: make_dense(500, 10_000, seed=7), 0.05),
    define_benchmark(_build_mcp_case, "MCP path, tall 10,000 x 300", 2, lambda: make_dense(10_000, 300, seed=7), 1e-3),
    _define_path("Sorted L1 path, 200 x 5,000", 2, _build_sorted_job, lambda: make_dense(200, 5000, support=20, seed=7),
                 [SolverAdapter("sortedl1", solve_sortedl1, build_tolerances(2))]),
    *(define_benchmark(_build_graphical_case, f"Graphical lasso, 500 genes of golub, 63 samples, alpha {alpha}", 2,
                       lambda: load_dataset("golub.npz")[0][:63, 3000:3500], alpha) for alpha in (0.5, 0.3)),
    define_benchmark(_build_graphical_case, "Graphical lasso, 300 variables, 1,000 samples", 2,
                     lambda: make_dense(1000, 300, rho=0.7, seed=7)[0], 0.07),
]  # fmt: skip
