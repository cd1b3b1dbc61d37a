"""What a cell means: gaps, spellings, kinds of column, quotation marks and encodings."""

import gzip
import json
import tracemalloc

import numpy as np
import pytest
import torch

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data import Data, readers
from endpoint_functions.data.sources.request import Request
from endpoint_functions.data.tables import chunk
from endpoint_functions.data.tables.chunks import chunks
from tests.data.opening import read, write
from tests.data.tables.surveys import notices, plain, table

GAPS = ["", "NA", "n/a", "#N/A", "NaN", "NULL", "?"]


@pytest.mark.parametrize("gap", GAPS)
def test_a_missing_label_is_no_class(tmp_path, gap):
    path = table(tmp_path / "a.csv", "x,label", ["1,f", "2,m", f"3,{gap}"])
    with pytest.raises(FedspanError, match="row 4, column 'label': the label is missing"):
        read(path)
    np.savez(tmp_path / "a.npz", x=np.ones((3, 2)), y=["f", "m", gap])
    with pytest.raises(FedspanError, match="index 2 is missing"):
        read(tmp_path / "a.npz")


def test_words_that_may_be_classes(tmp_path):
    regions = table(tmp_path / "a.csv", "x,label", ["1,EU", "2,NA"])
    assert read(plain(regions, classes=["NA", "EU"])).whole()[1].tolist() == [1, 0]
    grades = table(tmp_path / "b.csv", "x,label", ["1,mild", "2,None"])
    assert read(plain(grades)).names() == ["mild", "None"]
    with pytest.raises(FedspanError, match=r"row 4.* missing"):
        read(table(tmp_path / "c.csv", "x,label", ["1,0", "2,1", "3,."]))
    with pytest.raises(FedspanError, match=r"row 3.* missing"):
        read(table(tmp_path / "d.csv", "x,tags", ["1,a|b", "2,NA"]), objective="multilabel")


def test_every_sites_spelling_of_missing_is_one_category(tmp_path):
    sites = [
        plain(table(tmp_path / f"{n}.csv", "ward,label", ["north,0", f"{gap},1"] * 5))
        for n, gap in enumerate(GAPS)
    ]
    found = read(*sites)
    assert found.schema["categories"] == {"ward": ["", "north"]}
    for site in range(len(GAPS)):
        assert found.whole(site)[0].tolist() == [[0, 1], [1, 0]] * 5


def test_declared_categories_are_kept_apart_and_others_get_a_warning(tmp_path):
    rows = [f"{['AA', 'Aa', 'aa'][i % 3]},{['038', '38'][i % 2]},{i % 2}" for i in range(30)]
    a = table(tmp_path / "a.csv", "gene,code,label", rows)
    b = table(tmp_path / "b.csv", "gene,code,label", ["Aa,38.0,0"])
    found = read(*(plain(path, categorical=["gene", "code"]) for path in (a, b)))
    assert found.schema["categories"] == {"code": ["038", "38"], "gene": ["AA", "Aa", "aa"]}
    assert found.whole(0)[0][:3].tolist() == [[1, 0, 1, 0, 0], [0, 1, 0, 1, 0], [1, 0, 0, 0, 1]]
    assert found.whole(1)[0].tolist() == [[0, 1, 0, 1, 0]]
    assert notices(plain(a, categorical=["gene", "code"])) == ""
    assert "categorical=['gene']" in notices(a)
    assert "categorical=['code']" in notices(a)


def test_sites_that_each_have_one_spelling_share_a_declared_category(tmp_path):
    a = table(tmp_path / "a.csv", "ward,label", ["North,0", "South,1"])
    b = table(tmp_path / "b.csv", "ward,label", ["SOUTH,0"])
    found = read(plain(a, categorical="ward"), plain(b, categorical="ward"))
    assert found.whole(1)[0].tolist() == [[0, 1]]


@pytest.mark.parametrize("classes", [["AA", "Aa", "aa"], ["038", "38", "7"]])
def test_declared_classes_are_kept_apart_and_others_get_a_warning(tmp_path, classes):
    path = table(tmp_path / "a.csv", "x,label", [f"1,{name}" for name in classes[::-1]])
    assert read(plain(path, classes=classes)).whole()[1].tolist() == [2, 1, 0]
    assert "count as one class" in notices(path)
    assert "count as one class" not in notices(Data(path, classes=classes))


def test_a_blank_says_nothing_about_a_columns_kind(tmp_path, monkeypatch):
    monkeypatch.setattr(chunk, "CHUNK_CELLS", 48)  # 16 rows
    late = table(tmp_path / "a.csv", "ward,lab,label", [",,0"] * 40 + ["x,2,1", "y,4,0"] * 5)
    never = table(tmp_path / "b.csv", "ward,lab,label", ["NA,.,1"] * 5)
    found = read(plain(late, missing="mean"), plain(never, missing="mean"))
    assert found.schema["categories"] == {"ward": ["", "x", "y"]}
    assert found.whole(0)[0][39:42].tolist() == [[3, 1, 0, 0], [2, 0, 1, 0], [4, 0, 0, 1]]
    assert found.whole(1)[0].tolist() == [[3, 1, 0, 0]] * 5
    with pytest.raises(FedspanError, match=r"b.csv, column 'lab': every number is missing"):
        read(plain(late, missing="mean"), plain(never))


