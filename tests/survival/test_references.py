"""`CoxLasso` against R's survival and glmnet packages and statsmodels, on real data."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.model_selection import PredefinedSplit
from statsmodels.datasets import heart
from statsmodels.duration.hazard_regression import PHReg

import proxkit as pk
from tests.r_references import cox_cases

REFERENCES = json.loads(cox_cases.REFERENCE_PATH.read_text())


@pytest.mark.parametrize(("layout", "ties"), cox_cases.CASES)
def test_unpenalized_fit_matches_survival(layout, ties):
    X, y, weights, offset, strata = cox_cases.load_case(layout)
    model = pk.CoxLasso(0, ties=ties, tol=1e-12).fit(X, y, weights, offset, strata)
    assert_allclose(model.coef_, REFERENCES[f"{layout} {ties} coxph"], atol=1e-7)
    survival = model.predict_survival(X[:3], cox_cases.TIMES, offset[:3], strata[:3])
    assert_allclose(survival.ravel(), REFERENCES[f"{layout} {ties} survfit"], atol=1e-7)
    risks = (X @ model.coef_.round(2) + offset).round(8)  # Equal risks stay equal in both programs.
    concordance = model.score(0 * X, y, weights, risks, strata)
    assert_allclose(concordance, REFERENCES[f"{layout} {ties} concordance"], rtol=1e-9)


@pytest.mark.parametrize(("layout", "ties"), cox_cases.CASES)
def test_path_and_cross_validation_match_glmnet(layout, ties):
    X, y, weights, offset, strata = cox_cases.load_case(layout)
    model = pk.CoxLasso(ties=ties, l1_ratio=cox_cases.L1_RATIO, tol=1e-12)
    options = {"sample_weight": weights, "offset": offset, "strata": strata}
    path = pk.fit_path(model, X, y, cox_cases.ALPHAS, **options)
    # The gradients at glmnet's solutions violate the optimality conditions by about 1e-6.
    assert_allclose(path.coefs.toarray().ravel(), REFERENCES[f"{layout} {ties} glmnet"], atol=1e-5)
    if ties == "efron":  # cv.glmnet scores these fits by Breslow's deviance.
        return
    folds = PredefinedSplit(np.arange(len(X)) % cox_cases.FOLD_COUNT)
    search = pk.PathCV(model, folds, alphas=cox_cases.ALPHAS).fit(X, y, **options)
    assert_allclose(search.cv_mean_, REFERENCES[f"{layout} {ties} cv.glmnet"], rtol=1e-5)


@pytest.mark.parametrize("ties", ["efron", "breslow"])
def test_heart_transplant_fit_matches_statsmodels(ties):
    table = heart.load_pandas().data
    X = np.c_[table["age"], table["age"] ** 2]
    expected = PHReg(table["survival"], X, table["censors"], ties=ties).fit().params
    model = pk.CoxLasso(0, ties=ties).fit(X, {"time": table["survival"], "event": table["censors"]})
    assert_allclose(model.coef_, expected, rtol=1e-6)
