"""From a `Data` description to batches, at the site.

    Data --reader--> RawData(inputs: Field, targets: Field) --holdout, split--> a client's rows
    Field.summarize --survey, merge--> Encoder.agree --> schema --> Preprocessor
    Field.read(rows) --> raw samples --Encoder.encode--> Samples

There are two halves. A `Field` belongs to a site: it opens files, summarizes them and reads raw
samples. An `Encoder` belongs to the model: it is made from the schema alone, and turns raw samples
into tensors. `Preprocessor(schema)` gives a model's encoders. Small data is encoded once and stays
on the device (`Resident`); the rest is encoded by the batch, on the CPU.

Holding out, groups, splits, relabelling, caching and merging summaries work on row numbers, once
for every kind of data. To add a kind:

- A format is a function `read(request) -> (train, test or None)` and a `Rule` in `readers.RULES`,
  which picks it by the objective's `target`, by an option, by name or by file suffix. It takes its
  options with `request.option(...)`; one that nobody takes is refused. `request.each_split` finds
  `train` and `test` entries in a folder, `tables.chunks` streams any table, after `prepare`,
  and `targets.fields.from_cells` makes whichever targets the objective wants.
- A new sort of input or target is a `Field`, an `Encoder` and a line in `preprocessor.KINDS`. Its
  summary follows the rules in `survey.summaries`, so it needs no merging code, and asks
  `survey.disclosure` before it names anything. A field that gives the whole batch, as running text
  does, is a `RawData` with no targets.

The readers build on `sources` and `preprocessor`, and never import `readers`, `loading` or
`survey.schema`, which stand above them.
"""

from endpoint_functions.data.description import Data, as_data
from endpoint_functions.data.loading import forget, load, load_test
from endpoint_functions.data.named.lookup import stage
from endpoint_functions.data.preprocessor import Preprocessor
from endpoint_functions.data.samples import Batch, Samples
from endpoint_functions.data.survey.notice import what_leaves
from endpoint_functions.data.survey.schema import agree_schema

__all__ = [
    "Batch",
    "Data",
    "Preprocessor",
    "Samples",
    "agree_schema",
    "as_data",
    "forget",
    "load",
    "load_test",
    "stage",
    "what_leaves",
]