def texts(path, **options):
    return [
        cell
        for part in chunks(path, Request(path, options=options))
        for cell in part.column("text")
    ]


@pytest.mark.parametrize("odd", ['"Soon" he said', '"never closed', 'six ft 2"', 'a "b" c'])
def test_a_tsv_may_have_bare_quotation_marks(tmp_path, odd):
    written = ["one", odd, "three", 'he said "no" twice', "five"]
    assert texts(table(tmp_path / "a.tsv", "label\ttext", [f"1\t{t}" for t in written])) == written


def test_a_tsv_may_quote_its_cells_and_is_refused_where_it_could_be_either(tmp_path):
    quoted = table(tmp_path / "a.tsv", "label\ttext", ['1\t"two\nlines, ""so"""', '0\t"a\tb"'])
    assert texts(quoted) == ['two\nlines, "so"', "a\tb"]
    either = table(tmp_path / "b.tsv", "label\ttext", ["0\tz", '1\t"opens', "0\tb", '1\t6 ft 2"'])
    with pytest.raises(FedspanError, match=r"rows 3 to 5: .*quoted=False"):
        texts(either)
    assert texts(either, quoted=False) == ["z", '"opens', "b", '6 ft 2"']
    assert texts(either, quoted=True) == ["z", "opens\n0\tb\n1\t6 ft 2"]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
@pytest.mark.parametrize("name", ["a.csv", "a.data", "a.txt"])
def test_other_encodings_and_suffixes(tmp_path, name, encoding):
    path = write(tmp_path / name, "town,label\nKöln,0\nNîmes,1\n".encode(encoding))
    assert read(Data(path, encoding=encoding)).schema["categories"] == {"town": ["köln", "nîmes"]}
    with pytest.raises(FedspanError, match=r"not UTF-8 text.*encoding="):
        read(path)


def test_stray_cells_in_unnamed_columns_are_left_out_with_a_warning(tmp_path):
    rows = [f"{i},{i % 2},{'more' if i == 5 else ''}," for i in range(20)]
    path = table(tmp_path / "a.csv", "x,label,,", rows)
    assert read(plain(path)).whole()[0].flatten().tolist() == list(range(20))
    assert "stray cells" in notices(path)


def test_header_names_serve_files_with_and_without_that_header(tmp_path):
    rows = ["north,ill", "south,well"]
    paths = table(tmp_path / "a.csv", "Ward,Y", rows), table(tmp_path / "b.csv", None, rows)
    found = read(*(plain(path, header=["ward", "y"]) for path in paths))
    assert found.names(0) == found.names(1) == ["ill", "well"]


def test_decimal_applies_to_the_text_in_typed_formats(tmp_path):
    records = [{"x": "1.234,5", "label": 0}, {"x": 2.125, "label": 1}, {"x": "3.000", "label": 1}]
    path = table(tmp_path / "a.jsonl", None, map(json.dumps, records))
    assert read(plain(path, decimal=",")).whole()[0].flatten().tolist() == [1234.5, 2.125, 3000]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("a.jsonl", {"header": ["a", "b"]}, r"header=\.\.\.\) does not apply"),
        ("a.jsonl", {"quoted": False}, r"quoted=\.\.\.\) does not apply"),
        ("a.csv", {"sheet": "one"}, r"sheet=\.\.\.\) does not apply"),
        ("a.csv", {"time": "x"}, r"time=\.\.\.\) does not apply"),
        ("a.csv", {"uncertain": 1}, r"uncertain=\.\.\.\) does not apply"),
        ("a.csv", {"header": 2}, "header is a list of names"),
        ("a.csv", {"header": "x,label"}, "header is a list of names"),
        ("a.csv", {"quoted": "no"}, "quoted is True or False"),
        ("a.csv", {"encoding": "windows"}, "names a text encoding"),
        ("a.csv", {"encoding": "hex"}, "names a text encoding"),
        ("a.csv", {"prepare": "dropna"}, "prepare must be a function"),
        ("a.csv", {"label": ["x", "X"]}, "named twice"),
        ("a.csv", {"categorical": "z"}, "no column 'z'"),
    ],
)
def test_an_option_works_or_is_refused(tmp_path, name, options, message):
    table(tmp_path / "a.csv", "x,label", ["1,a", "2,b"])
    table(tmp_path / "a.jsonl", None, ['{"x": 1, "label": "a"}', '{"x": 2, "label": "b"}'])
    with pytest.raises(FedspanError, match=message):
        read(Data(tmp_path / name, **options))


