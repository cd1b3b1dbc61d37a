"""Checking and storing what an algorithm, which may be the user's own, makes in a round."""

import itertools
import json
from collections.abc import Mapping

from endpoint_functions.common.errors import BadReplyError, FedspanError
from endpoint_functions.common.hashing import digest
from endpoint_functions.wire.mean import check_tensors
from endpoint_functions.wire.messages import Json, is_reply_blob, stamped
from endpoint_functions.wire.tensors import Layout, Tensors
from orchestrator.algorithms.base import Algorithm
from orchestrator.session.session import Session
from orchestrator.storage.blobs import StoredTensors
from orchestrator.storage.versions import publish_exactly


class RoundFiles:
    """Names files by what led to them, so that a site can never hold another under that name."""

    def __init__(self, session: Session, number: int, lineage: str) -> None:
        self._session, self._number, self._lineage = session, number, lineage
        self._serial = itertools.count()
        self.used_replies: list[tuple[str, tuple[int, ...]]] = []
        """The task and the clients of each update that the round has used so far."""

    def new_name(self) -> str:
        """A resumed run may get other bits for the same tasks, so what follows from replies is
        also named by its launch. What follows from the checkpoint alone finds earlier work.
        """
        replies = (self._session.launch, self.used_replies) if self.used_replies else []
        lineage = self._lineage, self._session.revision
        return stamped(self._number, digest(lineage, replies, next(self._serial)))

    def keep(self, tensors: Tensors) -> StoredTensors:
        """`Round.keep`. A reply's tensors get a new name: under theirs, the site holds a patch."""
        if isinstance(tensors, StoredTensors) and not is_reply_blob(tensors.name):
            return tensors
        return self._session.store.put(self.new_name(), tensors)

    def publish(
        self, tensors: Tensors, previous: StoredTensors | None, name: str | None = None
    ) -> StoredTensors:
        """Store them with the patch from `previous`, for the sites that hold that."""
        name, patched = name or self.new_name(), not self._session.all_local
        return publish_exactly(self._session.store, name, tensors, previous, patched=patched)


def checked_model(tensors: Tensors, layout: Layout, algorithm: Algorithm, number: int) -> Tensors:
    """The algorithm's tensors in the model's own order and dtypes, and finite."""
    if isinstance(tensors, StoredTensors) and tensors.has_layout(layout):
        return tensors
    try:
        cast = {n: tensors[n].to(spec.dtype) for n, spec in layout.items() if n in tensors}
        check_tensors("model", cast, layout)
    except (BadReplyError, TypeError) as error:
        raise FedspanError(
            f"{type(algorithm).__name__} gave no usable model in round {number}: {error}"
        ) from None
    return cast


def checked_json(values: Mapping[str, object], what: str) -> Json:
    try:
        return dict(json.loads(json.dumps(values, allow_nan=False)))
    except (TypeError, ValueError) as error:
        raise FedspanError(f"an algorithm's {what} must be plain, finite values: {error}") from None
