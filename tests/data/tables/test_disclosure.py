"""What leaves a site, and what stays."""

import json

import numpy as np
import pytest

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data import Data, load, what_leaves
from endpoint_functions.objectives import as_objective
from tests.data.opening import CPU, everything, read
from tests.data.tables.surveys import notices, plain, report, table


def leaks(sent):
    return "secret" in json.dumps(sent).lower()


@pytest.mark.parametrize("visits", [1, 2, 3, 10])
@pytest.mark.parametrize("people", [12, 60, 300])
def test_names_stay_however_many_visits_a_person_has(tmp_path, people, visits):
    rows = [f"Secret {i % people},{i % 7},{i % 2}" for i in range(people * visits)]
    path = table(tmp_path / "a.csv", "name,x,label", rows)
    assert not leaks(report(path))
    assert "'name' stays" in notices(path)
    assert "categorical=" in notices(path)
    assert read(plain(path)).whole()[0].tolist() == [[i % 7] for i in range(len(rows))]


@pytest.mark.parametrize(
    "cell",
    [
        lambda i: f"secret {i} rang" if i % 3 == 0 else "",
        lambda i: "secret rang" if i == 7 else "",
        lambda i: f"secret {i} rang" if i % 20 == 0 else "no remark",
        lambda i: "secret regular" if i < 30 else f"secret {i // 8}",
    ],
)
def test_notes_and_frequent_visitors_stay(tmp_path, cell):
    rows = [f"{cell(i)},{i % 7},{i % 2}" for i in range(600)]
    assert not leaks(report(table(tmp_path / "a.csv", "note,x,label", rows)))


def test_a_small_test_split_names_nobody(tmp_path):
    table(tmp_path / "train.csv", "who,x,label", [f"secret{i},{i},{i % 2}" for i in range(40)])
    table(tmp_path / "test.csv", "who,x,label", ["secret a,1,0", "secret b,2,1"])
    assert not leaks(report(tmp_path))


def test_common_countries_leave_and_rare_ones_count_where_another_site_names_them(tmp_path):
    sizes = [300, 60, 25, *[3] * 38]
    rows = [f"c{n},{i % 2}" for n, size in enumerate(sizes) for i in range(size)]
    a = table(tmp_path / "a.csv", "country,label", rows)
    b = table(tmp_path / "b.csv", "country,label", ["c40,0", "c40,1"] * 10)
    found = read(plain(a), plain(b))
    assert found.schema["categories"] == {"country": ["c0", "c1", "c2", "c40"]}
    assert found.whole()[0].sum(0).tolist() == [300, 60, 25, 3]
    assert "rare values of 'country'" in notices(a)
    assert read(plain(a, categorical="country")).schema["shape"] == [41]


def test_a_table_of_names_alone_is_refused_with_the_option(tmp_path):
    path = table(tmp_path / "a.csv", "who,label", [f"secret{i},{i % 2}" for i in range(8)])
    with pytest.raises(FedspanError, match=r"no column is left .* 'who' .*categorical=") as caught:
        read(path)
    assert not leaks(str(caught.value))


@pytest.mark.parametrize("objective", ["classification", "multilabel"])
@pytest.mark.parametrize("visits", [1, 2, 10])
def test_names_as_labels_stay_until_they_are_declared(tmp_path, visits, objective):
    rows = [f"{i % 7},secret{i // visits}" for i in range(30 * visits)]
    path = table(tmp_path / "a.csv", "x,patient", rows)
    assert not leaks(report(*Data(path).split(2), objective=objective))
    with pytest.raises(FedspanError, match="classes=True"):
        read(path, objective=objective)
    assert read(Data(path, classes=True), objective=objective).schema["outputs"] == 30


def test_a_chosen_label_leaves_unless_most_samples_have_their_own(tmp_path):
    rows = [f"{i},kind{i // 4},secret{i}" for i in range(120)]
    path = table(tmp_path / "a.csv", "x,species,patient", rows)
    assert read(Data(path, label="species", ignore="patient")).schema["outputs"] == 30
    assert not leaks(report(Data(path, label="patient")))


