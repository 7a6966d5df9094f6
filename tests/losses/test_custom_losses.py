"""A loss in one module gets every interface, with a valid duality gap."""

import json
import pickle
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.optimize import minimize_scalar
from sklearn.model_selection import KFold

import proxkit as pk
from proxkit.estimators import folds
from proxkit.terms.datafit import evaluate_loss
from tests.losses import custom_losses
from tests.losses.custom_losses import Cox, CoxDatafit, Expectile, Gamma, LogCosh, SquaredHinge
from tests.reference import solve_with_cvxpy

rng = np.random.default_rng(0)
X = rng.standard_normal((60, 8))
SIGNAL = X[:, :3] @ [1.0, -0.7, 0.4]
Y, AMOUNTS = 3 + SIGNAL + rng.standard_t(2, 60), rng.gamma(3, np.exp(SIGNAL - 6))
SIGNS, TIMES = np.sign(SIGNAL + rng.standard_normal(60)), rng.exponential(np.exp(-SIGNAL))
WEIGHTS = np.arange(60) % 4 * 1.0

CASES = {  # name: (loss, target, the loss of each row in CVXPY)
    "log-cosh": (LogCosh(), Y, lambda z: cp.logistic(2 * (z - Y)) - (z - Y) - np.log(2)),
    "expectile": (Expectile(0.8), Y, lambda z: 0.8 * cp.pos(Y - z) ** 2 + 0.2 * cp.pos(z - Y) ** 2),
    "gamma": (Gamma(), AMOUNTS, lambda z: cp.exp(np.log(AMOUNTS) - z) + z),
    "squared hinge": (SquaredHinge(), SIGNS, lambda z: cp.pos(1 - cp.multiply(SIGNS, z)) ** 2),
}
each_case = pytest.mark.parametrize(("loss", "y", "build_losses"), CASES.values(), ids=CASES)


def assert_gap_bounds_error(objective, variables, values, gap, optimum=None):
    optimum = solve_with_cvxpy(objective) if optimum is None else optimum
    for variable, value in zip(variables, values, strict=True):
        variable.value = np.reshape(value, variable.shape)
    assert gap >= 0 and objective.value - optimum <= gap + 1e-9 * abs(optimum)
    return optimum


@each_case
@pytest.mark.parametrize("tol", [1e-1, 1e-7])
def test_fit_and_path_match_cvxpy(loss, y, build_losses, tol):
    w, b = cp.Variable(8), cp.Variable()
    objective = WEIGHTS @ build_losses(X @ w + b) / WEIGHTS.sum() + 0.03 * cp.norm1(w)
    model = pk.SparseGLM(loss, alpha=0.03, tol=tol).fit(X, y, WEIGHTS)
    optimum = assert_gap_bounds_error(objective, (w, b), (model.coef_, model.intercept_), model.dual_gap_)
    assert model.dual_gap_ <= tol * abs(optimum) and (optimum < 0) == isinstance(loss, Gamma)
    path = pk.fit_path(model, sp.csc_array(X), y, [0.2, 0.1, 0.03], sample_weight=WEIGHTS)
    values = path.coefs[[-1]].toarray(), path.intercepts[-1]
    assert_gap_bounds_error(objective, (w, b), values, path.gaps[-1], optimum)


@each_case
@pytest.mark.parametrize("method", [None, "fista"])
def test_minimize_matches_cvxpy(loss, y, build_losses, method):
    A, factors, x = np.c_[X, np.ones(60)], np.r_[np.ones(8), 0], cp.Variable(9)
    function = loss.compose(A, y) if y is Y else loss.with_target(y).compose(A)
    result = pk.minimize(function + pk.L1(2 * factors), **({"method": method} if method else {}))
    objective = cp.sum(build_losses(A @ x)) + 2 * factors @ cp.abs(x)
    optimum = assert_gap_bounds_error(objective, [x], [result.x], result.gap if result.gap is not None else 1e-4)
    assert result.success and result.method == (method or "coordinate")
    assert_allclose([result.fun, objective.value], optimum, rtol=2e-6)


@each_case
def test_sites_and_cross_validation_match_separate_fits(loss, y, build_losses):
    model = pk.SparseGLM(loss, alpha=0.03, tol=1e-9)
    pooled = pk.fit_sites(model, [(X[:25], y[:25]), (X[25:], y[25:])], min_count=0)
    assert_allclose(pooled.coef_, pk.SparseGLM(loss, alpha=0.03, tol=1e-9).fit(X, y).coef_, atol=1e-4)
    alphas, errors = [0.1, 0.03], np.zeros(2)
    for train, test in KFold(3).split(X):
        for index, alpha in enumerate(alphas):
            fit = pk.SparseGLM(loss, alpha=alpha, tol=1e-9).fit(X[train], y[train])
            errors[index] += build_losses(cp.Constant(X @ fit.coef_.ravel() + fit.intercept_)).value[test].mean() / 3
    lower_bound = np.mean(1 + np.log(y)) if isinstance(loss, Gamma) else 0.0
    assert_allclose(pk.PathCV(model, KFold(3), alphas=alphas).fit(X, y).cv_mean_, errors - lower_bound, rtol=1e-4)


