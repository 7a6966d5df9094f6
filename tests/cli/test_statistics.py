"""Weights, offsets, trials, survival, penalties and held-out scores, against statsmodels and scikit-learn."""

import io
import itertools
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from sklearn import metrics
from sklearn.model_selection import KFold, StratifiedKFold

from proxkit.cli.modeling import fitting
from proxkit.cli.modeling.sample import Sample
from proxkit.cli.modeling.scores import Predictions, compute_survival_by_risk
from tests.cli.test_fit import PageParser, write_csv


@pytest.fixture
def trial():
    rng, n = np.random.default_rng(0), 200
    frame = pd.DataFrame(
        {"x": rng.standard_normal(n), "arm": rng.choice(list("abc"), n), "site": rng.choice(["p", "q"], n)}
    )
    z = 0.6 * frame["x"] + 0.7 * (frame["arm"] == "c")
    frame = frame.assign(w=rng.integers(1, 5, n), years=rng.uniform(0.5, 3, n), shift=rng.normal(0, 0.5, n))
    frame["count"], frame["cost"] = rng.poisson(frame["years"] * np.exp(z)), rng.gamma(2, np.exp(z))
    frame["n"] = rng.integers(1, 9, n)
    frame["hits"], frame["cured"] = rng.binomial(frame["n"], 1 / (1 + np.exp(-z))), (rng.logistic(z) > 0) * 1
    frame["entry"] = rng.uniform(0, 0.2, n)
    return frame.assign(stop=frame["entry"] + rng.exponential(np.exp(-z)), dead=(rng.random(n) < 0.7) * 1)


def write_arguments(frame, options):
    """Write the predictors and the columns that ``options`` names."""
    names = ["x", "arm", *(name for name in frame.columns[2:] if name in options.split())]
    return write_csv(frame[names]), *options.split()


def encode_predictors(frame, reference="a"):
    return pd.get_dummies(frame[["x", "arm"]], prefix_sep="=", dtype=float).drop(columns=f"arm={reference}")


def read_predictions(cli, *options):
    return pd.read_csv(io.StringIO(cli.run_ok("predict", "m.json", "t.csv", *options).out))


@pytest.mark.parametrize(
    ("options", "family", "ratio_name"),
    [
        ("--target cost --offset shift", sm.families.Gaussian(), None),
        ("--target count --exposure years", sm.families.Poisson(), "rate_ratio"),
        (
            "--target count --power 1.3 --exposure years --offset shift",
            sm.families.Tweedie(var_power=1.3),
            "mean_ratio",
        ),
        ("--target cost --model gamma", sm.families.Gamma(sm.families.links.Log()), "mean_ratio"),
        ("--target cured --offset shift", sm.families.Binomial(), "odds_ratio"),
        ("--target hits --trials n", sm.families.Binomial(), "odds_ratio"),
    ],
)
def test_unpenalized_fit_and_held_out_deviance_match_statsmodels(cli, trial, options, family, ratio_name):
    arguments = write_arguments(trial, f"{options} --weights w --alpha 0 --reference arm=b --save m.json --table c.csv")
    result, X = cli.run_fit(*arguments), sm.add_constant(encode_predictors(trial, "b"))
    trials = trial["n"] if "trials" in options else 1
    y, weights = trial[options.split()[1]] / trials, trial["w"] * trials
    offset = trial["shift"] * ("shift" in options) + np.log(trial["years"]) * ("years" in options)

    def fit_reference(rows, columns):
        return sm.GLM(y[rows], X.loc[rows, columns], family, offset[rows], var_weights=weights[rows]).fit()

    expected, table = fit_reference(trial.index, X.columns), pd.read_csv("c.csv")
    assert_allclose([result["intercept"], *map(result["coefficients"].get, X.columns[1:])], expected.params, atol=3e-3)
    assert table.loc[table["is_reference"], ["level", "coefficient"]].to_numpy().tolist() == [["b", 0]]
    assert list(table.columns[4:]) == [ratio_name] * bool(ratio_name) == list(result["coefficient_table"][0])[4:]
    assert_allclose(table.iloc[:, -1], np.exp(table["coefficient"]) if ratio_name else table["coefficient"])
    assert_allclose(read_predictions(cli).iloc[:, -1], expected.fittedvalues, rtol=5e-3, atol=1e-3)
    assert json.loads(Path("m.json").read_text())["version"] == 1 + bool(offset.any())

    splitter = (StratifiedKFold if "cured" in options else KFold)(5, shuffle=True, random_state=0)
    for name, columns in {"model": X.columns, "baseline": ["const"]}.items():
        means = np.zeros(len(y))
        for train, test in splitter.split(X, y):
            means[test] = fit_reference(train, columns).predict(X.loc[test, columns], offset=offset[test])
        score_name, score = "mean deviance", family.deviance(y, means, weights) / weights.sum()
        if ratio_name == "odds_ratio":
            score_name, score = "log loss", -np.average(y * np.log(means) + (1 - y) * np.log1p(-means), weights=weights)
        score_name, score = (score_name, score) if ratio_name else ("RMSE", score**0.5)
        assert result["held_out"][score_name][name] == pytest.approx(score, rel=1e-3)


