"""Matrix completion and robust PCA, against CVXPY and on hard inputs."""

import pickle

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import proxkit as pk
from proxkit.engines.low_rank import completion, norm
from tests.estimators.test_hard_inputs import measure_peak_memory
from tests.reference import solve_with_cvxpy


def make_low_rank_matrix(n, m, rank, seed=0, observed_fraction=1.0, noise=0.0, outlier_fraction=0.0):
    rng = np.random.default_rng(seed)
    clean = rng.standard_normal((n, rank)) @ rng.standard_normal((rank, m))
    X = (
        clean
        + noise * rng.standard_normal((n, m))
        + 10 * rng.standard_normal((n, m)) * (rng.random((n, m)) < outlier_fraction)
    )
    return clean, np.where(rng.random((n, m)) < observed_fraction, X, np.nan)


def compute_nuclear_norm(Z):
    return np.linalg.svd(Z, compute_uv=False).sum()


def assert_gap_is_valid(objective, Z, solution, gap, tol):
    optimum, Z.value = solve_with_cvxpy(objective), solution
    assert objective.value - optimum <= gap + 1e-7 * objective.value + 1e-9 and gap <= tol * objective.value + 1e-12


@pytest.mark.parametrize("seed", range(30))
def test_completion_matches_cvxpy(seed):
    rng = np.random.default_rng(seed)
    shape, tol, center = rng.integers(1, 13, 2), rng.choice([1e-4, 1e-6]), seed % 2 == 0
    X = make_low_rank_matrix(*shape, 2, seed, rng.choice([0.3, 0.7, 1]), 0.3)[1]
    X[0, 0] = 1.0
    observed_mask, alpha = ~np.isnan(X), 10 ** rng.uniform(-2, 0.7)
    model = pk.MatrixCompletion(alpha, center, 2.0, tol=tol).fit(X)
    offsets = model.mean_ + model.row_offsets_[:, None] + model.column_offsets_
    if center:
        a, b = cp.Variable((shape[0], 1)), cp.Variable((1, shape[1]))
        solve_with_cvxpy(
            cp.sum_squares((a + b + np.nanmean(X) - np.nan_to_num(X))[observed_mask])
            + 2 * (cp.sum_squares(a) + cp.sum_squares(b))
        )
        assert_allclose(offsets, a.value + b.value + np.nanmean(X), atol=1e-7)
    Z = cp.Variable(tuple(shape))
    objective = cp.sum_squares((Z + offsets - np.nan_to_num(X))[observed_mask]) / 2 + alpha * cp.normNuc(Z)
    assert_gap_is_valid(objective, Z, model.reconstruct() - offsets, model.dual_gap_, tol)


@pytest.mark.parametrize("seed", range(30))
def test_robust_pca_matches_cvxpy(seed):
    rng = np.random.default_rng(seed)
    shape, tol = rng.integers(1, 13, 2), rng.choice([1e-4, 1e-6])
    X = make_low_rank_matrix(*shape, 1, seed, rng.choice([0.7, 1]), rng.choice([0, 0.1]), 0.1)[1]
    X[0, 0] = 1.0
    model, observed_mask = (
        pk.RobustPCA(None if seed % 2 else 10 ** rng.uniform(-1.3, 0.3), tol=tol).fit(X),
        ~np.isnan(X),
    )
    Z = cp.Variable(tuple(shape))
    assert_gap_is_valid(
        cp.normNuc(Z) + model.alpha_ * cp.norm1((Z - np.nan_to_num(X))[observed_mask]),
        Z,
        model.low_rank_,
        model.dual_gap_,
        tol,
    )
    assert_allclose((model.low_rank_ + model.sparse_)[observed_mask], X[observed_mask], atol=1e-12)


@pytest.mark.parametrize("shape", [(300, 120), (120, 300)])
@pytest.mark.parametrize("observed_fraction", [1, 0.8])
def test_robust_pca_recovers_the_matrix_and_cleans_new_rows(shape, observed_fraction):
    clean, X = make_low_rank_matrix(
        shape[0] + 10, shape[1], 4, observed_fraction=observed_fraction, outlier_fraction=0.05
    )
    model = pk.RobustPCA().fit(X[10:])
    assert model.rank_ == 4 and np.abs(model.low_rank_ - clean[10:]).max() < 0.02
    assert model.outliers_[np.abs(X - clean)[10:] > 0.1].all() and model.outliers_.mean() < 0.06
    assert np.abs(model.transform(X[:10]) - clean[:10]).max() < 0.02


