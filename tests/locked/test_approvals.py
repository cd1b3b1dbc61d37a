"""An approval covers the data as it was shown, and the budget is the site's."""

import json
import re
import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pandas as pd
import pytest

from endpoint_functions.locked import anchor, approvals, proof
from endpoint_functions.privacy.ledger import charges_in, spent
from endpoint_functions.study import terms
from orchestrator import Data, Federation, FedspanError, Privacy, Training
from orchestrator.endpoints import locked_folder, locked_sites
from orchestrator.endpoints.registration import lock_account
from tests.cli.commands import write
from tests.helpers import site
from tests.locked.clinics import agree_on, fedspan, write_experiment, write_patients
from tests.locked.test_limits import add_rows
from tests.locked.test_runs import locked_run
from tests.storage.releases import copy_of

PRIVATE = 'model = "logistic"\nprivacy = { epsilon = 3 }'


def private_run(epsilon=3, **options):
    options = {"rounds": 1, "evaluate_every": None, "training": Training(steps=2)} | options
    return locked_run(privacy=Privacy(epsilon), **options)


def approval_at(clinic):
    return approvals.all_approvals(clinic.folder)[-1]


def epsilons(folder, ledger="patients"):
    return {row["account"]: row["epsilon"] for row in spent(folder / f"ledgers/{ledger}.jsonl")}


def words(text):
    return " ".join(text.split())


def test_the_prompt_is_short_and_begins_with_every_text_that_may_leave(clinic):
    fedspan("study", "write", write_experiment([clinic], PRIVATE))
    lines = clinic.approve().splitlines()
    assert len(lines) <= 50
    data = words("\n".join(lines[: lines.index("The protection")]))
    for text in ("'age'", "'chol'", "'pain'", "'none'", "'other'", "'typical'", "'0'", "'1'"):
        assert text in data


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text + "61,413,none,1\n",
        lambda text: text.replace("\n", ",0\n").replace("disease,0", "disease,hiv"),
        lambda text: text + "61,413,none,1,Jane Secret\n",
    ],
)
def test_changed_data_is_refused_until_the_operator_has_seen_it(clinic, change):
    code, before = agree_on([clinic]), clinic.data.read_text()
    write(clinic.data, change(before))
    with Federation.from_study("heart.study") as federation:
        for ask in (federation.describe, lambda: federation.train("logistic", rounds=1)):
            with pytest.raises(FedspanError, match="data has changed since it approved"):
                ask()
    write(clinic.data, before + "61,413,none,1\n")
    fedspan("study", "approve", code, "--endpoint", "north", "--yes", "--without-privacy")
    assert locked_run(rounds=1).history


def test_the_profile_stays_until_enough_patients_have_changed(clinic):
    agree_on([clinic])
    first = approval_at(clinic).profile
    for admitted in (1, 18):
        add_rows(clinic, *(f"{30 + n},{100 + admitted},none,1" for n in range(admitted)))
        assert "so the figures above stay" in words(clinic.approve())
        assert approval_at(clinic).profile == first
    add_rows(clinic, "61,413,none,1")
    clinic.approve()
    assert approval_at(clinic).profile != first


def test_a_text_that_was_not_shown_is_not_encoded(clinic):
    header, *rows = clinic.data.read_text().splitlines()
    named = [f"{row},surname{number}" for number, row in enumerate(rows)]
    write(clinic.data, "\n".join([f"{header},surname", *named]))
    guesses = [f"{row},surname{number % 4}" for number, row in enumerate(rows)]
    own = Data(write("own.csv", "\n".join([f"{header},surname", *guesses])), label="disease")
    agree_on([clinic])
    (locked,) = Federation.from_study("heart.study").sites
    with Federation([locked, site("own", own, training={"lr": 1e-30})]) as federation:
        one, two = (federation.train("logistic", rounds=rounds) for rounds in (1, 2))
    moved = (two.model[-1].weight - one.model[-1].weight).abs().amax(0)
    assert len(one.schema["categories"]["surname"]) == 4
    assert moved[:-4].min() > 1e-5 > 1e-7 > moved[-4:].max()