def test_weighted_auc_and_brier_score_match_scikit_learn(cli, trial):
    scores = cli.run_fit(*write_arguments(trial, "--target cured --weights w --alpha 0 --report r.html"))["held_out"]
    X, y, w = sm.add_constant(encode_predictors(trial)), trial["cured"], trial["w"]
    aucs, totals, probabilities = [], [], np.zeros(len(y))
    for train, test in StratifiedKFold(5, shuffle=True, random_state=0).split(X, y):
        model = sm.GLM(y[train], X.loc[train], sm.families.Binomial(), var_weights=w[train]).fit()
        probabilities[test] = model.predict(X.loc[test])
        aucs.append(metrics.roc_auc_score(y[test], probabilities[test], sample_weight=w[test]))
        totals.append(w[test].sum())
    assert scores["AUC"] == pytest.approx({"model": np.average(aucs, weights=totals), "baseline": 0.5}, abs=2e-3)
    expected = metrics.brier_score_loss(y, probabilities, sample_weight=w)
    assert scores["Brier score"]["model"] == pytest.approx(expected, rel=1e-3)
    assert all(text in PageParser(Path("r.html").read_text("utf-8")).text for text in ("Calibration", "odds ratio"))


def test_calibration_error_detects_overfitting(cli):
    rng = np.random.default_rng(0)
    name = write_csv(pd.DataFrame(rng.standard_normal((300, 60))).add_prefix("g").assign(y=rng.integers(2, size=300)))
    errors = [
        cli.run_fit(name, "--target", "y", "--alpha", a)["held_out"]["calibration error"]["model"] for a in (1e-3, 1)
    ]
    assert errors[0] > 0.15 and errors[1] < 0.02


def test_quantile_coverage_is_near_its_nominal_level(cli, trial):
    scores = cli.run_fit(*write_arguments(trial, "--target cost --quantile 0.1 --quantile 0.9 --alpha 0"))["held_out"]
    names = "quantile 0.1", "quantile 0.9", "interval 0.1 to 0.9"
    assert_allclose([scores[f"coverage of {name}"]["model"] for name in names], [0.1, 0.9, 0.8], atol=0.05)


def test_cox_fit_and_survival_match_statsmodels(cli, trial):
    options = "--target stop --event dead --start entry --strata site --ties breslow --alpha 0 --save m.json"
    result, X = cli.run_fit(*write_arguments(trial, options)), encode_predictors(trial)
    expected = sm.PHReg(trial["stop"], X, trial["dead"], trial["entry"], trial["site"]).fit().params
    assert_allclose([result["coefficients"][name] for name in X], expected, atol=3e-3)
    assert [*result["coefficient_table"][0]][-1] == "hazard_ratio" and "--group-by" in result["notes"][0]
    assert 0.6 < result["held_out"]["concordance"]["model"] < 0.75
    assert result["held_out"]["concordance"]["baseline"] == pytest.approx(0.5)
    predicted, risks = read_predictions(cli, "--at", 0, "--at", 0.8), np.exp(X @ expected)
    for _, rows in trial.groupby("site"):
        times = rows.query("dead == 1 and stop <= 0.8")["stop"]
        hazard = sum(1 / risks[rows.index][(rows["entry"] < t) & (t <= rows["stop"])].sum() for t in times)
        assert_allclose(predicted["survival at 0.8"][rows.index], np.exp(-hazard * risks[rows.index]), atol=2e-3)
    assert (predicted["survival at 0"] == 1).all()
    assert "prediction" in cli.run_ok("predict", "m.json", write_csv(trial[["x", "arm"]])).out
    cli.assert_fails("predict", "m.json", "t.csv", "--at", 1, expected_parts=['"site"'])
    cli.assert_fails(
        "predict", "m.json", write_csv(trial.assign(site="r")), "--at", 1, expected_parts=['"site"', '"r"']
    )


