"""What may leave a locked site besides what each kind of task declares. `study show` prints it."""

from typing import NamedTuple


class Leaving(NamedTuple):
    occasion: str
    fields: dict[str, str]
    """Of the answer or reply, each with what it tells. "entries.train" is one entry."""


_MACHINE = "the versions of Python and torch, the kind and number of devices, and the free space"
_FILES = "which of the researcher's own files it holds or lacks"
SPENT = "the privacy that it has spent"
BEYOND_TABLES = (
    "If the data is not a table, at the start of a run too: the commonest sizes of images; the "
    "settings and a hash of the site's tokenizer or word vectors; and, however rare, the longest "
    "clip or side, the values in masks, the characters in transcripts and the largest token."
)
"""The rest of a survey's summary, which most studies' readers can pass over."""

ANSWERS = {
    "hello": Leaving(
        "When it is greeted",
        dict.fromkeys(
            ("python", "torch", "device", "name", "gpus", "gpu_bytes", "free_bytes"), _MACHINE
        )
        | {"held": _FILES},
    ),
    "carry": Leaving(
        "While files travel", {"damaged": _FILES, "pieces": "the rest of a large reply"}
    ),
    "run": Leaving(
        "With any task",
        {"missing": _FILES}
        | dict.fromkeys(("early", "partial", "reply"), "how far the task has come"),
    ),
    "probe": Leaving("When a task is slow", {"running": "whether it is at that task"}),
    "clear": Leaving("When a run ends", {"freed": "how much space that has freed"}),
}
"""By operation."""

EVERY_REPLY = Leaving(
    "With any reply",
    dict.fromkeys(("device", "threads", "loading", "training"), "its device, and the time taken")
    | dict.fromkeys(("task", "stateful"), "which task it answers, and whether it keeps state")
    | {
        "failures": "the type of an error without its text, or why a request was refused",
        "notices": "fixed sentences that say that something stayed",
    },
)

UNDER_A_SUM = Leaving(
    "Under the secure sum",
    {
        "blobs": "updates, losses and metrics leave only masked, and what was shown at approval "
        "leaves as it is",
        "member": "its public key, and those of the other sites",
        "masks_used": "whether its masks were used before",
    },
)
"""Further fields of any reply, in a study that has a secure sum."""