def test_a_split_that_is_not_read_gets_a_warning(tmp_path):
    for name in ("train", "test"):
        table(tmp_path / f"{name}.csv", "x,label", ["1,a", "2,b"] * 3)
    write(tmp_path / "README.md", "notes")
    assert notices(tmp_path) == ""
    table(tmp_path / "val.csv", "x,label", ["1,a"])
    assert "only train.csv and test.csv are read" in notices(tmp_path)


def test_a_number_too_large_for_a_model_is_named(tmp_path):
    path = table(tmp_path / "a.csv", "flux,label", ["1e44,a", "3e44,b"] * 3)
    assert read(Data(path, holdout=0)).whole()[0].flatten().tolist() == [-1, 1] * 3
    with pytest.raises(FedspanError, match="'flux' has a number too large"):
        read(plain(path))


def test_many_very_wide_rows_are_refused_in_the_memory_of_one(tmp_path):
    path = write(
        tmp_path / "a.csv.gz", gzip.compress(b"x,y\n" + (b"1" + b"," * 2**19 + b"\n") * 12)
    )
    tracemalloc.start()
    try:
        with pytest.raises(FedspanError, match="100,000 columns"):
            read(path)
        assert tracemalloc.get_traced_memory()[1] < 12 * 8 * 2**19  # the twelve lists of cells
    finally:
        tracemalloc.stop()


def test_soft_labels_are_probabilities(tmp_path):
    one = table(tmp_path / "a.csv", "x,label", ["1,0.05", "2,0.95"])
    np.savez(tmp_path / "a.npz", x=[[1.0], [2.0]], y=[0.05, 0.95])
    for path in (one, tmp_path / "a.npz"):
        found = read(plain(path, soft=True))
        assert found.schema["classes"] == ["0", "1"]
        torch.testing.assert_close(found.whole()[1], torch.tensor([[0.95, 0.05], [0.05, 0.95]]))
    assert "soft=True" in notices(one)
    with pytest.raises(FedspanError, match="soft=True"):
        read(tmp_path / "a.npz")
    many = table(tmp_path / "b.csv", "x,dog,cat", ["1,0.75,0.25", "2,0.5,0.5"])
    found = read(plain(many, label=["cat", "dog"], soft=True))
    assert found.whole()[1].tolist() == [[0.25, 0.75], [0.5, 0.5]]
    with pytest.raises(FedspanError, match=r"row 2.* add up to 1"):
        read(plain(many, label=["cat", "x"], soft=True))


def test_a_binary_loss_gets_one_column_of_soft_labels(tmp_path):
    path = table(tmp_path / "a.csv", "x,label", ["1,0.25", "2,0.875"])
    found = read(plain(path, soft=True), objective=torch.nn.BCEWithLogitsLoss())
    assert found.whole()[1].tolist() == [[0.25], [0.875]]


def survival(path, **options):
    request = Request(str(path), target="survival", options={"time": "days", "event": "died"})
    request.options |= options
    return readers.read(request)[0]


def test_survival_targets_are_time_and_event_and_never_inputs(tmp_path):
    raw = survival(table(tmp_path / "a.csv", "died;age;Days", ["yes;50;10,5", "0,0;60;400"]))
    encoder = raw.targets.encoder_type()
    targets = raw.targets.batch(np.arange(2), encoder)
    assert (targets.dtype, targets.tolist()) == (torch.float32, [[10.5, 1], [400, 0]])
    assert encoder.to_schema() == {"target": "survival", "outputs": 1}
    assert raw.inputs.read(np.arange(2)).columns == ["age"]


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ("2,50,3", {}, "row 3, column 'died': an event is 1"),
        ("NA,50,3", {}, "row 3, column 'died': an event is 1"),
        ("1,50,-3", {}, "row 3, column 'days': a time must be"),
        ("1,50,", {}, "row 3, column 'days': the label is missing"),
        ("1,50,3", {"event": []}, "survival needs two columns"),
        ("1,50,3", {"event": "days"}, "named twice"),
    ],
)
def test_bad_survival_data_is_refused(tmp_path, row, options, message):
    with pytest.raises(FedspanError, match=message):
        survival(table(tmp_path / "a.csv", "died,age,days", ["0,40,9", row]), **options)


def test_a_rows_key_depends_on_its_cells_alone(tmp_path):
    def keys(name, header, rows, wanted=True):
        path = table(tmp_path / name, header, rows)
        request = Request(str(path), options={"missing": "mean"}, wants_row_keys=wanted)
        return readers.read(request)[0].row_keys

    first = keys("a.csv", "x,w,label", ["1,7,a", "2,,b", "7,1,a"]).tolist()
    others = ["a,high,0", "a,low,0", "a,mid,0", "b,NA,2.0", "a,7,1"]
    assert keys("b.csv", "Label,W,X", others).tolist()[-2:] == [first[1], first[0]]
    assert len(set(first)) == 3
    assert keys("a.csv", "x,label", ["1,a"], wanted=False) is None