def test_a_penalty_without_an_engine_uses_the_function():
    w, b = cp.Variable(8), cp.Variable()
    objective = WEIGHTS @ CASES["gamma"][2](X @ w + b) / WEIGHTS.sum() + 0.05 * cp.norm2(w)
    model = pk.SparseGLM(Gamma(), pk.L2Norm(), alpha=0.05).fit(X, AMOUNTS, WEIGHTS)
    assert_gap_bounds_error(objective, (w, b), (model.coef_, model.intercept_), 1e-5)


@pytest.mark.parametrize("function", [LogCosh(), Expectile(0.8), Gamma().with_target(2.0)], ids=repr)
@pytest.mark.parametrize("v", [-300.0, -0.4, 0.0, 7.0])
def test_default_prox_and_conjugate_match_their_definitions(function, v):
    expected = minimize_scalar(lambda z: 3 * function([z]) + (z - v) ** 2 / 2, (v - 1, v + 1), tol=1e-12).x
    (z,) = function.prox([v], 3.0)
    assert z == pytest.approx(expected, rel=1e-6, abs=1e-6)
    u = function.grad([z])
    assert function([z]) + function.conjugate()(u) == pytest.approx(u[0] * z, rel=1e-9, abs=1e-12)


def test_link_offset_and_target_validation():
    offset = np.linspace(-1, 1, 60)
    model = pk.SparseGLM(Gamma(), alpha=0.05).fit(X, AMOUNTS * np.exp(offset), offset=offset)
    expected = pk.SparseGLM(Gamma(), alpha=0.05).fit(X, AMOUNTS).predict(X) * np.exp(offset)
    assert_allclose(model.predict(X, offset), expected, rtol=1e-5)
    invalid = np.where(WEIGHTS > 0, AMOUNTS, -1.0)
    with pytest.raises(ValueError, match="y must be positive"):
        pk.SparseGLM(Gamma()).fit(X, invalid)
    assert_allclose(model.fit(X, invalid, WEIGHTS).coef_.copy(), model.fit(X, AMOUNTS, WEIGHTS).coef_)
    with pytest.raises(ValueError, match="bounded below"):
        pk.minimize(Gamma().compose(X) + pk.L1())


def test_a_large_target_mean_costs_no_digits():
    model, y = pk.SparseGLM(LogCosh(), alpha=0.03), np.round(Y * 64) / 64
    assert_allclose(model.fit(X, y + 2.0**40).coef_.copy(), model.fit(X, y).coef_, atol=1e-9)


def build_cox_loss(z, times, weights):
    rows = [i for i in np.argsort(times) if weights[i] > 0]
    log_weights = np.log(weights[rows])
    return sum(weights[i] * (cp.log_sum_exp(z[rows[k:]] + log_weights[k:]) - z[i]) for k, i in enumerate(rows))


@pytest.fixture(scope="module", params=[np.ones(60), WEIGHTS], ids=["unweighted", "weighted"])
def cox_reference(request):
    weights, w = request.param, cp.Variable(8)
    objective = build_cox_loss(X @ w, TIMES, weights) / weights.sum() + 0.03 * cp.norm1(w)
    return weights, w, objective, solve_with_cvxpy(objective)


@pytest.mark.parametrize("tol", [1e-2, 1e-7])
def test_a_loss_that_couples_rows_matches_cvxpy(cox_reference, tol):
    weights, w, objective, optimum = cox_reference
    path = pk.fit_path(pk.SparseGLM(Cox(), tol=tol), X, TIMES, [0.1, 0.03], sample_weight=weights)
    model = pk.SparseGLM(Cox(), alpha=0.03, tol=tol).fit(X, TIMES, weights)
    for coef, gap in [(path.coefs[[-1]].toarray(), path.gaps[-1]), (model.coef_, model.dual_gap_)]:
        assert gap <= tol * assert_gap_bounds_error(objective, [w], [coef], gap, optimum)


def test_a_loss_that_couples_rows_is_scored_by_fold_and_refused_on_sites():
    model, errors = pk.SparseGLM(Cox(), alpha=0.03, tol=1e-10), []
    for train, test in KFold(3).split(X):
        z = cp.Constant(X[test] @ model.fit(X[train], TIMES[train]).coef_)
        errors.append(build_cox_loss(z, TIMES[test], np.ones(20)).value / 20)
    assert_allclose(pk.PathCV(model, KFold(3), alphas=[0.03]).fit(X, TIMES).cv_mean_, np.mean(errors), rtol=1e-4)
    with pytest.raises(ValueError, match="a sum over the rows, which Cox is not"):
        pk.fit_sites(model, [(X, TIMES)], min_count=0)


