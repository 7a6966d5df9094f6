"""Fitting, reporting, saving and predicting."""

import base64
import html.parser
import json
import os
import subprocess
import sys
from pathlib import Path

import cvxpy as cp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from sklearn.datasets import dump_svmlight_file
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Lasso
from sklearn.model_selection import GridSearchCV, KFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from proxkit.cli.main import MODEL_NAMES
from proxkit.cli.modeling.estimators import MODELS, ModelOptions
from proxkit.cli.modeling.fitting import Fitter
from proxkit.cli.modeling.sample import Sample
from proxkit.cli.modeling.splits import Splitter
from tests.reference import solve_with_cvxpy


def write_csv(frame, name="t.csv"):
    frame.to_csv(name, index=False)
    return name


def test_categorical_column_is_penalized_by_the_deviation_of_its_effect(cli, houses):
    result = cli.run_fit(write_csv(houses), "--target", "price", "--drop", "sold", "--alpha", 2)
    numbers = houses[["Größe", "age", "slope"]]
    levels = pd.get_dummies(houses["area"], prefix="area", prefix_sep="=", drop_first=True) * 1.0
    w, v, b = cp.Variable(3), cp.Variable(2), cp.Variable()
    factor_penalty = (2 / 120) ** 0.5 * cp.norm((levels - levels.mean()).to_numpy() @ v)
    residuals = numbers.to_numpy() @ w + levels.to_numpy() @ v + b - houses["price"].to_numpy()
    solve_with_cvxpy(
        cp.sum_squares(residuals) / 240 + 2 * (numbers.std(ddof=0).to_numpy() @ cp.abs(w) + factor_penalty)
    )
    actual = [result["coefficients"].get(name, 0) for name in [*numbers, *levels]]
    assert_allclose([*actual, result["intercept"]], [*w.value, *v.value, b.value], rtol=1e-4, atol=1e-4)
    assert 0 <= result["gap"] < 1e-3


def test_imputation_and_scaling_are_fitted_per_fold(cli):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((60, 4)) ** 3
    y = X[:, 0] + rng.standard_normal(60)
    X[rng.random(X.shape) < 0.3] = np.nan
    pipeline = make_pipeline(SimpleImputer(), StandardScaler(), Lasso(0.1, tol=1e-12))
    folds = KFold(5, shuffle=True, random_state=0)
    result = cli.run_fit(write_csv(pd.DataFrame(X, columns=list("abcd")).assign(y=y)), "--target", "y", "--alpha", 0.1)
    assert result["held_out"]["RMSE"]["model"] == pytest.approx(
        np.mean((cross_val_predict(pipeline, X, y, cv=folds) - y) ** 2) ** 0.5
    )

    search = Fitter("lasso", ModelOptions(), Sample(pl.DataFrame(X), y), Splitter()).run_nested_cv([], print).search
    grid = GridSearchCV(pipeline, {"lasso__alpha": search.alphas_[::20]}, scoring="neg_mean_squared_error", cv=folds)
    assert_allclose(search.cv_mean_[::20], -grid.fit(X, y).cv_results_["mean_test_score"], rtol=1e-6)


def test_pure_noise_does_not_beat_the_baseline(cli):
    frame = pd.DataFrame(np.random.default_rng(1).standard_normal((40, 400))).add_prefix("g")
    scores = cli.run_fit(write_csv(frame), "--target", "g0")["held_out"]["RMSE"]
    assert scores["model"] > 0.95 * scores["baseline"]


def test_grouped_and_forward_folds_prevent_leakage(cli):
    rng, person = np.random.default_rng(0), np.repeat(np.arange(30), 6)
    frame = pd.DataFrame(rng.standard_normal((30, 41))[person]).add_prefix("g").assign(person=person * 7)
    arguments = (write_csv(frame), "--target", "g0", "--alpha", 0.01)
    assert cli.run_fit(*arguments)["held_out"]["R2"]["model"] > 0.9
    for option in ("--group-by", "--time"):
        result = cli.run_fit(*arguments, option, "person")
        assert result["held_out"]["R2"]["model"] < 0.3 and "folds" in result["columns"]["person"]
        assert cli.run_fit(*arguments[:3], option, "person")["held_out"]["R2"]["model"] < 0.3