def test_completion_recovers_a_low_rank_matrix_and_fills_new_rows():
    clean, X = make_low_rank_matrix(320, 200, 4, observed_fraction=0.3, noise=0.1)
    model = pk.MatrixCompletion()
    filled = model.fit_transform(X[20:])
    assert_array_equal(filled[~np.isnan(X[20:])], X[20:][~np.isnan(X[20:])])
    assert np.std(filled - clean[20:]) < 0.12 and model.validation_rmse_ < model.baseline_rmse_ / 8
    assert np.std(model.transform(X[:20]) - clean[:20]) < 0.15
    assert_allclose(model.transform(X[20:]), filled, atol=0.01)


def test_large_offsets_keep_accuracy_on_fitted_and_unseen_labels():
    clean, X = make_low_rank_matrix(160, 120, 2, observed_fraction=0.2, noise=0.05)
    offsets = np.linspace(-2, 2, 120) + np.sin(np.arange(160))[:, None]
    model = pk.MatrixCompletion().fit((X + offsets)[10:])
    assert model.offset_alpha_ is None and np.std(model.reconstruct() - (clean + offsets)[10:]) < 0.1
    assert np.std(model.transform((X + offsets)[:10]) - (clean + offsets)[:10]) < 0.12
    # An unseen row is predicted by the column means, far more accurately than by those of the observed entries.
    estimates = model.predict([-1] * 120, range(120)), np.nanmean((X + offsets)[10:], axis=0)
    error, baseline_error = np.linalg.norm(estimates - (clean + offsets)[10:].mean(axis=0), axis=1)
    assert error < baseline_error / 4


@pytest.mark.parametrize("seed", range(6))
def test_the_gap_of_a_large_completion_holds_without_its_gram_matrix(seed, monkeypatch):
    X = make_low_rank_matrix(90, 70, 3, seed, 0.3, 0.5)[1]
    fits = [pk.MatrixCompletion(1.0 + 2 * seed, center=False, tol=1e-9).fit(X)]
    monkeypatch.setattr(norm, "_MAX_GRAM_COLUMNS", 10)
    fits.append(clone(fits[0]).set_params(tol=10.0 ** -(2 + seed % 3)).fit(X))
    optimum, fun = (
        fit.alpha * compute_nuclear_norm(Z := fit.reconstruct()) + np.nansum((Z - X) ** 2) / 2 for fit in fits
    )
    assert fun - optimum <= fits[1].dual_gap_ <= fits[1].tol * fun


def test_ratings_are_no_worse_than_their_offsets(real_data):
    ratings = pd.read_csv(real_data / "insteval.csv").sample(frac=1, random_state=0)
    train, test, selected = ratings[7342:], ratings[:7342], pk.MatrixCompletion()
    errors = [
        np.std(test["rating"] - model.fit_triples(*train.to_numpy().T).predict(test["student"], test["lecturer"]))
        for model in (pk.MatrixCompletion(1e9), selected)
    ]
    assert errors[1] <= errors[0] < 1.22 and abs(selected.baseline_rmse_ - errors[0]) < 0.03


def test_closed_form_solutions():
    model = pk.MatrixCompletion(1, center=False)
    assert_allclose(model.fit(np.diag([3, 0.5])).reconstruct(), np.diag([2, 0]), atol=1e-4)
    assert model.rank_ == 1
    for estimator in (pk.MatrixCompletion(), pk.MatrixCompletion(0), pk.RobustPCA()):
        assert not estimator.fit_transform(np.zeros((3, 4))).any()
    assert_allclose(pk.MatrixCompletion().fit_transform([[0.1, np.nan], [0.1, 0.1]]), 0.1)
    assert_allclose(pk.MatrixCompletion().fit_transform([[np.nan, 7.0]]), 7)


