"""Reading a site's data as a study would, for its operator to see before approving."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from endpoint_functions.common.atomic import replacing
from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data import Data, loading
from endpoint_functions.data.description import recipe_of
from endpoint_functions.data.loading import OpenedSource
from endpoint_functions.data.sources.fields import RawData
from endpoint_functions.data.sources.fingerprint import NOTHING
from endpoint_functions.data.splits.keys import mixed, name_keys, sample_keys
from endpoint_functions.data.tables.columns import Columns
from endpoint_functions.data.targets.encoders import ClassEncoder
from endpoint_functions.data.targets.fields import NamedTargets
from endpoint_functions.job.approved import LARGEST_NUMBER, ApprovedStudy
from endpoint_functions.locked import approvals
from endpoint_functions.locked.approvals import Approval
from endpoint_functions.study.profile import PARTS, Profile
from endpoint_functions.study.terms import StudySite
from orchestrator.studies.profile import profile_of
from orchestrator.support.brief_errors import sentence_of
from orchestrator.views.study import Findings

Keys = NDArray[np.uint64]
"""A row for each patient: a hash of who it is, a hash of all their samples, and their part."""


@dataclass(frozen=True)
class Trial:
    """The data as it is now, and the profile that the site will answer from."""

    fingerprint: str
    profile: Profile
    keys: Keys | None
    """None where the profile is an earlier one."""
    findings: Findings

    def store(self, folder: Path) -> None:
        """Nothing is answered from it until an approval names it."""
        if self.keys is not None:
            path = approvals.profile_path(folder, self.profile.id)
            approvals.store(path, self.profile)
            with replacing(path.with_suffix(".npy"), 0o600) as file:
                np.save(file, self.keys)


def tried(folder: Path, approval: Approval, site: StudySite) -> Trial:
    """It runs the study's code, if the data is read by that."""
    study = approval.study
    os.environ["FEDSPAN_STUDY_DATA"] = approval.data or ""
    code = folder / "code" / study.code
    approved = ApprovedStudy(study, site, approval.data, approval.paths, code, approval.rules)
    loading.forget()
    try:
        data, objective = approved.data_and_objective()
        source = loading.opened(data, objective)
        keys = _keys(source, data)
        profile, warnings = profile_of(approved, data, objective)
        known = approvals.all_approvals(folder)
        changed, moved = None, any(not o.profile or o.patients == approval.patients for o in known)
        is_new, name, before = True, profile.id, list(_earlier(folder, approval))
        for place, (earlier, their_keys) in enumerate(before):
            is_comparable = earlier.columns == profile.columns
            count = (
                _changed(their_keys, keys) if is_comparable else abs(len(their_keys) - len(keys))
            )
            if not place:
                changed, has_groups = count, "group" in site.data
                moved = earlier.reading != profile.reading or _may_move(
                    their_keys, keys, has_groups
                )
            if count < study.min_samples and _is_alike(earlier, profile):
                profile, changed, is_new = earlier, count, False
                break
        if is_new and 0 < (changed or 0) < study.min_samples:
            _refuse_other_columns(before[0][0], profile, study.min_samples)
        holdout = _same_holdout(before, keys, study.min_count) or name
        if is_new or holdout != _holdout_of(profile):
            profile = _named(profile, name, holdout)
        _refuse_unfit(approved, source, profile, keys)
        findings = Findings(profile, is_new, changed, moved, warnings)
        return Trial(source.fingerprint, profile, keys if profile.id == name else None, findings)
    except Exception as error:
        why = error if isinstance(error, FedspanError) else sentence_of(error)
        raise FedspanError(
            f"nothing is approved, as the study cannot use this data: {why}"
        ) from error
    finally:
        loading.forget()


def _is_alike(earlier: Profile, fresh: Profile) -> bool:
    def made_for(profile: Profile) -> object:
        return profile.reading, profile.columns, profile.min_count

    return made_for(earlier) == made_for(fresh)


def _refuse_other_columns(earlier: Profile, fresh: Profile, enough: int) -> None:
    if earlier.reading == fresh.reading and earlier.columns != fresh.columns:
        raise FedspanError(
            "it has other columns than last time, and only a few patients more or fewer, whom the "
            "two descriptions would give away. Keep either the columns or the patients as they "
            f"were, until {enough} have come or gone"
        )


def _same_holdout(before: Sequence[tuple[Profile, Keys]], keys: Keys, few: int) -> str | None:
    """The name of an earlier one, if its patients are known again and few have changed sides."""
    for profile, own in before:
        if 2 * len(_only_in(own, keys)) <= len(own) and _crossed(own, keys) < few:
            return _holdout_of(profile)
    return None


def _holdout_of(profile: Profile) -> str:
    fingerprint: str = profile.answers["survey"]["fingerprints"]["0"]
    return fingerprint.removeprefix("approved:").split("/")[:2][-1]


