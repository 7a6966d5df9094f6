"""Layout detection: no data row is dropped, and no total or identifier is fitted."""

from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
import tifffile
from numpy.testing import assert_allclose
from PIL import Image

import proxkit as pk


@pytest.fixture
def linear_table():
    rng = np.random.default_rng(0)
    x = rng.uniform(1, 9, 100).round(2)
    return pd.DataFrame({"name": rng.choice(list("abc"), 100), "x": x, "y": 2 * x + 5})


def write_lines(text, name="t.csv"):
    Path(name).write_text(text.replace(" / ", "\n") + "\n")
    return name


@pytest.mark.parametrize(
    "footer",
    [
        "Total (n=100),{x},{y}",
        "All,{x},{y}",
        ",{x},{y}",
        "Sum,{x},{y} / Min,1,70 / Max,9,1 / Std dev,2,4",
        "avg,{a},{b}",
    ],
)
@pytest.mark.parametrize("copy_count", [1, 120])
def test_summaries_are_not_fitted(cli, linear_table, footer, copy_count):
    linear_table = pd.concat([linear_table] * copy_count)
    rows = footer.format(
        x=linear_table["x"].sum(), y=linear_table["y"].sum(), a=linear_table["x"].mean(), b=linear_table["y"].mean()
    )
    result = cli.run_fit(write_lines(linear_table.to_csv(index=False) + rows), "--target", "y", "--alpha", 1e-6)
    assert result["rows"] == 100 * copy_count and result["coefficients"] == pytest.approx({"x": 2}, abs=1e-4)


@pytest.mark.parametrize(
    ("rows", "count"),
    [("Ann Lee,1 / Bob Ray,2 / Cy Doe, / Di Fox,", 4), ("good,1 / poor,2 / average,3", 3), ("a,1 / , /  / b,2 / ,", 4),
     ("a,1 / b,2 /  / Source: a survey", 2)],
)  # fmt: skip
def test_every_row_gets_a_prediction(cli, linear_table, rows, count):
    cli.run_fit(write_lines(linear_table.to_csv(index=False)), "--target", "y", "--drop", "name", "--save", "m.json")
    assert len(cli.run_ok("predict", "m.json", write_lines("name,x / " + rows)).out.splitlines()) == 1 + count


def test_titles_and_totals_stay_in_the_output(cli):
    name = write_lines("Weekly sales, / week,n / Week 1,4 / Week 2,4 / Week 3,4 / Week 4, / Total,12")
    out = cli.run_ok("denoise", name, "--header", 2, "--column", "n", "--weight", 1).out.splitlines()
    assert out == ["Weekly sales,,", "week,n,n_denoised", *(f"Week {k},4,4" for k in "123"), "Week 4,,", "Total,12,"]


@pytest.mark.parametrize("first", ["1.5,,,6", "1.5,NaN,NA,6", "450,500,550,600 / 1.5,,,6"])
def test_headerless_matrix_keeps_its_first_row(cli, first):
    rows = " / ".join(",".join(f"{k * 1.01 * j:.2f}" for j in range(1, 5)) for k in range(1, 20))
    out = cli.run_ok("complete", write_lines(f"{first} / {rows}")).out.splitlines()
    assert len(out) == 20 + ("/" in first)
    matrix = np.vstack([[1.5, np.nan, np.nan, 6], 1.01 * np.outer(range(1, 20), range(1, 5))])
    expected = pk.MatrixCompletion(standardize=True).fit_transform(matrix)[0]
    assert_allclose(np.array(out[-20].split(","), float), expected, rtol=1e-6)


def test_measurements_are_not_triples_and_labels_are_literal(cli):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"age": rng.integers(20, 60, 99), "height": rng.integers(150, 190, 99), "weight": rng.random(99)}
    )
    assert len(cli.run_ok("complete", write_lines(frame.to_csv(index=False))).out.splitlines()) == 100
    name = write_lines("row,col,value / 007,NA,10% / 7,NA,20% / 7,DE,30%")
    out = cli.run_ok("complete", name, "--triples").out
    assert out.splitlines()[4][:7] == "007,DE," and out.endswith("%\n")
    cli.assert_fails(
        "complete", name, "--row", "row", "--column", "value", "--value", "value", expected_parts=["different"]
    )


def test_identifiers_are_distinguished_from_predictors(cli, linear_table):
    rows, rng = np.arange(100), np.random.default_rng(0)
    identifiers = {
        "subject": rows // 4,
        "Patient No": 101 + rows // 4,
        "CUSTOMERID": rows * 7,
        "respondent": 1001 + rng.permutation(100),
    }
    others = {"has_id": rows % 2, "lipid": rows % 37 * 3, "smoker": np.where(rows % 5, None, 1)}
    roles = cli.run_fit(write_lines(linear_table.assign(**identifiers, **others).to_csv(index=False)), "--target", "y")[
        "columns"
    ]
    assert {name for name, role in roles.items() if role.startswith("left out")} == set(identifiers)