def test_cross_validated_cox_report_escapes_names(cli, trial):
    name = r"<i>$\frac$"
    frame = (
        trial[["x", "arm", "stop"]].rename(columns={"stop": name}).assign(state=trial["dead"].map({0: "ok", 1: "Dead"}))
    )
    options = "--event", "state", "--event-value", "dead", "--folds", 2, "--report", "r.html", "--stability"
    out, page = (
        cli.run_ok("fit", write_csv(frame), "--target", name, *options).out,
        PageParser(Path("r.html").read_text("utf-8")),
    )
    assert "i" not in page.tags and "(intercept)" not in out and len(page.sources) == 5
    assert all(text in out and text in page.text for text in ("hazard ratio", "concordance", "reference", "halves"))


def test_kaplan_meier_curve_matches_statsmodels(trial):
    y = np.asarray(np.rec.fromarrays([trial["entry"], trial["stop"], trial["dead"] > 0], names="start,stop,event"))
    ((times, survival),) = compute_survival_by_risk(
        Predictions(Sample(None, y), np.zeros((200, 1)), np.zeros(200, int))
    ).values()
    expected = sm.SurvfuncRight(trial["stop"], trial["dead"], entry=trial["entry"])
    assert_allclose(survival[times.searchsorted(expected.surv_times)], expected.surv_prob, atol=1e-12)


@pytest.mark.parametrize("model", ["lasso", "quantile", "online-regressor"])
def test_unpenalized_column_survives_any_alpha(cli, trial, model):
    result = cli.run_fit(*write_arguments(trial, f"--target cost --model {model} --unpenalized arm --alpha 100"))
    assert result["selected"] == ["arm"] and result["columns"]["arm"].endswith("unpenalized")


def test_concave_penalties_remove_the_bias_and_stability_selects_the_signal(cli):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.standard_normal((100, 12))).add_prefix("g")
    frame["y"] = 3 * frame["g4"] + 0.5 * rng.standard_normal(100)
    arguments, slope = (write_csv(frame), "--target", "y", "--alpha", 0.5), np.polyfit(frame["g4"], frame["y"], 1)[0]
    for options in (["--penalty", "mcp"], ["--penalty", "scad", "--gamma", 3], ["--relax"]):
        result = cli.run_fit(*arguments, *options)
        assert result["coefficients"] == pytest.approx({"g4": slope}, rel=1e-4)
        assert (result["gap"] is None) == (result["stationarity"] is not None) == ("--penalty" in options)
    assert cli.run_fit(*arguments[:-1], 0.02, "--penalty", "adaptive")["selected"] == ["g4"]
    stability = cli.run_fit(*arguments, "--stability", "--max-false-selections", 0.5)["stability"]
    assert stability["selected"] == ["g4"] and stability["frequencies"]["g4"] == 1 and stability["bound"] <= 0.5


def test_search_samples_a_large_table_unless_a_class_is_rare(cli, monkeypatch):
    monkeypatch.setattr(fitting, "_MAX_FULL_SEARCH_ROWS", 1000)
    monkeypatch.setattr(fitting, "_MIN_SAMPLED_SEARCH_ROWS", 2000)
    frame = pd.DataFrame(np.random.default_rng(0).standard_normal((32_000, 3)).round(3), columns=["a", "b", "y"])
    name = write_csv(frame.assign(y=frame["y"] + frame["a"]))
    sampled, full = (cli.run_fit(name, "--target", "y", *flags) for flags in ([], ["--full-search"]))
    assert (sampled["search_rows"], full["search_rows"]) == (2000, 25_600)
    assert sampled["coefficients"]["a"] == pytest.approx(full["coefficients"]["a"], abs=0.02)
    assert sampled["held_out"]["R2"]["model"] == pytest.approx(full["held_out"]["R2"]["model"], abs=0.005)
    assert (
        cli.run_fit(write_csv(frame.assign(y=frame["y"] > 2)), "--target", "y", "--folds", 2)["search_rows"] == 16_000
    )


def test_rows_without_weight_are_dropped(cli, trial):
    trial["w"], trial.loc[0, "arm"] = [0, np.nan, *trial["w"][2:]], "only here"
    result = cli.run_fit(*write_arguments(trial, "--target cost --weights w --alpha 0.01"))
    assert result["rows"] == 198 and result["columns"]["arm"] == "category, 3 levels" and len(result["notes"]) == 2


