"""The estimators on device arrays, against their fits on NumPy arrays."""

import pickle
import threading

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.base import clone
from sklearn.model_selection import GroupKFold

import proxkit as pk
from proxkit.design import device as device_design
from proxkit.design import device_features
from proxkit.design.factory import make_design
from proxkit.engines.partitioned import device_reductions
from proxkit.engines.partitioned import engine as partitioned_engine
from proxkit.engines.partitioned.block_reductions import EvaluationPoint, EvaluationRequest, ReductionRequest
from proxkit.losses.array_losses import create_array_loss
from tests.devices.conftest import make_strict_device

GROUPS = np.arange(12) // 3


def make_data(kind, row_count=90, column_count=12, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((row_count, column_count)) * (rng.random((row_count, column_count)) < 0.6)
    scores = X[:, :4] @ rng.standard_normal((4, 3))
    noisy = scores + rng.standard_normal(scores.shape)
    targets = {
        "real": noisy[:, 0] + 3,
        "multi": noisy,
        "binary": (noisy[:, 0] > 0) * 5 - 2,
        "classes": noisy.argmax(axis=1),
        "counts": rng.poisson(np.exp(scores[:, 0] / 3)) * 1.0,
    }
    return X, targets[kind]


def make_hard_input(X):
    """Uneven scales, a large offset, two constant columns and a duplicate; a row of zero weight holds huge values."""
    X, weights = X * np.geomspace(1e-3, 1e3, X.shape[1]), np.random.default_rng(1).integers(0, 4, len(X)) / 3
    X[:, 6], X[:, 7], X[:, 8] = X[:, 6] + 1e9, 0.1, 0.0
    X[np.flatnonzero(weights == 0)[0]] = 1e12
    return X, weights


MODELS = {
    "lasso": (pk.Lasso(0.05), "real"),
    "lasso-no-intercept": (pk.Lasso(0.05, fit_intercept=False, standardize=True), "real"),
    "adaptive": (pk.Lasso(0.05, penalty="adaptive"), "real"),
    "relaxed": (pk.Lasso(0.2, relax=True), "real"),
    "elastic-net": (pk.ElasticNet(0.05, bounds=(-0.2, 0.5), penalty_factor=np.arange(12) % 3), "multi"),
    "group": (pk.GroupLasso(groups=GROUPS), "real"),
    "multi-task": (pk.MultiTaskLasso(0.1), "multi"),
    "logistic": (pk.LogisticLasso(class_weight="balanced"), "binary"),
    "logistic-unpenalized": (pk.LogisticLasso(0.03, penalty_factor=np.arange(12) % 6, positive=True), "binary"),
    "logistic-no-intercept": (pk.LogisticLasso(0.02, l1_ratio=0.5, fit_intercept=False), "binary"),
    "multinomial": (pk.LogisticLasso(0.02, l1_ratio=0.9), "classes"),
    "multinomial-group": (pk.LogisticLasso(0.02, groups=GROUPS), "classes"),
    "poisson": (pk.PoissonLasso(0.02), "counts"),
    "tweedie": (pk.TweedieLasso(0.02), "counts"),
    "huber": (pk.HuberLasso(), "real"),
}


def assert_same_fit(actual, expected, X, rtol=2e-5):
    assert type(actual.coef_) is np.ndarray and np.shape(actual.intercept_) == np.shape(expected.intercept_)
    assert actual.alpha_ == pytest.approx(expected.alpha_, rel=1e-6)
    linear, expected_linear = (X @ model.coef_.T + model.intercept_ for model in (actual, expected))
    np.testing.assert_allclose(linear, expected_linear, atol=rtol * abs(expected_linear).max())


@pytest.mark.parametrize("name", MODELS)
def test_fit_matches_numpy(device, name):
    model, kind = MODELS[name]
    X, y = make_data(kind)
    model = clone(model).set_params(tol=1e-9)  # A gap bounds the coefficients' error only by its square root.
    actual, expected = clone(model).fit(device.to_device(X), device.to_device(y)), model.fit(X, y)
    assert_same_fit(actual, expected, X)
    np.testing.assert_array_equal(actual.coef_ != 0, expected.coef_ != 0)
    assert np.all(actual.dual_gap_ < 1e-8)


@pytest.mark.parametrize("model", [pk.LogisticLasso(), pk.TweedieLasso(power=2), pk.Lasso(0.05)], ids=repr)
def test_offset_and_trials_match_numpy(device, model):
    X, y = make_data("counts")
    y, model = y + 1, clone(model).set_params(tol=1e-9)
    arguments = {"offset": X[:, 0] ** 2} | ({"trials": y + np.arange(90) % 5} if model._accepts_trials else {})
    on_device = {name: device.to_device(values) for name, values in arguments.items()}
    assert_same_fit(clone(model).fit(device.to_device(X), y, **on_device), model.fit(X, y, **arguments), X)


@pytest.mark.parametrize("is_sparse", [False, True], ids=["dense", "sparse"])
@pytest.mark.parametrize("name", [name for name in MODELS if "no-intercept" not in name])
def test_hard_input_matches_numpy(library_device, monkeypatch, name, is_sparse):
    monkeypatch.setattr(device_features, "CHUNK_ENTRIES", 500)
    model, kind = MODELS[name]
    X, y = make_data(kind)
    X, weights = make_hard_input(X)
    matrix = library_device.to_sparse(sp.csr_array(X)) if is_sparse else library_device.to_device(X)
    model = clone(model).set_params(standardize=True)
    actual = clone(model).fit(matrix, y, library_device.to_device(weights))
    assert_same_fit(actual, model.fit(X, y, weights), X[weights > 0])
    assert not actual.coef_[..., 7:9].any()


@pytest.mark.parametrize("name", ["lasso", "logistic"])
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_other_dtypes_are_fitted_in_double_precision(device, name, dtype):
    model, kind = MODELS[name]
    X, y = make_data(kind)
    X = (4 * X + 100).astype(dtype)
    matrix = device.to_device(X)
    assert_same_fit(clone(model).fit(matrix, y), clone(model).fit(X, y), X)
    np.testing.assert_array_equal(device.to_host(matrix, dtype), X)


@pytest.mark.parametrize("name", ["lasso", "logistic"])
def test_large_float32_matrix_is_not_copied(device, monkeypatch, name):
    monkeypatch.setattr(device_features, "_MAX_COPIED_ENTRIES", 1000)
    monkeypatch.setattr(device_features, "CHUNK_ENTRIES", 500)
    model, kind = MODELS[name]
    X, y = make_data(kind)
    matrix, model = device.to_device(X := X.astype(np.float32)), clone(model).set_params(tol=1e-10)
    design = make_design(device_features.wrap_device_matrix(matrix), np.ones(90), True)
    assert design.features.values.dtype == matrix.dtype
    assert_same_fit(clone(model).fit(matrix, y), model.fit(X, y), X)


def test_bfloat16_tensors_are_accepted():
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")
    tensors = [torch.asarray(array).bfloat16() for array in make_data("real")]
    X, y = (tensor.double().numpy(force=True) for tensor in tensors)
    assert_same_fit(pk.Lasso(0.05).fit(*tensors), pk.Lasso(0.05).fit(X, y), X)


def test_options_may_be_on_the_device(device):
    X, y = make_data("binary")
    model = pk.ElasticNetCV(l1_ratio=device.to_device([0.5, 1.0]), alphas=device.to_device([0.1, 0.2]), cv=2)
    assert_same_fit(model.fit(X, y), pk.ElasticNetCV(l1_ratio=[0.5, 1.0], alphas=[0.1, 0.2], cv=2).fit(X, y), X)
    assert pk.OnlineClassifier().partial_fit(X, y, classes=device.to_device([3, -2])).classes_.tolist() == [-2, 3]


def test_site_on_a_device_raises_an_unredacted_error():
    X, y = make_data("real")
    with pytest.raises(ValueError, match="X is on a device"):
        pk.fit_sites(pk.Lasso(0.1), [(make_strict_device().to_device(X), y)] * 2)


def test_calling_thread_reads_the_matrix_before_the_fold_threads(sync_device, monkeypatch):
    """New threads use the default CUDA stream, so the caller's stream must have finished writing X by then."""
    (X, y), threads, array_type = make_data("real"), [], type(sync_device.example)
    method = getattr(array_type, name := "numpy" if hasattr(array_type, "numpy") else "to_device")
    monkeypatch.setattr(array_type, name, lambda *a, **k: threads.append(threading.get_ident()) or method(*a, **k))
    pk.LassoCV(alphas=[0.1, 0.2], cv=2, n_jobs=2).fit(sync_device.to_device(X), y)
    assert threads[0] == threading.get_ident() and len(set(threads)) > 1


@pytest.mark.parametrize(
    ("name", "shape"),
    [("lasso", (60, 1500)), ("logistic", (60, 400)), ("multinomial", (200, 12)), ("poisson", (90, 12))],
)
def test_path_gaps_bound_the_suboptimality(library_device, monkeypatch, name, shape):
    monkeypatch.setattr(device_reductions, "_MAX_BATCH_ENTRIES", 1000)
    model, kind = MODELS[name]
    X, y = make_data(kind, *shape)
    model = clone(model).set_params(standardize=False, tol=1e-3)
    if kind != "real":
        model.set_params(l1_ratio=1.0, **({"class_weight": None} if kind == "binary" else {}))
    path = pk.fit_path(model, library_device.to_device(X), y, 12, eps=0.05)
    reference = pk.fit_path(model.set_params(tol=1e-11), X, y, 12, eps=0.05)
    np.testing.assert_allclose(path.alphas, reference.alphas, rtol=1e-9)
    assert path.coefs[[0]].count_nonzero() == 0

    def compute_objectives(path):
        coefs = path.coefs.toarray().reshape(12, -1, X.shape[1])
        z = coefs @ X.T + path.intercepts.reshape(12, -1, 1)
        losses = {
            "real": lambda: (z[:, 0] - y) ** 2 / 2,
            "binary": lambda: np.logaddexp(0, -np.sign(y) * z[:, 0]),
            "classes": lambda: np.log(np.exp(z).sum(axis=1)) - z[:, y, np.arange(len(y))],
            "counts": lambda: np.exp(z[:, 0]) - y * z[:, 0],
        }
        return losses[kind]().mean(axis=1) + path.alphas * abs(coefs).sum(axis=(1, 2))

    assert (compute_objectives(path) - compute_objectives(reference) <= path.gaps + 1e-12).all()
    assert (path.gaps < 2e-3).all()


@pytest.mark.parametrize("is_sparse", [False, True], ids=["dense", "sparse"])
@pytest.mark.parametrize(
    ("model", "kind"),
    [
        (pk.LassoCV(alphas=8, n_jobs=2), "real"),
        (pk.ElasticNetCV(l1_ratio=[0.5, 1.0], alphas=5, cv=GroupKFold(3), scoring="r2"), "real"),
        (pk.PathCV(pk.MultiTaskLasso(), alphas=5, cv=3), "multi"),
        (pk.LogisticLassoCV(alphas=5, eps=0.05, cv=3), "classes"),
        (pk.PathCV(pk.PoissonLasso(), alphas=5, eps=0.05, cv=3), "counts"),
    ],
    ids=["lasso", "scorer", "multi-task", "multinomial", "poisson-offset"],
)
def test_cross_validation_matches_numpy(library_device, model, kind, is_sparse):
    (X, y), rows = make_data(kind), np.arange(90)
    X[:, 5], X[:, 6] = X[:, 5] + 1e6, rows > 0  # The latter is constant in one fold.
    options = {"sample_weight": rows % 4 * 1.0 + (rows == 0)}
    options |= {"offset": np.sin(rows)} if kind == "counts" else {"groups": rows % 7} if model.scoring else {}
    matrix = library_device.to_sparse(sp.csr_array(X)) if is_sparse else library_device.to_device(X)
    actual = clone(model).fit(matrix, y, **{name: library_device.to_device(value) for name, value in options.items()})
    expected = clone(model).fit(X, y, **options)
    np.testing.assert_allclose(actual.cv_mean_, expected.cv_mean_, rtol=1e-3)
    assert_same_fit(actual, expected, X)


@pytest.mark.parametrize("kind", ["binary", "classes"])
def test_classifier_answers_on_the_device_of_its_input(device, kind):
    X, y = make_data(kind)
    matrix = device.to_device(X)
    model = pickle.loads(pickle.dumps(pk.LogisticLasso(0.02).fit(matrix, device.to_device(y))))
    for method in (model.decision_function, model.predict_proba, model.predict_log_proba):
        np.testing.assert_allclose(device.to_host(method(matrix)), method(X), atol=1e-12)
    np.testing.assert_array_equal(device.to_host(model.predict(matrix), y.dtype), model.predict(X))
    assert model.score(matrix, device.to_device(y), sample_weight=matrix[:, 0] ** 2) == model.score(X, y, X[:, 0] ** 2)
    model.fit(matrix, y.astype(str))
    np.testing.assert_array_equal(model.predict(matrix), model.predict(X))


def test_regressors_answer_on_the_device_of_their_input(device):
    (X, y), offset = make_data("counts"), np.linspace(-1, 1, 90)
    matrix, poisson = device.to_device(X), pk.PoissonLasso().fit(X, y, offset=offset)
    for model in (pk.Lasso(0.1).fit(X, X[:, :2]), pk.QuantileRegressor(quantile=[0.9, 0.1, 0.5], alpha=0.01).fit(X, y)):
        np.testing.assert_allclose(device.to_host(model.predict(matrix)), model.predict(X), atol=1e-12)
    predicted = poisson.predict(matrix, device.to_device(offset))
    np.testing.assert_allclose(device.to_host(predicted), poisson.predict(X, offset))
    score = poisson.score(matrix, device.to_device(y), offset=device.to_device(offset))
    assert score == pytest.approx(poisson.score(X, y, offset=offset))


@pytest.mark.parametrize(
    "model", [pk.QuantileRegressor(alpha=0.01), pk.LinearSVC(), pk.OnlineRegressor()], ids=lambda m: type(m).__name__
)
def test_host_models_accept_only_host_memory(device, model):
    X, y = make_data("binary")
    matrix = device.to_device(X)
    if getattr(matrix, "is_cpu", False):
        np.testing.assert_array_equal(clone(model).fit(matrix, device.to_device(y)).coef_, clone(model).fit(X, y).coef_)
    else:
        with pytest.raises(ValueError, match="fitted on the host only"):
            clone(model).fit(matrix, y)


def test_invalid_matrices_are_refused(device):
    X, y = make_data("real")
    model = pk.Lasso().fit(X, y)
    for matrix, message in [(np.where(X > 2, np.nan, X), "NaN"), (X + 0j, "real"), (X[:, 0], "matrix")]:
        for call in (lambda matrix: pk.Lasso().fit(matrix, y), model.predict):
            with pytest.raises(ValueError, match=message):
                call(device.to_device(matrix))
    with pytest.raises(ValueError, match="expecting 12 features"):
        model.predict(device.to_device(X[:, :5]))


def test_separable_classes_are_reported(library_device):
    X, _ = make_data("real")
    with pytest.warns(UserWarning, match="separat"):
        pk.LogisticLasso(0.0).fit(library_device.to_device(X), X[:, 0] > 0.1)


@pytest.mark.parametrize("step_size", [1e-3, 0.3])
@pytest.mark.parametrize("name", ["logistic", "multinomial", "poisson", "huber"])
def test_array_formulas_match_the_compiled_kernels(device, name, step_size):
    model, kind = MODELS[name]
    (X, y), rng = make_data(kind), np.random.default_rng(2)
    model = clone(model).set_params(**({"delta": 0.7} if name == "huber" else {}))
    offset = rng.random(90) if name == "poisson" else None
    problem = model._create_problem(model._prepare_data(device.to_device(X), y, np.arange(90) % 3, offset))
    design, datafit = problem.design, problem._datafits[0]
    points = (0.2 * rng.standard_normal((1, datafit.output_count, 13))).repeat(3, axis=0)
    points += step_size * rng.standard_normal(points.shape) / 4
    step = EvaluationRequest(EvaluationPoint(2, 0.1), 1, EvaluationPoint(0, 0.01), True, True)
    request = ReductionRequest(points, [step, step._replace(base_index=0)], np.array([1, 4, 12]))
    array_loss = create_array_loss(datafit, design.features.upload)
    assert array_loss is not None
    blocks = (device_reductions.DeviceBlock(design, datafit, loss) for loss in (array_loss, None))
    for actual, expected in zip(*(block.compute_reductions(request) for block in blocks), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-8)


def test_loss_without_array_formulas_runs_its_kernels(library_device, monkeypatch):
    monkeypatch.setattr("proxkit.losses.array_losses._ARRAY_LOSSES", {})
    (X, y), weights = make_data("classes"), np.arange(90) % 3
    model = pk.LogisticLasso(0.02)
    assert_same_fit(clone(model).fit(library_device.to_device(X), y, weights), model.fit(X, y, weights), X)


@pytest.mark.parametrize("is_sparse", [False, True], ids=["dense", "sparse"])
def test_penalty_without_an_engine_matches_numpy(library_device, is_sparse):
    (X, y), weights = make_data("binary"), np.arange(90) % 3
    model = pk.SparseGLM("logistic", pk.SortedL1(np.linspace(2, 1, 12)), standardize=True, tol=1e-9)
    matrix = library_device.to_sparse(sp.csr_array(X)) if is_sparse else library_device.to_device(X)
    assert_same_fit(clone(model).fit(matrix, y, weights), model.fit(X, y, weights), X, rtol=1e-3)


@pytest.fixture
def small_capacity(monkeypatch):
    monkeypatch.setattr(device_design.DeviceDesign, "workspace_bytes", 20.0 * 4**2)
    monkeypatch.setattr(partitioned_engine, "MAX_COEFFICIENTS", 4)


@pytest.mark.parametrize("name", ["lasso", "multi-task", "poisson", "multinomial-group"])
def test_first_order_method_continues_beyond_the_gram_capacity(library_device, small_capacity, name):
    model, kind = MODELS[name]
    X, y = make_data(kind, 90, 12 if "group" in name else 80)
    model = clone(model).set_params(tol=1e-9)
    path, expected = (pk.fit_path(model, matrix, y, 3, eps=0.1) for matrix in (library_device.to_device(X), X))
    np.testing.assert_allclose(path.coefs.toarray(), expected.coefs.toarray(), atol=1e-3)
    assert kind == "classes" or (path.gaps < 1e-8).all()  # FISTA has no gap for the multinomial loss.


OBJECTIVES = {
    "lasso": lambda A, y, convert: pk.LeastSquares(A, convert(y * 1.0)) + pk.L1(convert(np.linspace(1, 9, A.shape[1]))),
    "logistic": lambda A, y, convert: pk.Logistic(A, convert(y % 2)) + pk.L1(np.arange(A.shape[1]) > 0),
    "huber": lambda A, y, convert: pk.Huber(0.5).compose(A, convert(y * 1.0)) + pk.GroupL2(4) + pk.Box(-0.1, 1.0),
    "multinomial": lambda A, y, convert: pk.Multinomial(A, convert(y)) + pk.L1(),
}


@pytest.mark.parametrize("is_sparse", [False, True], ids=["dense", "sparse"])
@pytest.mark.parametrize("name", OBJECTIVES)
def test_minimize_uses_the_path_engine(library_device, name, is_sparse):
    X, y = make_data("classes")
    X[:, 0] = 1.0
    matrix = library_device.to_sparse(sp.csr_array(X)) if is_sparse else library_device.to_device(X)
    result = pk.minimize(OBJECTIVES[name](matrix, y, library_device.to_device))
    objective = OBJECTIVES[name](X, y, np.asarray)
    assert result.method == "coordinate" and result.success
    assert objective(library_device.to_host(result.x)) == pytest.approx(result.fun, rel=1e-12)
    assert result.fun - pk.minimize(objective, tol=1e-12).fun <= result.gap + 1e-11 * result.fun


@pytest.mark.parametrize("name", ["lasso", "logistic"])
def test_minimize_keeps_its_gap_beyond_the_gram_capacity(library_device, small_capacity, name):
    X, y = make_data("classes", 90, 80)
    result = pk.minimize(OBJECTIVES[name](library_device.to_device(X), y, library_device.to_device))
    assert result.success and result.gap <= 1e-6 * result.fun
    assert result.fun == pytest.approx(pk.minimize(OBJECTIVES[name](X, y, np.asarray)).fun, rel=2e-6)


@pytest.mark.parametrize(("name", "max_vector_count"), [("lasso", 3), ("logistic", 0)])
def test_rows_stay_on_the_device(sync_device, monkeypatch, name, max_vector_count):
    """A path copies fewer entries to the host than ``max_vector_count`` + 1 columns of X have."""
    model, kind = MODELS[name]
    X, y = make_data(kind, 8000, 6)
    matrix, sizes = sync_device.to_device(X), []
    method_name = "numpy" if hasattr(matrix, "numpy") else "to_device"
    method = getattr(type(matrix), method_name)
    monkeypatch.setattr(type(matrix), method_name, lambda x, *a, **k: (sizes.append(x.shape), method(x, *a, **k))[1])
    pk.fit_path(model, matrix, y, 20)
    assert 0 < sum(map(np.prod, sizes)) < (max_vector_count + 1) * len(X)
