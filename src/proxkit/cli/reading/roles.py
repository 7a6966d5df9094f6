"""Heuristics that exclude columns from the predictors: constants, identifiers, row counters and free text."""

import re

import numpy as np

from proxkit.core.types import Array
from proxkit.tabular.variable import Variable

MAX_LEVELS = 2000
_ID_KEYWORDS = {"id", "uid", "uuid", "guid", "identifier", "rowid", "rownames"}
_NUMBERING_KEYWORDS = {"number", "no", "nr", "num", "#", "key", "idx"}
_ENTITY_NAMES = {"subject", "participant", "respondent", "patient", "person", "customer", "user", "case", "sample"}
_ID_PREFIXES = {
    "account", "animal", "client", "company", "cust", "device", "doc", "emp", "employee", "event", "family", "firm",
    "hh", "household", "image", "invoice", "item", "loan", "member", "movie", "object", "order", "passenger", "player",
    "post", "product", "record", "school", "session", "site", "station", "store", "student", "subj", "ticket",
    "transaction", "trip", "visit",
}  # fmt: skip
_MIN_ENTITY_COUNT = 15
_INDEX_COLUMN_NAMES = {"index", "row", "obs", "observation", "record", "serial", "unnamed 0", "index level 0"}


def tokenize_name(name: str) -> list[str]:
    return re.findall(r"[^\W_]+|#", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def is_identifier_name(name: str) -> bool:
    words = tokenize_name(name)
    return bool(_ID_KEYWORDS.intersection(words[:1] + words[-1:])) or " ".join(words) in _INDEX_COLUMN_NAMES


def _get_observed_values(variable: Variable) -> Array:
    return variable.values[~is_missing] if (is_missing := variable.is_missing).any() else variable.values


def get_unusable_reason(variable: Variable) -> str | None:
    """Return "empty" or "constant" if the column carries no information, or else None."""
    observed = _get_observed_values(variable)
    if not len(observed):
        return "empty"
    has_missing_level = variable.kind == "category" and len(observed) < len(variable.values)
    return "constant" if observed.min() == observed.max() and not has_missing_level else None


def get_exclusion_reason(variable: Variable) -> str | None:
    """Return the reason to exclude the column unless ``--keep`` names it, or None."""
    observed = _get_observed_values(variable)
    if variable.kind == "category":
        level_count = len(variable.levels)
        if 2 * len(observed) < len(variable.values):
            return "mostly empty text"
        is_mostly_unique = (2 * level_count > len(observed) and level_count > 10) or level_count == len(observed) > 5
        if is_identifier(variable) or is_mostly_unique:
            return "identifier or free text"
        return f"over {MAX_LEVELS:,} categories" if level_count > MAX_LEVELS else None
    if variable.kind != "number" or (observed[:100] % 1).any() or (observed % 1).any():
        return None
    distinct_count, span = len(np.unique(observed)), np.ptp(observed) + 1
    if is_identifier_name(variable.name) and distinct_count > 2:
        return "identifier"
    if observed.min() > 1800 and observed.max() < 2100:  # Years are consecutive too.
        return None
    is_unique = distinct_count == len(observed) >= 8
    is_sequential = np.mean(np.abs(np.diff(observed)) == 1) > 0.8 and (is_unique or distinct_count > 60)
    if is_sequential or (is_unique and distinct_count == span and (observed.min() in (0, 1) or distinct_count > 60)):
        return "row counter"
    if _is_entity_id(variable.name):
        return "identifier"
    is_dense = distinct_count > max(0.8 * span, _MIN_ENTITY_COUNT, len(observed) / 20)
    return "identifier" if _is_entity_number(variable.name) and (is_dense or is_unique) else None


def _is_entity_id(name: str) -> bool:
    """Match "customerid", but not other words that end in "id", such as "paid" and "lipid"."""
    last_word = "".join(tokenize_name(name)[-1:])
    return last_word.endswith("id") and last_word.removesuffix("id") in _ENTITY_NAMES | _ID_PREFIXES


def _is_entity_number(name: str) -> bool:
    return "".join(tokenize_name(name)[-1:]) in _NUMBERING_KEYWORDS or name.lower() in _ENTITY_NAMES


def is_identifier(variable: Variable) -> bool:
    """Return whether a column labels entities, such as patients, each of which may have several rows."""
    if variable.kind != "category":
        return not get_unusable_reason(variable) and get_exclusion_reason(variable) == "identifier"
    if is_identifier_name(variable.name) or _is_entity_id(variable.name):
        return len(variable.levels) > 2
    # "subject" identifies people if it holds S01 and S02, but not if it holds Art and History.
    is_entity_name = _is_entity_number(variable.name) and len(variable.levels) > _MIN_ENTITY_COUNT
    return is_entity_name and all(re.search(r"\d", level) for level in variable.levels)


def can_be_identifier(name: str) -> bool:
    """Return whether the name alone allows `is_identifier` to hold."""
    return is_identifier_name(name) or _is_entity_id(name) or _is_entity_number(name)