def test_a_private_study_needs_every_label_to_be_one_that_is_shown(clinic):
    add_rows(clinic, "50,200,none,2")
    with pytest.raises(FedspanError, match=r"label is too rare to be named.*classes = "):
        agree_on([clinic], PRIVATE)
    agree_on([clinic], PRIVATE, 'label = "disease", classes = ["0", "1", "2"]')


def test_a_study_without_privacy_needs_the_waiver(clinic):
    fedspan("study", "write", write_experiment([clinic]))
    approve = ["study", "approve", "heart.study", "--endpoint", "north", "--data", clinic.data]
    with pytest.raises(FedspanError, match=r"can draw single patients' records.*--without-privacy"):
        fedspan(*approve, "--yes")
    assert clinic.log == []
    assert "can draw single patients' records" in words(clinic.approve())
    assert clinic.log[0]["without_privacy"]


@pytest.mark.parametrize(
    ("text", "floor"),
    [
        ("privacy = { epsilon = 9 }", {"epsilon": 9}),
        ("privacy = { epsilon = 3, delta = 0.01 }", {"delta": 0.01}),
        ("study = { min_samples = 19 }", {"min_samples": 19}),
        ("study = { min_count = 4 }", {"min_count": 4}),
    ],
)
def test_the_site_has_floors_that_only_its_operator_lowers(clinic, text, floor):
    with pytest.raises(FedspanError, match=rf"protects less.*{next(iter(floor))}.*floors\.toml"):
        agree_on([clinic], f'model = "logistic"\n{text}')
    clinic.lower_floors(epsilom=3)
    with pytest.raises(FedspanError, match=r"floors\.toml cannot be used \(epsilom"):
        clinic.approve()
    clinic.lower_floors(**floor)
    assert "is approved" in clinic.approve()


def test_an_approval_lasts_a_year_unless_the_study_names_a_day(clinic, monkeypatch):
    agree_on([clinic])

    def after(days):
        moment = datetime.now(UTC) + timedelta(days)
        monkeypatch.setattr(terms, "datetime", type("Clock", (), {"now": lambda zone: moment}))
        return locked_run(rounds=1)

    assert after(364).history
    with pytest.raises(FedspanError, match="expired after"):
        after(367)


def test_a_run_goes_on_without_evaluations_once_it_has_had_all_that_the_site_allows(clinic):
    clinic.lower_floors(evaluations=1)
    agree_on([clinic])
    run = locked_run(rounds=3)
    assert ["test_samples" in record for record in run.history] == [True, False, False]
    assert len(clinic.refusals) == 1 and "evaluations that it allows" in clinic.refusals[0]


def test_evaluations_without_privacy_are_capped_and_each_task_is_logged_with_its_settings(clinic):
    clinic.lower_floors(evaluations=2)
    agree_on([clinic])
    run = locked_run(training=Training(steps=3, batch_size=25))
    with Federation.from_study("heart.study") as federation:
        with pytest.raises(FedspanError, match="the 2 evaluations that it allows"):
            federation.evaluate(run)
        settings = [entry["settings"] for entry in clinic.log if entry["asked"] == "train"]
        assert [(own["steps"], own["batch_size"]) for own in settings] == [(3, 25)] * 2
        assert settings[0]["weights"] != settings[1]["weights"]
        shown = fedspan("study", "audit", "--endpoint", "north")
        assert "batch_size 25" in shown and "2 of its 2 evaluations" in shown
        clinic.approve()
        assert federation.evaluate(run)["test_samples"]


@pytest.mark.slow
def test_the_budget_is_the_sites_unless_its_operator_declares_other_patients(clinic):
    agree_on([clinic], PRIVATE)
    private_run()
    clinic.data = clinic.data.rename("renamed.csv").absolute()
    assert "Training has spent epsilon 3" in clinic.approve()
    with pytest.raises(FedspanError, match="is spent"):
        private_run()
    clinic.data = write_patients("children.csv", 200, seed=9)
    clinic.approve("heart.study", "--other-patients", "children")
    assert private_run().history
    assert epsilons(clinic.folder, "patients-children") == pytest.approx({"data": 3}, abs=0.01)


