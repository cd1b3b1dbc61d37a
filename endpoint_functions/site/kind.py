"""The record of one kind of task. Whatever it does not declare is refused."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from endpoint_functions.entries import Entry
from endpoint_functions.site.worker import Worker
from endpoint_functions.study.leaving import Leaving
from endpoint_functions.study.terms import Closed, Study
from endpoint_functions.wire.mean import Update
from endpoint_functions.wire.messages import Json

ANY_UNIT = ("sample", "group", "client")


def every_study(study: Study) -> bool:
    return True


@dataclass(frozen=True, kw_only=True)
class Kind:
    name: str
    run: Callable[[Worker, int], Update | None]
    """Does one share. It fills in `worker.reply`, and returns its clients' mean update if any."""
    arguments: type[Closed] = Closed
    occasion: str
    """When it is sent, as `study show` prints it."""
    entries: Mapping[str, Entry] = field(default_factory=dict)
    fields: Mapping[str, str] = field(default_factory=dict)
    """What else of its reply leaves, such as "updates", and what that tells."""
    opens: bool = False
    """It may be a session's first. It greets the site, needs no job, and gives no worker a GPU."""
    trains: bool = False
    """It runs the learner on training samples."""

    private_by: Collection[str] = ()
    """The units of privacy under which a private site does it."""
    in_secure_sum: bool = False
    in_study: Callable[[Study], object] = lambda study: False
    """Whether a locked site does it."""
    under_study: Callable[[Json, Study], Json] = lambda arguments, study: arguments
    """The arguments that a locked site uses. It may refuse those that it is given."""

    @property
    def summed(self) -> dict[str, Entry]:
        return {name: entry for name, entry in self.entries.items() if entry.is_summed}

    @property
    def leaving(self) -> Leaving:
        told = {f"entries.{name}": entry.tells for name, entry in self.entries.items()}
        return Leaving(self.occasion, {**self.fields, **told})
