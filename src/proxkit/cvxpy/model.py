"""The terms and constraints of a translated problem, before they are assembled into one objective."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from proxkit.core.types import Array, Floats, Indices
from proxkit.cvxpy.affine_expression import AffineExpression
from proxkit.functions.base import Function
from proxkit.linalg.kkt.base import Matrix


class UnsupportedExpressionError(Exception):
    """The problem needs a cone or an expression that only CVXPY's full conic reduction handles."""


class WeightedTerm(NamedTuple):
    """A sum over the entries of ``argument``, with one weight per entry."""

    argument: AffineExpression
    weights: Floats


class NormTerm(NamedTuple):
    """The sum of the Euclidean norms of the groups of ``argument``, with one weight per group."""

    argument: AffineExpression
    labels: Indices
    weights: Floats
    axis: int | None = None  # The axis along which the groups lie, if they do.


class QuadraticTerm(NamedTuple):
    """``z' hessian z / 2`` for the flat ``argument`` z."""

    argument: AffineExpression
    hessian: Matrix


@dataclass(frozen=True, eq=False)
class FunctionTerm:
    function: Function
    argument: AffineExpression
    is_even: bool = False


@dataclass(frozen=True, eq=False)
class RowBounds:
    """``lower <= argument <= upper``."""

    argument: AffineExpression
    lower: Array
    upper: Array


@dataclass(frozen=True, eq=False)
class ConeRows:
    """Each row of the matrix ``argument`` is in a second-order cone."""

    argument: AffineExpression


# Returns the flat multiplier of a `FunctionTerm`, `RowBounds` or `ConeRows`, with respect to its argument.
type GetMultiplier = Callable[[Any], Floats]
# Returns a dual value in the format of `Constraint.save_dual_value`.
type DualReader = Callable[[GetMultiplier], Array]


@dataclass
class Model:
    width: int  # The number of scalar variables, auxiliary ones included.
    constant: float = 0.0
    linear_terms: list[WeightedTerm] = field(default_factory=list)
    absolute_terms: list[WeightedTerm] = field(default_factory=list)
    square_terms: list[WeightedTerm] = field(default_factory=list)
    norm_terms: list[NormTerm] = field(default_factory=list)
    quadratic_terms: list[QuadraticTerm] = field(default_factory=list)
    function_terms: list[FunctionTerm] = field(default_factory=list)
    row_bounds: list[RowBounds] = field(default_factory=list)
    cone_rows: list[ConeRows] = field(default_factory=list)
    dual_readers: dict[int, DualReader] = field(default_factory=dict)  # By the id of each constraint.
    # The columns of each symmetric variable whose symmetry no term enforces yet, by its first column.
    symmetric_columns: dict[int, Indices] = field(default_factory=dict)
    has_spectral_terms: bool = False
    has_exponential_terms: bool = False
