"""Small tables, and what a site says of them."""

from endpoint_functions.data import Data, as_data, forget
from endpoint_functions.data.survey.schema import survey
from endpoint_functions.objectives import as_objective
from tests.data.opening import crossed, write


def table(path, header, rows):
    lines = [header, *rows] if header else rows
    return write(path, "".join(f"{line}\n" for line in lines))


def plain(source, **options):
    return Data(source, holdout=0, normalize=False, **options)


def report(*clients, objective="classification"):
    """All that the survey of one site sends."""
    forget()
    return crossed(survey(list(map(as_data, clients)), as_objective(objective)))


def notices(*clients, **options):
    return "\n".join(report(*clients, **options)["guesses"])
