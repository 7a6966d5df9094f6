"""The inputs, cross-validation and scikit-learn compatibility of `CoxLasso`."""

import pickle

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import cross_val_score
from sklearn.utils.estimator_checks import estimator_checks_generator

import proxkit as pk
from tests.survival.definitions import compute_loss, draw_sample

SAMPLE = draw_sample(7, 80)
X, Y, STRATA = SAMPLE.X, SAMPLE.y, np.array(["b", "a", "c"])[SAMPLE.strata]
COLUMNS = {"event": SAMPLE.event, "stop": SAMPLE.stop, "start": SAMPLE.start}


@pytest.mark.parametrize(
    "convert", [dict, pd.DataFrame, pl.DataFrame, pa.table, lambda columns: pd.DataFrame(columns).to_records(False)]
)
def test_columns_of_y_are_read_by_name(convert):
    expected = pk.CoxLasso().fit(X, Y, strata=SAMPLE.strata).coef_
    assert_allclose(pk.CoxLasso().fit(X, convert(COLUMNS), strata=pd.Categorical(STRATA)).coef_, expected)
    assert_allclose(pk.CoxLasso().fit(X, convert(COLUMNS | {"strata": STRATA})).coef_, expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": SAMPLE.stop}, "columns time and event"),
        ({"y": None}, "y is None"),
        ({"y": pd.DataFrame({"days": SAMPLE.stop, "event": SAMPLE.event})}, r"got \['days', 'event'\]"),
        ({"y": pd.DataFrame(COLUMNS | {"time": SAMPLE.stop})}, "rename or drop"),
        ({"y": np.c_[SAMPLE.event, SAMPLE.stop]}, "the last column"),
        ({"y": np.c_[SAMPLE.stop, SAMPLE.event + 1]}, "censoring, got 2"),
        ({"y": np.c_[SAMPLE.stop, 0 * SAMPLE.stop]}, "no event"),
        ({"y": Y[:, [1, 1, 2]]}, "start < stop"),
        ({"y": Y[1:]}, "one row for each"),
        ({"y": COLUMNS | {"stop": SAMPLE.stop * np.nan}}, "column 'stop'"),
        ({"y": pd.DataFrame(COLUMNS).astype({"stop": "category"})}, "column 'stop' of y has a categorical"),
        ({"y": COLUMNS | {"strata": STRATA}, "strata": STRATA}, "both"),
        ({"strata": STRATA[1:]}, "one label for each"),
        ({"strata": [None, *STRATA[1:]]}, "missing"),
        ({"strata": [np.nan, *STRATA[1:]]}, "missing"),
        ({"strata": SAMPLE.strata * np.nan}, "missing"),
        ({"y": pd.DataFrame(COLUMNS), "strata": pd.Series(STRATA)[::-1]}, "different order"),
        ({"sample_weight": 1.0 * ~SAMPLE.event}, "no event"),
        ({"X": da.from_array(X)}, "in memory"),
    ],
)
def test_invalid_input_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        pk.CoxLasso().fit(**{"X": X, "y": Y} | arguments)


@pytest.mark.parametrize("options", [{"ties": "exact"}, {"groups": [[0, 1], [1, 2, 3]]}])
def test_invalid_option_is_refused(options):
    with pytest.raises(ValueError, match=min(options)):
        pk.CoxLasso(**options).fit(X, Y)


def test_strata_of_predictions_must_match_fit():
    model = pickle.loads(pickle.dumps(pk.CoxLasso().fit(X, Y, strata=STRATA)))
    curves = model.predict_survival(X, [3, -1, 1e9], strata=STRATA)
    assert_array_equal(model.predict_survival(X[STRATA == "c"], 3, strata="c"), curves[STRATA == "c", 0])
    assert (curves[:, 1] == 1).all() and (curves[:, 2] < curves[:, 0]).all()
    for strata, message in ((None, "must be given"), ("d", "did not see")):
        with pytest.raises(ValueError, match=message):
            model.predict_survival(X, strata=strata)
    with pytest.raises(ValueError, match="score needs the strata"):
        model.score(X, Y)
    with pytest.raises(ValueError, match="undefined"):
        model.score(X, Y * [1, 1, 0], strata=STRATA)


def test_factor_groups_do_not_depend_on_reference_level():
    curves, levels = [], np.array(["a", "b", "c"])[np.digitize(X[:, 0], [-0.5, 0.5])]
    for categories in ("abc", "cab"):
        frame = pd.DataFrame({"x": X[:, 1], "level": pd.Categorical(levels, list(categories))})
        model = pk.CoxLasso(0.05, groups="columns").fit(frame, Y)
        curves.append(model.predict_survival(frame))
        assert model.intercept_ == 0 and model.coefficients()["hazard_ratio"][1] == 1
    assert_allclose(*curves, atol=1e-6)
    assert "intercept" not in model.summary()


def test_relaxed_fit_is_unpenalized_on_support():
    model = pk.CoxLasso(0.1, relax=True).fit(X, Y)
    assert 0 < len(model.selected_) < 4
    assert_allclose(model.coef_[model.selected_], pk.CoxLasso(0).fit(X[:, model.selected_], Y).coef_)


def test_fold_without_events_has_a_deviance():
    sample, is_test = draw_sample(6, 80), np.arange(80) < 30
    is_test &= ~sample.event
    folds = [(np.flatnonzero(~is_test), np.flatnonzero(is_test))]
    search = pk.PathCV(pk.CoxLasso(), folds, alphas=[0.05]).fit(sample.X, sample.y, strata=sample.strata)
    train = sample.take(~is_test)
    coef = pk.CoxLasso(0.05).fit(train.X, train.y, strata=train.strata).coef_
    added = compute_loss(sample, "efron", sample.X @ coef) - compute_loss(train, "efron", train.X @ coef)
    assert_allclose(search.cv_mean_, 2 * added / is_test.sum())
    with pytest.raises(ValueError, match="training fold without events"):
        pk.PathCV(pk.CoxLasso(), [folds[0][::-1]]).fit(sample.X, sample.y)


@pytest.mark.parametrize("cv", [None, 5])
def test_scorer_gets_stratified_folds_and_training_baseline(cv):
    y = np.c_[np.arange(80), np.arange(80) < 10]

    def count_events(model, X, y):
        assert y["event"].sum() == 2 and len(model.event_times_) == 8
        return model.score(X, y)

    search = pk.PathCV(pk.CoxLasso(), cv, scoring=count_events, alphas=2).fit(X, y)
    assert_array_equal(search.predict_survival(X, [5]), search.estimator_.predict_survival(X, [5]))


def test_cross_val_score_reads_strata_from_y():
    scores = cross_val_score(pk.CoxLasso(), X, pd.DataFrame(COLUMNS | {"strata": STRATA}), cv=2)
    model = pk.CoxLasso().fit(X[40:], Y[40:], strata=STRATA[40:])
    assert scores[0] == model.score(X[:40], Y[:40], strata=STRATA[:40])


class UncensoredCox(pk.CoxLasso):
    """Takes a vector of event times, as scikit-learn's checks supply."""

    def _prepare_data(self, X, y, *arguments):
        return super()._prepare_data(X, self._add_events(y), *arguments)

    def score(self, X, y, sample_weight=None):
        return super().score(X, self._add_events(y), sample_weight)

    def _add_events(self, y):
        return None if y is None else np.column_stack([times := np.asarray(y), np.ones(len(times))])


def test_check_estimator():
    for estimator, check in estimator_checks_generator(UncensoredCox(ties="breslow")):
        if check.func.__name__ != "check_array_api_input":
            check(estimator)