def test_all_input_formats_agree():
    X = make_low_rank_matrix(30, 20, 2, observed_fraction=0.6)[1].round()
    X[3], X[:, 5] = np.nan, np.nan
    rows, columns = np.nonzero(~np.isnan(X))
    values, model = X[rows, columns], pk.MatrixCompletion(2.0, offset_alpha=3, tol=1e-8)
    expected = clone(model).fit(X).reconstruct()
    assert np.isfinite(expected).all() and (values == 0).any()
    frame = pd.DataFrame(X, [f"r{i}" for i in range(30)], [f"c{j}" for j in range(20)])
    duplicated = sp.coo_array((np.tile(values / 3, 3), (np.tile(rows, 3), np.tile(columns, 3))), X.shape)
    for variant in (
        frame,
        frame.astype("Int64"),
        np.ma.masked_invalid(X),
        X.astype(np.float32),
        duplicated,
        duplicated.tocsr(),
    ):
        assert_allclose(clone(model).fit(variant).reconstruct(), expected, atol=1e-5)
    names = frame.index[rows], frame.columns[columns]
    for fitted in (clone(model).fit(frame), pickle.loads(pickle.dumps(clone(model).fit_triples(*names, values)))):
        assert_allclose(
            fitted.predict(["r7", "new", "r7", 9], ["c2", "c2", "new", "x"]),
            expected[[7, 3, 7, 3], [2, 2, 5, 5]],
            atol=1e-5,
        )
    with pytest.raises(ValueError, match="feature names"):
        model.fit(frame).transform(frame[frame.columns[::-1]])


@pytest.mark.parametrize("model", [pk.MatrixCompletion(), pk.RobustPCA()])
@pytest.mark.parametrize("scale", [1e-8, 1e8])
def test_scale_equivariance(model, scale):
    X = make_low_rank_matrix(40, 25, 2, observed_fraction=0.7, noise=0.1)[1]
    assert_allclose(clone(model).fit_transform(X * scale) / scale, clone(model).fit_transform(X), atol=1e-3)


def test_an_offset_moves_only_the_mean():
    X = np.round(make_low_rank_matrix(40, 25, 2, observed_fraction=0.7, noise=0.1)[1] * 64) / 64
    assert_allclose(
        pk.MatrixCompletion().fit_transform(X + 1e9) - 1e9, pk.MatrixCompletion().fit_transform(X), atol=1e-3
    )


@pytest.mark.parametrize("model", [pk.MatrixCompletion(1.0, center=False), pk.RobustPCA()])
def test_one_iteration_warns_with_a_valid_gap(model):
    X = make_low_rank_matrix(40, 25, 3, observed_fraction=0.7, noise=0.1)[1]

    def compute_objective(fit):
        if isinstance(fit, pk.RobustPCA):
            return compute_nuclear_norm(fit.low_rank_) + fit.alpha_ * np.abs(fit.sparse_).sum()
        return compute_nuclear_norm(fit.reconstruct()) + np.nansum((fit.reconstruct() - X) ** 2) / 2

    with pytest.warns(pk.ConvergenceWarning, match="max_iter"):
        unconverged = clone(model).set_params(max_iter=1).fit(X)
    assert 0 < compute_objective(unconverged) - compute_objective(clone(model).fit(X)) <= unconverged.dual_gap_


@pytest.mark.parametrize("model", [pk.MatrixCompletion(), pk.RobustPCA()])
def test_errors_name_the_invalid_parameter(model):
    for invalid in ([[1, np.inf]], [1, 2], [["a"]], np.empty((0, 3)), np.array([[1j]])):
        with pytest.raises(ValueError, match=r"\bX\b"):
            clone(model).fit(invalid)
    for name, value in (("alpha", -1), ("tol", np.nan), ("max_iter", 0)):
        with pytest.raises(ValueError, match=name):
            clone(model).set_params(**{name: value}).fit(np.eye(3))


def test_errors_name_the_invalid_triples():
    for name, triples in [
        ("equally long", ([1], [1, 2], [3])),
        ("rows", ([None], [1], [3])),
        ("values", ([1], [1], [np.inf])),
    ]:
        with pytest.raises(ValueError, match=name):
            pk.MatrixCompletion().fit_triples(*triples)


def test_huge_sparse_matrix_uses_little_memory():
    rng = np.random.default_rng(0)
    X = sp.coo_array((rng.standard_normal(100_000), rng.integers(50_000, size=(2, 100_000))), (50_000, 50_000))
    model = pk.MatrixCompletion()
    assert measure_peak_memory(lambda: model.fit(X)) < 600e6
    with pytest.raises(ValueError, match="too large"):
        model.reconstruct()


