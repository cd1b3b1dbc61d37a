import gzip
import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from endpoint_functions.common.errors import BadReplyError, FedspanError
from endpoint_functions.data import Data
from endpoint_functions.data.survey.schema import survey
from endpoint_functions.data.tables import chunk as tables
from endpoint_functions.models import agree
from endpoint_functions.objectives import as_objective
from tests.data.opening import crossed, read, write

CLEAN = "age,blood pressure,ward,label\n34,1120.5,North,ill\n51,-0.25,Süd,well\n47,3,North,ill\n"
INPUTS = [[34, 1120.5, 1, 0], [51, -0.25, 0, 1], [47, 3, 1, 0]]
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
RECORDS = [
    {"age": 34, "blood pressure": 1120.5, "ward": "North", "label": "ill"},
    {"label": "well", "Age": 51, "blood pressure": -0.25, "ward": "Süd"},
    {"age": 47, "blood pressure": "3", "ward": "North", "label": "ill"},
]
AS_SAVED = {
    "clean.csv": CLEAN,
    "semicolons.csv": SEMICOLONS,
    "grouped.csv": SEMICOLONS.replace("1120", "1.120"),
    "spaced.csv": SEMICOLONS.replace("1120", "1\u202f120").replace("-", "\u2212"),
    "quoted.csv": CLEAN.replace("1120.5", '"1,120.5"'),
    "tabs.tsv": CLEAN.replace(",", "\t"),
    "excel.CSV": "\ufeffsep=;\r\n" + SEMICOLONS.replace("\n", "\r\n"),
    "old-mac.csv": CLEAN.replace("\n", "\r"),
    "title.csv": "Ward report, 2024\nExported by the clinic\n\n" + CLEAN,
    "padded-title.csv": "Ward report;;;\nYear;2024;;\n;;;\n" + SEMICOLONS + ";;;\n",
    "empty-rows.csv": "\n" + CLEAN.replace("\n", "\n\n,,,\n"),
    "header.csv": CLEAN.replace(
        "age,blood pressure,ward,label", " AGE , Blood_Pressure,Ward,Label "
    ),
    "values.csv": CLEAN.replace("3,North,ill", "3, NORTH ,ill. ").replace("34", "34.0"),
    "order.csv": "\n".join(",".join(line.split(",")[::-1]) for line in CLEAN.splitlines()),
    "trailing.csv": CLEAN.replace("\n", ",\n"),
    "index.csv": "\n".join(f"{i or ''},{line}" for i, line in enumerate(CLEAN.splitlines())),
    "padded.csv": CLEAN.replace("North", "North\0\0").replace("34", "34\0"),
    "packed.csv.gz": gzip.compress(CLEAN.encode()),
    "lines.jsonl": "\ufeff" + "\r\n\r\n".join(map(json.dumps, RECORDS)),
    "records.json": json.dumps(RECORDS),
}


def plain(path, **options):
    return Data(path, holdout=0, normalize=False, **options)


@pytest.mark.parametrize("name", AS_SAVED)
def test_a_file_as_people_save_it_reads_like_the_clean_one(tmp_path, name):
    found = read(
        plain(write(tmp_path / name, AS_SAVED[name])), plain(write(tmp_path / "b.csv", CLEAN))
    )
    assert found.schema["columns"] == ["age", "blood_pressure"]
    assert found.whole()[0].tolist() == INPUTS
    assert found.names() == ["ill", "well", "ill"]


def test_parquet_shards_in_train_and_test_folders(tmp_path):
    columns = {"Age": [34, 51, 47], "blood pressure": [1120.5, -0.25, 3]}
    table = pa.table(columns | {"ward": ["North", "Süd", "North"], "target": [1.0, 2.0, 1.0]})
    for name, rows in {"train/0": table[:1], "train/1": table[1:], "test/0": table[1:2]}.items():
        pq.write_table(rows, write(tmp_path / f"{name}.parquet", ""))
    write(tmp_path / "train" / "_SUCCESS", "")
    found = read(plain(tmp_path))
    assert (found.whole()[0].tolist(), found.names()) == (INPUTS, ["1", "2", "1"])
    assert found.whole(0, "test")[0].tolist() == INPUTS[1:2]


def test_sites_agree_on_pooled_scaling_categories_and_classes(tmp_path):
    a = write(tmp_path / "a.csv", "t,ward,kind\n" + "1700000001,east,10\n1700000002,west,2\n" * 5)
    b = write(tmp_path / "b.csv", "Kind;T;Ward\n" + "2,0;1700000006;north\n" * 5)
    found = read(*(Data(path, holdout=0, label="kind") for path in (a, b)))
    times = np.array([1, 2, 6])
    scaled = ((times - times.mean()) / times.std()).tolist()
    assert found.schema["classes"] == ["2", "10"]
    assert found.whole(1)[0].tolist() == [[pytest.approx(scaled[2], rel=1e-5), 0, 1, 0]] * 5
    assert found.whole(0)[1].tolist() == [1, 0] * 5


