"""One way from a cell to a value: seeded tables in every format, against pandas and `csv`."""

import csv
import io
import json
import random
import tracemalloc

import h5py
import numpy as np
import openpyxl
import pandas as pd
import pytest

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data import Data, Preprocessor
from endpoint_functions.data.description import with_rules
from endpoint_functions.data.sources.request import Request
from endpoint_functions.data.tables import chunk
from endpoint_functions.data.tables.arrow import cells_of
from endpoint_functions.data.tables.cells import Cells, number
from endpoint_functions.data.tables.chunks import chunks
from endpoint_functions.data.tables.reader import _TEXT_KEYS, _text_key
from endpoint_functions.data.unlabelled.openers import open_unlabelled
from tests.data.opening import picture, read, write
from tests.data.tables.surveys import notices, plain, table


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunk, "CHUNK_CELLS", 1)  # 16 rows


def cohort(seed, rows=90):
    draw = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": draw.integers(18, 99, rows),
            "cost": draw.normal(0, 5000, rows).round(2),
            "dose": draw.lognormal(-9, 3, rows),
            "smoker": draw.random(rows) < 0.4,
            "ward": draw.choice(["day, care", 'the "new" one', "süd"], rows),
        }
    )
    for name in ("cost", "ward"):
        frame[name] = frame[name].mask(draw.random(rows) < 0.15)
    return frame.assign(label=draw.random(rows) < 0.5)


def sources(frame, folder):
    frame.to_csv(folder / "a.csv", index=False, na_rep="NA")
    frame.to_csv(folder / "b.csv", sep=";", decimal=",", quoting=csv.QUOTE_ALL)
    frame.iloc[:, ::-1].to_csv(folder / "a.tsv", index=False, sep="\t", lineterminator="\r\n")
    grouped = frame.cost.map(lambda cost: f"{cost:,.2f}".replace("nan", "?"))
    frame.assign(cost=grouped, smoker=frame.smoker.astype(int)).to_csv(folder / "c.csv")
    frame.to_parquet(folder / "a.parquet")
    frame.to_excel(folder / "a.xlsx", index=False)
    records = frame.astype(object).where(frame.notna(), None).to_dict("records")
    write(folder / "a.json", json.dumps(records))
    write(folder / "a.jsonl", "\n".join(map(json.dumps, records)))
    typed = [frame, frame.convert_dtypes(), frame.astype(object), frame.astype(str)]
    return [*sorted(folder.iterdir()), *(lambda one=one: one for one in typed)]


@pytest.mark.parametrize("seed", range(3))
def test_every_format_gives_what_pandas_gives(seed, tmp_path, small_chunks):
    frame = cohort(seed)
    numbers = frame[["age", "cost", "dose", "smoker"]].astype(float)
    wards = pd.get_dummies(frame.ward.fillna(""))
    expected = np.c_[numbers.fillna(numbers.mean()), wards]
    every = sources(frame, tmp_path)
    found = read(*(plain(source, missing="mean") for source in every))
    assert len(found.schema["classes"]) == 2
    for client in range(len(every)):
        inputs, labels = found.whole(client)
        np.testing.assert_allclose(inputs, expected, rtol=1e-5)
        assert labels.tolist() == frame.label.tolist()
    for source in [*every, frame, frame.to_dict("records")]:
        unlabelled = open_unlabelled(source, Preprocessor(found.schema))
        np.testing.assert_allclose(unlabelled.batch(np.arange(len(frame))), expected, rtol=1e-5)
    held = read(*(Data(source, missing="mean", holdout=0.3) for source in every))
    for client in range(1, len(every)):
        np.testing.assert_allclose(held.whole(client, "test")[0], held.whole(0, "test")[0], 1e-5)


@pytest.mark.parametrize("seed", range(40))
def test_cells_and_their_lines_are_those_that_were_written(seed, tmp_path, small_chunks):
    draw = random.Random(seed)
    mark, end = draw.choice(",;|\t"), draw.choice(["\n", "\r\n", "\r"])
    quoting = draw.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    pieces = ["a", "é", "1", '"', '""', mark, "b c", "\n", "\r\n", "\r"][: draw.choice([3, 7, 10])]
    content, rows, lines = f"x{mark}y{mark}label{end}", [], []
    for _ in range(draw.choice([40, 300])):
        if draw.random() < 0.1:
            content += draw.choice(["", mark * 2, "  ", mark * 5]) + end
        rows.append(["r", *("".join(draw.choices(pieces, k=draw.randrange(5))) for _ in "yl")])
        lines.append(len(content.splitlines()) + 1)
        line = io.StringIO()
        csv.writer(line, delimiter=mark, quoting=quoting).writerow(rows[-1])
        content += line.getvalue()[:-2] + mark * (draw.random() < 0.05) + end
    path = write(tmp_path / "a.csv", content.removesuffix(end * (seed % 2)))
    found = list(chunks(path, Request(path, options={"quoted": True})))
    assert [list(row) for part in found for row in zip(*part.columns.values(), strict=True)] == rows
    assert [line for part in found for line in part.rows] == lines


