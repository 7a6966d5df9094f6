"""Fits of raw tables, against glmnet on R's ``model.matrix``."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from pyarrow import csv
from sklearn.model_selection import PredefinedSplit

import proxkit as pk
from tests.r_references.frame_cases import REFERENCE_PATH

REFERENCES = json.loads(REFERENCE_PATH.read_text())


def read_students(directory):
    table = pd.read_csv(directory / "student_por.csv", sep=";")
    return table.drop(columns=["G1", "G2", "G3"]), table.G3


def assert_path_matches(name, path):
    assert [label.replace("=", "") for label in path.feature_names] == REFERENCES[f"{name} names"]
    expected, actual = np.reshape(REFERENCES[name], (2, -1)), np.c_[path.intercepts, path.coefs.toarray()]
    assert ((actual == 0) == (expected == 0)).all()
    assert_allclose(actual, expected, rtol=1e-3)


def test_student_grades_match_glmnet(real_data):
    X, grades = read_students(real_data)
    assert_path_matches("grades", pk.fit_path(pk.Lasso(standardize=True, tol=1e-12), X, grades, [0.2, 0.02]))
    assert_path_matches("passes", pk.fit_path(pk.LogisticLasso(tol=1e-12), X, grades >= 10, [0.02, 0.002]))


def test_cross_validation_matches_cv_glmnet(real_data):
    X, grades = read_students(real_data)
    folds = PredefinedSplit(np.arange(len(X)) % 5)
    search = pk.LassoCV(standardize=True, alphas=0.5 ** np.arange(8), cv=folds).fit(X, grades)
    actual = [*search.cv_mean_, *search.cv_se_, search.alpha_min_, search.alpha_1se_]
    assert_allclose(actual, REFERENCES["grades cv"], rtol=1e-6)


@pytest.mark.parametrize("read_csv", [pd.read_csv, pl.read_csv, csv.read_csv], ids=["pandas", "polars", "arrow"])
def test_house_prices_with_missing_values_match_glmnet(real_data, read_csv):
    table, target = read_csv(real_data / "california_housing.csv"), ["median_house_value"]
    X = table.drop(columns=target) if isinstance(table, pd.DataFrame) else table.drop(target)
    assert_path_matches("prices", pk.fit_path(pk.Lasso(standardize=True, tol=1e-12), X, table[target[0]], [5000, 200]))
