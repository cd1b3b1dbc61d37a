"""`prepare`, functions that return a DataFrame, spreadsheets, and tables to predict for."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data import Data, Preprocessor, readers
from endpoint_functions.data.sources.request import Request
from endpoint_functions.data.unlabelled.openers import open_unlabelled
from tests.data.opening import read, write
from tests.data.tables.surveys import plain, report, table


def visits(rows=40):
    i = np.arange(rows)
    return pd.DataFrame(
        {
            "family": [f"secret{n}" for n in i // 2],
            "Age": 30 + i,
            "ward": np.where(i % 2, "South", "North"),
            "label": np.where(i % 3, "well", "ill"),
        }
    )


def test_prepare_gets_numbers_as_numbers_and_gaps_as_nan(tmp_path):
    header = "Age;Dose;lab;zip;id;Ward;label"
    rows = ["34;1,5;<0,1;038;9007199254740993;North;0", "51;?;2;38;9007199254740992;NA;1"]
    seen = []

    def prepare(frame):
        seen.append(frame.copy())
        return frame[["Age", "zip", "label"]]

    read(plain(table(tmp_path / "a.csv", header, rows), prepare=prepare, categorical="zip"))
    expected = {"Age": [34, 51], "Dose": [1.5, np.nan], "lab": ["<0,1", "2"], "zip": ["038", "38"]}
    expected |= {"id": ["9007199254740993", "9007199254740992"], "Ward": ["North", np.nan]}
    [frame] = seen
    pd.testing.assert_frame_equal(frame, pd.DataFrame(expected | {"label": [0, 1]}))


def test_hospitals_files_without_headers_are_prepared_and_then_pooled(tmp_path):
    def prepare(frame):
        frame = frame.drop(columns="ca").dropna()
        return frame.assign(num=frame.num > 0, cp=frame.cp.astype("category"))

    a = table(tmp_path / "a.data", None, ["60.0,1.0,0.0,0", "40.0,4.0,?,2", "?,4.0,1.0,1"] * 5)
    b = table(tmp_path / "b.data", None, ["30,4,?,3", "70,2,?,0"] * 5)
    options = {"header": ["age", "cp", "ca", "num"], "prepare": prepare, "label": "num"}
    found = read(Data(a, holdout=0, **options), Data(b, holdout=0, **options))
    assert found.schema["categories"] == {"cp": ["1", "2", "4"]}
    step = 20 / np.std([60, 40, 30, 70])
    np.testing.assert_allclose(
        found.whole(1)[0][:2], [[-step, 0, 0, 1], [step, 0, 1, 0]], atol=1e-6
    )
    assert found.names(1)[:2] == ["True", "False"]


@pytest.mark.parametrize("options", [{}, {"group": "family", "holdout": 0.3}])
@pytest.mark.parametrize("kind", ["function", "index", "prepare", "xlsx"])
def test_a_dataframe_or_a_sheet_reads_like_the_csv(tmp_path, kind, options):
    visits().to_csv(tmp_path / "a.csv", index=False)
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        pd.DataFrame([["Visits, 2024"]]).to_excel(book, header=False, index=False)
        visits().to_excel(book, index=False, startrow=2)
    data = {
        "function": Data(visits, **options),
        "index": Data(lambda: visits().set_index("family"), **options),
        "prepare": Data(tmp_path / "a.csv", prepare=lambda frame: frame, **options),
        "xlsx": Data(tmp_path / "a.xlsx", **options),
    }[kind]
    found, expected = read(data), read(Data(tmp_path / "a.csv", **options))
    assert found.schema == expected.schema
    assert len(found.train[0]) == 40 - len(found.test[0]) < 40
    for split in ("train", "test"):
        for side, other in zip(found.whole(0, split), expected.whole(0, split), strict=True):
            assert side.equal(other)
    assert "secret" not in json.dumps(report(data))


def test_a_function_may_return_both_splits_or_texts():
    found = read(Data(lambda: (visits(), visits(6)), prepare=lambda frame: frame[1:]))
    assert (len(found.train[0]), len(found.test[0])) == (39, 5)
    assert len(read(Data(visits, text="ward", holdout=0)).train[0]) == 40


@pytest.mark.parametrize(
    ("prepare", "message"),
    [
        (lambda frame: None, "must return a DataFrame, not a NoneType"),
        (lambda frame: frame[:0], "prepare left no rows"),
        (
            lambda frame: frame.assign(x=[1, None]),
            "a.csv after prepare, row 2, column 'x': the num",
        ),
        (
            lambda frame: frame.assign(x=[1, np.inf]),
            "row 2, column 'x': this is not a plain, finite",
        ),
        (lambda frame: frame.assign(X=1), "columns 1 and 3 have the same name"),
    ],
)
def test_what_prepare_returns_is_checked_like_a_file(tmp_path, prepare, message):
    with pytest.raises(FedspanError, match=message):
        read(Data(table(tmp_path / "a.csv", "x,label", ["1,a", "2,b"]), prepare=prepare))


def test_one_of_several_sheets_must_be_named(tmp_path):
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        visits().to_excel(book, sheet_name="2023", index=False)
        visits(30).to_excel(book, sheet_name="2024", index=False)
    for options in ({}, {"sheet": "2025"}):
        with pytest.raises(FedspanError, match=r"which of its 2 sheets.*sheet="):
            read(Data(tmp_path / "a.xlsx", **options))
    assert len(read(plain(tmp_path / "a.xlsx", sheet="2024")).train[0]) == 30


def test_a_number_that_a_sheet_holds_as_text_needs_its_decimal_mark(tmp_path):
    pd.DataFrame({"x": ["1,250", 2.5], "label": [0, 1]}).to_excel(tmp_path / "a.xlsx", index=False)
    with pytest.raises(FedspanError, match=r"row 2, column 'x': .*decimal="):
        read(tmp_path / "a.xlsx")
    assert read(plain(tmp_path / "a.xlsx", decimal=",")).whole()[0].tolist() == [[1.25], [2.5]]


def test_new_rows_are_read_as_the_model_reads_them(tmp_path):
    schema = read(Data(visits, holdout=0)).schema
    new = pd.DataFrame({"bed": [1, 2], "WARD": ["south", "7"], "age": [np.nan, 61.0]})
    new.to_csv(tmp_path / "new.csv", index=False)
    months = Data(lambda: new.assign(age=new.age * 12), prepare=lambda f: f.assign(age=f.age / 12))
    expected = [[0, 0, 1], [11.5 / np.arange(40).std(), 0, 0]]
    for source in (tmp_path / "new.csv", new, new.to_dict("records"), months):
        found = open_unlabelled(source, Preprocessor(schema))
        np.testing.assert_allclose(found.batch(np.arange(2)), expected, atol=1e-6)
    with pytest.raises(FedspanError, match="no column 'age'"):
        open_unlabelled(new.drop(columns="age"), Preprocessor(schema))


def test_a_tables_chunks_need_no_label_and_other_sources_have_none(tmp_path):
    table(tmp_path / "train.csv", "x,z", ["1,", "2,b"])
    table(tmp_path / "test.csv", "x,z", ["3,c"])
    found = readers.table_chunks(Request(str(tmp_path)))
    assert [list(chunk.column("x")) for chunk in found] == [["1", "2"], ["3"]]
    listing = write(tmp_path / "images.csv", "file,label\na.png,1\n")
    assert readers.table_chunks(Request(str(listing))) is None
    assert readers.table_chunks(Request("digits")) is None


@pytest.mark.slow
def test_other_tables_need_no_pandas(tmp_path):
    path = table(tmp_path / "a.csv", "x,label", ["1,a", "2,b"])
    script = (
        "import sys; sys.modules['pandas'] = None\n"
        "from endpoint_functions.data import readers\n"
        "from endpoint_functions.data.sources import request as source\n"
        f"print(len(readers.read(source.Request({str(path)!r}))[0]))\n"
        f"readers.read(source.Request({str(path)!r}, options={{'prepare': abs}}))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=False
    )
    assert done.stdout == "2\n"
    assert 'pip install ".[tables]"' in done.stderr
