"""A study in words, for whoever must approve it."""

import difflib
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from endpoint_functions.locked import anchor
from endpoint_functions.locked.approvals import Approval, all_approvals, displaced_by, profile_path
from endpoint_functions.study import leaving
from endpoint_functions.study.analyses import MOST_ANSWERS
from endpoint_functions.study.differences import between_studies
from endpoint_functions.study.profile import Profile
from endpoint_functions.study.terms import Study, StudySite
from endpoint_functions.study.values import shown
from orchestrator.support.formatting import counted, listed
from orchestrator.views.audit import spending

WIDTH = 100
_PRIVATE = ("spent", "entries.privacy")
_NOT_IF_PRIVATE = ("entries.loss", "entries.local")
_UNBROKEN = re.compile(r"((?<!\w)'[^']{1,60}'|(from|under) \S+|missing)( \([\d, to]+\))?")
"""A text of the data, or a bin, with its count."""
_DATA_OPTIONS = {
    "label": "The model predicts {}. The name of a class leaves if enough samples have it.",
    "categorical": "The values of {} leave as categories, where enough samples share one.",
    "ignore": "These columns are not used: {}.",
    "group": "Rows with the same {} are one person's or unit's. That column does not leave.",
    "prepare": "The table first passes through the code {}.",
    "source": "The data is whatever the code {} loads.",
}
WITHOUT_PRIVACY = (
    "There is no differential privacy for patients, so a dishonest researcher can draw single "
    "patients' records out of the updates and evaluations. Even an honest model may reveal some."
)


class Findings(NamedTuple):
    """What reading the site's data has shown."""

    profile: Profile
    is_new: bool
    """Whether the profile is of the data as it is now, and not an earlier one."""
    changed: int | None
    """How many patients differ from those of the last profile, if there is one."""
    rows_moved: bool
    """Whether a patient may be held out who was trained on, or the reverse."""
    warnings: list[str]


def explained(study: Study, earlier: Study | None = None, own_key: str | None = None) -> str:
    """`earlier` is the site's last approval, and `own_key` marks the reader's site."""
    sections = _changes(study, earlier) | {
        "The protection": _protection(study),
        "Who may ask": _who(study),
        "What runs": _what_runs(study),
        "The sites, and how each reads its data": _sites(study, own_key),
        "What may leave a site": _what_leaves(study),
    }
    return "\n".join([*_laid_out(study, sections), *_code(study, earlier)])


def prompt(
    folder: Path, approval: Approval, site: StudySite, found: Findings, earlier: Study | None
) -> str:
    """What the operator reads before saying yes. `explained` has the rest."""
    study = approval.study
    others = [*(other.name for other in study.sites if other is not site), *study.others]
    terms = [
        *_who(study),
        f"The model is {shown(study.model)}, for {shown(study.objective)}, and this site "
        f"{'trains it' if site.role == 'train' else 'only evaluates it'}." * study.has_model,
        *_analyses(study),
        *(f"The researcher may call {shown(function)}." for function in study.calls),
        f"The other sites are {listed(list(map(repr, others)))}." if others else "",
        *(f"{name!r} takes part too, and is not locked." for name in study.others),
        "`fedspan study show` has the whole study, and lists every field of every answer.",
    ]
    sections = {
        "What leaves of this site's data, as it stands here": _data(folder, site, found.profile),
        "The protection": _protection(study),
        "The study": terms,
        **_changes(study, earlier),
        "Before you say yes": _consequences(folder, approval, found),
    }
    code = () if study.reads_with_code(site) else _code(study, earlier)
    return "\n".join([*_laid_out(study, sections), *code])


def code_of(study: Study, earlier: Study | None) -> str:
    return "\n".join(_code(study, earlier))


def _laid_out(study: Study, sections: Mapping[str, Iterable[str]]) -> Iterator[str]:
    yield f"Study {study.code}. Compare this code with the other sites'."
    for title, section in sections.items():
        sentences = list(filter(None, section))
        yield from ["", title] if sentences else []
        for sentence in sentences:
            lines = textwrap.wrap(
                _UNBROKEN.sub(lambda found: found[0].replace(" ", "\0"), _visible(sentence)),
                WIDTH,
                initial_indent="  - ",
                subsequent_indent="    ",
                break_long_words=False,
                break_on_hyphens=False,
            )
            yield from (line.replace("\0", " ") for line in lines)


def _changes(study: Study, earlier: Study | None) -> dict[str, Iterable[str]]:
    if earlier is None or earlier.code == study.code:
        return {}
    changes = (f"{text}." for text in between_studies(earlier, study))
    return {f"Changes since the approval of {earlier.code}": changes}


