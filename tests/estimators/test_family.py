"""Model-specific behavior, and agreement with published values and other libraries."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model, metrics, svm
from sklearn.base import clone, is_classifier
from sklearn.datasets import load_breast_cancer, load_svmlight_file, load_wine
from sklearn.model_selection import GridSearchCV, KFold, StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import proxkit as pk
from tests.estimators.objectives import Objective
from tests.estimators.test_family_hard_inputs import MODELS, clone_with_alpha, create_test_case, each_model
from tests.reference import generate_correlated_data


@pytest.mark.parametrize(
    ("file", "target", "published", "tolerance"),
    [
        ("engel.csv", "foodexp", [81.482, 0.56018], [5e-4, 5e-6]),
        ("stackloss.csv", "STACKLOSS", [-39.690, 0.832, 0.574, -0.061], 5e-4),
    ],
)
@pytest.mark.parametrize(
    "model", [pk.QuantileRegressor(), pk.SparseGLM(pk.L1(), alpha=0), pk.HuberLasso(0, delta=1e-5)]
)
def test_published_median_regressions(real_data, file, target, published, tolerance, model):
    table = pd.read_csv(real_data / file)
    model = clone(model).fit(table.drop(columns=target), table[target])
    assert (np.abs(np.r_[model.intercept_, model.coef_] - published) <= tolerance).all()


def load_table(directory, name):
    if name == "spambase":
        table = pd.read_csv(directory / "spambase.csv")[::8]
        return table.drop(columns="type"), table["type"]
    if name == "a9a":
        return tuple(part[:800] for part in load_svmlight_file(str(directory / "a9a.svm.gz")))
    if name == "golub":
        with np.load(directory / "golub.npz") as archive:
            return archive["X"][:, ::8], archive["y"]
    table = pd.read_csv(directory / "california_housing.csv").dropna()[::30]
    target = table[name.split(",") if "," in name else name]
    return table.drop(columns=["ocean_proximity", *name.split(",")]), target


@pytest.mark.parametrize(
    ("model", "table"),
    [
        *[
            (model, table)
            for model in (pk.LogisticLasso(), pk.LinearSVC(), pk.LinearSVC(penalty="l1"))
            for table in ("spambase", "a9a", "golub")
        ],
        (pk.LogisticLasso(), "ocean_proximity"),
        (pk.LogisticLasso(groups=1), "ocean_proximity"),
        (pk.LinearSVC(), "ocean_proximity"),
        (pk.PoissonLasso(), "households"),
        (pk.HuberLasso(), "median_house_value"),
        (pk.GroupLasso(list("llaccccm")), "median_house_value"),
        (pk.GroupLasso(list("llaccccm"), l1_ratio=0.5), "median_house_value"),
        (pk.MultiTaskLasso(), "median_house_value,median_income"),
        (pk.QuantileRegressor([0.1, 0.5, 0.9]), "median_house_value"),
    ],
)
def test_real_unscaled_tables_match_cvxpy(real_data, model, table):
    (X, y), model = load_table(real_data, table), clone(model).set_params(standardize=False)
    path = pk.fit_path(model, X, y, alphas=20, eps=1e-5)
    for index in (7, 19):
        fitted = clone_with_alpha(model, path.alphas[index], len(y)).fit(X, y)
        objective = Objective(fitted, X, y)
        objective.check_fit()
    objective.check(path.alphas[-1], path.coefs[[-1]].toarray(), path.intercepts[-1], path.gaps[-1])
    Objective(clone(model).fit(X, y), X, y).check_fit()


def test_birth_weight_groups_are_selected_jointly(real_data):
    table, groups = pd.read_csv(real_data / "birthwt.csv"), pd.read_csv(real_data / "birthwt_groups.csv")
    X, labels = table[groups["column"]], groups["group"]
    for model, y in ((pk.GroupLasso(labels), table["bwt"]), (pk.LogisticLasso(groups=labels), table["low"])):
        path = pk.fit_path(model.set_params(standardize=True), X, y, alphas=30)
        used = pd.DataFrame(path.coefs.toarray().T != 0).groupby(labels).mean()
        assert used.isin([0, 1]).all(axis=None) and len(set(used.sum())) > 4
        Objective(model.set_params(alpha=path.alphas[5]).fit(X, y), X, y).check_fit()


def test_scikit_learn_equivalents_agree():
    X, y = generate_correlated_data(80, 7)
    labels, targets = y > 2, np.c_[y, y[::-1] + X[:, 5]]
    pairs = [
        (pk.MultiTaskLasso(0.3), linear_model.MultiTaskLasso(0.3, tol=1e-13), targets),
        (pk.MultiTaskLasso(0.3), linear_model.MultiTaskLasso(0.3, tol=1e-13), targets[:, :1]),
        (pk.MultiTaskLasso(fit_intercept=False), linear_model.MultiTaskLasso(fit_intercept=False, tol=1e-13), targets),
        (pk.QuantileRegressor(0.71, alpha=0.05), linear_model.QuantileRegressor(quantile=0.71, alpha=0.05), y),
        (pk.LinearSVC(0.5), svm.SVC(C=0.5, kernel="linear", tol=1e-9), labels),
        (pk.LogisticLasso(1 / 80, l1_ratio=0), linear_model.LogisticRegression(tol=1e-12), labels),
        (pk.LogisticLasso(1 / 80, l1_ratio=0), linear_model.LogisticRegression(tol=1e-12), np.digitize(y, [1, 3])),
        (pk.PoissonLasso(0.2, l1_ratio=0), linear_model.PoissonRegressor(alpha=0.2, tol=1e-12), np.abs(y).round()),
    ]
    for model, reference, target in pairs:
        model.set_params(standardize=False).fit(X, target), reference.fit(X, target)
        for attribute in ("coef_", "intercept_"):
            assert np.shape(getattr(model, attribute)) == np.shape(getattr(reference, attribute))
            assert_allclose(getattr(model, attribute), getattr(reference, attribute), atol=1e-5)
        expected_score = reference.score(X, target)
        if isinstance(model, pk.QuantileRegressor):
            expected_score = metrics.d2_pinball_score(target, reference.predict(X), alpha=model.quantile)
        assert_allclose(model.score(X, target), expected_score, atol=1e-6)
        if hasattr(model, "predict_proba"):
            assert_allclose(model.predict_proba(X), reference.predict_proba(X), atol=1e-6)


@pytest.mark.parametrize("model", [pk.LogisticLasso(), pk.LinearSVC(), pk.LogisticLassoCV(alphas=5)])
@pytest.mark.parametrize("count", [2, 3])
def test_any_label_type(model, count):
    X, y = generate_correlated_data(60, 5)
    index = y.argsort().argsort() * count // 60
    baseline = clone(model).fit(X, index)
    label_sets = [
        ["a", "b", "c"],
        [-7, 3, 10**12],
        [-1.0, 1.0, 2.0],
        np.array(["2020", "2021", "2022"], "datetime64[Y]"),
    ]
    for names in label_sets + [[False, True]] * (count == 2):
        labels = np.array(names)[index]
        for form in (labels, pd.Series(labels, dtype="category"), pd.Series(labels)):
            fitted = clone(model).fit(X, form)
            assert_array_equal(fitted.predict(X), np.array(names)[baseline.predict(X)])
            assert_array_equal(fitted.coef_, baseline.coef_)


@pytest.mark.parametrize("model", [pk.LogisticLasso(0.02), pk.LinearSVC()])
def test_class_weights_are_sample_weights(model):
    X, y = load_wine(return_X_y=True)
    weighted = clone(model).set_params(class_weight={0: 3, 2: 0.5}).fit(X, y)
    assert_allclose(weighted.coef_, clone(model).fit(X, y, np.array([3, 1, 0.5])[y]).coef_)
    Objective(clone(model).set_params(class_weight="balanced").fit(X, y), X, y).check_fit()


def test_group_formats_agree():
    X, y = generate_correlated_data(50, 6)
    order = np.array([3, 0, 5, 1, 4, 2])
    baseline = pk.GroupLasso(2, alpha=0.3, penalty_factor=[1, 2, 0.5]).fit(X, y).coef_
    for groups in (np.array(list("aabbcc"))[order], [order.argsort()[index : index + 2] for index in (0, 2, 4)]):
        model = pk.GroupLasso(groups, alpha=0.3, penalty_factor=[1, 2, 0.5]).fit(X[:, order], y)
        assert_allclose(model.coef_, baseline[order], atol=1e-10)
    partial = pk.GroupLasso([[0, 1], [2, 3]], alpha=0.3).fit(X, y).coef_
    assert_allclose(partial, pk.GroupLasso(2, alpha=0.3, penalty_factor=[1, 1, 0]).fit(X, y).coef_, atol=1e-10)
    assert_allclose(
        pk.GroupLasso(alpha=0.3, standardize=False).fit(X, y).coef_, pk.Lasso(0.3).fit(X, y).coef_, atol=1e-12
    )


def test_groups_of_any_size():
    X, y = generate_correlated_data(60, 900)
    model = pk.GroupLasso(np.repeat(np.arange(6), [1, 2, 3, 94, 300, 500])).fit(X, y)
    Objective(model, X, y).check_fit()


def test_a_poisson_offset_is_the_log_of_an_exposure():
    rng = np.random.default_rng(0)
    X, exposure = rng.standard_normal((300, 5)), rng.uniform(0.1, 50, 300)
    y, offset = rng.poisson(exposure * np.exp(X[:, 0] / 2 - 2)), np.log(exposure)
    model = pk.PoissonLasso(0.1, standardize=False).fit(X, y, offset=offset)
    rates = pk.PoissonLasso(0.1 / exposure.mean(), standardize=False).fit(X, y / exposure, exposure)
    assert_allclose(model.predict(X, offset), rates.predict(X) * exposure, rtol=1e-8)
    assert_allclose(model.score(X, y, offset=offset), rates.score(X, y / exposure, exposure))
    for scoring, sign in ((None, 0.5), ("neg_mean_poisson_deviance", -1)):
        search = pk.PathCV(clone(model), KFold(3), scoring=scoring, alphas=[0.1]).fit(X, y, offset=offset)
        deviances = [
            metrics.mean_poisson_deviance(y[b], clone(model).fit(X[a], y[a], offset=offset[a]).predict(X[b], offset[b]))
            for a, b in KFold(3).split(X)
        ]
        assert_allclose(search.cv_mean_, sign * np.mean(deviances), rtol=1e-6)
    assert_allclose(search.predict(X, offset), model.predict(X, offset), rtol=1e-8)
    for invalid in ([0.0, 1.0], np.full(300, np.nan)):
        with pytest.raises(ValueError, match="offset"):
            model.fit(X, y, offset=invalid)


def test_several_quantiles_never_cross():
    X, y = generate_correlated_data(25, 3)
    quantiles = [0.9, 0.11, 0.5, 0.55]
    model = pk.QuantileRegressor(quantiles).fit(X, y)
    assert_allclose(model.coef_, [pk.QuantileRegressor(q).fit(X, y).coef_ for q in quantiles], atol=1e-9)
    extrapolated = 100 * np.random.default_rng(0).standard_normal((200, 3))
    lines, predicted = extrapolated @ model.coef_.T + model.intercept_, model.predict(extrapolated)
    assert (np.diff(lines[:, [1, 2, 3, 0]]) < 0).any() and (np.diff(predicted[:, [1, 2, 3, 0]]) >= 0).all()
    assert_allclose(np.sort(predicted), np.sort(lines))
    assert model.dual_gap_.shape == (4,) and 0 < model.score(X, y) < 1
    assert pk.QuantileRegressor([0.5]).fit(X, y).predict(X).shape == (25, 1)


def test_quantiles_of_tied_data():
    rng = np.random.default_rng(0)
    X = rng.integers(0, 2, (4000, 4))
    y = X[:, 0] + rng.integers(0, 3, 4000)
    model = pk.QuantileRegressor([0.2, 0.5]).fit(X, y)
    assert_allclose(model.coef_, [[1, 0, 0, 0]] * 2, atol=1e-9)
    assert_allclose(model.intercept_, [0, 1], atol=1e-9)


def test_one_versus_rest():
    X, y = load_wine(return_X_y=True)
    model = pk.LinearSVC(0.01).fit(X, y)
    assert_allclose(model.coef_, [pk.LinearSVC(0.01).fit(X, y == k).coef_[0] for k in range(3)])
    search = pk.PathCV(pk.LinearSVC(), alphas=[1 / (0.01 * len(y))]).fit(X, y)
    assert_allclose(search.estimator_.C, 0.01)
    assert_allclose(search.coef_, model.coef_, atol=1e-6)


@each_model
def test_cross_validation_scores_are_those_of_separate_fits(name):
    model, X, y = create_test_case(name, 63, tol=1e-11)
    folds = list((StratifiedKFold if is_classifier(model) else KFold)(3).split(X, y))
    search = pk.PathCV(model, folds, alphas=[0.031, 0.0113]).fit(X, y)
    for alpha, mean in zip(search.alphas_, search.cv_mean_, strict=True):
        losses = []
        for train, test in folds:
            fit = clone_with_alpha(model, alpha, len(train)).set_params(
                **{"delta": search.delta_} if name == "huber" else {}
            )
            fit.fit(X[train], y[train])
            losses.append(Objective(fit, X[test], y[test]).evaluate(0, fit.coef_, fit.intercept_))
        per_row = {"group": 2, "sparse group": 2}.get(name, 1)  # Least squares is scored by its mean squared error.
        assert_allclose(mean, per_row * np.mean(losses), rtol=1e-4)
    assert is_classifier(search) == is_classifier(model)
    assert hasattr(search, "predict_proba") == hasattr(model, "predict_proba")
    assert search.score(X, y) == search.estimator_.score(X, y)


@each_model
def test_inside_a_pipeline_and_a_search(name):
    model, X, y = create_test_case(name, 90)
    key = "C" if hasattr(model, "C") else "alpha"
    pipeline = make_pipeline(StandardScaler(), model)
    key = f"{pipeline.steps[-1][0]}__{key}"
    search = GridSearchCV(pipeline, {key: [1e-6 if "svm" in name else 1e3, 0.05]}, cv=KFold(3), error_score="raise")
    assert search.fit(X, y).best_params_[key] == 0.05
    standardized = clone(model).set_params(standardize=True, **{key.split("__")[1]: 0.05}).fit(X, y)
    assert_allclose(standardized.coef_ * X.std(axis=0), search.best_estimator_[-1].coef_, atol=1e-6)


def test_default_folds_are_stratified_and_a_scorer_sees_the_labels():
    X, y = load_breast_cancer(return_X_y=True)
    order = y.argsort()
    X, labels = X[order], np.array(["malignant", "benign"])[y[order]]
    model = pk.LogisticLassoCV(standardize=True, scoring="roc_auc", alphas=8, class_weight="balanced").fit(X, labels)
    folds = StratifiedKFold(5, shuffle=True, random_state=0).split(X, labels)
    balance = {label: len(y) / (2 * np.sum(labels == label)) for label in model.classes_}
    fit = clone(model.estimator_).set_params(class_weight=balance)
    scores = [metrics.get_scorer("roc_auc")(fit.fit(X[a], labels[a]), X[b], labels[b]) for a, b in folds]
    assert_allclose(model.cv_mean_.max(), np.mean(scores), atol=2e-4)


@pytest.mark.parametrize("name", ["lasso", *(name for name in MODELS if "svm" not in name)])
@pytest.mark.parametrize("container", [np.array, sp.coo_array])
def test_relax_refits_the_selected_features_without_the_penalty(name, container):
    model, X, y = create_test_case("group" if name == "lasso" else name, 301, 20)
    model = pk.Lasso() if name == "lasso" else model
    path = pk.fit_path(model, X, y, alphas=6, eps=0.2)
    relaxed = pk.fit_path(clone(model).set_params(relax=True), container(X), y, path.alphas)
    assert relaxed.coefs[[0]].nnz == 0
    selected = clone(model).set_params(alpha=path.alphas[-1]).fit(X, y).selected_
    fitted = clone(model).set_params(alpha=path.alphas[-1], relax=True).fit(container(X), y)
    assert_array_equal(fitted.selected_, selected)
    assert 0 < len(selected) < 20
    unpenalized = (
        clone(model).set_params(alpha=0, **{"groups": None} if hasattr(model, "groups") else {}).fit(X[:, selected], y)
    )
    assert_allclose(fitted.coef_[..., selected], unpenalized.coef_, atol=2e-3)
    assert_allclose(relaxed.coefs[[-1]].toarray().ravel(), fitted.coef_.ravel(), atol=2e-3)
    if name == "lasso":
        assert_allclose(unpenalized.coef_, linear_model.LinearRegression().fit(X[:, selected], y).coef_)
    else:
        Objective(unpenalized, X[:, selected], y).check(
            0, fitted.coef_[..., selected], fitted.intercept_, fitted.dual_gap_
        )


def test_cross_validation_of_the_relaxed_lasso_selects_fewer_features():
    X, y = generate_correlated_data(100, 60)
    baseline, relaxed = pk.LassoCV().fit(X, y), pk.LassoCV(relax=True).fit(X, y)
    assert relaxed.cv_mean_.min() < baseline.cv_mean_.min() and len(relaxed.selected_) < len(baseline.selected_)


def test_summary():
    X, y = load_breast_cancer(return_X_y=True, as_frame=True)
    model = pk.LogisticLassoCV(rule="1se", standardize=True).fit(X.rename(columns={"worst radius": "a\nb"}), y)
    text = model.summary()
    lines = text.splitlines()
    assert lines[0].startswith(f"LogisticLasso selected {len(model.selected_)} of 30 features at alpha=")
    index = list(X.columns).index("worst texture")
    (row,) = (line.split() for line in lines if line.startswith("worst texture"))
    assert_allclose(float(row[-2]), model.coef_[0, index], rtol=1e-4)
    assert row[-1] == f"{model.selection_frequency_[index]:.0%}"
    assert r"'a\nb'" in text and "not statistical error" in text and repr(text) == text
    assert "more" in model.summary(max_features=2).splitlines()[-5]
    bands = pk.QuantileRegressor([0.1, 0.9]).fit(*generate_correlated_data(30, 2)).summary()
    assert "quantile 0.1  quantile 0.9" in bands and "Cross-validate" in bands