def _named(profile: Profile, name: str, holdout: str) -> Profile:
    """Random names stand for the parts of a fingerprint."""
    held = holdout if profile.samples_in("test") or profile.samples_in("validation") else NOTHING
    fingerprints = {"0": f"approved:{name}/{holdout}/{held}"}
    survey = profile.answers["survey"] | {"fingerprints": fingerprints}
    return profile.model_copy(update={"id": name, "answers": profile.answers | {"survey": survey}})


def _refuse_unfit(
    approved: ApprovedStudy, source: OpenedSource, profile: Profile, keys: Keys
) -> None:
    """Under privacy, also whatever a request could later turn into an error that tells."""
    study = approved.study
    if approved.site.role == "train" and (keys[:, 2] == 0).sum() < study.min_samples:
        raise FedspanError(
            f"every step must cover at least {study.min_samples} patients, and it has fewer to "
            "train on. Ask for a study in which this site only evaluates"
        )
    if not study.is_private:
        return
    if (group := approved.site.data.get("group")) and len(np.unique(keys[:, 0])) < len(keys):
        raise FedspanError(
            f"some {group!r} is in both its training and its test samples, and would spend the "
            "budget twice. Divide the files by that column"
        )
    for raw in (source.train, source.test):
        labels = raw.targets.names.names if isinstance(raw.targets, NamedTargets) else ()
        if not all(map(ClassEncoder(profile.classes).knows, labels)):
            raise FedspanError(
                "a label is too rare to be named, and under privacy the site encodes no text that "
                "it has not shown. Remove those rows, or ask for a study that lists all the "
                "classes, as in classes = [...]"
            )
        if isinstance(raw.inputs, Columns) and (np.abs(raw.inputs.matrix) > LARGEST_NUMBER).any():
            raise FedspanError(f"it has a number beyond {LARGEST_NUMBER:g}. Correct that")


def _earlier(folder: Path, approval: Approval) -> Iterator[tuple[Profile, Keys]]:
    """The profiles of these same patients, the latest first."""
    own = (one for one in approvals.all_approvals(folder) if one.patients == approval.patients)
    for name in dict.fromkeys(one.profile for one in reversed(list(own)) if one.profile):
        with suppress(FedspanError, OSError, ValueError):  # a lost one is made anew
            keys = np.load(approvals.profile_path(folder, name).with_suffix(".npy"))
            yield approvals.read_profile(folder, name), keys


def _keys(source: OpenedSource, data: Data) -> Keys:
    parts, group, found = source.parts(data), recipe_of(data).group, []
    in_train = _row_keys(source.train)
    for place, part in enumerate(PARTS):
        rows, raw = getattr(parts, part), source.test if part == "test" else source.train
        who = what = (in_train if raw is source.train else _row_keys(raw))[rows]
        if group:
            who, whose = np.unique(name_keys(raw.column(group))[rows], return_inverse=True)
            samples, what = what, np.zeros_like(who)
            np.add.at(what, whose, samples)
        found.append(np.column_stack([who, what, np.full_like(who, place)]))
    return np.concatenate(found)


def _row_keys(raw: RawData) -> NDArray[np.uint64]:
    """Of a table, by what the study reads: an ignored column may change in every export."""
    if not isinstance(raw.inputs, Columns):
        return sample_keys(raw, None)
    rows = raw.inputs.read(np.arange(len(raw)))
    numbers = np.column_stack([rows.numbers, getattr(raw.targets, "values", rows.numbers[:, :0])])
    texts = [*map(rows.categories.get, sorted(rows.categories)), raw.labels]
    columns = [*np.nan_to_num(numbers, nan=np.inf).view(np.uint64).T]
    keys = np.zeros(len(raw), np.uint64)
    for column in [*columns, *(name_keys(own) for own in texts if own is not None)]:
        keys = mixed(keys ^ column, 1)
    return keys


def _changed(before: Keys, after: Keys) -> int:
    """A patient whose values were corrected counts once."""
    _, which = np.unique(np.concatenate([before[:, 1], after[:, 1]]), return_inverse=True)
    gained = np.bincount(which, np.repeat([-1, 1], [len(before), len(after)]))
    return int(max(gained[gained > 0].sum(), -gained[gained < 0].sum()))


def _crossed(before: Keys, after: Keys) -> int:

    def only(keys: Keys, trains: bool) -> NDArray[np.uint64]:
        is_own = (keys[:, 2] == 0) == trains
        return np.setdiff1d(keys[is_own, 0], keys[~is_own, 0])

    return sum(np.isin(only(before, side), only(after, not side)).sum() for side in (True, False))


def _may_move(before: Keys, after: Keys, has_groups: bool) -> bool:
    """One who is gone from a side may be one who is new on the other, with another value or column.

    Groups are known by their names, unless most of those were made anew.
    """
    gone, new = _only_in(before, after), _only_in(after, before)
    are_unknown = not has_groups or 2 * len(gone) > len(before)
    may_be_one = np.isin(gone[:, 2] == 0, new[:, 2] != 0).any()
    return bool(_crossed(before, after) or (are_unknown and may_be_one))


def _only_in(keys: Keys, others: Keys) -> Keys:
    return keys[~np.isin(keys[:, 0], others[:, 0])]