def test_held_out_rows_do_not_shape_the_scaling(tmp_path):
    write(tmp_path / "train.csv", "x,y\n" + "1,a\n3,b\n" * 3)
    write(tmp_path / "test.csv", "x,y\n100,c\n")
    found = read(tmp_path)
    assert (found.schema["mean"], found.schema["std"]) == ([2], [1])
    assert (found.whole(0, "test")[0].item(), found.names(0, "test")) == (98, ["c"])


def test_options_for_gaps_codes_and_headerless_files(tmp_path):
    path = write(tmp_path / "a.csv", "1;7;x;a\nNA;9;y;b\n2.000;7;z;a\n" * 3)
    options = {"missing": "mean", "categorical": "zip", "ignore": ["id"], "decimal": ","}
    found = read(plain(path, header=["n", "zip", "id", "y"], classes=["b", "c", "a"], **options))
    assert found.whole()[0].tolist() == [[1, 1, 0], [1000.5, 0, 1], [2000, 1, 0]] * 3
    assert found.whole()[1].tolist() == [2, 0, 2] * 3


def test_regression_targets_are_scaled_by_the_pooled_data(tmp_path):
    path = write(tmp_path / "a.csv", "x;cost;days\n" + "1;100,5;1\n2;300,5;3\n" * 3)
    found = read(Data(path, holdout=0, label=["cost", "days"]), objective="regression")
    assert (found.schema["target_mean"], found.schema["target_std"]) == ([200.5, 2], [100, 1])
    assert found.whole()[1].tolist() == [[-1, -1], [1, 1]] * 3


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("x,tags\n1,b|a\n2,\n3,c\n", {}),
        ("x,tags\n1,\"['a', 'b']\"\n2,[]\n3,['c']\n", {}),
        ("x,c,b,a\n1,0,1,1.0\n2,0,0,0\n3,TRUE,no,0\n", {"label": ["a", "b", "c"]}),
        ("x,a,b,c\n1,-1.0,1,\n2,,,0\n3,,,1\n", {"label": ["a", "b", "c"], "uncertain": 1}),
    ],
)
def test_tags_as_lists_or_as_columns(tmp_path, text, options):
    found = read(plain(write(tmp_path / "a.csv", text), **options), objective="multilabel")
    assert found.schema["classes"] == ["a", "b", "c"]
    assert found.whole()[1].tolist() == [[1, 1, 0], [0, 0, 0], [0, 0, 1]]


BROKEN = [
    ("a.csv", "x,y\n1,a\n2,b\nSECRET,a\n", "row 4, column 'x': this is not a plain"),
    ("a.csv", "x,y\n1,a\n\n,b\n", "row 4, column 'x': the number is missing"),
    ("a.csv", "x,y\n1,a\n1e999,b\n", "row 3, column 'x': this is not a plain, finite"),
    ("a.csv", "x,y\n1,a\n1_0,b\n", "row 3, column 'x'"),
    ("a.csv", "x,y\n1,a\n3,a\n1\x002,b\n", "row 4, column 'x'"),
    ("a.csv", "x,y\n5%,a\n6%,b\n", "row 2, column 'x'"),
    ("a.csv", "x,y\n1,a\n2,\n", "row 3, column 'y': the label is missing"),
    ("a.csv", "x;y\n1,234;a\n2;b\n", "row 2, column 'x': the mark .*decimal="),
    ("a.csv", "x;y\n1.234;a\n2;b\n", "row 2, column 'x': the mark .*decimal="),
    ("a.csv", "x;y\n1,5;a\n2,5;a\n2.5;b\n", "row 4, column 'x': .* decimal mark ','"),
    ("a.csv", "x,y\n1,a\n2,b\n3,SECRET,a\n", "row 4: there are 3 cells under a header of 2"),
    ("a.csv", "x,z,y\n1,2,a\n2,3,b\nSECRET,b\n", "row 4: there are 2 cells"),
    ("a.csv", 'x,y\n1,a\n2,"SECRET\n3,a\n', "row 3: a quoted cell is not closed"),
    ("a.csv", "5.1,3.5,SECRET\n4.9,3.0,b\n", "row 1: .* header"),
    ("a.csv", "x,X ,y\n1,2,a\n", "columns 1 and 2 have the same name"),
    ("a.csv", "w,x,,y\n1,2,3,a\n", "column 3 has values but no name"),
    ("a.csv", "label,target\n1,2\n", "which column"),
    ("a.csv", "x,y\n", "no rows"),
    ("a.csv", "", "no rows"),
    ("a.csv", "x y\n1 a\n", "no column to learn from"),
    ("a.csv", "x,y\n1,é\n".encode("latin-1"), "not UTF-8"),
    ("a.csv", "x,y\n" + "".join(f"{i},{i}.5\n" for i in range(50)), 'objective="regression"'),
    ("a.csv", "x,y\n" + "".join(f"{i},{i}00\n" for i in range(60)), 'objective="regression"'),
    ("a.csv.gz", gzip.compress(CLEAN.encode())[:-9], "cut short"),
    ("a.jsonl", '{"x": 1, "y": "a"}\n{"x": SECRET}\n', "line 2: not valid JSON"),
    ("a.jsonl", "[" * 100_000, "nested too deeply"),
    ("a.jsonl", '{"x": [1], "y": "a"}\n', "one number or text"),
    ("a.parquet", "SECRET", "not a Parquet file"),
    ("a.xlsx", "SECRET", "not an Excel workbook"),
    ("a.ods", "SECRET", "a spreadsheet, .* Convert it to .xlsx or CSV"),
    ("a.jsonl", '[{"x": 1, "y": "SECRET"}]', "a list of them needs the suffix .json\\."),
    ("a.jsonl", '[\n {"x": 1, "y": "SECRET"}\n]', "a list of them needs the suffix .json\\."),
    ("a.csv", "x,y\n1,a\n1e300,b\n", "row 3, column 'x': .* below 1e\\+150"),
]