def _data(folder: Path, site: StudySite, profile: Profile) -> Iterator[str]:
    from orchestrator.views.profile import sentences  # `study show` does without its imports

    yield from sentences(profile, trains=site.role == "train")
    if "group" not in site.data:
        yield "The study names no column of patients, so no patient may have two rows."
    yield f"All of this is in {profile_path(folder, profile.id)}"


def _consequences(folder: Path, approval: Approval, found: Findings) -> Iterator[str]:
    study, known = approval.study, all_approvals(folder)
    if anchor.is_restored(folder):
        budgets = "count as spent" if anchor.is_lost(folder) else "are put back as they last were"
        yield (
            "This site's records were restored from a backup. Every other study is revoked, and "
            f"the budgets {budgets}. Make sure that this study was not revoked since the backup."
        )
    else:
        displaced = displaced_by(approval, known)
        for other in (one for one in known if one.study.code != study.code):
            if other in displaced:
                yield f"Study {other.study.code} is suspended, as it reads the same patients."
            elif other.state == "in force":
                yield (
                    "An earlier study stays in force too. To end it, run: fedspan study revoke "
                    f"{other.study.code} --endpoint {folder.name}"
                )
    for other in known:
        if other.study.code == study.code and other.revoked:
            yield f"This study was {other.state} here on {other.revoked[:10]}."
    if study.is_private:
        yield from spending(approval.ledger(folder))
        if any(not one.study.is_private and one.patients == approval.patients for one in known):
            yield "A study without privacy was approved before. No budget covers what left then."
        if found.rows_moved and any(one.study.is_private for one in known):
            yield "Other rows may now be held out, so both budgets bear all that either has spent."
    if approval.patients:
        yield f"You declare that none of the patients {approval.patients!r} is in other data here."
    if found.changed and not found.is_new:
        few = counted(found.changed, "patient")
        yield f"The data has changed in only {few}, so the figures above stay."
    elif found.changed and found.changed < study.min_samples:
        yield (
            f"Warning: the data differs in only {counted(found.changed, 'patient')} from what an "
            "earlier study was shown, and comparing the two may tell something of them."
        )
    yield from (f"Warning: {text}" for text in found.warnings)


def _who(study: Study) -> Iterator[str]:
    yield f"Only the holder of the key {study.researcher} may ask."
    if study.has_expired():
        yield f"It has expired: its last day was {study.expires} (UTC)."
    else:
        end = f"the end of {study.expires} (UTC)" if study.expires else "a year after its approval"
        yield f"Until {end}, unless the site revokes it earlier."


def _training(study: Study) -> Iterator[str]:
    weights = ", from published weights that the site must already have" if study.pretrained else ""
    yield f"The model is {shown(study.model)}{weights}."
    if "config" in study.architecture:
        yield f"Its architecture is {shown(study.architecture['config'])}."
    yield f"The objective is {shown(study.objective)}."
    yield (
        f"The algorithm is {shown(study.algorithm)}. Its part at the site is "
        f"{shown(study.learner)}, and the rest runs with the researcher."
    )
    if study.asks:
        yield f"Within a round it may also ask that part for: {', '.join(study.asks)}."
    if study.training:
        yield f"Training is fixed to {_listed(study.training)}."
    yield (
        "The researcher may change the learning rates, rounds, epochs, steps, batch sizes and "
        "seed, and chooses the weights that each round starts from."
    )


def _analyses(study: Study) -> Iterator[str]:
    yield from (f"The researcher may ask for {analysis}." for analysis in study.analyses)
    if study.analyses:
        yield (
            "Such figures are exact, and are of the rows that have all their values. So two "
            "analyses of nearly the same rows can tell something of the others. A site answers "
            f"{MOST_ANSWERS} times for each, and a regression takes about eight."
        )


def _what_runs(study: Study) -> Iterator[str]:
    yield from _training(study) if study.has_model else ["No model is trained or evaluated."]
    yield from _analyses(study)
    for function in study.calls:
        yield f"The researcher may call {shown(function)}, with any arguments."
    if study.files:
        yield f"It has code to read, which follows below: {', '.join(study.files)}."
    else:
        yield "All of that is built into fedspan. There is no code to read."


def _sites(study: Study, own_key: str | None) -> Iterator[str]:
    for site in study.sites:
        name = f"{site.name!r} (this site)" if site.key == own_key else repr(site.name)
        role = "trains" if site.role == "train" else "only evaluates"
        yield " ".join([f"{name} {role}, at {site.address}.", *_reading(site)])
    for name in study.others:
        yield f"{name!r} takes part too, and is not locked."