def test_lanczos_spectral_norm_is_an_upper_bound(monkeypatch):
    matrix = sp.random_array((300, 200), density=0.05, rng=0, data_sampler=np.random.default_rng(1).standard_normal)
    monkeypatch.setattr(norm, "_MAX_GRAM_COLUMNS", 10)
    assert 1 <= norm.bound_spectral_norm(matrix.tocsr()) / np.linalg.norm(matrix.toarray(), 2) * (1 + 1e-14) < 1.005


def test_inaccurate_basis_vectors_do_not_loosen_the_lanczos_bound(monkeypatch):
    """Without deflation, a bound within 1e-6 takes more steps than are allowed here."""
    matrix = sp.diags_array(np.append(1.0, np.linspace(0.98, 0, 199)), format="csr")
    basis = np.c_[np.eye(200)[0], (np.arange(200) > 0) / 199**0.5]
    monkeypatch.setattr(norm, "_MAX_GRAM_COLUMNS", 10)
    monkeypatch.setattr(norm, "_MAX_LANCZOS_STEPS", 150)
    assert 1 - 1e-14 <= norm.bound_spectral_norm(matrix, 1 + 1e-6, basis) <= 1 + 1e-6


def test_narrow_completion_near_interpolation_matches_cvxpy():
    rng = np.random.default_rng(0)
    rows, columns = rng.integers(20, size=130), rng.integers(12, size=130)  # Some entries occur several times.
    values, Z = (
        make_low_rank_matrix(20, 12, 3)[0][rows, columns] + 0.01 * rng.standard_normal(130),
        cp.Variable((20, 12)),
    )
    model = pk.MatrixCompletion(0.01, center=False, tol=1e-5).fit_triples(rows, columns, values)
    objective = cp.sum_squares(Z[rows, columns] - values) / 2 + 0.01 * cp.normNuc(Z)
    assert_gap_is_valid(objective, Z, model.reconstruct(), model.dual_gap_, 1e-5)
    assert 12 < model.n_iter_ < 100


@pytest.mark.parametrize("ratio", [None, 0.0])
def test_narrow_completion_converges_where_admm_stalls(ratio, monkeypatch):
    """A ``ratio`` of zero forces the switch to ADMM, so the engine must switch back."""
    if ratio is not None:
        monkeypatch.setattr(completion, "_SLOW_DECREASE_RATIO", ratio)
    rng = np.random.default_rng(0)
    M = 100 + rng.standard_normal((100, 1)) * rng.standard_normal(15)
    rows, columns = rng.integers(100, size=3000), rng.integers(15, size=3000)
    model = pk.MatrixCompletion(0.3, center=False, tol=1e-8).fit_triples(rows, columns, M[rows, columns])
    assert model.n_iter_ < (28 if ratio is None else 60)


@pytest.mark.parametrize(("noise", "tol", "max_count"), [(0.05, 1e-4, 110), (0.0, 1e-7, 400)])
def test_robust_pca_neither_cycles_on_noise_nor_drifts_on_small_outliers(noise, tol, max_count):
    rng = np.random.default_rng(2)
    M = rng.standard_normal((300, 3)) @ rng.standard_normal((3, 60)) + noise * rng.standard_normal((300, 60))
    M += (rng.random(M.shape) < 0.05) * rng.choice([-10, 10], M.shape) * rng.random(M.shape) ** 2
    assert pk.RobustPCA(tol=tol).fit(M).n_iter_ < max_count


def test_a_failed_svd_is_retried(monkeypatch):
    def raise_linalg_error(*_, **__):
        raise np.linalg.LinAlgError

    monkeypatch.setattr(np.linalg, "svd", raise_linalg_error)
    assert_allclose(pk.MatrixCompletion(1, center=False).fit(np.diag([3, 0.5])).singular_values_, [2], atol=1e-4)


@pytest.mark.parametrize("model", [pk.MatrixCompletion(1), pk.RobustPCA()])
def test_non_string_labels(model):
    frame = pd.DataFrame(make_low_rank_matrix(30, 8, 2)[1], pd.date_range("2020-01-01", periods=30), range(2000, 2008))
    with pytest.raises(ValueError, match="same order"):
        model.fit(frame).transform(frame.iloc[:, ::-1])
    for day in ("2020-01-03", np.datetime64("2020-01-03"), frame.index[2]) if hasattr(model, "predict") else ():
        assert model.predict([day], [2001]) == pytest.approx(model.reconstruct()[2, 1])