def test_a_site_with_few_samples_of_each_class_uses_the_names_of_a_larger_one(tmp_path):
    large = table(tmp_path / "a.csv", "x,label", [f"1,k{i % 12}" for i in range(240)])
    small = table(tmp_path / "b.csv", "x,label", [f"1,k{i}" for i in range(12)])
    assert report(small)["labels"] == []
    assert read(plain(large), plain(small)).names(1) == [f"k{i}" for i in range(12)]


@pytest.mark.parametrize(("patients", "sent"), [(1, [0, 0, 0]), (4, [0, 0, 0]), (5, [5, 702, 2])])
def test_no_mean_of_fewer_than_five_values_leaves(tmp_path, patients, sent):
    rows = [f"{700 + i if i < patients else ''},{i},{i % 2}" for i in range(40)]
    data = Data(table(tmp_path / "a.csv", "lab,x,label", rows), holdout=0, missing="mean")
    assert report(data)["summary"]["inputs"]["moments"]["lab"] == sent
    assert ("fewer than 5" in notices(data)) == (patients < 5)


def test_nor_that_of_a_few_targets_or_array_rows(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.full((4, 2), 777.0), y=np.full(4, 777.5))
    assert "777" not in json.dumps(report(tmp_path / "a.npz", objective="regression")["summary"])


@pytest.mark.parametrize(
    "line",
    [
        "{i},secret {two},secret town,{two}x",
        "secret{i},secret town {i},{i},{two}x",
        "{two}x,secret message {i}",
        "?,secret {two},secret town,{two}x",
    ],
)
def test_a_first_row_of_data_is_refused_as_a_header_and_not_quoted(tmp_path, line):
    path = table(tmp_path / "a.csv", None, [line.format(i=i + 20, two=i % 2) for i in range(40)])
    with pytest.raises(FedspanError, match="header=") as caught:
        read(Data(path, label="outcome"))
    assert not leaks(str(caught.value).replace(str(tmp_path), ""))


def test_a_header_that_looks_like_data_can_be_confirmed(tmp_path):
    path = table(tmp_path / "a.csv", "smoker,outcome", ["smoker,ill", "never,well"] * 5)
    with pytest.raises(FedspanError, match="header=True"):
        read(path)
    for options in ({"header": True}, {"label": "outcome"}):
        assert len(read(plain(path, **options)).train[0]) == 10


def test_what_leaves_says_what_the_summary_holds(tmp_path):
    rows = [f"secret{i},{'NS'[i % 2]},{i},{['ill', 'well'][i % 2]}" for i in range(40)]
    summary = report(table(tmp_path / "a.csv", "who,ward,age,label", rows))["summary"]
    *leaving, staying = what_leaves(summary)
    assert leaving == [
        "The names of the input columns leave: 'age', 'who', 'ward'.",
        "The categories of 'ward' leave: 'n', 's'.",
        "A count, a mean and a variance leave for each of 'age'.",
        "The names of the classes leave, with each client's counts: 'ill', 'well'.",
    ]
    assert staying.startswith("The text of 'who' stays at the site")


def test_what_leaves_shows_the_words_of_a_vocabulary(tmp_path):
    path = table(tmp_path / "a.csv", "text,label", [f"fever secret{i},{i % 2}" for i in range(90)])
    summary = report(Data(path, text="text", tokenizer="words"))["summary"]
    assert "These words leave, with how many texts have each: 'fever'." in what_leaves(summary)


def test_a_schema_from_before_these_rules_still_encodes_its_data(tmp_path):
    rows = [f"P{i // 2},{['NA', '', 'North'][i % 3]},{['NA', 'ill'][i % 2]}" for i in range(24)]
    data = plain(table(tmp_path / "a.csv", "who,ward,label", rows))
    people = sorted(f"p{i}" for i in range(12))
    schema = {"shape": [15], "columns": [], "mean": [], "std": [], "fill": [], "outputs": 2}
    schema |= {"categories": {"ward": ["", "na", "north"], "who": people}}
    schema |= {"target": "classes", "classes": ["ill", "NA"]}
    assert report(data)["train"] == [24]
    inputs, targets = everything(load(data, schema, as_objective("classification"), CPU)[0])
    marked = [[[1, 0, 2][i % 3], 3 + people.index(f"p{i // 2}")] for i in range(24)]
    assert inputs.nonzero()[:, 1].view(-1, 2).tolist() == marked
    assert targets.tolist() == [1, 0] * 12
