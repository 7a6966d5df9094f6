"""Delimited text loses no row and no character, and common exports give the model of the clean file."""

import csv
import io
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import proxkit as pk
from proxkit.cli.reading import delimited
from proxkit.cli.reading.grid import ReadOptions
from proxkit.cli.reading.table import read_table

FIT = ("--target", "y", "--alpha", 0)
COEFFICIENTS = {"a": 2, "b": -1}


def create_table(row_count=60):
    table = pd.DataFrame(np.random.default_rng(0).standard_normal((row_count, 2)).round(3), columns=["a", "b"])
    return table.assign(y=(2 * table["a"] - table["b"]).round(3))


def write_text(text, name="t.csv"):
    Path(name).write_text(text, "utf-8", newline="")
    return name


def read_rows(text, delimiter=","):
    return list(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter))


def format_with_savetxt(table, **options):
    np.savetxt(stream := io.StringIO(), table, **options)
    return stream.getvalue()


def format_like_r(table, delimiter, decimal="."):
    rows = [
        [f'"{number}"', *(str(value).replace(".", decimal) for value in row)]
        for number, row in enumerate(table.to_numpy().tolist(), 1)
    ]
    return "".join(delimiter.join(row) + "\n" for row in [[f'"{name}"' for name in table], *rows])


def insert_rule(text, rule):
    return text.replace("\n", f"\n{rule}\n", 1)


EXPORTS = {
    "R write.table": lambda table: format_like_r(table, " "),
    "R with tabs": lambda table: format_like_r(table, "\t"),
    "R with commas": lambda table: format_like_r(table, ","),
    "R with semicolons": lambda table: format_like_r(table, ";", ","),
    "R with decimal commas": lambda table: format_like_r(table, " ", ","),
    "unlabeled index": lambda table: table.to_csv(sep="\t", index_label=False),
    "text index": lambda table: table.rename("gene{}".format).to_csv(index_label=False),
    "spaces": lambda table: table.to_csv(sep=" ", index=False),
    "spaces and an index": lambda table: table.to_csv(sep=" "),
    "spaces and empty cells": lambda table: table.assign(c=None)[["a", "c", "b", "y"]].to_csv(sep=" ", index=False),
    "spaces and quoted text": lambda table: table.assign(city="New  York").to_csv(sep=" ", index=False),
    "aligned": lambda table: table.to_string(index=False),
    "aligned with an index": lambda table: table.to_string(),
    "aligned below a title": lambda table: "Results of the second run\n\n" + table.to_string(index=False),
    "aligned and underlined": lambda table: insert_rule(table.to_string(index=False), "------ ------ ------"),
    "savetxt": lambda table: format_with_savetxt(table, header="a b y"),
    "savetxt with commas": lambda table: format_with_savetxt(table, delimiter=",", header="a,b,y"),
    "savetxt, target first": lambda table: format_with_savetxt(table[list("yab")], delimiter="\t", header="y\ta\tb"),
    "savetxt with comments": lambda table: format_with_savetxt(table, header="run 2 of the test\na b y", footer="end"),
    "savetxt with fixed widths": lambda table: format_with_savetxt(table, fmt="%9.3f", header="a b y"),
    "psql": lambda table: insert_rule(table.to_csv(sep="|", index=False), "---+---+---") + "(60 rows)\n",
    "Markdown": lambda table: insert_rule(
        "".join(f"| {line} |\n" for line in table.to_csv(sep="|", index=False).split()), "|---:|---:|---:|"
    ),
    "code fence": lambda table: f"```csv\n{table.to_csv(index=False)}```\n",
    "semicolons in every row": lambda table: table.assign(tags="x;y;z;w;v").to_csv(index=False),
    "bars in every row": lambda table: table.assign(tags="x|y").to_csv(index=False),
    "commas in every row": lambda table: table.assign(tags="x,y,z,w,v").to_csv(sep="\t", index=False),
    "long preamble": lambda table: "The lamp is on\n" * 70 + table.to_csv(index=False),
    "padded quotes": lambda table: table.assign(tags="x, y").to_csv(index=False).replace(',"', ', "'),
}  # fmt: skip


