"""A study: who may ask, what runs, how the data is read, who takes part, and the limits."""

import hashlib
import io
import json
import tokenize
from collections.abc import Callable, Iterator
from datetime import UTC, date, datetime
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, Field, JsonValue, model_serializer, model_validator

from endpoint_functions.common.errors import RefusalError, did_you_mean
from endpoint_functions.study.analyses import NOT_PRIVATE, Analysis
from endpoint_functions.study.values import references

FREE_TRAINING = ("lr", "lr_decay", "epochs", "steps", "batch_size", "accumulate", "eval_batch_size")
"""The researcher may set these to any number. A study fixes the rest of `Training`."""
DATA_OPTIONS = frozenset(
    """augment buckets categorical channels classes decimal dtype encoding event fold fold_seed
    folds group header holdout ignore label messages min_count missing normalize prepare prompt
    quoted relabel response scale sheet size soft source text time tokenizer transform truncate
    uncertain validation vocabulary window""".split()  # noqa: SIM905
)
"""How a study may read data. None of them names a place, or divides the data."""
SITE_PATHS = ("test", "images", "embeddings", "tokenizer")
"""Options that name a file or folder, which only the site can give."""

Key = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Name = Annotated[str, Field(min_length=1, max_length=200)]
Options = dict[Name, JsonValue]


def _checked_day(text: str) -> str:
    return date.fromisoformat(text).isoformat()


def _checked_source(text: str) -> str:
    """Python obeys a line that declares another encoding, and would run other text than is read."""
    try:
        encoding, _ = tokenize.detect_encoding(io.BytesIO(text.encode()).readline)
    except SyntaxError:
        encoding = "unknown"
    if encoding not in ("utf-8", "utf-8-sig"):
        raise ValueError("it declares another encoding than UTF-8")
    return text


class Closed(BaseModel, extra="forbid", strict=True, frozen=True, allow_inf_nan=False):
    """A table that takes no keys beyond its fields."""


class StudySite(Closed, frozen=True):
    name: Name
    address: Annotated[str, Field(pattern=r"^[0-9a-f-]{36}:[0-9a-f]{64}$")]
    role: Literal["train", "test"] = "train"
    data: Options = {}
    training: Options = {}
    """Where it differs from the study's."""
    store: Name | None = None
    identity: Name | None = None
    """The researcher's name for the Globus client that submits there."""

    @property
    def key(self) -> str:
        return self.address.partition(":")[2]

    @model_validator(mode="after")
    def _reads_only_what_the_site_names(self) -> Self:
        for option, value in self.data.items():
            is_built_in = option == "tokenizer" and value in ("bytes", "words")
            if option in SITE_PATHS and not is_built_in:
                raise ValueError(
                    f"{option} names a place at the site. Leave it out: the site gives it when it "
                    f"approves, as --path {option}=PATH"
                )
            if option == "root" or (option == "source" and not isinstance(value, dict)):
                raise ValueError(f"a locked site names its own data. Leave out {option}")
            if option not in DATA_OPTIONS:
                hint = did_you_mean(option, DATA_OPTIONS)
                raise ValueError(f"a study cannot give the data the option {option}.{hint}")
        return self


