"""The first task of every session: what data does the site hold? And what has it spent?"""

from itertools import compress
from typing import Annotated

from pydantic import Field

from endpoint_functions.data.description import recipe_of
from endpoint_functions.data.loading import opened, source_key
from endpoint_functions.data.survey import schema
from endpoint_functions.entries import ByClient, Entry, Sizes
from endpoint_functions.entries.summary import Summary
from endpoint_functions.site.kind import ANY_UNIT, Kind, every_study
from endpoint_functions.site.worker import Worker
from endpoint_functions.study.leaving import SPENT
from endpoint_functions.study.terms import Closed
from endpoint_functions.train.distributed.ranks import count_processes

_SIZES = "how many samples it has for training, validation and testing"
_FEW_HELD_OUT = (
    "it holds out fewer than {{min_count}} patients for {}, so those are neither counted nor "
    "evaluated. Hold out a larger share"
)


def survey(worker: Worker, share: int) -> None:
    if worker.site.trains:  # this refuses, before round 1, processes that the site cannot start
        count_processes(worker.training, worker.device)
    if policy := worker.workspace.policy:
        worker.reply.entries = dict(policy.profile.answers["survey"])
        worker.reply.notices = list(policy.profile.notices)
        return
    clients, objective = worker.site.clients, worker.site.objective
    with worker.timing_load():
        may_be_empty = worker.task.arguments.get("may_be_empty")
        has_rows = [not may_be_empty or schema.has_rows(own, objective) for own in clients]
        clients = list(compress(clients, has_rows))
        found = schema.survey(clients, objective, private=worker.site.privacy is not None)
        first_of_source = {source_key(own): n for n, own in reversed(list(enumerate(clients)))}
        found["fingerprints"] = {
            str(position): worker.fingerprint(clients[position])
            for position in sorted(first_of_source.values())
        }
        if any(recipe_of(own).validation for own in clients):
            found["validation"] = [
                len(opened(own, objective).parts(own).validation) for own in clients
            ]
    if not all(has_rows):
        for part in found.keys() & {"train", "validation", "test"}:
            sizes = iter(found[part])
            found[part] = [next(sizes) if has else 0 for has in has_rows]
        found |= {"labels": [], "fingerprints": {}}
    if worker.site.pools_clients:  # one client that only trains. Each source's site has the rest
        found |= {"train": [sum(found["train"])], "test": [0], "validation": []}
        found |= {"labels": [], "guesses": [], "summary": {}}
    worker.reply.notices, worker.reply.entries = found.pop("guesses"), found


class _Survey(Closed, frozen=True):
    may_be_empty: bool = False
    """As for the evaluation of a subgroup, which `prepare` picks and some clients may lack."""


class _Nonce(Closed, frozen=True):
    nonce: Annotated[str, Field(max_length=64)]


KINDS = [
    Kind(
        name="survey",
        run=survey,
        arguments=_Survey,
        occasion="At the start of a run",
        entries={
            "train": Sizes(_SIZES),
            "test": Sizes(_SIZES, if_small=_FEW_HELD_OUT.format("testing")),
            "validation": Sizes(_SIZES, if_small=_FEW_HELD_OUT.format("validation")),
            "summary": Summary(
                "the names and kinds of the input columns, or the size of an input; the mean and "
                "variance of each column, channel and target, as far as `describe` shows them; "
                "categories, classes and words that at least {min_count} patients share, and which "
                "columns have others or have gaps"
            ),
            "labels": ByClient(""),
            "fingerprints": Entry("a random name for the data, which shows if it changes"),
        },
        fields={"spent": SPENT},
        opens=True,
        private_by=ANY_UNIT,
        in_secure_sum=True,
        in_study=every_study,
    ),
    Kind(  # by which a private run learns of charges whose replies it never read
        name="ledger",
        run=lambda worker, share: None,
        arguments=_Nonce,
        occasion="When a private run ends or resumes",
        fields={"spent": SPENT},
        private_by=ANY_UNIT,
        in_secure_sum=True,
        in_study=lambda study: study.privacy,
    ),
]
