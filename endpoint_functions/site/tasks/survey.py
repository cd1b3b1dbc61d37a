"""The first task of every session: what data does the site hold?"""

from endpoint_functions.data.description import recipe_of
from endpoint_functions.data.loading import opened, source_key
from endpoint_functions.data.survey import schema
from endpoint_functions.data.survey.disclosure import names_shared_by
from endpoint_functions.site.min_samples import check_size
from endpoint_functions.site.worker import Worker
from endpoint_functions.train.distributed.ranks import count_processes


def survey(worker: Worker, share: int) -> None:
    if worker.site.trains:  # this refuses, before round 1, processes that the site cannot start
        count_processes(worker.training, worker.device)
    clients, objective = worker.site.clients, worker.site.objective
    policy = worker.workspace.policy
    with worker.timing_load(), names_shared_by(policy.min_count if policy else 1):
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
    if worker.site.trains:
        check_size(worker, sum(found["train"]))
    if worker.site.pools_clients:  # one client that only trains. Each source's site has the rest
        found |= {"train": [sum(found["train"])], "test": [0], "validation": []}
        found |= {"labels": [], "guesses": [], "summary": {}}
    worker.reply.value = found