def test_column_roles_are_inferred(cli, houses):
    n, rng = len(houses), np.random.default_rng(0)
    extra = {
        "row": ("identifier", rng.permutation(n)),
        "line": ("row counter", 500 + np.arange(n)),
        "Sample Number": ("identifier", 1 + rng.permutation(n) % 40),
        "patientID": ("identifier", rng.integers(1000, 1020, n)),
        "tag": ("identifier or free text", [f"N{k // 3 * 2 + k % 2}A" for k in range(n)]),
        "site": ("constant", "here"),
        "remark": ("mostly empty text", ["late", "torn", *[None] * (n - 2)]),
        "nothing": ("empty", None),
        "year": ("number", 1900 + np.arange(n)),
        "number of rooms": ("number", 1 + np.arange(n) % 6),
        "doors": ("category, 3 levels", rng.choice(["2", "3", "4+"], n)),
        "clock": ("time of day", [f"{k % 24}:30" for k in range(n)]),
    }
    houses.loc[[4, 7], "price"] = np.nan
    frame = houses.assign(**{name: cells for name, (_, cells) in extra.items()})
    arguments = (write_csv(frame), "--target", " PRICE", "--alpha", 1)
    process = cli.run_ok("fit", *arguments, "--json")
    result, messages = json.loads(process.out), process.err
    for name, (role, _) in extra.items():
        assert result["columns"][name].removeprefix("left out: ").startswith(role) and name in messages
    assert result["rows"] == n - 2 and '2 rows without "price": 6, 9' in messages
    roles = cli.run_fit(*arguments, "--keep", "line,remark", "--categorical", "number of rooms", "--drop", "year")[
        "columns"
    ]
    prefixes = [roles[name][:11] for name in ("line", "remark", "number of rooms", "year")]
    assert prefixes == ["number", "category, 2", "category, 6", "left out: -"]


MODEL_OPTIONS = {
    "multi-task": ["--target", "rent"],
    "quantile": ["--quantile", "0.9", "--quantile", "0,1"],
    "sparse-glm": ["--penalty", "ridge", "--loss", "huber"],
    "group-lasso": ["--l1-ratio", "0.5"],
}


@pytest.mark.parametrize("model", [name for name in MODEL_NAMES if name != "cox"])  # See test_statistics.py.
def test_every_model_fits_reports_and_predicts(cli, houses, model):
    assert tuple(MODELS) == MODEL_NAMES
    if model == "multi-task":
        houses["rent"] = houses["Größe"] / 10 + houses["age"]
    has_classes = MODELS[model].link in ("logistic", "margin")
    houses["price"] = (
        pd.qcut(houses["price"], 2 + (model != "svm"), labels=False).map("class {}".format)
        if has_classes
        else houses["price"] + 50
    )
    options = ("--model", model, *MODEL_OPTIONS.get(model, []), "--save", "m.json", "--report", "r.html", "--folds", 3)
    result = cli.run_fit(write_csv(houses), "--target", "price", *options)
    name, scores = next(iter(result["held_out"].items()))
    assert (
        (scores["model"] < scores["baseline"] / 2)
        if name == "pinball loss"
        else scores["model"] > scores["baseline"] + 0.2
    )
    assert (result["gap"] is None) == model.startswith("online") and result["task"].startswith("class") == has_classes
    cli.run_ok("predict", "m.json", "t.csv", "--output", "out.csv")
    predicted = pd.read_csv("out.csv").filter(regex="^prediction")
    if has_classes:
        assert (predicted["prediction"] == houses["price"]).mean() > 0.7
    else:
        assert np.corrcoef(predicted.iloc[:, 0], houses["price"])[0, 1] > 0.7