@pytest.mark.slow
def test_where_other_rows_are_held_out_both_accounts_bear_what_was_spent(clinic):
    agree_on([clinic], PRIVATE)
    private_run()
    agree_on([clinic], PRIVATE.replace("3", "4"))
    assert epsilons(clinic.folder).keys() == {"data"}
    agree_on([clinic], PRIVATE.replace("3", "4"), 'label = "disease", fold = 1')
    assert epsilons(clinic.folder) == pytest.approx({"data": 3, "held out": 3}, abs=0.01)


def with_column(clinic, name, cell):
    pd.read_csv(clinic.data).assign(**{name: cell}).to_csv(clinic.data, index=False)


@pytest.mark.slow
@pytest.mark.parametrize("column", ["stamp", "weight", "chol"])
def test_a_column_that_draws_the_holdout_anew_needs_approval_and_joins_the_accounts(clinic, column):
    with_column(clinic, "stamp", 1)
    agree_on([clinic], PRIVATE, 'label = "disease", ignore = ["stamp"]')
    run = private_run()
    with_column(clinic, column, lambda own: own.chol / 10)
    with Federation.from_study("heart.study") as federation:
        with pytest.raises(FedspanError, match="data has changed since it approved"):
            federation.evaluate(run)
        clinic.approve()
        assert epsilons(clinic.folder) == pytest.approx({"data": 3, "held out": 3}, abs=0.01)


@pytest.mark.slow
def test_a_run_is_not_evaluated_while_its_site_holds_out_other_rows(clinic):
    with_column(clinic, "stamp", 1)
    agree_on([clinic], data='label = "disease", ignore = ["stamp"]')
    run = locked_run(rounds=1)
    with Federation.from_study("heart.study") as federation:
        described = federation.describe().rows
        add_rows(clinic, "61,413,none,1,1")
        clinic.approve()
        assert federation.evaluate(run)["test_samples"]
        with_column(clinic, "stamp", 2)
        clinic.approve()
        assert federation.describe().rows == described
        with pytest.raises(FedspanError, match="holds out other rows"):
            federation.evaluate(run)


def test_a_new_column_and_one_admission_give_no_second_description(clinic):
    agree_on([clinic])
    add_rows(clinic, "61,413,none,1")
    with_column(clinic, "weight", 70)
    with pytest.raises(FedspanError, match="other columns than last time, and only a few"):
        clinic.approve()


def test_a_private_study_is_the_only_one_on_its_patients(clinic):
    pilot = agree_on([clinic])
    shutil.copy("heart.study", "pilot.study")
    code = fedspan("study", "write", write_experiment([clinic], PRIVATE)).strip()
    shown = words(clinic.approve())
    assert shown.index(f"Study {pilot} is suspended") < shown.index("is approved at")
    with Federation.from_study("pilot.study") as federation:  # noqa: SIM117
        with pytest.raises(FedspanError, match=f"suspended study {pilot}.*approved {code}"):
            federation.train("logistic", rounds=1)
    assert f"Study {code} is suspended" in words(clinic.approve("pilot.study"))


def restored(clinic, meanwhile):
    shutil.copytree(clinic.folder, "backup")
    meanwhile()
    shutil.rmtree(clinic.folder)
    shutil.copytree("backup", clinic.folder)


@pytest.mark.slow
@pytest.mark.parametrize("anchor_is_lost", [False, True])
def test_a_restored_backup_is_noticed_and_refunds_nothing(clinic, anchor_is_lost):
    code = agree_on([clinic], PRIVATE)

    def spend_and_revoke():
        private_run(rounds=2, on_round=lambda record: True)
        fedspan("study", "revoke", code, "--endpoint", "north")

    restored(clinic, spend_and_revoke)
    kept = epsilons(anchor.anchor_of(clinic.folder))
    if anchor_is_lost:
        shutil.rmtree(anchor.anchor_of(clinic.folder))
    for _ in range(2):
        with pytest.raises(FedspanError, match="restored from a backup"):
            private_run()
    with pytest.raises(FedspanError, match="restored from a backup"):
        fedspan("study", "audit", "--endpoint", "north")
    assert "Make sure that this study was not revoked" in words(clinic.approve())
    assert "restore" in fedspan("study", "audit", "--endpoint", "north")
    if anchor_is_lost:
        with pytest.raises(FedspanError, match="is spent"):
            private_run()
    else:
        assert 1 < kept["data"] == epsilons(clinic.folder)["data"]
        assert private_run().privacy[0]["epsilon"] <= 3