class Study(Closed, frozen=True):
    """Everything that a site approves. Its `code` covers all of it.

    The model, objective and learner are {"name": ..., "options": {...}} where they are built in.
    Otherwise they are values that name code, as `values` describes.
    """

    researcher: Key
    expires: Annotated[str, AfterValidator(_checked_day)] | None = None
    """The last day, in UTC. Without one, an approval lasts for a year."""
    min_samples: Annotated[int, Field(ge=1, le=10**9)] = 20
    min_count: Annotated[int, Field(ge=1, le=10**9)] = 5
    model: Options
    pretrained: bool = False
    architecture: Options = {}
    """What a published model adds to the schema, since a site builds the model from that."""
    objective: Options
    algorithm: Options
    learner: Options
    personal: bool = False
    """Whether each site trains a model of its own, which it sends when a run ends."""
    asks: list[Annotated[str, Field(pattern=r"^[A-Za-z]\w*$")]] = []
    """The learner's methods that `Round.ask` may call."""
    training: Options = {}
    """The fields of `Training` that are neither free nor at their defaults."""
    secure_sum: bool = False
    privacy: Options | None = None
    calls: list[Options] = []
    analyses: Annotated[list[Analysis], Field(max_length=100)] = []
    has_model: bool = True
    """Otherwise it is of its analyses alone, and nothing is trained or evaluated."""
    sites: Annotated[list[StudySite], Field(min_length=1, max_length=1000)]
    others: list[Name] = []
    """Sites that take part without being locked."""
    files: dict[
        Annotated[str, Field(pattern=r"^(\w+/)*\w+\.py$")],
        Annotated[str, AfterValidator(_checked_source)],
    ] = {}

    @model_validator(mode="after")
    def _holds_together(self) -> Self:
        for what in ("name", "key"):
            if len({getattr(site, what) for site in self.sites}) < len(self.sites):
                raise ValueError(f"two sites have one {what}")
        if self.min_samples < self.min_count:
            raise ValueError(
                "an update tells how many samples it covers, so min_samples must be at least "
                f"min_count, {self.min_count}"
            )
        if len(self.modules) < len(self.files):
            raise ValueError("two files are one module")
        for value in self._values():
            for reference in references(value):
                if reference.partition(":")[0] not in self.modules:
                    raise ValueError(f"it names {reference}, which is in none of its files")
        if not all("code" in function for function in self.calls):
            raise ValueError("calls must name functions")
        if self.secure_sum and self.others:
            raise ValueError(f"a secure sum needs every site's key, and {self.others[0]!r} is open")
        if self.calls and self.privacy:
            raise ValueError("what calls return would have no noise. Leave them out")
        if self.analyses and self.privacy:
            raise ValueError(NOT_PRIVATE)
        if self.others and self.analyses:
            raise ValueError(f"an analysis needs a secure sum, and {self.others[0]!r} is open")
        if self.privacy and self.privacy.get("epsilon") is None:
            raise ValueError("privacy needs epsilon, which is the budget that a site enforces")
        return self

    @model_serializer(mode="wrap")
    def _as_format_1_where_it_can_be(self, dump: Callable[[Self], Options]) -> Options:
        """A study without analyses thus has the code that it had before there were any."""
        later = () if self.analyses or not self.has_model else ("analyses", "has_model")
        return {name: value for name, value in dump(self).items() if name not in later}

    def check_names(self, analysis: Analysis) -> None:
        if self.privacy:
            raise RefusalError(NOT_PRIVATE)
        if analysis not in self.analyses:
            named = "; ".join(map(str, self.analyses)) or "no analysis"
            raise RefusalError(
                f"study {self.code} does not include {analysis}. It names {named}. Add it to the "
                f"experiment under {analysis.method}, and ask the sites to approve the new study"
            )

    def _values(self) -> Iterator[Any]:
        for part in (self.model, self.objective, self.learner):
            match part:
                case {"name": str(), "options": dict(options), **rest} if not rest:
                    yield from () if part is self.model else options.values()
                case {"code": _} | {"loss": _}:
                    yield part
                case _:
                    raise ValueError("a model, objective or learner is a name or code")
        yield from [*self.calls, *self.training.values()]
        for site in self.sites:
            yield from [*site.data.values(), *site.training.values()]

    @cached_property
    def modules(self) -> dict[str, str]:
        """Each file's path, by the name under which it is imported."""
        return {
            path.removesuffix(".py").removesuffix("/__init__").replace("/", "."): path
            for path in self.files
        }

    @cached_property
    def code(self) -> str:
        """128 bits of a SHA-256, in groups that can be read out."""
        digits = sha256_of(self.model_dump())[:32]
        return "-".join(digits[start : start + 4] for start in range(0, 32, 4))

    @property
    def is_private(self) -> bool:
        """Privacy by client hides whether a site took part, and has no budget for a patient."""
        return self.privacy is not None and self.privacy.get("unit") != "client"

    def reads_with_code(self, site: StudySite) -> bool:
        """The objective says what to read as the target."""
        return "name" not in self.objective or any(references([*site.data.values()]))

    def has_expired(self) -> bool:
        return self.expires is not None and has_passed(self.expires)

    def site_with(self, key: str) -> StudySite | None:
        return next((site for site in self.sites if site.key == key), None)


def has_passed(day: str) -> bool:
    return datetime.now(UTC).date().isoformat() > day


def sha256_of(value: Any) -> str:
    text = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()