def test_predict_matches_columns_by_name_and_reports_imputation(cli, houses):
    result = cli.run_fit(write_csv(houses), "--target", "price", "--drop", "sold,slope", "--save", "m.json")
    new = pd.DataFrame(
        {
            "note": ["=1+1", "b", None, None],
            "AREA": ["Süd", "West", None, None],
            "age": [3, 4, 5, None],
            "Größe": [1000.5, None, 1e3, None],
        }
    )
    new[:3].reindex([0, 1, 9, 2]).to_csv("new.csv", index=False, sep=";", decimal=",")
    messages = cli.run_ok("predict", "m.json", "new.csv", "-o", "out.csv").err
    out, coefs = pd.read_csv("out.csv"), result["coefficients"]
    by_area, size = houses["area"].map(lambda level: coefs.get(f"area={level}", 0)), houses["Größe"].mean()
    parts = [
        (1000.5, 3, coefs["area=Süd"]),
        (size, 4, by_area.mean()),
        (size, houses["age"].mean(), by_area.mean()),
        (1e3, 5, by_area.mean()),
    ]
    assert_allclose(out["prediction"], np.array(parts) @ [coefs["Größe"], coefs["age"], 1] + result["intercept"])
    assert '"West"' in messages and '"Größe" has 2 missing values' in messages and out["note"][0] == "'=1+1"
    cli.assert_fails("predict", "m.json", write_csv(new.drop(columns="age")), expected_parts=["t.csv", '"age"'])


def test_model_format_version_1_is_readable(cli):
    Path("new.csv").write_text("colour,dose,day\nred,2,03/02/1970\ngreen,,\n")
    model = Path(__file__).with_name("model_1.json")
    cli.run_ok("predict", model, "new.csv", "-o", "out.csv")
    out = pd.read_csv("out.csv")
    assert_allclose(out["probability yes"], 1 / (1 + np.exp(-np.array([-1 + 1 + 1 + 0.33, -1 - 0.5 + 2 + 0.1]))))
    assert list(out["prediction"]) == ["yes", "yes"]
    for change, expected_parts in [
        ({"version": 3}, "upgrade"),
        ({"intercept": [1, 2]}, "length"),
        ({"link": "x"}, "link"),
    ]:
        Path("bad.json").write_text(json.dumps(json.loads(model.read_text()) | change))
        cli.assert_fails("predict", "bad.json", "new.csv", expected_parts=["bad.json", expected_parts])
    cli.assert_fails("predict", "new.csv", "new.csv", expected_parts=["not a model"])


@pytest.mark.parametrize("standardize", [False, True])
def test_libsvm_fit_matches_scikit_learn(cli, standardize):
    X = sp.random_array((80, 30), density=0.3, rng=0).toarray() * np.arange(1, 31)
    y = X[:, 4] - X[:, 29] + 0.5
    dump_svmlight_file(X, y, "t.svm", zero_based=False)
    dump_svmlight_file(X[:, :20], y, "narrow.svm", zero_based=False)
    result = cli.run_fit(
        "t.svm", "--alpha", 0.1, "--save", "m.json", "--report", "r.html", *["--standardize"] * standardize
    )
    scale = X.std(axis=0) if standardize else 1
    reference = Lasso(0.1, tol=1e-12).fit(X / scale, y)
    assert_allclose([result["coefficients"].get(str(j + 1), 0) for j in range(30)], reference.coef_ / scale, atol=1e-6)
    out = cli.run_ok("predict", "m.json", "narrow.svm").out.split()
    assert_allclose(list(map(float, out[1:])), reference.predict(X * (np.arange(30) < 20) / scale), atol=1e-5)