def test_a_loss_that_couples_rows_is_scored_on_whole_weighted_folds(monkeypatch):
    monkeypatch.setattr(folds, "MAX_PREDICTION_ENTRIES", 16)  # A separable loss would be scored in several blocks.
    alphas, losses = [0.1, 0.03], np.zeros((3, 2))
    splits = list(KFold(3, shuffle=True, random_state=0).split(X))
    for fold_index, (train, test) in enumerate(splits):
        is_at_risk, weights = TIMES[test] >= TIMES[test, None], WEIGHTS[test]
        for alpha_index, alpha in enumerate(alphas):
            model = pk.SparseGLM(Cox(), alpha=alpha, tol=1e-10).fit(X[train], TIMES[train], WEIGHTS[train])
            z = X[test] @ model.coef_
            # The datafit subtracts its lower bound, the sum of w log(w).
            risk_sums, has_weight = is_at_risk @ (weights * np.exp(z)), weights > 0
            ratios = risk_sums[has_weight] / (weights * np.exp(z))[has_weight]
            losses[fold_index, alpha_index] = weights[has_weight] @ np.log(ratios)
    search = pk.PathCV(pk.SparseGLM(Cox(), tol=1e-10), splits, alphas=alphas).fit(X, TIMES, WEIGHTS)
    assert_allclose(search.cv_mean_, losses.sum(axis=0) / WEIGHTS.sum(), rtol=1e-4)


def test_the_newton_kernels_are_compiled_once_for_all_losses():
    for loss, y in [("huber", Y), ("logistic", SIGNS), (LogCosh(), Y), (Cox(), TIMES)]:
        pk.SparseGLM(loss, alpha=0.03).fit(X, y)
    assert len(evaluate_loss.signatures) == 1


def test_a_subclass_of_a_catalog_loss_is_not_fitted_as_its_parent():
    @dataclass(frozen=True)
    class ShiftedHuber(pk.Huber):
        def compute_elementwise_values(self, x):
            return super().compute_elementwise_values(x - 1)

        def compute_subgradient(self, x):
            return super().compute_subgradient(x - 1)

    shifted, parent = (pk.SparseGLM(loss, alpha=0.03).fit(X, Y) for loss in (ShiftedHuber(), pk.Huber()))
    assert shifted.intercept_ == pytest.approx(parent.intercept_ - 1, abs=1e-2)


def run_python(code, *arguments, **options):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2], **options).stdout


def test_a_pickled_datafit_resolves_its_kernels_in_another_process():
    datafit, arguments = CoxDatafit(TIMES, np.ones(60)), (SIGNAL[None], np.zeros(1))
    expected = datafit.evaluate_loss(*arguments).value[0]
    code = "import pickle, sys; f, a = pickle.load(sys.stdin.buffer); print(f.evaluate_loss(*a).value[0])"
    assert float(run_python(code, input=pickle.dumps((datafit, arguments)))) == expected


def test_the_command_line_offers_a_new_module(tmp_path):
    (tmp_path / "gamma.py").write_text(f"from {custom_losses.__name__} import Gamma\n\nLOSS = Gamma()\n")
    table, saved = tmp_path / "table.csv", tmp_path / "model.json"
    np.savetxt(table, np.c_[X[:, :3], AMOUNTS], delimiter=",", header="a,b,c,y", comments="")
    code = """
import sys, proxkit.losses
proxkit.losses.__path__.append(sys.argv[1])
from proxkit.cli.main import run_cli
run_cli(["fit", "--help"])
assert "numpy" not in sys.modules
sys.exit(run_cli(sys.argv[2:]))
"""
    options = ["--target", "y", "--model", "sparse-glm", "--loss", "gamma", "--alpha", 0.01, "--save", saved]
    assert b"gamma|" in run_python(code, tmp_path, "fit", table, *options)
    assert json.loads(saved.read_text())["link"] == "exp"


def test_a_kernel_is_not_stale_after_a_later_global_changes(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, numpy as np, proxkit as pk\n@pk.kernel\ndef get_total():\n    return np.ones(COUNT).sum()\n"
        "COUNT = int(sys.argv[1])\nprint(get_total(), len(get_total.stats.cache_hits))\n"
    )
    outputs = [subprocess.check_output([sys.executable, script, count]).split() for count in "233"]
    assert outputs == [[b"2.0", b"0"], [b"3.0", b"0"], [b"3.0", b"1"]]
