"""A session for one question, which leaves nothing behind here or at the sites."""

import secrets
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from endpoint_functions.privacy.settings import Privacy
from endpoint_functions.train.settings import Training
from orchestrator.session.masked_pool import check_site_count
from orchestrator.session.placement import placed
from orchestrator.session.session import Session
from orchestrator.storage.blobs import BlobStore
from orchestrator.storage.files import BLOBS
from orchestrator.support.threads import torch_threads
from orchestrator.training.config import check_type
from orchestrator.transport.channel import Channel
from orchestrator.transport.site_spec import SiteSpec


@contextmanager
def temporary_session(
    sites: Sequence[tuple[SiteSpec, Channel]], training: Training, *, secure_sum: bool
) -> Iterator[Session]:
    """A study's secure sum and privacy hold for it without being asked for."""
    check_type("training", training, Training, "Training(lr=0.05)")
    check_type("secure_sum", secure_sum, bool, "True")
    studies = list(filter(None, (spec.study for spec, _ in sites)))
    secure_sum = secure_sum or any(study.secure_sum for study in studies)
    if secure_sum:
        check_site_count(sum(spec.trains for spec, _ in sites))
    with tempfile.TemporaryDirectory(prefix="fedspan-") as name, torch_threads(1):
        folder = Path(name)
        (folder / BLOBS).mkdir()
        session = Session(
            placed(sites),
            run=secrets.token_hex(8),
            folder=folder,
            store=BlobStore(folder / BLOBS),
            training=training,
            secure_sum=secure_sum,
        )
        if studies and studies[0].privacy:  # its sites refuse any question without it
            session.privacy = Privacy.from_json(studies[0].privacy)
        with closing(session):
            try:
                yield session
            except Exception:  # not after Ctrl-C, which must not wait for the sites
                session.clear_workspaces()
                raise
            session.clear_workspaces()
