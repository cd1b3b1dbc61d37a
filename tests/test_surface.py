"""A program written against a release keeps working. A name goes only with a changelog entry."""

from pathlib import Path

import pytest

from tests.surface import surface

PROMISED = set(Path(__file__).with_name("surface.txt").read_text().splitlines())


@pytest.mark.slow
def test_every_promised_name_argument_default_and_flag_is_kept():
    assert sorted(PROMISED - surface()) == []


def test_nothing_becomes_public_unnoticed():
    assert sorted(surface() - PROMISED) == []