@pytest.mark.parametrize(("name", "text", "message"), BROKEN, ids=range(len(BROKEN)))
def test_a_broken_file_is_named_with_its_row_and_no_value(tmp_path, name, text, message):
    with pytest.raises(FedspanError, match=message) as caught:
        read(write(tmp_path / name, text))
    assert name in str(caught.value)
    assert "SECRET" not in str(caught.value)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ("x,z,y\n1,2,a\n", "only one has 'z'"),
        ("x,y\nlow,a\n", "column x: 'numbers' against 'text'"),
    ],
)
def test_sites_that_differ_are_both_named(tmp_path, other, message):
    with pytest.raises(FedspanError, match=f"site0 and at site1 differ in .*{re.escape(message)}"):
        read(write(tmp_path / "a.csv", "x,y\n1,a\n2,b\n"), write(tmp_path / "b.csv", other))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (lambda: "x" * (tables.LONGEST_LINE + 1), "16,777,216 characters"),
        (lambda: ",".join(f"c{i}" for i in range(100_001)) + "\n", "100,000 columns"),
        (lambda: "x,y\n" + "".join(f"v{i % 1001},a\n" for i in range(5000)), "over 1,000"),
        (lambda: "x,y\n1" + "," * 200_000 + "\n", "100,000 columns"),
        (lambda: "x,y\n" + ('"' + "a" * 2**20 + '\n",') * 17, "the row has over 16,777,216"),
        (lambda: "x,y\n" + "".join(f"1,c{i}\n" for i in range(100_001)), "over 100,000"),
    ],
)
@pytest.mark.slow
def test_limits_are_enforced(tmp_path, text, message):
    with pytest.raises(FedspanError, match=message):
        read(Data(write(tmp_path / "a.csv", text()), categorical=["x"]))


@pytest.mark.slow
@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.text('ab1 2.,;\t"\n\r-e', max_size=40))
def test_any_text_is_read_or_refused_on_purpose(tmp_path_factory, text):
    path = write(tmp_path_factory.getbasetemp() / "fuzzed.csv", "x,y\n" * (len(text) % 2) + text)
    try:
        inputs, targets = read(plain(path)).whole()
    except FedspanError as error:
        assert not isinstance(error, BadReplyError)
    else:
        assert torch.isfinite(inputs).all()
        assert len(inputs) == len(targets) > 0


JSON = st.recursive(
    st.none() | st.floats() | st.integers() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=4,
)


@pytest.mark.slow
@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.data())
def test_a_damaged_summary_gives_a_schema_or_our_error(tmp_path_factory, data):
    objective = as_objective("classification")
    table = write(tmp_path_factory.getbasetemp() / "summarized.csv", CLEAN)
    summary = crossed(
        survey([Data(data.draw(st.sampled_from([table, "digits"])))], objective)["summary"]
    )
    holder, key = {"": summary}, ""
    while isinstance(holder[key], dict) and holder[key] and data.draw(st.integers(0, 5)):
        holder, key = holder[key], data.draw(st.sampled_from(sorted(holder[key])))
    holder[key] = data.draw(JSON)
    try:
        schema = agree({"a": holder.get("", summary)}, objective, None)
    except FedspanError:
        return
    assert crossed(schema) == schema