def test_predict_reads_numbers_as_the_fit_did(cli):
    name = write_lines("x;y / " + " / ".join(f"{k}.{k * 37 % 900 + 100};{k}{k * 37 % 900 + 100}" for k in range(1, 30)))
    cli.run_fit(name, "--target", "y", "--decimal", ",", "--alpha", 0, "--save", "m.json")
    assert float(cli.run_ok("predict", "m.json", write_lines("x,z / 1.200,1")).out.split(",")[-1]) == pytest.approx(
        1200
    )


@pytest.mark.parametrize(
    ("start", "days", "date_format"),
    [("2019", 900, "%y-%m-%d"), ("2019", 900, "%d-%m-%y"), ("1940", 21_000, "%d/%m/%y"), ("1985", 15_000, "%m.%d.%y")],
)
def test_two_digit_years(cli, start, days, date_format):
    y = np.random.default_rng(0).integers(days, size=200)
    frame = pd.DataFrame({"day": pd.Timestamp(start) + pd.to_timedelta(y, "D"), "y": y})
    result = cli.run_fit(
        write_lines(frame.to_csv(index=False, date_format=date_format)),
        "--target",
        "y",
        "--alpha",
        0,
        "--save",
        "m.json",
    )
    assert result["intercept"] == pytest.approx(-(pd.Timestamp(start) - pd.Timestamp(0)).days)
    out = cli.run_ok("predict", "m.json", write_lines(frame[:1].to_csv(index=False, date_format=date_format))).out
    assert float(out.split(",")[-1]) == pytest.approx(y[0])


def test_multi_task_targets_are_standardized(cli):
    frame = pd.DataFrame(np.random.default_rng(0).standard_normal((99, 3)), columns=list("abc"))
    result = cli.run_fit(
        write_lines(frame.assign(price=1e4 * frame["b"], rating=frame["a"]).to_csv(index=False)),
        "--target",
        "price,rating",
    )
    assert result["held_out"]["R2 of rating"]["model"] > 0.99 and result["coefficients"]["b"]["price"] == pytest.approx(
        1e4, rel=0.01
    )


def test_hidden_sheets_codebooks_and_merged_cells(cli, linear_table):
    linear_table = linear_table.sort_values("name")
    with pd.ExcelWriter("w.xlsx") as writer:
        linear_table.assign(y=-linear_table["y"]).to_excel(writer, sheet_name="Old", index=False)
        pd.DataFrame({"variable": ["y", "x"], "meaning": ["cost", "size"]}).to_excel(
            writer, sheet_name="Codes", index=False
        )
        linear_table.set_index(["name", "x"]).to_excel(writer, sheet_name="Data")
    workbook = openpyxl.load_workbook("w.xlsx")
    workbook["Old"].sheet_state, workbook.active = "hidden", 2
    workbook.save("w.xlsx")
    result = cli.run_fit("w.xlsx", "--target", "y", "--alpha", 1e-6)
    assert (
        result["coefficients"] == pytest.approx({"x": 2}, abs=1e-4)
        and result["columns"]["name"] == "category, 3 levels"
    )


def test_libsvm_without_an_extension_and_with_an_invalid_row(cli):
    rows = [f"{k} 1:{k} 2:{k % 3}" for k in range(20)]
    assert cli.run_fit(write_lines(" / ".join(rows), "t.txt"), "--alpha", 0)["coefficients"]["1"] == pytest.approx(1)
    cli.assert_fails(
        "fit", write_lines(" / ".join([*rows[:7], "1 2:1 1:1", *rows]), "t.txt"), expected_parts=["t.txt", "row 8"]
    )


def test_tiff_colors_and_orientation_are_preserved(cli):
    Image.fromarray(np.random.default_rng(0).integers(256, size=(8, 9, 3), dtype=np.uint8)).convert("YCbCr").save(
        "a.tif"
    )
    tifffile.imwrite("b.tif", np.eye(9, 7, dtype=np.uint8), extratags=[(274, "H", 1, 6, False)])
    for name in ("a.tif", "b.tif"):
        cli.run_ok("denoise", name, "-o", "out.tif", "--weight", 0)
        with tifffile.TiffFile(name) as before, tifffile.TiffFile("out.tif") as after:
            assert [before.pages[0].tags.valueof(tag) for tag in (262, 274)] == [
                after.pages[0].tags.valueof(tag) for tag in (262, 274)
            ]
            assert_allclose(before.asarray(), after.asarray())