@pytest.mark.parametrize("export", EXPORTS)
def test_export_gives_the_exact_model(cli, export):
    result = cli.run_fit(write_text(EXPORTS[export](create_table()), "t.txt"), *FIT)
    assert result["rows"] == 60
    assert result["coefficients"] == pytest.approx(COEFFICIENTS)


@pytest.mark.parametrize(
    ("text", "expected_rows"),
    [
        ("level\n1,5\n2,25\n3\n", [("1,5",), ("2,25",), ("3",)]),
        ("sea level\n1.5\n2\n", [("1.5",), ("2",)]),
        ("time\n2024-01-31 10:00\n2024-02-01 11:00\n", [("2024-01-31 10:00",), ("2024-02-01 11:00",)]),
        ("full name\nAnn Lee\nBob Ray\n", [("Ann Lee",), ("Bob Ray",)]),
        ("1,5;2,5\n3,5;4,25\n", [("1,5", "2,5"), ("3,5", "4,25")]),
        ("1,5\n3,7\n", [("1", "5"), ("3", "7")]),
        ("Results\n1,5,2\n3,7,4\n", [("1", "5", "2"), ("3", "7", "4")]),
        ("Counts of 2024\n1,5\n2,10\n3,7\n", [("1", "5"), ("2", "10"), ("3", "7")]),
        ("Results\n\n1,5\n3,7\n", [("1", "5"), ("3", "7")]),
        ("level\n1,50\n2,05\n", [("1,50",), ("2,05",)]),
        ("full name\n1,5\n2,5\n", [("1,5",), ("2,5",)]),
        ("net amount\n0.5 €\n2 €\n", [("0.5 €",), ("2 €",)]),
        ("net amount\nUSD 0.5\nUSD 2\n", [("USD 0.5",), ("USD 2",)]),
        ("net weight\n0,5 kg\n2 kg\n1 250 kg\n", [("0,5 kg",), ("2 kg",), ("1 250 kg",)]),
        ("level site\n0.5 north\n2 south\n", [("0.5", "north"), ("2", "south")]),
        ("a;b;c\n1,5;2\n2,5;3;4\n", [("1,5", "2", None), ("2,5", "3", "4")]),
        ("first name,b,c\nAnn Lee,2\nBob Ray,3,4\n", [("Ann Lee", "2", None), ("Bob Ray", "3", "4")]),
        ("a,\tb\n1,\t2\n3,\t4\n", [("1", "\t2"), ("3", "\t4")]),
        ('a,b\n"Main St, 4\nRome",1\nOslo,2\nBern,3\n', [("Main St, 4\nRome", "1"), ("Oslo", "2"), ("Bern", "3")]),
        ("1.5 2\n3 4\n", [("1.5", "2"), ("3", "4")]),
        ("a,b,c\n1\n2,3\n4,5,6\n", [("1", None, None), ("2", "3", None), ("4", "5", "6")]),
    ],
)
def test_delimiter_of_a_small_file(tmp_path, text, expected_rows):
    path = write_text(text, tmp_path / "t.csv")
    names = ["full name"]
    assert read_table(path, ReadOptions(header=0 if text[0] == "1" else None), names).cells.rows() == expected_rows


@pytest.mark.parametrize(
    ("text", "expected_parts"),
    [
        ("a b y\n1.5 2 3\n4.5 6\n7.5 8 9\n1.5 3 4\n", ["row 3", "2 cells between spaces"]),
        ("c a y\nRome 2 3\nNew York 5 6\nOslo 8 9\nBern 3 4\n", ["row 3", "4 cells between spaces"]),
        ("id,name,y\n1,Lee, Ann,3.5\n2,Ray, Bob,4.5\n", ["fewer names"]),
        ("a,y\n1,5,3\n2,5,4\n3,25,5\n", ["fewer names"]),
    ],
)
def test_shifted_cells_are_refused(cli, text, expected_parts):
    cli.assert_fails("fit", write_text(text), *FIT, expected_parts=expected_parts)


def test_ambiguous_comma_is_refused_until_an_option_resolves_it(cli):
    name = write_text("level\n1,5\n3,7\n2,4\n")
    cli.assert_fails("denoise", name, expected_parts=["decimal comma", "--decimal ,", "--delimiter ,"])
    assert read_table(Path(name), ReadOptions(decimal=",")).cells.rows() == [("1,5",), ("3,7",), ("2,4",)]
    assert read_table(Path(name), ReadOptions(delimiter=",")).cells.rows() == [("1", "5"), ("3", "7"), ("2", "4")]


