"""Paths whose alphas are interpolated between knots, against objectives and KKT conditions written in NumPy."""

import numpy as np
import pytest
from scipy.special import expit, xlogy

import proxkit as pk
from proxkit.engines.glm_path import path_interpolation
from proxkit.engines.quadratic.working_set import WorkingSet

MODELS = {  # The estimator, a draw of the targets, the loss and its derivative.
    "logistic": (
        pk.LogisticLasso,
        lambda rng, z: 1.0 * (rng.random(len(z)) < expit(2 * z)),
        lambda z, y: np.logaddexp(0, z) - y * z,
        lambda z, y: expit(z) - y,
    ),
    "poisson": (
        pk.PoissonLasso,
        lambda rng, z: 1.0 * rng.poisson(np.exp(z / 2)),
        lambda z, y: np.exp(z) - y * z + xlogy(y, y) - y,
        lambda z, y: np.exp(z) - y,
    ),
    "gamma": (
        lambda **options: pk.TweedieLasso(power=2.0, **options),
        lambda rng, z: rng.gamma(2.0, np.exp(z / 2)),
        lambda z, y: z - np.log(y) + y * np.exp(-z) - 1,
        lambda z, y: 1 - y * np.exp(-z),
    ),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("column_count", "l1_ratio", "has_intercept", "lower"),
    [(20, 1.0, True, -np.inf), (150, 1.0, True, -np.inf), (20, 0.3, True, -0.1), (20, 1.0, False, -np.inf)],
)
def test_gaps_bound_the_errors(monkeypatch, name, column_count, l1_ratio, has_intercept, lower):
    create_model, draw_targets, compute_losses, compute_derivatives = MODELS[name]
    rng, row_count = np.random.default_rng(column_count), 2500
    X = rng.standard_normal((row_count, column_count)) + 0.3
    offset, weights = 0.2 * rng.standard_normal(row_count), rng.choice([0.0, 1.0, 2.5], row_count)
    y = draw_targets(rng, X[:, :20] @ rng.standard_normal(20) / 4 + offset)

    def fit_path(alphas, tol):
        options = {"l1_ratio": l1_ratio, "fit_intercept": has_intercept, "bounds": (lower, None), "tol": tol}
        model = create_model(standardize=False, **options)
        path = pk.fit_path(model, X, y, alphas, sample_weight=weights, offset=offset)
        coefs = path.coefs.toarray()
        z = coefs @ X.T + np.reshape(path.intercepts, (-1, 1)) + offset
        penalties = (l1_ratio * np.abs(coefs) + (1 - l1_ratio) * coefs**2 / 2).sum(axis=1)
        return path, coefs, z, np.average(compute_losses(z, y), axis=1, weights=weights) + path.alphas * penalties

    reference, coefs, z, optima = fit_path(100, 1e-12)
    alphas, gradients = reference.alphas[:, None], compute_derivatives(z, y) * weights @ X / weights.sum()
    shifted = coefs - gradients - alphas * (1 - l1_ratio) * coefs
    fixed_points = np.maximum(shifted - np.clip(shifted, -alphas * l1_ratio, alphas * l1_ratio), lower)
    assert np.abs(fixed_points - coefs).max() < 1e-5

    accepted_counts, solve = [], path_interpolation.PathInterpolator.solve

    def record_solve(*arguments):
        points = solve(*arguments)
        accepted_counts.append(len(points.coefs))
        return points

    monkeypatch.setattr(path_interpolation, "_MIN_ENTRIES", 0)
    monkeypatch.setattr(path_interpolation.PathInterpolator, "solve", record_solve)
    path, _, _, objectives = fit_path(reference.alphas, 1e-6)
    assert sum(accepted_counts) > 25
    assert (objectives - optima <= path.gaps + 1e-12).all()
    assert (path.gaps <= 1.001e-6 * objectives).all()


def test_cold_start_takes_separate_steps(monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((600, 20))
    monkeypatch.setattr(path_interpolation, "_MIN_ENTRIES", 0)
    monkeypatch.setattr(path_interpolation.PathInterpolator, "solve", lambda *_: pytest.fail("interpolated"))
    pk.fit_path(pk.LogisticLasso(), X, X.sum(axis=1) + 4 * rng.standard_normal(600) > 0, [1e-3, 9e-4])


@pytest.mark.parametrize("model", [pk.LogisticLasso(), pk.HuberLasso(delta=1.0)])
def test_tall_path_with_few_active_columns_keeps_a_working_set(monkeypatch, model):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((5000, 25))
    monkeypatch.setattr(WorkingSet, "include_all_features", lambda *_: pytest.fail("included all columns"))
    pk.fit_path(model, X, 1.0 * (X[:, 0] + rng.standard_normal(5000) > 0), np.geomspace(0.2, 0.05, 30))


@pytest.mark.parametrize(
    "ratios",
    [
        [1.0] * 8 + [0.95] * 8,
        [1.0, 1 - 1e-13, 0.9, 0.9 - 1e-13],
        np.geomspace(1, 1e-3, 5),
        [*np.geomspace(1, 0.1, 30), 0],
    ],
)
def test_irregular_grids_give_the_same_solutions(monkeypatch, ratios):
    rng = np.random.default_rng(0)
    X, alphas = rng.standard_normal((600, 20)), 0.01 * np.array(ratios)
    y = X.sum(axis=1) + 4 * rng.standard_normal(600) > 0
    expected = pk.fit_path(pk.LogisticLasso(tol=1e-10), X, y, alphas).coefs.toarray()
    monkeypatch.setattr(path_interpolation, "_MIN_ENTRIES", 0)
    actual = pk.fit_path(pk.LogisticLasso(tol=1e-8), X, y, alphas).coefs.toarray()
    np.testing.assert_allclose(actual, expected, atol=1e-3)
