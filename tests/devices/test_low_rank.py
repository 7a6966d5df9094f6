"""The low-rank engines on devices, against NumPy: the same iterates, with no large transfer to the host."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import proxkit as pk
from proxkit.backends.device_matrix import convert_to_device_csr
from proxkit.engines.low_rank import device_pattern, norm, subspace


def make_matrix(shape, seed=0, observed_fraction=1.0, outlier_fraction=0.0, noise=0.1):
    rng = np.random.default_rng(seed)
    matrix = rng.standard_normal((shape[0], 3)) @ rng.standard_normal((3, shape[1]))
    matrix += noise * rng.standard_normal(shape) + 8.0 * (rng.random(shape) < outlier_fraction)
    return np.where(rng.random(shape) < observed_fraction, matrix, np.nan)


def convert_to_coo(X):
    return sp.coo_array((X[~np.isnan(X)], np.nonzero(~np.isnan(X))), X.shape)


def check_completion(device, model, X, device_X):
    reference = clone(model).fit(X)
    expected, filled = reference.reconstruct(), device.to_host(model.fit_transform(device_X))
    actual = device.to_host(model.reconstruct())
    assert model.rank_ == reference.rank_ and model.alpha_ == pytest.approx(reference.alpha_, rel=1e-3, abs=1e-9)
    assert_allclose(actual, expected, atol=1e-3 * (1 + abs(expected).max()))
    assert_array_equal(filled, np.where(np.isnan(X), actual, X))
    transformed = device.to_host(model.transform(device_X))
    assert_allclose(transformed, reference.transform(X), atol=1e-3 * (1 + abs(expected).max()))


@pytest.mark.parametrize("factorizes_on_host", [True, False])
@pytest.mark.parametrize(("shape", "noise"), [((120, 90), 0.0), ((50, 70), 0.1), ((30, 8), 0.1)])
def test_robust_pca_matches_numpy(device, shape, noise, factorizes_on_host, monkeypatch):
    if not factorizes_on_host:
        monkeypatch.setattr(subspace, "_MAX_HOST_FACTORIZATION_SIZE", 0)
    X = make_matrix(shape, observed_fraction=0.95, outlier_fraction=0.05, noise=noise)
    model, reference = pk.RobustPCA().fit(device.to_device(X)), pk.RobustPCA().fit(X)
    assert (model.n_iter_, model.rank_) == (reference.n_iter_, reference.rank_)
    assert_allclose(device.to_host(model.low_rank_), reference.low_rank_, atol=1e-7)
    assert model.dual_gap_ == pytest.approx(reference.dual_gap_, rel=1e-4)


def test_robust_pca_kernel_matches_numpy(kernel_device):
    X = make_matrix((7, 13), observed_fraction=0.9, outlier_fraction=0.05)
    model, reference = pk.RobustPCA(tol=1e-2).fit(kernel_device.to_device(X)), pk.RobustPCA(tol=1e-2).fit(X)
    assert model.n_iter_ == reference.n_iter_ > 3 and model.dual_gap_ == pytest.approx(reference.dual_gap_)
    assert_allclose(kernel_device.to_host(model.low_rank_), reference.low_rank_, atol=1e-10)
    assert_array_equal(kernel_device.to_host(model.outliers_, bool), reference.outliers_)


@pytest.mark.parametrize("layout", ["dense", "coo", "csr", "csc"])
def test_completion_of_each_layout_matches_numpy(library_device, layout):
    X = make_matrix((40, 60), observed_fraction=0.4)
    X[3], X[:, 5], X[0, 0] = np.nan, np.nan, 0.0
    if layout == "dense":
        device_X = library_device.to_device(X)
    else:
        device_X = library_device.to_sparse(convert_to_coo(X).asformat(layout))
    check_completion(library_device, pk.MatrixCompletion(2.0), X, device_X)


COMPLETION_CASES = {
    "mixed-units": (make_matrix((20, 6), 1, 0.8) * np.logspace(-1, 2, 6), {}),
    "constant-column": (np.c_[make_matrix((30, 8), 2, 0.7), np.full(30, 0.1)], {"alpha": 1.0, "standardize": True}),
    "zero-alpha": (make_matrix((9, 6), 3, 0.7), {"alpha": 0.0}),
    "fully-observed": (make_matrix((9, 6), 4), {"alpha": 1.0, "center": False}),
    "rank-zero": (make_matrix((9, 6), 5, 0.7), {"alpha": 1e3}),
    "constant": (np.where(np.eye(5), np.nan, 2.0), {}),
    "one-entry": (np.array([[np.nan, 1.0]]), {}),
}


@pytest.mark.parametrize("name", COMPLETION_CASES)
def test_completion_edge_cases_match_numpy(library_device, name):
    X, options = COMPLETION_CASES[name]
    check_completion(library_device, pk.MatrixCompletion(**options), X, library_device.to_device(X))


def test_large_completion_paths_give_a_valid_gap(library_device, monkeypatch):
    X = make_matrix((70, 50), observed_fraction=0.3)

    def compute_objective(Z):
        return np.nansum((X - Z) ** 2) / 2 + 3 * np.linalg.norm(Z, "nuc")

    optimum = compute_objective(pk.MatrixCompletion(3.0, center=False, tol=1e-10).fit(X).reconstruct())
    monkeypatch.setattr(norm, "_MAX_GRAM_COLUMNS", 10)
    monkeypatch.setattr(subspace, "_MAX_HOST_FACTORIZATION_SIZE", 0)
    monkeypatch.setattr(device_pattern, "MAX_TEMPORARY_SIZE", 2000)
    model = pk.MatrixCompletion(3.0, center=False).fit(library_device.to_device(X))
    fun = compute_objective(library_device.to_host(model.reconstruct()))
    assert 0 <= fun - optimum <= model.dual_gap_ <= 1e-4 * fun


def test_gram_matrix_in_chunks_bounds_the_spectral_norm(library_device, monkeypatch):
    monkeypatch.setattr(norm, "MAX_TEMPORARY_SIZE", 200)
    matrix = convert_to_coo(make_matrix((30, 20), observed_fraction=0.3))
    bound = norm.bound_spectral_norm(convert_to_device_csr("A", library_device.to_sparse(matrix)))
    assert 1 <= bound / np.linalg.norm(matrix.toarray(), 2) <= 1 + 1e-12


@pytest.mark.parametrize("loss_class", [pk.SquaredL2, pk.L1])
@pytest.mark.parametrize("form", ["mask", "weights"])
def test_minimize_uses_the_engines(library_device, loss_class, form):
    M, observed = make_matrix((50, 60), noise=0.0), np.random.default_rng(1).random((50, 60)) < 0.8

    def solve(to_device):
        if form == "mask":
            loss = loss_class().compose(pk.Mask(observed), to_device(M[observed]))
        else:
            loss = loss_class(to_device(1.0 * observed)).shift(to_device(M))
        return pk.minimize(loss + pk.Nuclear(5), tol=1e-4)

    result, reference = solve(library_device.to_device), solve(np.asarray)
    assert result.success and result.method == "low-rank" and abs(result.fun - reference.fun) <= 1e-4 * reference.fun
    assert_allclose(library_device.to_host(result.x), reference.x, atol=1e-3)


@pytest.mark.parametrize(("model", "max_reads"), [(pk.RobustPCA(), 8), (pk.MatrixCompletion(20.0), 100)], ids=str)
def test_only_small_arrays_reach_the_host(model, max_reads, monkeypatch):
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")
    torch.set_num_threads(1)
    X, sizes, to_numpy = make_matrix((800, 400), observed_fraction=0.9, noise=0.0), [], torch.Tensor.numpy
    monkeypatch.setattr(torch.Tensor, "numpy", lambda x, **options: sizes.append(x.numel()) or to_numpy(x, **options))
    widths, svd = [], torch.linalg.svd
    monkeypatch.setattr(torch.linalg, "svd", lambda x, **options: widths.append(min(x.shape)) or svd(x, **options))

    model.fit(torch.asarray(X))
    assert max(sizes) < X.size / 8 and len(sizes) <= max_reads * model.n_iter_ and max(widths, default=0) < 100


def test_invalid_sparse_input_is_rejected(library_device):
    for value, message in ((np.inf, "infinity"), (1j, "real matrix"), (np.nan, "no observed entry")):
        with pytest.raises(ValueError, match=message):
            pk.MatrixCompletion().fit(library_device.to_sparse(sp.coo_array([[value, 0]])))
    with pytest.raises(ValueError, match="X must be a dense"):
        pk.RobustPCA().fit(library_device.to_sparse(sp.coo_array(np.eye(2))))