class PageParser(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.sources += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_report_is_self_contained_and_escapes_names(cli, houses):
    name = r"<script>alert(1)</script> $\frac$ {{7*7}}"
    frame = houses.rename(columns={"age": name, "Größe": "=cmd\x1b[2J"}).replace("Süd", "<b>&amp;")
    process = cli.run_ok("fit", write_csv(frame), "--target", "price", "--report", "r.html", "--save", "m.json")
    page = PageParser(Path("r.html").read_text("utf-8"))
    assert not page.tags & {"script", "b", "link"} and name in page.text and "area=<b>&amp;" in page.text
    assert len(page.sources) == 4 and all(source.startswith("data:image/svg+xml") for source in page.sources)
    assert all(b"<script" not in base64.b64decode(source.partition(",")[2]) for source in page.sources)
    assert "\x1b" not in process.out + process.err and cli.run_ok("predict", "m.json", "t.csv").out.startswith("'=cmd")


def test_output_never_replaces_an_input_and_is_atomic(cli, houses, monkeypatch):
    arguments, before = ("fit", write_csv(houses), "--target", "price", "--alpha", 1), Path("t.csv").read_bytes()
    os.link("t.csv", "same.json")
    for output in ("t.csv", "./t.csv", "same.json"):
        cli.assert_fails(*arguments, "--save", output, expected_parts=["overwrite"])
    cli.assert_fails(*arguments, "--save", "a", "--report", "a", expected_parts=["overwrite"])
    cli.assert_fails(*arguments, "--save", "absent/m.json", expected_parts=["directory"])
    Path("m.json").write_text("old")

    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    cli.assert_fails(*arguments, "--save", "m.json", expected_parts=["m.json", "No space"])
    assert Path("t.csv").read_bytes() == before and Path("m.json").read_text() == "old"
    assert sorted(os.listdir()) == ["m.json", "same.json", "t.csv"]


@pytest.mark.parametrize(
    ("options", "expected_parts"),
    [
        ("", ["--target", '"price"']),
        ("--target price --alpha nan", ["--alpha"]),
        ("--target price --model forest", ["lasso"]),
        ("--target price --model lasso --quantile 0.2", ["--quantile", "--model quantile"]),
        ("--target area --model Lasso", ['"area"', "logistic"]),
        ("--target price --model poisson", ['"price"', "negative in row 2"]),
        ("--target kind", ['"rare"', '"kind"', "row 2"]),
        ("--target price --drop price", ['"price"', "two roles"]),
        ("--target price --group-by area", ["--group-by"]),
        ("--target price --time area", ["--time"]),
        ("--target price --drop Größe,age,slope,area,sold,kind", ["no column to predict from"]),
    ],
)
def test_invalid_option_is_named_in_the_error(cli, houses, options, expected_parts):
    houses["kind"], houses.loc[0, "price"] = ["rare", *"ab" * 59, "a"], -1
    cli.assert_fails("fit", write_csv(houses), *options.split(), expected_parts=expected_parts)


def test_help_does_not_import_numpy_or_polars():
    code = "import sys, proxkit.cli.main as m; m.run_cli(['fit', '--help'])\n"
    code += "assert not {'numpy', 'polars'} & set(sys.modules)"
    assert b"--target" in subprocess.check_output([sys.executable, "-c", code])
    process = subprocess.run([sys.executable, "-m", "proxkit", "fit", "absent.csv"], capture_output=True, text=True)
    assert process.returncode == 2 and process.stderr.count("\n") == 1 and "absent.csv" in process.stderr


@pytest.mark.parametrize(
    ("arguments", "rows", "min_score", "selected", "excluded"),
    [
        (["air_quality_uci.csv", "--target", "CO(GT)", "--na", "-200"], 7674, 0.88, "C6H6(GT)", []),
        (["student_por.csv", "--target", "G3"], 649, 0.8, "G2", []),
        (["penguins_raw.csv", "--target", "Species"], 344, 0.98, "Culmen Length (mm)",
         ["Sample Number", "Individual ID", "Region", "Stage", "Comments"]),
        (["california_housing.csv", "--target", "median_house_value"], 20640, 0.6, "ocean_proximity", []),
        (["concrete.xlsx", "--target", "Concrete compressive strength(MPa, megapascals)"], 1030, 0.58, "Age (day)", []),
    ],
)  # fmt: skip
def test_real_tables_need_no_preprocessing(cli, real_data, arguments, rows, min_score, selected, excluded):
    result = cli.run_fit(real_data / arguments[0], *arguments[1:])
    assert result["rows"] == rows and selected in result["selected"]
    assert next(iter(result["held_out"].values()))["model"] > min_score
    assert {name for name, role in result["columns"].items() if role.startswith("left out")} == set(excluded)