def test_spaces_before_a_quoted_cell_and_bare_marks_in_any_block(tmp_path, small_chunks):
    path = table(tmp_path / "a.csv", "x, text", [f'{n},  "a, {n}"' for n in range(300)])
    assert [c for part in chunks(path) for c in part.column("text")] == [
        f"a, {n}" for n in range(300)
    ]
    texts = [['"opens', "plain", '"a" b'][n % 3] for n in range(900)]
    path = table(tmp_path / "a.tsv", "x\ttext", [f"1\t{text}" for text in texts])
    assert [cell for part in chunks(path) for cell in part.column("text")] == texts


def test_a_tsv_row_may_have_two_long_cells_but_not_a_bare_mark_beside_one(tmp_path):
    [part] = chunks(table(tmp_path / "a.tsv", "x\ty\tz", ['1\t"a\nb"\t"c\nd"']))
    assert [cells[0] for cells in part.columns.values()] == ["1", "a\nb", "c\nd"]
    with pytest.raises(FedspanError, match="row 3: a quoted cell is not closed"):
        list(chunks(table(tmp_path / "a.tsv", "x\ty\tz", ['1\t"a\nb"\t"c" d'])))


@pytest.mark.parametrize("mark", ".,")
@pytest.mark.parametrize("seed", range(5))
def test_the_parser_takes_no_number_that_the_rule_reads_otherwise(seed, mark):
    import pyarrow

    draw = random.Random(seed)
    pieces = [*"0011299..,,-+e '_x", "999", "inf", "nan", "NA", "e400", "²", "\0"]
    written = ["".join(draw.choices(pieces, k=draw.randrange(5))) for _ in range(1500)]
    expected = [number(cell, mark) for cell in written]
    np.testing.assert_array_equal(Cells(written).numbers(mark), expected)
    array = pyarrow.array(written)
    np.testing.assert_array_equal(cells_of(array).numbers(mark), expected)
    alone = [cells_of(array[row : row + 1]).numbers(mark)[0] for row in range(500)]
    np.testing.assert_array_equal(alone, expected[:500])


@pytest.mark.parametrize("seed", range(5))
def test_the_shortcuts_for_identifiers_and_times_give_what_the_rules_give(seed):
    import pyarrow

    draw = random.Random(seed)
    pieces = [*"019aeE-/_ .:\né", "2024-01-02", "12345", "Jan", "10:30", "NA", "true", "T"]
    written = [None, *("".join(draw.choices(pieces, k=draw.randrange(6))) for _ in range(3000))]
    cells = cells_of(pyarrow.array(written))
    assert cells.apply(_text_key, np.uint64, _TEXT_KEYS).tolist() == list(map(_text_key, written))
    np.testing.assert_array_equal(cells.numbers("."), [number(cell, ".") for cell in written])


def test_prepare_gets_a_column_as_written_though_its_first_word_comes_late(tmp_path, small_chunks):
    rows = [f"{'<0.1' if n == 70 else f'0.{n}0'},{n},{n % 2}" for n in range(90)]
    path, seen = table(tmp_path / "a.csv", "crp,age,label", rows), []
    read(plain(path, ignore="crp", prepare=lambda frame: seen.append(frame) or frame))
    pd.testing.assert_frame_equal(seen[0], pd.read_csv(path))


@pytest.mark.parametrize("rows", [7, 700])
def test_a_wide_tables_moments_are_those_of_each_column(rows, tmp_path):
    draw = np.random.default_rng(rows)
    values = draw.normal(draw.normal(0, 1e4, 800), 3, (rows, 800)).round(2)
    frame = pd.DataFrame(values).add_prefix("x")
    frame = frame.mask(draw.random(frame.shape) < (rows > 7) / 5)
    frame.assign(label=np.arange(rows) % 2).to_csv(tmp_path / "a.csv", index=False)
    schema = read(Data(tmp_path / "a.csv", holdout=0, missing="mean")).schema
    np.testing.assert_allclose(schema["mean"], frame.mean(), atol=1e-5)
    np.testing.assert_allclose(schema["std"], frame.std(ddof=0), atol=1e-5)


def test_dates_with_dots_are_text_and_leave_the_decimal_mark_alone(tmp_path):
    rows = ["31.01.2024;1.234.567;1,5;a", "1. 2. 2024;2.000;2,5;b"] * 5
    found = read(plain(table(tmp_path / "a.csv", "day;cost;dose;label", rows)))
    assert found.whole()[0][:2].tolist() == [[1234567, 1.5, 0, 1], [2000, 2.5, 1, 0]]


