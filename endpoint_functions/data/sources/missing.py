"""The spellings of a missing value, in any letter case. docs/reference/data.md lists them."""

MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "?"})
# These are fair names for a category or a class, as in none, mild and severe.
MISSING_NUMBER = MISSING | {"none", "-", "."}
