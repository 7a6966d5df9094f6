"""The calls that the families share: `minimize` with every method, black boxes, `admm`, networks and sites."""

import functools
import operator

import numpy as np

import proxkit as pk
from proxkit.planning.rules import METHODS
from tests.accuracy_contract.atoms import SQUARES
from tests.accuracy_contract.checker import SolveOutput
from tests.accuracy_contract.problem import Constraint

TOL = 1e-6
LOOSE_TOL = 1e-3
# Iteration limits, unlike time limits, give the same result on every run. They keep a solve near 50 ms on average.
_AUTO_MAX_ITER = 1500
_DEFAULT_MAX_ITER = 250
_MAX_ITER = {"subgradient": 30, "stochastic": 5, "smoothing": 100, "bundle": 40, "proximal-point": 30}
_MAX_ITER |= {"ista": 100, "douglas-rachford": 60, "davis-yin": 60}
_BLACK_BOX_MAX_ITER = 150
_ITERATED_PROX_MAX_ITER = 12
_LARGE_BUNDLE_MAX_ITER = 5
_ADMM_CALL_MAX_ITER = 150


def add_functions(functions):
    return functools.reduce(operator.add, functions)


def build_box(matrix, lower, upper):
    """Return `lower <= matrix @ x <= upper`. With an integer `matrix` these are bounds, which must hold exactly."""
    return Constraint(pk.Box(lower, upper), matrix, lower, upper, is_bound=isinstance(matrix, int))


def get_indicators(problem):
    return [constraint.function for constraint in problem.constraints if constraint.function is not None]


def read_result(problem, result, tol, **fields):
    return SolveOutput(problem, result.x, tol, result.gap, result.fun, result.success, result.status)._replace(**fields)


def build_minimize_solves(problem, rng, *, tol=TOL, start=None, far_start_factor=1e6, has_black_boxes=True):
    """Return the solves of `problem` by name. Each returns a `SolveOutput`, or None if its method does not apply."""
    functions = [term.function for term in problem.terms] + get_indicators(problem)
    x0 = np.zeros(problem.shape, problem.origin.dtype) if start is None else start
    direction = np.abs(rng.standard_normal(x0.size)) if start is not None else rng.standard_normal(x0.size)
    far_x0 = x0 + (far_start_factor * problem.variable_scale * direction).reshape(problem.shape)
    solve = functools.partial(_minimize, problem, functions, x0=x0, tol=tol)

    solves = {"minimize/auto": functools.partial(solve, max_iter=_AUTO_MAX_ITER)}
    solves["minimize/auto/far-start"] = functools.partial(solve, x0=far_x0, max_iter=_DEFAULT_MAX_ITER)
    solves["minimize/auto/truncated"] = functools.partial(solve, max_iter=int(rng.choice([0, 1, 2, 3, 5, 12])))
    solves["minimize/auto/loose"] = functools.partial(solve, tol=LOOSE_TOL, max_iter=_DEFAULT_MAX_ITER)
    for method in METHODS:
        max_iter = _MAX_ITER.get(method, _DEFAULT_MAX_ITER)
        if _has_iterated_prox(problem, method):
            if not _is_small_and_well_scaled(problem):
                continue
            max_iter = _ITERATED_PROX_MAX_ITER
        if method == "bundle" and x0.size > 300:
            max_iter = _LARGE_BUNDLE_MAX_ITER
        solves[f"minimize/{method}"] = functools.partial(solve, method=method, max_iter=max_iter)
    for variant in ("truncated", "loose"):
        solves[f"minimize/interior-point/{variant}"] = functools.partial(
            solves[f"minimize/auto/{variant}"], method="interior-point"
        )
    if has_black_boxes:
        solves |= _build_black_box_solves(problem, tol, {"": x0, "/far-start": far_x0})
    if (loss := problem.terms[0]).atom is SQUARES and "black-box/indicator" in solves:
        # The loss has no gradient at its own minimizer, so a residual test can pass outside the constraints.
        loss_minimizer = np.linalg.lstsq(loss.map.double_matrix.toarray(), loss.map.double_offset)[0]
        for name in ("minimize/auto/far-start", "black-box/indicator/far-start"):
            solves[name.replace("far", "unconstrained")] = functools.partial(solves[name], x0=loss_minimizer)
    if len(problem.shape) == 1 and len(problem.terms) > 1 and not np.iscomplexobj(problem.origin):
        solves["admm"] = functools.partial(_solve_admm, problem, x0, tol)
    return solves


def build_network_solve(problem, node_functions):
    """Return a solve on a path graph. `node_functions` add up to the terms; every node gets all the constraints."""

    def solve():
        objectives = [add_functions([function, *get_indicators(problem)]) for function in node_functions]
        edges = [(index, index + 1) for index in range(len(objectives) - 1)]
        result = pk.minimize_network(objectives, edges, np.zeros(problem.shape), tol=TOL, max_iter=_DEFAULT_MAX_ITER)
        return read_result(problem, result, TOL)

    return solve


def fit_sites(estimator, sites, method):
    """Turn off the disclosure check, since the sites are small."""
    return pk.fit_sites(estimator, sites, method=method, min_count=0)


