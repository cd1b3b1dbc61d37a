"""Natural clients: samples go where their writer, speaker or patient goes."""

from pathlib import Path

import numpy as np

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.samples import Rows
from endpoint_functions.data.sources.fields import RawData
from endpoint_functions.data.sources.names import Categorical, class_name
from endpoint_functions.data.sources.request import Request
from endpoint_functions.data.splits.split import Split
from endpoint_functions.data.tables.cells import text
from endpoint_functions.data.tables.chunks import chunks


def parts_by_owner(
    split: Split, sources: tuple[RawData, RawData], rows: tuple[Rows, Rows], root: str | None
) -> tuple[Rows, Rows]:
    """The part of each training and test row. With fewer parts than owners, owners share one."""
    if split.scheme == "column":
        train, test = (source.column(split.argument) for source in sources)
    else:
        file = Request(split.argument, root).path
        mapping = _read_mapping(file)
        train, test = (_mapped(source, mapping, file) for source in sources)
    counted = np.concatenate(rows) if sources[0] is sources[1] else rows[0]
    present = np.unique(train.codes[counted])
    if split.n > len(present):
        raise FedspanError(
            f"{split} asks for more clients than the {len(present)} that the data has. "
            f"Split it into {len(present)} or fewer."
        )
    if split.n < len(present):
        present = np.random.RandomState(split.seed).permutation(present)
    turn = {train.names[code]: position for position, code in enumerate(present.tolist())}
    for name in (*test.names, *train.names):  # those who have only test samples are dealt last
        turn.setdefault(name, len(turn))

    def parts(owners: Categorical, chosen: Rows) -> Rows:
        return np.array([turn[name] % split.n for name in owners.names], np.int64)[
            owners.codes[chosen]
        ]

    return parts(train, rows[0]), parts(test, rows[1])


def _read_mapping(file: Path) -> dict[str, str]:
    """Each sample's client, from FedScale's two columns, else from the first two."""
    mapping: dict[str, str] = {}
    for chunk in chunks(file):
        names = list(chunk.columns)
        if len(names) < 2:
            raise FedspanError(f"{chunk.file} needs the columns client_id and sample_path.")
        client = next((name for name in names if name in ("client_id", "client")), names[0])
        others = [name for name in names if name != client]
        sample = "sample_path" if "sample_path" in others else others[0]
        pairs = zip(chunk.columns[client], chunk.columns[sample], strict=True)
        for index, (owner, path) in enumerate(pairs):
            owner, path = class_name(text(owner)), text(path).replace("\\", "/").removeprefix("./")
            if not owner or mapping.setdefault(path.lstrip("/"), owner) != owner:
                raise chunk.error(index, client, "each sample needs exactly one client.")
    return mapping


def _mapped(source: RawData, mapping: dict[str, str], file: Path) -> Categorical:
    if source.paths is None:
        raise FedspanError(
            "a mapping names files, and these samples are not files. Split by column:NAME."
        )

    def owner(path: str) -> str:
        steps = Path(path).absolute().parts[1:]
        for start in range(len(steps)):
            if (ending := "/".join(steps[start:])) in mapping:
                return mapping[ending]
        raise FedspanError(f"{file} gives no client for {path}. Add it, or remove the sample.")

    return Categorical.of(map(owner, source.paths))
