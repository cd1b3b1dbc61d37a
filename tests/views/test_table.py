"""The one class of table."""

import csv
from pathlib import Path

import pandas as pd
import pytest
from markdown_it import MarkdownIt

from orchestrator import FedspanError
from orchestrator.views.table import Table

NAMES = ["=1+1", "a|b *c* _d_", "<script>x</script>", r"\input{x} 5% $a^2$", "[l](http://a.b)"]


@pytest.fixture
def table():
    return Table([{"name": name, "mean": 1 / 3, "std": None} for name in NAMES], ["<b>n</b> #1"])


def test_it_is_a_list_of_dicts_whose_csv_keeps_every_digit(table):
    assert pd.DataFrame(table).equals(pd.DataFrame(table.rows))
    table.save("t.csv")
    with Path("t.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [row["name"] for row in rows] == ["'=1+1", *NAMES[1:]]
    assert float(rows[0]["mean"]) == 1 / 3


def test_markdown_reads_back_as_the_same_text(table):
    table.save("t.md")
    tokens = MarkdownIt().enable("table").parse(Path("t.md").read_text())
    parts = [part for token in tokens for part in token.children or ()]
    assert {part.type for part in parts} == {"text"}
    cells = [text for name in NAMES for text in (name, "0.3333")]
    assert [part.content for part in parts] == ["name", "mean", "std", *cells, "<b>n</b> #1"]


def test_latex_and_html_hold_no_command_of_the_users(table):
    table.save("t.tex")
    text = Path("t.tex").read_text()
    assert r"\textbackslash{}input\{x\} 5\% \$a\textasciicircum{}2\$ & 0.3333 &  \\" in text
    assert "\n{[}l]" in text
    assert "<script>" not in table._repr_html_() and "<b>" not in table._repr_html_()
    assert all(name in repr(table) for name in NAMES)


def test_a_wrong_path_is_explained(table):
    with pytest.raises(FedspanError, match=r"\.csv, \.md or \.tex"):
        table.save("t.docx")
    with pytest.raises(FedspanError, match="cannot be written"):
        table.save("no/such/t.md")