def _has_iterated_prox(problem, method):
    """Return whether `method` runs an inner loop that `max_iter` does not bound, and that can take minutes."""
    if method == "bundle":
        indicators = get_indicators(problem)
        return len(indicators) > 1 or not all(indicator.traits.has_prox for indicator in indicators)
    if method in ("ista", "fista"):
        functions = [term.function for term in problem.terms if not term.atom.is_smooth] + get_indicators(problem)
        x = np.zeros(problem.shape, problem.origin.dtype)
        return bool(functions) and not sum(functions).specialize_for(x).traits.has_prox
    if method not in ("douglas-rachford", "davis-yin"):
        return False
    terms = [term for term in problem.terms if method == "douglas-rachford" or not term.atom.is_smooth]
    functions = [term.function for term in terms] + get_indicators(problem)
    return len(functions) > 2 or not all(function.traits.has_prox for function in functions)


def _is_small_and_well_scaled(problem):
    is_small = problem.status == "solvable" and problem.origin.size <= 14 and len(problem.constraints) < 2
    loss = problem.terms[0]
    return is_small and loss.atom is SQUARES and np.linalg.cond(loss.map.double_matrix.toarray()) < 20


def _minimize(problem, functions, *, x0, tol, max_iter, method="auto", omitted_constant=0.0, **fields):
    objective = add_functions(functions)
    if method != "auto":
        try:
            pk.explain(objective, x0, method)
        except ValueError:
            return None
    result = pk.minimize(objective, x0, method=method, tol=tol, max_iter=max_iter)
    return read_result(problem, result, tol, fun=result.fun + omitted_constant, **fields)


def _solve_admm(problem, x0, tol):
    """Split the first term off as `g(z)`, subject to `A x - z = b`."""
    split_term, *other_terms = problem.terms
    if split_term.atom.function is None:
        return None
    f = add_functions([term.function for term in other_terms] + get_indicators(problem))
    g, affine_map = split_term.weight * split_term.atom.function, split_term.map
    matrix = affine_map.double_matrix.toarray() if x0.size <= 100 else affine_map.double_matrix
    result = pk.admm(f, g, matrix, -1, affine_map.double_offset, x0, tol=tol, max_iter=_ADMM_CALL_MAX_ITER)
    return read_result(problem, result, tol, split=(split_term, result.z))


def _wrap_terms(wrapper, terms):
    """Return the sum of `terms` as one `Smooth` or `Nonsmooth` black box."""
    parts = [(term.weight, term.atom, term.map.double_matrix.toarray(), term.map.double_offset) for term in terms]

    def compute_value(x):
        return sum(weight * atom.compute_value(A @ x.ravel() - b) for weight, atom, A, b in parts)

    def compute_subgradient(x):
        gradient = sum(
            weight * (atom.compute_subgradient(A @ x.ravel() - b) @ A.conj()) for weight, atom, A, b in parts
        )
        return (gradient if np.iscomplexobj(x) else gradient.real).reshape(x.shape)

    return wrapper(compute_value, compute_subgradient)


def _wrap_constraint(constraint):
    """Return a box or a Euclidean ball as a `Nonsmooth` indicator with a projection; other sets stay as they are."""
    lower, upper, affine_map = constraint.lower, constraint.upper, constraint.map
    if constraint.function is None or constraint.norm not in (None, 2) or constraint.is_equality.any():
        return constraint.function

    def project(v, _step):
        return v / max(1, np.linalg.norm(v) / upper[0]) if constraint.norm else v.clip(lower, upper)

    def compute_value(v):
        is_inside = np.linalg.norm(v) <= upper[0] * (1 + 1e-9) if constraint.norm else (v == project(v, 1)).all()
        return 0.0 if is_inside else np.inf

    indicator = pk.Nonsmooth(compute_value, np.zeros_like, project)
    if affine_map.is_identity:
        return indicator.shift(affine_map.double_offset) if affine_map.double_offset.any() else indicator
    return indicator.compose(affine_map.double_matrix.toarray(), affine_map.double_offset)


def _build_black_box_solves(problem, tol, starts):
    smooth_terms = [term for term in problem.terms if term.atom.is_smooth]
    other_functions = [term.function for term in problem.terms if not term.atom.is_smooth]
    indicators, forms = get_indicators(problem), {}
    wrapped_options = {"omitted_constant": problem.constant}
    if smooth_terms:
        functions = [_wrap_terms(pk.Smooth, smooth_terms), *other_functions, *indicators]
        forms["smooth"] = functions, wrapped_options | {"max_iter": _DEFAULT_MAX_ITER}
    # The bundle method needs finite values at its trial points, and is slow under constraints other than bounds.
    if (
        not problem.constant
        and problem.origin.size <= 40
        and all(constraint.is_bound for constraint in problem.constraints)
    ):
        functions = [_wrap_terms(pk.Nonsmooth, problem.terms), *indicators]
        forms["nonsmooth"] = functions, wrapped_options | {"max_iter": _BLACK_BOX_MAX_ITER}
    custom_indicators = [indicator for indicator in map(_wrap_constraint, problem.constraints) if indicator is not None]
    if len(problem.shape) == 1 and custom_indicators:
        functions = [term.function for term in problem.terms] + custom_indicators
        forms["indicator"] = functions, {"has_exact_bounds": False, "max_iter": _DEFAULT_MAX_ITER}
    return {
        f"black-box/{name}{suffix}": functools.partial(_minimize, problem, functions, x0=x0, tol=tol, **options)
        for name, (functions, options) in forms.items()
        for suffix, x0 in starts.items()
    }
