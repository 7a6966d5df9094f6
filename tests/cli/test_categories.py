"""Category codes are text, and a repeated identifier groups the folds."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest


def write_csv(name="t.csv", **columns):
    pd.DataFrame(columns).to_csv(name, index=False)
    return name


def predict_codes(cli, codes):
    result = cli.run_ok("predict", "m.json", write_csv("new.csv", code=codes, x=0))
    return list(pd.read_csv(io.StringIO(result.out))["prediction"]), result.err


def fit_codes(cli, codes):
    level_indices = np.arange(80) % 4
    name = write_csv(code=np.array(codes)[level_indices], y=100 * level_indices)
    return cli.run_fit(name, "--target", "y", "--categorical", "code", "--alpha", 1e-6, "--save", "m.json")


@pytest.mark.parametrize(
    "codes",
    ["01 02 03 XX", "01 02 03 04", "1.1 1.10 1.2 1.20", "7 07 007 0007", "1e3 1000 1E3 10e2", "+1 1 -0 0",
     "1,1 1,10 1,2 1,20", "12345678901234567890 12345678901234567891 1 2", "inf Infinity 1 2"],
)  # fmt: skip
def test_category_code_is_matched_as_text(cli, codes):
    codes = codes.split()
    assert {row["level"] for row in fit_codes(cli, codes)["coefficient_table"][1:]} == set(codes)
    assert predict_codes(cli, codes[:2])[0] == pytest.approx([0, 100], abs=1e-3)
    predictions, messages = predict_codes(cli, [*codes, "ZZ"])
    assert (
        predictions == pytest.approx([0, 100, 200, 300, 150], abs=1e-3)
        and 'unseen categories in 1 row ("ZZ")' in messages
    )


def test_respelled_code_is_matched_by_value_unless_the_spelling_is_significant(cli):
    fit_codes(cli, ["01", "02", "3.50", "XX"])
    predictions, messages = predict_codes(cli, ["2", "3.5"])
    assert predictions == pytest.approx([100, 200], abs=1e-3) and '"2" as "02"' in messages
    fit_codes(cli, ["1.1", "1.10", "1.2", "1.3"])
    predictions, messages = predict_codes(cli, ["1.20"])
    assert predictions == pytest.approx([150], abs=1e-3) and "unseen" in messages


def test_model_with_levels_named_by_value_predicts_the_original_codes(cli):
    term = {"name": "code", "kind": "category", "levels": ["1", "2.5", "Alien"], "means": [0.5, 0.25, 0.25]}
    model = json.loads(Path(__file__).with_name("model_1.json").read_text())
    model |= {"link": "identity", "classes": [], "terms": [term | {"coefficients": [[11], [21], [31]]}]}
    Path("m.json").write_text(json.dumps(model))
    assert predict_codes(cli, ["01", "1.00", "2,50", "'Alien'"])[0] == [10, 10, 20, 30]


@pytest.mark.parametrize("options", [(), ("--model", "logistic")])
@pytest.mark.parametrize(
    ("labels", "expected_classes"),
    [
        (["2", "10"], ["2", "10"]),
        (["-1", "+1"], ["-1", "1"]),
        (["0.00", "1.00"], ["0", "1"]),
        (["01", "02"], ["01", "02"]),
    ],
)
def test_numeric_classes_are_ordered_by_value(cli, labels, expected_classes, options):
    name = write_csv(x=np.random.default_rng(0).random(40), y=labels * 20)
    assert cli.run_fit(name, "--target", "y", "--alpha", 0.1, *options)["classes"] == expected_classes


@pytest.mark.parametrize("name", ["amount_paid", "bid", "PAID", "uric acid", "grid", "totalPaid", "covid"])
def test_word_that_ends_in_id_names_a_predictor(cli, name):
    values = np.random.default_rng(0).choice(100_000, 80, replace=False)
    file = write_csv(**{name: values}, orderid=values[::-1], y=values / 10)
    assert cli.run_fit(file, "--target", "y", "--alpha", 0)["coefficients"] == pytest.approx({name: 0.1})


PATIENT_INDICES = np.repeat(np.arange(40), 5)


def write_visits(**columns):
    """Write a target that is constant within a patient and independent of every marker."""
    rng = np.random.default_rng(0)
    markers = pd.DataFrame(rng.standard_normal((40, 30))[PATIENT_INDICES]).add_prefix("marker")
    y = rng.standard_normal(40)[PATIENT_INDICES] + 0.3 * rng.standard_normal(200)
    return write_csv(**markers, y=y, **columns)


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("patient_id", PATIENT_INDICES),
        ("PatientID", [f"P-{index}" for index in PATIENT_INDICES]),
        ("customerid", [f"c{index}" for index in PATIENT_INDICES]),
        ("subject", [f"S{index:02}" for index in PATIENT_INDICES]),
        ("Patient No", 101 + PATIENT_INDICES),
        ("id", [2**60 + int(index) for index in PATIENT_INDICES]),
    ],
)
@pytest.mark.parametrize("is_dropped", [False, True])
def test_repeated_identifier_groups_the_score_and_the_search(cli, name, cells, is_dropped):
    arguments = (write_visits(**{name: cells}), "--target", "y", "--folds", 3)
    result, expected = (
        cli.run_fit(*arguments, *["--drop", name] * is_dropped),
        cli.run_fit(*arguments, "--group-by", name),
    )
    assert result["held_out"]["R2"]["model"] < 0.1
    assert f'"{name}" repeats, so it groups the folds (40 groups)' in result["notes"][0]
    assert (result["alpha"], result["held_out"]) == (expected["alpha"], expected["held_out"])


@pytest.mark.parametrize("options", [["--no-auto-group"], ["--keep", "patient_id"]])
def test_grouping_can_be_turned_off(cli, options):
    result = cli.run_fit(write_visits(patient_id=PATIENT_INDICES), "--target", "y", "--alpha", 0.01, *options)
    assert result["held_out"]["R2"]["model"] > 0.5 and not result["notes"]


@pytest.mark.parametrize(
    ("other_ids", "expected_note"),
    [
        (PATIENT_INDICES // 2, "groups the folds (20 groups)"),
        (np.arange(200) % 5, "too few groups"),
        (PATIENT_INDICES % 3, "too few groups"),
    ],
    ids=["nested", "crossed", "three values"],
)
def test_several_identifiers_are_combined_where_possible(cli, other_ids, expected_note):
    result = cli.run_fit(write_visits(other_id=other_ids, patient_id=PATIENT_INDICES), "--target", "y", "--alpha", 0.01)
    assert result["held_out"]["R2"]["model"] < 0.1
    assert any('"other_id"' in note and expected_note in note for note in result["notes"])


def test_row_without_an_identifier_is_its_own_group(cli):
    name = write_visits(patient_id=np.where(PATIENT_INDICES == 7, np.nan, PATIENT_INDICES))
    result = cli.run_ok("fit", name, "--target", "y", "--folds", 3)
    assert "using 200 rows" in result.err and "(44 groups)" in result.err and "3 grouped folds" in result.out
