"""Assembly of linear constraints: one box for the variable, and one two-sided term per distinct matrix."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from proxkit.catalog.affine import Slab
from proxkit.catalog.elastic_net import Box
from proxkit.core.types import Array, Floats, Indices
from proxkit.cvxpy.affine_expression import compress_uniform, concatenate_expressions
from proxkit.cvxpy.composition import MAX_SEPARATE_TERMS, Composer, are_matrices_equal
from proxkit.cvxpy.model import RowBounds
from proxkit.functions.base import Function
from proxkit.linops.operators import Operator


class AssembledTerm(NamedTuple):
    """A term of the objective. ``split_multiplier`` maps its flat multiplier to that of each of its ``sources``."""

    function: Function
    sources: tuple[object, ...] = ()
    split_multiplier: Callable[[Floats], list[Floats]] = lambda _: []


class _Member(NamedTuple):
    """The argument of ``source`` is its offset plus ``scales`` times these ``rows`` of a shared operator."""

    source: RowBounds
    rows: Indices
    scales: Floats

    def compute_row_bounds(self) -> tuple[Floats, Floats]:
        offset, divisors = self.source.argument.offset, np.where(self.scales == 0, 1.0, self.scales)
        first, second = ((bound - offset).ravel() / divisors for bound in (self.source.lower, self.source.upper))
        lower = np.where(self.scales == 0, -math.inf, np.where(divisors > 0, first, second))
        return lower, np.where(self.scales == 0, math.inf, np.where(divisors > 0, second, first))


def assemble_bounds(sources: list[RowBounds], composer: Composer) -> Iterator[AssembledTerm]:
    members = list(filter(None, map(_match_variable_bounds, sources)))
    if members and (box := _merge_members(members, None, composer)) is not None:
        merged_sources = set(box.sources)
        sources = [source for source in sources if source not in merged_sources]
        yield box
    if len(sources) > MAX_SEPARATE_TERMS:
        yield _stack_sources(sources, composer)
        return
    groups: list[tuple[Operator, list[_Member]]] = []
    for source in sources:
        z = source.argument
        operator = composer.build_operator(z, z.leading_sign)
        group = next((group for other, group in groups if are_matrices_equal(other.matrix, operator.matrix)), None)
        if group is None:
            groups.append((operator, group := []))
        group.append(_Member(source, np.arange(z.size), np.full(z.size, z.leading_sign)))
    for operator, group in groups:
        yield _merge_members(group, operator, composer) or _stack_sources([member.source for member in group], composer)


def _match_variable_bounds(source: RowBounds) -> _Member | None:
    """Succeeds unless ``source`` has a row with several variables, or a constant row that is violated."""
    if (selection := source.argument.selection) is None:
        return None
    is_violated = (source.argument.offset < source.lower) | (source.argument.offset > source.upper)
    is_infeasible = (np.ravel(is_violated) & (selection.values == 0)).any()
    return None if is_infeasible else _Member(source, selection.columns, selection.values)


def _stack_sources(sources: list[RowBounds], composer: Composer) -> AssembledTerm:
    operator = composer.build_operator(concatenate_expressions([source.argument for source in sources]))
    ranges = itertools.pairwise(itertools.accumulate((source.argument.size for source in sources), initial=0))
    members = [_Member(s, np.arange(i, j), np.ones(j - i)) for s, (i, j) in zip(sources, ranges, strict=True)]
    term = _merge_members(members, operator, composer)
    assert term is not None
    return term


def _merge_members(members: list[_Member], operator: Operator | None, composer: Composer) -> AssembledTerm | None:
    """Intersect the bounds on each row, or return None if they cross: the solver then certifies the infeasibility."""
    row_count = composer.width if operator is None else operator.shape[0]
    rows, scales = np.concatenate([m.rows for m in members]), np.concatenate([m.scales for m in members])
    lower_entries, upper_entries = map(np.concatenate, zip(*(m.compute_row_bounds() for m in members), strict=True))
    if np.isnan(lower_entries).any() or np.isnan(upper_entries).any():
        raise ValueError("a constraint has a constant or a parameter that is NaN")
    lower, upper = np.full(row_count, -math.inf), np.full(row_count, math.inf)
    np.maximum.at(lower, rows, lower_entries)
    np.minimum.at(upper, rows, upper_entries)
    if (lower > upper).any():
        return None
    is_tightest = lower_entries == lower[rows], upper_entries == upper[rows]
    split = functools.partial(_split_multiplier, rows, scales, is_tightest, [len(m.rows) for m in members])
    return AssembledTerm(_build_set(lower, upper, operator, composer), tuple(m.source for m in members), split)


def _build_set(lower: Array, upper: Array, operator: Operator | None, composer: Composer) -> Function:
    shape = composer.shape if operator is None else operator.dimsd
    lower, upper = (compress_uniform(bound.reshape(shape)) for bound in (lower, upper))
    if operator is None:
        return Box(lower, upper)
    if operator.shape[0] == 1 and (normal := operator.rmatvec(np.ones(1))).any():
        return Slab(normal.reshape(composer.shape), lower, upper)
    return Box(lower, upper).compose(operator)


def _split_multiplier(
    rows: Indices, scales: Floats, is_tightest: tuple[Array, Array], sizes: list[int], multiplier: Floats
) -> list[Floats]:
    """Give the multiplier of each row to the first entry that attains its active bound."""
    candidates = np.flatnonzero(np.where(multiplier[rows] > 0, is_tightest[1], is_tightest[0]) & (scales != 0))
    owners = candidates[np.unique(rows[candidates], return_index=True)[1]]
    values = np.zeros(len(rows))
    values[owners] = multiplier[rows[owners]] / scales[owners]
    return np.split(values, np.cumsum(sizes)[:-1])
