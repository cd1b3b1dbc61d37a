"""Which reader opens a source."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice

from endpoint_functions.common.directory import entering_any_directory
from endpoint_functions.common.errors import FedspanError, did_you_mean
from endpoint_functions.common.names import import_by_name
from endpoint_functions.common.torch_settings import lasting
from endpoint_functions.data.description import is_dataset
from endpoint_functions.data.images.listed import image_column
from endpoint_functions.data.named import leaf
from endpoint_functions.data.named import lookup as named
from endpoint_functions.data.sources.fields import TrainTest
from endpoint_functions.data.sources.files import suffix, walk
from endpoint_functions.data.sources.formats import (
    ARRAYS,
    AUDIO,
    IMAGES,
    MAYBE_TABLES,
    REFUSED,
    TABLES,
    TOKENS,
    refuse_format,
)
from endpoint_functions.data.sources.request import Request
from endpoint_functions.data.tables.chunks import Chunk, Table
from endpoint_functions.data.tables.frames import is_frame, with_frames


@dataclass(frozen=True)
class Rule:
    """A reader, as "module:function", and the conditions that must all hold to choose it."""

    reader: str
    target: str | None = None  # the objective's `target`
    option: str | None = None  # an option that the `Data` has
    suffixes: tuple[str, ...] = ()  # of the file, or of most files in the folder


# The first rule that holds is used. Put those without suffixes first: they outrank data set names.
RULES = [
    Rule("images.detection:read", target="boxes"),
    Rule("images.masks:read", target="masks"),
    Rule("audio.speech:read", target="transcripts"),
    Rule("custom.environments:read", target="returns"),
    Rule("text.dialogue_tables:read", option="messages"),
    Rule("text.dialogue_tables:read", option="prompt"),
    Rule("text.dialogue_tables:read", option="response"),
    Rule("text.table_columns:read", option="text"),
    Rule("text.token_files:read", target="tokens", suffixes=TOKENS),
    Rule("text.table_columns:read", target="tokens", suffixes=(*TABLES, ".json")),
    Rule("text.plain_files:read", target="tokens", suffixes=(".txt",)),
    Rule("text.plain_files:read", target="tokens"),
    Rule("tables.source:read_image_folder", suffixes=IMAGES),
    Rule("audio.class_folders:read", suffixes=AUDIO),
    Rule("tables.source:read", suffixes=TABLES),
    Rule("arrays.reader:read", suffixes=ARRAYS),
    Rule("named.leaf:read", suffixes=(".json",)),
]


def read(request: Request) -> TrainTest:
    try:
        reader, called = _choose(request)
        splits: TrainTest = import_by_name(__package__, reader)(called)
    except OSError as error:
        if not isinstance(request.source, str):
            raise  # from the user's own function, whose traceback says more
        raise FedspanError(
            f"cannot read {error.filename or request.source}: {error.strerror or error}. "
            "Check the file, and that the site's user may read it."
        ) from error
    return splits


def table_chunks(request: Request) -> Iterator[Chunk] | None:
    """The rows of a table of inputs, its test split last, with no label needed. Else None."""
    reader, request = _choose(request)
    if reader not in ("tables.source:read", "named.leaf:read"):
        return None
    splits = request.each_split(lambda path: Table(path, request))
    tables = [table for table in splits if table is not None]
    if reader == "named.leaf:read" and next(leaf.users(tables[0].path, request), None):
        return None
    rows = chain.from_iterable(tables)
    first = next(rows)
    return None if image_column(first, request) else chain([first], rows)


def _choose(request: Request) -> tuple[str, Request]:
    """The reader, and the request for it. A data function is called, since its result decides."""
    if isinstance(request.source, str):
        return _for_path(request), request
    value = request.source
    if callable(value) and not is_dataset(value):
        with lasting(), entering_any_directory():
            value = value()
    splits = value if isinstance(value, tuple | list) and len(value) == 2 else (value,)
    if not any(map(is_frame, splits)):
        return "custom.dataset:read", replace(request, source=value)
    reader = next(r.reader for r in _rules(request) if not r.suffixes or ".csv" in r.suffixes)
    if "table" not in reader:
        raise FedspanError("this objective needs files or a Dataset, not a DataFrame.")
    return reader, with_frames(request, *splits)


def _rules(request: Request) -> list[Rule]:
    return [
        rule
        for rule in RULES
        if rule.target in (None, request.target) and rule.option in (None, *request.options)
    ]


def _for_path(request: Request) -> str:
    rules = _rules(request)
    if rules and not rules[0].suffixes:
        return rules[0].reader
    if named.knows(request.source):
        return "named.lookup:read"
    path = request.path
    if not path.exists():
        raise FedspanError(
            f"{request.source!r} is not a data set's name, and there is no file or folder at "
            f"{request.places}.{did_you_mean(request.source, named.names())} "
            "A path is read at the site, so give it as the site sees it."
        )
    files = list(islice(walk(path), 1000))
    known = {ending for rule in rules for ending in rule.suffixes} | REFUSED.keys()
    found = Counter(ending for ending in map(suffix, files) if ending in known)
    commonest = max(found, key=lambda ending: (found[ending], ending not in REFUSED), default=None)
    for rule in rules:
        if not rule.suffixes or commonest in rule.suffixes:
            return rule.reader
    for file in files:
        refuse_format(file)
    as_table = suffix(path) in MAYBE_TABLES or request.options.keys() & {"header", "prepare"}
    if as_table and path.is_file():
        return "tables.source:read"
    raise FedspanError(
        f"{path} holds no data in a format that fedspan reads for this objective "
        f"({' '.join(sorted(known - REFUSED.keys()))}). "
        "For another format, give a function that returns a Dataset or a DataFrame."
    )