def _reading(site: StudySite) -> Iterator[str]:
    for option, sentence in _DATA_OPTIONS.items():
        if option in site.data:
            yield sentence.format(shown(site.data[option]))
    if "source" not in site.data:
        yield "It names its own data when it approves. In a table, every other column is an input."
    if rest := {name: value for name, value in site.data.items() if name not in _DATA_OPTIONS}:
        yield f"The data is read with {_listed(rest)}."
    if site.training:
        yield f"It trains with {_listed(site.training)}."
    if site.store:
        yield f"Large files pass, encrypted, through {site.store!r}."


def _protection(study: Study) -> Iterator[str]:
    if study.is_private and (privacy := study.privacy):
        yield (
            "Nothing about the data leaves but what is shown at approval, and what is charged to "
            f"the budget: for each patient, epsilon {privacy['epsilon']} at delta "
            f"{privacy.get('delta')} over all runs and studies. Updates and evaluations get noise."
        )
        yield (
            "Epsilon compares the data with and without one patient. For one patient in the place "
            "of another, it can be about twice as large."
        )
    else:
        yield WITHOUT_PRIVACY
        small = f", and no count below {study.min_count} is reported" if study.min_count > 1 else ""
        yield f"Every step covers at least {study.min_samples} patients{small}."
    count = sum(site.role == "train" for site in study.sites)
    is_pooled = count > 1 and bool(study.analyses)
    masked = ["updates", "metrics"] * (study.secure_sum and study.has_model)
    if masked := masked + ["the analyses' sums"] * is_pooled:
        yield (
            f"{listed(masked).capitalize()} leave masked, so that the researcher learns only their "
            "sum over "
            f"the {count} sites that train."
            + (" With two, each can work out the other's from the sum." if count == 2 else "")
        )
        if any(site.role == "test" for site in study.sites):
            yield "A site that only evaluates is not in the sum: its own figures leave unmasked."
    if not study.secure_sum and (study.has_model or not is_pooled):
        own = "update" if study.has_model else "figures"
        scope = " for training" * is_pooled
        yield f"There is no secure sum{scope}: the researcher sees this site's own {own}."
    if study.files:
        yield (
            "All of this rests on the study's code, which runs as the site's user. It can read all "
            "that this user can, and send it. Have it read by someone who knows Python."
        )
    yield "Errors' texts and logs stay here. How long an answer takes can be seen."


def _what_leaves(study: Study) -> Iterator[str]:
    from endpoint_functions.site.tasks import KINDS  # it brings torch

    replies = [kind.leaving for kind in KINDS.values() if kind.in_study(study)]
    replies += [leaving.UNDER_A_SUM] if study.secure_sum or study.analyses or study.calls else []
    withheld = _NOT_IF_PRIVATE if study.is_private else () if study.privacy else _PRIVATE
    for occasion, fields in (*replies, leaving.EVERY_REPLY, *leaving.ANSWERS.values()):
        told: Iterable[str] = (
            text for name, text in fields.items() if text and name not in withheld
        )
        if study.is_private and occasion == KINDS["evaluate"].occasion:
            told = ["one small table of scores or losses, with noise, and what it gives"]
        yield f"{occasion}: {'; '.join(dict.fromkeys(told))}.".format(min_count=study.min_count)
    yield leaving.BEYOND_TABLES


def _code(study: Study, earlier: Study | None) -> Iterator[str]:
    for path, text in study.files.items():
        lines = _source_lines(text)
        before = earlier.files.get(path) if earlier else None
        if before is not None and before != text:
            yield from ["", f"Changes to {path}"]
            changes = difflib.unified_diff(_source_lines(before), lines, lineterm="")
            yield from (f"  {line}" for line in list(changes)[2:])
        yield from ["", f"{path}, unchanged since the last approval" if before == text else path]
        yield from (f"{number:5} | {line}" for number, line in enumerate(lines, 1))


def _source_lines(text: str) -> list[str]:
    """Cut where Python cuts them, so that no statement can hide behind a comment."""
    lines = re.split(r"\r\n|\r|\n", text.removeprefix("\ufeff").removesuffix("\n"))
    return [_visible(line.expandtabs(8)) for line in lines]


def _visible(text: str) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _listed(options: dict[str, Any]) -> str:
    return ", ".join(f"{name} = {shown(value)}" for name, value in options.items())