def test_a_last_row_of_totals_is_no_sample(tmp_path, small_chunks):
    rows = [f"P{n};north;{n},5;{n % 7}" for n in range(300)]
    path = table(tmp_path / "a.csv", "id;ward;cost;label", [*rows, "Total;;45.000,0;897"])
    with pytest.raises(FedspanError, match=r"row 302, column 'id': .* row of totals"):
        read(plain(path, ignore="id"), objective="regression")
    mended = plain(path, ignore="id", prepare=lambda frame: frame[:-1])
    assert len(read(mended, objective="regression").train[0]) == 300
    for last in (["total,70,1", "total,200,0"], ["total,90,1"]):  # a kind of knee replacement
        path = table(tmp_path / "b.csv", "kind,age,label", ["partial,60,0", "none,50,1", *last])
        assert len(read(plain(path, categorical="kind")).train[0]) == 2 + len(last)


def test_a_last_row_of_means_is_no_sample(tmp_path):
    rows = [f"P{n};{n},5;{n % 7}" for n in range(300)]
    path = table(tmp_path / "a.csv", "name;cost;label", [*rows, "Mean;150,0;2,99"])
    with pytest.raises(FedspanError, match=r"row 302, column 'name': .* or means"):
        read(plain(path, ignore="name"), objective="regression")
    path = table(tmp_path / "b.csv", "name;cost;label", [*rows, "Mean;20,5;6"])  # a surname
    assert len(read(plain(path, ignore="name"), objective="regression").train[0]) == 301


@pytest.mark.parametrize("title", ["", "All patients"])
@pytest.mark.parametrize("count", [12, 200, 1000])
def test_totals_are_known_by_their_sums(tmp_path, title, count):
    ages, costs = [20 + n % 60 for n in range(count)], [n % 9 + 1 for n in range(count)]
    rows = [f"P{n},{age},{cost}" for n, (age, cost) in enumerate(zip(ages, costs, strict=True))]

    def ending(last):
        path = table(tmp_path / f"{last}.csv", "name,age,label", [*rows, last])
        return read(plain(path, ignore="name"), objective="regression")

    with pytest.raises(FedspanError, match=f"row {count + 2}, column 'age': .* row of totals"):
        ending(f"{title},{sum(ages)},{sum(costs)}")
    assert len(ending(f"{title},70,{sum(costs)}").train[0]) == count + 1  # one costly patient


