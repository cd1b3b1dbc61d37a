"""Epsilon against published accountants, and the ledger's file."""

import json
import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.privacy.accountant import Accountant, BudgetSpentError, Work
from endpoint_functions.privacy.ledger import Ledger, create_ledger, spent
from endpoint_functions.privacy.settings import Plan, Privacy

pytestmark = pytest.mark.slow  # importing Opacus alone takes seconds

WORK = Work("sample", 0.05, 20)


@pytest.fixture
def path(tmp_path):
    create_ledger(tmp_path / "ledger.jsonl")
    return tmp_path / "ledger.jsonl"


def accountant(path, run="a", fits=1, **privacy):
    return Accountant(Privacy(**privacy), Plan(run, fits), Ledger(path), one_account=False)


def charges_until_spent(accountant, work=WORK):
    noises = []
    with pytest.raises(BudgetSpentError):
        for _ in range(100):
            noises.append(accountant.charge([0], work))
    return noises


# At delta 1e-5, by Google's privacy loss distributions (which are tight) and by Rényi accounting.
@pytest.mark.parametrize(
    ("rate", "noise", "steps", "tight", "renyi"),
    [
        (256 / 60000, 1.1, 14063, 2.3818, 2.5967),
        (0.01, 4, 10000, 0.9470, 1.0355),
        (0.04, 1.5, 2250, 6.7688, 7.3293),
        (2048 / 60000, 2.15, 1171, 2.3884, 2.6043),
        (1, 1, 1, 4.3772, 4.7285),
    ],
)
def test_epsilon_lies_between_the_published_accountants(path, rate, noise, steps, tight, renyi):
    charging = accountant(path, noise=noise)
    for part in filter(None, (steps // 3, steps - steps // 3)):
        assert charging.charge([0], Work("sample", rate, part)) == noise
    [(_, epsilon, _)] = charging.spent([0, 1])
    assert tight - 0.02 <= epsilon <= renyi + 0.02
    assert spent(path)[0]["epsilon"] == epsilon


@pytest.mark.parametrize("epsilon", [0.1, 3, 12])
@pytest.mark.parametrize("rate", [0.002, 0.3, 1])
def test_a_budget_pays_for_its_plan_and_no_more(path, epsilon, rate):
    charging, work = accountant(path, fits=5, epsilon=epsilon), Work("sample", rate, 20)
    forecast = charging.forecast(0, work)
    noises = charges_until_spent(charging, work)
    assert noises == [forecast.noise] * 5 and forecast.fits == 5
    assert 0.99 * epsilon < spent(path)[0]["epsilon"] == forecast.epsilon <= epsilon


@pytest.mark.filterwarnings("ignore:Optimal order")
def test_the_derived_noise_is_what_opacus_derives(path):
    noise = accountant(path, fits=10, epsilon=3).charge([0], WORK)
    from opacus.accountants.utils import get_noise_multiplier

    theirs = get_noise_multiplier(
        target_epsilon=3, target_delta=1e-5, sample_rate=0.05, steps=200, epsilon_tolerance=0.05
    )
    assert noise == pytest.approx(theirs, rel=0.015)


def test_a_lie_about_the_plan_buys_nothing(path):
    assert len(charges_until_spent(accountant(path, fits=1, epsilon=3))) == 1
    for run, fits in [("a", 2), ("b", 1), ("c", 10**6)]:
        assert not charges_until_spent(accountant(path, run, fits, epsilon=3))
    assert spent(path)[0]["epsilon"] <= 3


def test_a_second_run_gets_what_the_first_left_and_a_larger_budget_is_the_new_total(path):
    first = accountant(path, "a", 10, epsilon=3)
    earlier = [first.charge([0], WORK) for _ in range(5)]
    later = charges_until_spent(accountant(path, "b", 10, epsilon=3))
    assert len(later) == 10 and later[0] > 1.2 * earlier[0]
    assert 2.9 < spent(path)[0]["epsilon"] <= 3
    assert len(charges_until_spent(accountant(path, "c", 4, epsilon=4))) == 4
    [row] = spent(path)
    assert 3.5 < row["epsilon"] <= 4 and (row["runs"], row["charges"]) == (3, 19)


def test_units_do_not_mix(path):
    accountant(path, epsilon=3, fits=9).charge([0], WORK)
    with pytest.raises(FedspanError, match="by sample, which does not add up with privacy by cl"):
        accountant(path, epsilon=9, unit="client").charge([0], Work("client", 1, 1))


def test_workers_that_charge_at_once_cannot_overspend(path):
    def tries(_):
        with suppress(BudgetSpentError):
            return accountant(path, fits=6, epsilon=3).charge([0], WORK)

    with ThreadPoolExecutor(4) as pool:
        assert len(list(filter(None, pool.map(tries, range(16))))) == 6
    assert spent(path)[0]["charges"] == 6


def test_a_charge_cut_short_at_any_byte_loses_no_earlier_one(path):
    accountant(path, noise=1).charge([0], WORK)
    one = path.read_bytes()
    accountant(path, noise=1).charge([0], WORK)
    two = path.read_bytes()
    assert two.startswith(one)
    for length in range(len(one), len(two)):
        path.write_bytes(two[:length])
        assert spent(path)[0]["charges"] == 1
    accountant(path, noise=1).charge([0], WORK)
    assert spent(path)[0]["charges"] == 2
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")  # as an editor saves it
    accountant(path, noise=1).charge([0], WORK)
    create_ledger(path)
    assert spent(path)[0]["charges"] == 3


def test_a_ledger_that_cannot_be_trusted_stops_the_work(path):
    charging = accountant(path, noise=1)
    for _ in range(2):
        charging.charge([0], WORK)
    header, first, second = path.read_text().splitlines()
    newer = json.dumps(json.loads(header) | {"format": 3})
    for lines, message in [
        ([header, first[:-9], second], "damaged"),
        ([header, first.replace('"steps": 20', '"steps": -20'), second], "damaged"),
        ([], "damaged"),
        ([newer, first, second], "newer fedspan"),
    ]:
        path.write_text("\n".join(lines))
        with pytest.raises(FedspanError, match=message):
            accountant(path, noise=1).charge([0], WORK)
    path.write_text(f"{header}\n{first}")
    with pytest.raises(FedspanError, match="become shorter"):
        charging.charge([0], WORK)
    path.unlink()
    with pytest.raises(FedspanError, match="is missing"):
        charging.charge([0], WORK)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, r"Privacy\(epsilon=3\)"),
        ({"epsilon": 0}, "above 0"),
        ({"epsilon": math.inf}, "finite"),
        ({"epsilon": "3"}, "finite number"),
        ({"epsilon": 0.001}, "at least 0.05"),
        ({"noise": 0}, "above 0"),
        ({"noise": 1, "clip": 1e-30}, "between"),
        ({"epsilon": 1, "delta": 1}, "below 1"),
        ({"epsilon": 1, "unit": "samples"}, "Did you mean 'sample'"),
        ({"epsilom": 1}, "Did you mean 'epsilon'"),
    ],
)
def test_bad_settings_name_the_fix(settings, message):
    with pytest.raises(FedspanError, match=message):
        Privacy.from_json(settings)


def test_a_ledger_is_read_without_torch_and_opacus_leaves_the_logging_alone(path, request):
    accountant(path, noise=1).charge([0], WORK)
    code = f"""
import logging, pathlib, sys
from endpoint_functions.privacy import accountant, accounting, ledger, settings
assert ledger.spent(pathlib.Path({str(path)!r}))[0]["epsilon"] > 1
assert "torch" not in sys.modules
accounting.opacus_rdp()
assert not logging.root.handlers and logging.root.level == logging.WARNING
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=request.config.rootpath)