@pytest.mark.parametrize(
    ("options", "expected_parts"),
    [
        ("--target cost --weights shift", ['"shift"', "row", "negative"]),
        ("--target cost --weights site", ['"site"', "--weights"]),
        ("--target cost --weights w --offset w", ['"w"', "two roles"]),
        ("--target cost --exposure count", ['"count"', "not positive"]),
        ("--target cost --exposure years --model lasso", ["--exposure", "poisson"]),
        ("--target cost --exposure years --model sparse-glm", ["--exposure", "--loss"]),
        ("--target count --model gamma", ['"count"', "tweedie"]),
        ("--target n --trials hits", ['"n"', '"hits"', "row"]),
        ("--target hits --trials years", ['"years"', "trials"]),
        ("--target arm --offset shift", ['"arm"', "--offset"]),
        ("--target stop --model cox", ["--event"]),
        ("--target stop --strata site", ["--strata", "--event"]),
        ("--target stop --event site", ['"site"', '"p"', "--event-value"]),
        ("--target stop --event site --event-value r", ['"site"', '"r"']),
        ("--target entry --event dead --start stop", ['"stop"', '"entry"', "row 2"]),
        ("--target site --event dead", ['"site"', "time"]),
        ("--target cost --reference arm=d", ['"arm"', '"d"']),
        ("--target cost --reference x=1", ['"x"', "--categorical"]),
        ("--target cost --penalty ridge", ["--penalty ridge", "sparse-glm"]),
        ("--target cost --model quantile --penalty mcp", ["--penalty mcp", "lasso"]),
        ("--target cost --gamma 2", ["--gamma", "--penalty"]),
        ("--target cured --model svm --stability", ["--stability", "svm-l1"]),
    ],
)
def test_error_names_the_column_or_option(cli, trial, options, expected_parts):
    cli.assert_fails("fit", *write_arguments(trial, options), expected_parts=expected_parts)


def test_prediction_needs_the_exposure(cli, trial):
    cli.run_fit(*write_arguments(trial, "--target count --exposure years --alpha 0.1 --save m.json"))
    cli.assert_fails("predict", "m.json", "t.csv", "--at", 1, expected_parts=["--at"])
    cli.assert_fails("predict", "m.json", write_csv(trial.drop(columns="years")), expected_parts=['"years"'])
    trial.loc[3, "years"] = np.nan
    cli.assert_fails("predict", "m.json", write_csv(trial), expected_parts=['"years"', "row 5"])


def test_graph_recovers_a_chain(cli):
    values = np.random.default_rng(0).standard_normal((400, 4)).cumsum(axis=1) * [1, 1e3, 1e-3, 1]
    frame = pd.DataFrame(values, columns=["=a", "b", "c", "d"]).assign(kind=["u", "v"] * 200)
    frame.loc[0, "b"] = np.nan
    result = cli.run_ok("graph", write_csv(frame))
    edges = pd.read_csv(io.StringIO(result.out))
    assert set(zip(edges["source"][:3], edges["target"][:3], strict=True)) == set(itertools.pairwise(["'=a", *"bcd"]))
    assert "kind" in result.err and "1 row with a missing value" in result.err
    precision = np.linalg.inv(frame.iloc[1:, :4].corr())
    expected = (-precision / np.outer(*[precision.diagonal() ** 0.5] * 2))[np.triu_indices(4, 1)]
    edges = pd.read_csv(io.StringIO(cli.run_ok("graph", "t.csv", "--alpha", 0).out))
    assert_allclose(np.sort(edges["partial_correlation"]), np.sort(expected), atol=1e-6)
    assert cli.run_ok("graph", "t.csv", "--alpha", 1).out.split() == ["source,target,partial_correlation"]
    cli.assert_fails("graph", "t.csv", "--drop", "b,c,d", expected_parts=["1 numeric column"])


def test_changepoints_lists_the_segments(cli):
    level = np.repeat([0.0, 3.0, 1.0], 40) + np.random.default_rng(0).normal(0, 0.2, 120)
    level[[5, 60]] = np.nan, 50
    frame = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=120), "level": level})
    result = cli.run_ok("changepoints", write_csv(frame), "--label", "day")
    segments = pd.read_csv(io.StringIO(result.out))
    assert list(segments["first_row"]) == [2, 42, 82] and segments["first_label"][1] == "2024-02-10"
    assert_allclose(segments["mean"], [0, 3, 1], atol=0.1)
    assert "outliers in 1 row: 62" in result.err


@pytest.mark.parametrize("options", ["", "--model multi-task", "--model sparse-glm --penalty sorted-l1 --alpha 0.01"])
def test_fold_may_lack_a_level_or_every_value_of_a_column(cli, trial, options):
    frame = trial[["cost", "x", "arm"]].rename(columns={"x": "*", "arm": "^a.*$"})
    frame.loc[0, "^a.*$"] = "A rare reference"
    frame = frame.assign(remark=["late", *[None] * 199], dose=[1, 2, *[None] * 198])
    arguments = "--target", "cost", "--keep", "remark", "--folds", 2, "--save", "m.json", *options.split()
    result = cli.run_fit(write_csv(frame), *arguments)
    assert {"*", "^a.*$"} <= set(result["selected"]) and result["held_out"]["R2"]["model"] > 0.1
    assert read_predictions(cli)["prediction"].mean() == pytest.approx(frame["cost"].mean())
