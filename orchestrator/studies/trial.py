"""Reading a site's data as a study would, for its operator to see before approving."""

import os
from collections.abc import Iterator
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
        is_new = True
        for place, (earlier, their_keys) in enumerate(_earlier(folder, approval)):
            count = _changed(their_keys, keys)
            if not place:
                changed = count
                moved = earlier.reading != profile.reading or _have_moved(their_keys, keys)
            if count < study.min_samples and _is_alike(earlier, profile):
                profile, changed, is_new = earlier, count, False
                break
        _refuse_unfit(approved, source, profile, keys)
        findings = Findings(profile, is_new, changed, moved, warnings)
        return Trial(source.fingerprint, profile, keys if is_new else None, findings)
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


def _have_moved(before: Keys, after: Keys) -> bool:
    def only(keys: Keys, trains: bool) -> NDArray[np.uint64]:
        is_own = (keys[:, 2] == 0) == trains
        return np.setdiff1d(keys[is_own, 0], keys[~is_own, 0])

    return any(np.isin(only(before, side), only(after, not side)).any() for side in (True, False))
