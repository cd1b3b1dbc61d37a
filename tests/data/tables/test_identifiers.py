"""A patient's several rows need `group`, and a column that merely repeats does not."""

import numpy as np
import pandas as pd
import pytest

from orchestrator import Data, FedspanError
from tests.data.opening import read
from tests.describe.tables import describe
from tests.helpers import site
from tests.workloads import samples

ROWS = np.arange(120)
VISITS = [f"secret{row // 3}" for row in ROWS]


def saved(name, cells, path="a.csv"):
    frame = pd.DataFrame({name: cells, "age": np.arange(len(cells)) / 2})
    frame.assign(ill=frame.index % 2).to_csv(path, index=False)
    return path


@pytest.mark.parametrize("ignored", [False, True])
@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("Patient ID", VISITS),
        ("patient", [f"Secret {letter}" for letter in "abcdef" * 20]),
        ("subject_id", ROWS // 2),
        ("MRN", [*ROWS[1:], 7]),
        ("USUBJID", VISITS),
        ("id", ROWS // 4),
        ("subject", VISITS),
    ],
)
def test_a_repeated_identifier_is_refused_until_it_is_the_group(name, cells, ignored):
    path, options = saved(name, cells), {"ignore": name} if ignored else {}
    for ask in (read, lambda data: describe([site("a", data)])):
        with pytest.raises(FedspanError, match=r"same identifier.*Data\(group=") as raised:
            ask(Data(path, **options))
        assert "secret" not in str(raised.value).lower()
    assert read(Data(path, group=name)).schema["columns"] == ["age"]


@pytest.mark.parametrize(
    ("name", "cells", "options"),
    [
        ("patient_id", ROWS, {"ignore": "patient_id"}),
        ("patient_id", [f"p{row}" if row % 9 else ["", "NA"][row % 2] for row in ROWS], {}),
        ("ward_code", VISITS, {}),
        ("hospital_id", ROWS // 4, {}),
        ("patient_age", ROWS // 4, {}),
        ("patient", ROWS % 2, {}),
        ("patient", ["in", "out", "day"] * 40, {}),
        ("id", ROWS % 6, {}),
        ("subject", [f"Re: part {row // 3}" for row in ROWS], {}),
        ("pid", ROWS // 4, {"categorical": "PID"}),
        ("subject", ROWS // 10, {"label": "subject"}),
    ],
)
def test_an_ordinary_table_is_read(name, cells, options):
    found = read(Data(saved(name, cells), holdout=0, **options))
    assert len(found.train[0]) == len(ROWS)


@pytest.mark.parametrize(
    ("name", "cells", "options", "refused"),
    [
        ("id", ROWS, {}, True),
        ("Patient No.", ROWS + 5000, {}, True),
        ("SEQN", ROWS + 93703, {}, True),
        ("id", ROWS, {"ignore": "id"}, False),
        ("id", ROWS, {"group": "id"}, False),
        ("patient", ROWS % 2, {}, False),
        ("patient_age", ROWS, {}, False),
    ],
)
def test_an_identifier_is_not_learned_from(name, cells, options, refused):
    data = Data(saved(name, cells), holdout=0, **options)
    if refused:
        with pytest.raises(FedspanError, match=r"looks like an identifier.*ignore="):
            read(data)
    else:
        assert len(read(data).train[0]) == len(ROWS)


def test_a_group_must_hold_whole_patients():
    columns = {"patient": VISITS, "visit": ROWS // 2, "clinic": ROWS // 12, "ill": ROWS % 2}
    pd.DataFrame(columns).to_csv("a.csv", index=False)
    for ask in (read, lambda data: describe([site("a", data)])):
        with pytest.raises(FedspanError, match=r"several groups.*group='patient'"):
            ask(Data("a.csv", group="visit", ignore="patient"))
    assert read(Data("a.csv", group="clinic", ignore="patient")).schema["columns"] == ["visit"]


def test_a_patient_may_return_in_another_file_and_each_file_may_number_its_rows(tmp_path):
    for name in ("id", "patient"):
        (tmp_path / name).mkdir()
        for month in (1, 2):
            saved(name, ROWS, tmp_path / name / f"{month}.csv")
    assert len(read(Data(tmp_path / "id", holdout=0, ignore="id")).train[0]) == 2 * len(ROWS)
    with pytest.raises(FedspanError, match="'patient' has the same identifier"):
        read(Data(tmp_path / "patient"))


def test_tables_of_images_and_of_texts_are_held_to_it():
    with pytest.raises(FedspanError, match="'patient' has the same identifier"):
        read(Data(samples.findings("scans", 30)), objective="multilabel")
    pd.DataFrame({"patient": VISITS, "note": "a cough", "label": ROWS % 2}).to_csv("notes.csv")
    with pytest.raises(FedspanError, match="'patient' has the same identifier"):
        read(Data("notes.csv", text="note"))


def test_an_identifier_in_the_last_column_does_not_pass_for_the_label():
    pd.DataFrame({"age": ROWS, "ill": ROWS % 2, "Patient ID": VISITS}).to_csv("a.csv", index=False)
    with pytest.raises(FedspanError, match="same identifier"):
        read(Data("a.csv", ignore="Patient ID"))
    with pytest.raises(FedspanError, match="same identifier"):
        describe([site("a", "a.csv")])