@pytest.mark.slow
def test_an_old_or_lost_ledger_is_put_back_and_the_log_shows_meanwhile(clinic):
    agree_on([clinic], PRIVATE)
    ledger = clinic.folder / "ledgers/patients.jsonl"
    unspent = ledger.read_bytes()
    private_run()
    ledger.write_bytes(unspent)
    with pytest.raises(FedspanError, match="restored from a backup"):
        private_run()
    clinic.approve()
    ledger.unlink()
    assert re.search("(?s)approve.*is missing", fedspan("study", "audit", "--endpoint", "north"))
    clinic.approve()
    assert epsilons(clinic.folder) == pytest.approx({"data": 3}, abs=0.01)


def test_a_site_that_has_lost_its_record_of_masks_needs_a_new_key_for_a_secure_sum(clinics):
    north, _ = clinics
    agree_on(clinics, 'model = "logistic"\nsecure_sum = true')
    shutil.copy("heart.study", "summed.study")
    shutil.rmtree(anchor.anchor_of(north.folder))
    for _ in range(2):
        with pytest.raises(FedspanError, match="Get a new key"):
            north.approve("summed.study")
        agree_on([north])


def test_removing_an_endpoint_revokes_its_studies_and_keeps_its_log(clinic):
    code = agree_on([clinic])
    assert f"Study {code} is revoked" in fedspan("endpoint", "remove", "north")
    shown = fedspan("study", "audit", "--endpoint", "north")
    assert f"Study {code} is revoked" in shown and "The chain is whole" in shown
    again = lock_account("north", clinic.address.partition(":")[0], str(clinic.workspace))
    assert again.public_key != clinic.key
    assert [entry["asked"] for entry in clinic.log] == ["approve", "revoke"]


def test_a_site_whose_software_is_not_the_one_that_was_tested_refuses(clinic):
    agree_on([clinic])
    tested = Path("tested.json").absolute()
    locked_sites.describe(clinic.folder, None, "north", str(clinic.workspace), tested)
    proof.record(tested)
    assert locked_run(rounds=1).history
    write(tested, json.dumps(json.loads(tested.read_text()) | {"globus-compute-endpoint": "4.0"}))
    for _ in ("another version", "no record"):
        with pytest.raises(FedspanError, match="changed since its lock was tested"):
            locked_run(rounds=1)
        tested.unlink(missing_ok=True)


@pytest.mark.slow
def test_an_approval_of_0_2_waits_for_one_confirmation_and_keeps_what_was_spent(
    open_clinics, tmp_path, monkeypatch
):
    copy_of("0.2", tmp_path, monkeypatch)
    names = ("north", "south", "east")
    clinics = open_clinics(*names)
    (old,) = approvals.all_approvals(locked_folder("north"))
    charges = charges_in(old.ledger(clinics[0].folder))
    (masks,) = (path for path in (clinics[0].folder / "masks").iterdir() if not path.suffix)
    used = masks.read_bytes()
    options = {"rounds": 4, "secure_sum": True, "out": "locked-run", "resume": True}
    options |= {"privacy": Privacy(3)}
    with pytest.raises(
        FedspanError, match=f"confirm it, with `fedspan study approve {old.study.code}"
    ):
        locked_run(**options)
    assert "waiting for confirmation" in fedspan("study", "audit", "--endpoint", "north")
    for name in names:
        fedspan("study", "approve", old.study.code, "--endpoint", name, "--yes")
    assert charges_in(clinics[0].folder / "ledgers/patients.jsonl")[:2] == charges
    assert (anchor.anchor_of(clinics[0].folder) / "masks" / masks.name).read_bytes() == used
    run = locked_run(**options)
    assert (run.status, len(run.history)) == ("finished", 4)
    assert all(2.9 < row["epsilon"] <= 3 for row in run.privacy)
    assert "The chain is whole" in fedspan("study", "audit", "--endpoint", "north")