def test_a_missing_file_is_named_in_each_place_that_was_tried(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FEDSPAN_DATA", "/cache")
    for options, objective in (({}, "classification"), ({"messages": "chat"}, "causal_lm")):
        with pytest.raises(FedspanError, match=f"at {tmp_path}/absent.csv or /cache/absent.csv"):
            read(Data("absent.csv", **options), objective=objective)


def test_each_column_has_the_decimal_mark_that_it_shows(tmp_path, small_chunks):
    rows = [f'"1,{60 + n}",22.{n % 9 + 1},{n % 2}' for n in range(30)] + ['"1,755",22.125,0']
    path = table(tmp_path / "a.csv", "height,bmi,label", rows)
    np.testing.assert_allclose(read(plain(path)).whole()[0][-2:], [[22.3, 1.89], [22.125, 1.755]])
    with pytest.raises(FedspanError, match=r"row 2, column 'cost': the mark .*decimal="):
        read(table(tmp_path / "b.csv", "a;b;cost;label", ["1,5;2.5;1.250;0"]))
    late = table(tmp_path / "c.csv", "a;cost;label", ["1,5;1.250;0"] * 40 + ["1,5;2.5;1"])
    with pytest.raises(FedspanError, match=r"row 42, column 'cost': .* decimal mark ','"):
        read(late)
    tabs = table(tmp_path / "d.tsv", "cost\tlabel", ["12.400\t0", "980\t1"])
    with pytest.raises(FedspanError, match="decimal="):
        read(tabs)
    assert read(*with_rules([plain(tabs)], 1)).whole()[0][0].item() == pytest.approx(12.4)


@pytest.mark.parametrize("cell", ["10³", "10⁻²", "10₂", "1½", "①"])
def test_raised_digits_and_fractions_are_not_read_as_plain_digits(cell, tmp_path):
    with pytest.raises(FedspanError, match="row 4, column 'x': this is not a plain"):
        read(table(tmp_path / "a.csv", "x,label", ["1,a", "2,b", f"{cell},a"]))


def test_a_model_with_true_and_false_as_categories_takes_them_from_a_dataframe(tmp_path):
    path = table(tmp_path / "a.csv", "smoker,label", ["TRUE,a", "False,b"] * 5)
    schema = read(*with_rules([plain(path)], 1)).schema
    assert schema["categories"] == {"smoker": ["false", "true"]}
    for source in (pd.DataFrame({"smoker": [True, False]}), [{"smoker": True}, {"smoker": 0}]):
        inputs = open_unlabelled(source, Preprocessor(schema)).batch(np.arange(2))
        assert inputs.tolist() == [[0, 1], [1, 0]]
    mixed = (plain(each, categorical="smoker") for each in (path, lambda: pd.read_csv(path)))
    assert read(*mixed).schema["categories"] == {"smoker": ["0", "1"]}


def test_the_columns_of_partitioned_parquet_are_those_that_pandas_reads(tmp_path):
    frame = pd.DataFrame({"year": [2023, 2024] * 20, "ward": ["a=b/c"] * 20 + ["day"] * 20})
    frame.assign(age=range(40), sick=[0, 1, 1, 1] * 10).to_parquet(
        tmp_path, partition_cols=["year", "ward"]
    )
    expected = pd.read_parquet(tmp_path)
    inputs, labels = read(plain(tmp_path)).whole()
    numbers = expected[["age", "year"]].astype(int)
    assert inputs.tolist() == np.c_[numbers, pd.get_dummies(expected.ward.astype(str))].tolist()
    assert labels.tolist() == expected.sick.tolist()


def peak_of(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_memory_follows_a_small_file(tmp_path):
    records = [{"x": n, "label": n % 2} for n in range(40)]
    book = openpyxl.Workbook()
    for row in [("x", "label"), *(record.values() for record in records)]:
        book.active.append(list(row))
    book.active["XFD3"], book.active["A9000"], book.active["B9000"] = "note", 40, "#DIV/0!"
    book.save(tmp_path / "a.xlsx")
    for path in (write(tmp_path / "a.json", json.dumps(records)), tmp_path / "a.xlsx"):
        assert peak_of(lambda path=path: list(chunks(path))) < 2**24
    with pytest.raises(FedspanError, match=r"row 9000, column 'label': the label is missing"):
        read(tmp_path / "a.xlsx")


def test_the_limit_on_columns_counts_the_keys_of_all_records(tmp_path):
    records = ({f"k{row}_{n}": 1 for n in range(101)} for row in range(1000))
    with pytest.raises(FedspanError, match="100,000 columns"):
        next(chunks(write(tmp_path / "a.jsonl", "\n".join(map(json.dumps, records)))))


def test_a_chunk_is_no_larger_in_a_longer_file(tmp_path):
    def largest(rows):
        path = write(tmp_path / "a.csv", "x,text\n" + '1,"a\nb"\n' * rows)
        return max(len(part.rows) for part in chunks(path))

    assert largest(400_000) == largest(100_000) < 100_000


def test_a_table_among_images_names_them_without_their_suffix(tmp_path):
    for n in range(30):
        picture(tmp_path / f"images/{n + 1}.png", 8 * n)
    rows = [f"{1 + n % 2},L{n // 2},{30 - n},{'ab'[n % 2]}" for n in range(30)]
    table(tmp_path / "metadata.csv", "visit,lesion,image,dx", rows)
    for data in (plain(tmp_path, label="dx"), plain(tmp_path / "metadata.csv", images="images")):
        pixels = read(data).whole()[0].flatten(1).mean(1) * 255
        assert pixels.round().tolist() == [8 * (29 - n) for n in range(30)]
    table(tmp_path / "metadata.csv", "age,dx", ["70,a", "80,b"])
    assert "Data(images=...)" in notices(plain(tmp_path, label="dx"))


@pytest.mark.parametrize("objective", ["classification", "detection"])
@pytest.mark.parametrize("layout", ["{}/train", "train/{}"])
def test_a_yolo_folder_is_named_with_a_cure(objective, layout, tmp_path):
    picture(tmp_path / layout.format("images") / "a.png")
    write(tmp_path / layout.format("labels") / "a.txt", "0 0.5 0.5 0.2 0.2\n")
    with pytest.raises(FedspanError, match=r"YOLO's layout.*COCO"):
        read(tmp_path, objective=objective)


def test_arrays_of_times_and_events_are_named_like_columns(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for split in ("train", "test"):
            file.update(
                {f"{split}/x": np.eye(3), f"{split}/t": [5.5, 2, 9], f"{split}/e": [1, 0, 1]}
            )
    with pytest.raises(FedspanError, match=r'Data\(time="t", event="e"\)'):
        read(tmp_path / "a.h5", objective="survival")
    found = read(plain(tmp_path / "a.h5", time="t", event="e"), objective="survival")
    assert found.whole(0, "test")[1].tolist() == [[5.5, 1], [2, 0], [9, 1]]