@pytest.mark.parametrize("options", [{}, {"index_label": False}], ids=["pandas", "R"])
@pytest.mark.parametrize("index_format", ["{}", "mail{}"])
def test_value_equal_to_the_target_name_is_not_the_header(cli, index_format, options):
    table = create_table().rename(index_format.format)
    table["spam"] = np.where(table.pop("y") > 1, "spam", "ham")
    result = read_table(Path(write_text(table.to_csv(**options))), ReadOptions(), ["spam"])
    assert result.names[1:] == ["a", "b", "spam"]
    assert result.get_column("spam").to_list() == table["spam"].tolist()


CELL_TEXT = st.text("ab'\"~\\/,;|\t \n\r#é", min_size=1, max_size=8).filter(str.strip)


@settings(deadline=None, max_examples=150)
@given(
    st.lists(CELL_TEXT, min_size=3, max_size=8),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_every_cell_of_a_valid_file_is_read_exactly(texts, delimiter, quoting):
    rows = [(f"{index}.5", text, str(index % 2)) for index, text in enumerate(texts)]
    with tempfile.TemporaryDirectory() as directory:
        with (path := Path(directory, "t.csv")).open("w", encoding="utf-8", newline="") as stream:
            csv.writer(stream, delimiter=delimiter, quoting=quoting).writerows([("a", "note", "y"), *rows])
        assert read_table(path, ReadOptions(), ["y"]).cells.rows() == rows


@pytest.mark.parametrize(
    "texts",
    [["a/b", "n/,x"], ["'Alien'", "Heat", "Up"], ["~5~", "b"], ["C:\\", "a\\,b"], ["'Til", "x", "Truckin'"],
     ['12"', '"'], ["one\ntwo, three, 4, five", "a\r\nb"]],
)  # fmt: skip
def test_complete_changes_only_missing_numbers(cli, texts):
    table = create_table()
    table.insert(0, "note", texts * (60 // len(texts)))
    table.loc[4, "b"] = np.nan
    text = table.to_csv(index=False, lineterminator="\r\n")
    actual_rows, expected_rows = read_rows(cli.run_ok("complete", write_text(text)).out), read_rows(text)
    expected = pk.MatrixCompletion(standardize=True).fit_transform(table[list("aby")])[4, 1]
    assert float(actual_rows[5][2]) == pytest.approx(expected)
    actual_rows[5][2] = ""
    assert actual_rows == expected_rows


@pytest.mark.parametrize("delimiter", [",", "\t"])
@pytest.mark.parametrize(
    ("field", "expected_cell"),
    [
        ("'Til Tuesday", "'Til Tuesday"),
        ('Vinyl 12"', 'Vinyl 12"'),
        ('"Alien" sequel', '"Alien" sequel'),
        ('"The "best" one"', '"The "best" one"'),
        ('"12\\" disc, \\"new\\""', '12" disc, "new"'),
        (' "a, b" ', "a, b"),
    ],
)
def test_predict_keeps_every_row_and_quote(cli, delimiter, field, expected_cell):
    titles = {250: field, 280: "Keep on Truckin'", 290: '"Paris, Texas"'}
    rows = [
        [titles.get(index, "Heat"), *map(str, row)] for index, row in enumerate(create_table(300).to_numpy().tolist())
    ]
    name = write_text("\n".join(delimiter.join(row) for row in [["title", "a", "b", "y"], *rows]))
    assert cli.run_fit(name, *FIT, "--drop", "title", "--save", "m.json")["rows"] == 300
    output = pd.read_csv(io.StringIO(cli.run_ok("predict", "m.json", name).out))
    assert list(output["title"][[250, 280, 290]]) == [expected_cell, "Keep on Truckin'", "Paris, Texas"]
    np.testing.assert_allclose(output["prediction"], create_table(300)["y"], atol=1e-6)


@pytest.mark.parametrize("column_index", [0, 1, 3])
@pytest.mark.parametrize("line_end", ["\n", "\r"])
@pytest.mark.parametrize(
    "fields",
    [{20: '"Heat'}, {20: '"Heat', 21: 'Vinyl 12"'}, {20: '"Heat', 50: 'Vinyl 12"'}, {20: '"Heat', 50: '"Up'},
     {20: '"', 21: '"'}, {20: '"Heat', 30: '"Paris, Texas"'}, {59: '"Heat'}],
    ids=str,
)  # fmt: skip
def test_stray_quote_is_refused_with_its_row(cli, fields, line_end, column_index):
    rows = [["a", "b", "y"], *(list(map(str, row)) for row in create_table().to_numpy().tolist())]
    for index, row in enumerate(rows, -1):
        row.insert(column_index, fields.get(index, "Up" if index >= 0 else "title"))
    name = write_text(line_end.join(map(",".join, rows)))
    cli.assert_fails("fit", name, *FIT, expected_parts=["quote", f"row {min(fields) + 2}:"])


@pytest.mark.parametrize(
    "name", ["^b.*x$", "^.*$", "*", "0", "row", "added 0", "literal", "# of rooms", "'b'", "b (2)"]
)
def test_column_name_is_literal_in_every_command(cli, name):
    table = create_table().rename(columns={"b": name})[[name, "a", "y"]]
    table.to_csv("t.csv", index=False)
    table.to_parquet("t.parquet")
    for file in ("t.csv", "t.parquet"):
        assert cli.run_fit(file, *FIT, "--save", "m.json")["coefficients"] == pytest.approx({"a": 2, name: -1})
        assert read_rows(cli.run_ok("predict", "m.json", file).out)[0] == [*table, "prediction"]
        assert read_rows(cli.run_ok("denoise", file, "--column", name).out)[0] == [*table, f"{name}_denoised"]
    table.mask(np.eye(60, 3, dtype=bool)).to_csv("t.csv", index=False)
    output = pd.read_csv(io.StringIO(cli.run_ok("complete", "t.csv").out))
    assert list(output) == list(table) and output.notna().all(axis=None)


@pytest.mark.parametrize("cell", ["01/02/2024", "inf", "1,234"])
def test_ambiguous_constant_column_does_not_stop_a_fit(cli, cell):
    table = (1000 * create_table()).round().astype(int).assign(exported=cell)
    result = cli.run_fit(write_text(table.to_csv(index=False)), *FIT)
    assert result["columns"]["exported"] == "left out: constant"
    assert result["coefficients"] == pytest.approx(COEFFICIENTS)


def test_dropped_columns_may_share_a_name(cli):
    text = create_table().assign(note=range(60), other=np.arange(60) % 7).to_csv(index=False).replace("other", "note")
    result = cli.run_fit(write_text(text), *FIT, "--drop", "note")
    assert result["columns"]["note"] == result["columns"]["note (2)"] == "left out: --drop"
    assert result["coefficients"] == pytest.approx(COEFFICIENTS)


def test_standard_output_is_utf8_under_a_windows_code_page(tmp_path):
    text = create_table().assign(city=["Москва", "Łódź"] * 30).to_csv(index=False, lineterminator="\n")
    command = [sys.executable, "-m", "proxkit", "complete", write_text(text, tmp_path / "t.csv")]
    assert subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"}) == text.encode()


@pytest.mark.parametrize(
    "body",
    [
        "1,,x\n 2,é, \n",
        "1,2,3\r\n,,\r\n4,5,6\r\n",
        "1,2\n3,4,5,6\n",
        "1,2,3\n\n4,5,6,7,8\n",
        "1,2,3\r4,5,6\n",
        "1,2,3\n\n4,5,6\n",
    ],
)
def test_large_file_is_parsed_like_a_small_one(tmp_path, monkeypatch, body):
    (path := tmp_path / "t.csv").write_bytes(("a,b,c\n" + "7,8,9\n" * 300 + body).encode())
    expected = delimited.read_delimited(path, ReadOptions(), bool)
    monkeypatch.setattr(delimited, "_MIN_BLOCK_SIZE", 1000)
    actual = delimited.read_delimited(path, ReadOptions(), bool)
    assert actual.cells.equals(expected.cells) and list(actual.field_counts) == list(expected.field_counts)
    assert any(actual.is_blank_line) == any(expected.is_blank_line)
