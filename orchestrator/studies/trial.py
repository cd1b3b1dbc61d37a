"""Reading a site's data as a study would, before the site approves it."""

from collections.abc import Mapping
from pathlib import Path

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.common.text import printable
from endpoint_functions.data import loading
from endpoint_functions.data.survey.disclosure import names_shared_by
from endpoint_functions.data.survey.schema import survey
from endpoint_functions.job.approved import ApprovedStudy
from endpoint_functions.study.terms import Study, StudySite
from orchestrator.support.formatting import counted, listed

UNTRIED = (
    "No code runs before it is approved, so the data was not read. The researcher's "
    "`fedspan check` will try it."
)


def tried(study: Study, site: StudySite, data: str | None, paths: Mapping[str, str]) -> list[str]:
    """What the data holds, in sentences. Later, the reason for a failure would stay in a log."""
    if study.files:
        return [UNTRIED]
    free = {"first_client": 0, "device": None, "privacy_plan": None}
    approved = ApprovedStudy(study, site, data, paths, folder=Path())
    try:
        setup = approved.read_site({"free": free, "terms": {}, "training": {}})
        with names_shared_by(study.min_count):
            found = survey(setup.clients, setup.objective)
    except FedspanError as error:
        raise FedspanError(
            f"nothing is approved, as the study cannot read this data: {error}"
        ) from None
    finally:
        loading.forget()
    (train,), (test,) = found["train"], found["test"]
    sentences = [f"This site's data has {counted(train, 'sample')}, and {test:,} more held out."]
    inputs = found["summary"].get("inputs", {})
    if inputs.get("same", {}).get("kind of data") == "table":
        columns = [*inputs.get("moments", ()), *inputs.get("most", ())]
        sentences.append(f"The inputs are its columns {listed(list(map(repr, columns)))}.")
    refusals = [text for side in found["summary"].values() for text in side.get("refused", ())]
    sentences += [f"Warning: {text}" for text in (*refusals, *found["guesses"])]
    return [printable(sentence) for sentence in sentences]
