"""Limits, statuses, callbacks and input validation of `minimize`."""

import _thread
import io
import signal
import threading

import array_api_strict as xp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse.linalg import LinearOperator, aslinearoperator

import proxkit as pk
from proxkit.core import progress
from proxkit.planning.rules import METHODS, RULES
from tests.reference import generate_correlated_data

A, b = generate_correlated_data(40, 20, support=20)
LASSO = pk.LeastSquares(A, b) + pk.L1()
SQUARE = pk.Smooth(lambda x: x @ x / 2, lambda x: x)


def assert_failure(status, *arguments, **options):
    with pytest.warns(pk.ConvergenceWarning) as caught:
        result = pk.minimize(*arguments, **options)
    assert (result.success, result.status) == (False, status)
    assert len(caught) == 1 and result.message in str(caught[0].message) and caught[0].filename == __file__
    return result


@pytest.mark.parametrize("method", METHODS)
def test_one_iteration_warns_with_a_valid_gap(method):
    special_objectives = {"proximal-point": pk.LeastSquares(A, b), "piecewise": pk.L1().compose(A, b) + pk.L1()}
    special_objectives["variation"] = pk.SquaredL2().shift(A) + pk.TotalVariation()
    special_objectives["low-rank"] = pk.SquaredL2().shift(A) + pk.Nuclear()
    special_objectives["clustered"] = pk.LeastSquares(np.tile(A, 6), b) + pk.SortedL1(np.linspace(2, 1, 120))
    objective = special_objectives.get(method, LASSO)
    result = assert_failure("max_iter", objective, method=method, max_iter=1)
    assert result.nit == 1
    assert 0 < result.fun - pk.minimize(objective).fun <= result.gap * (1 + 1e-12) < np.inf


@pytest.mark.parametrize("method", ["ista", "fista", "coordinate"])
def test_history_and_callback_receive_every_iterate_without_side_effects(method):
    callback_values, x0 = [], np.ones(20)

    def callback(state):
        callback_values.append(state.fun)
        state.x[:] = np.nan
        return callback_values

    result = pk.minimize(LASSO, x0, method=method, history=True, callback=callback)
    history = result.history
    assert len(history) == result.nit + 1 and list(history.fun[1:]) == callback_values
    assert_array_equal([history.x[0], x0], np.ones((2, 20)))
    assert_allclose(history.fun, [LASSO(x) for x in history.x])
    assert (history.fun - result.fun <= history.gap + 1e-10).all()
    assert_array_equal(result.x, pk.minimize(LASSO, x0, method=method).x)


def test_callback_can_stop():
    assert assert_failure("stopped", LASSO, method="ista", callback=lambda state: state.nit == 3).nit == 3
    assert assert_failure("stopped", LASSO, method="ista", callback=lambda state: next(iter([]))).nit == 1


def test_time_limit():
    assert assert_failure("max_time", LASSO, max_time=0).nit == 0


def test_keyboard_interrupt_returns_the_last_iterate():
    def interrupt(state):
        if state.nit == 4:
            raise KeyboardInterrupt

    result = assert_failure("interrupted", LASSO, method="ista", callback=interrupt, history=True)
    assert_array_equal(result.x, result.history.x[4])


def test_keyboard_interrupt_ends_cross_validation_and_its_threads(request):
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits SIG_IGN.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    calls, initial_threads = [], set(threading.enumerate())

    def scoring(model, X, y):
        calls.append(None)
        if len(calls) == 1:
            _thread.interrupt_main()
        return 0.0

    with pytest.raises(KeyboardInterrupt):
        pk.LassoCV(cv=40, n_jobs=2, scoring=scoring).fit(A, b)
    for thread in set(threading.enumerate()) - initial_threads:
        thread.join(timeout=30)
        assert not thread.is_alive()
    assert len(calls) < 2000  # Of 4000.


@pytest.mark.parametrize("objective", [SQUARE, 0.5 * pk.SquaredL2(), pk.Quadratic([[1]])])
@pytest.mark.parametrize("solver", [pk.ProximalGradient, pk.FISTA])
def test_too_large_step_is_reported_as_divergence(objective, solver):
    result = assert_failure("diverged", objective, [1.0], method=solver(step=3), history=True)
    assert_array_equal(result.history.x[:3, 0], [1, -2, 4])
    assert result.nit < 10 and result.x == [1]


def test_a_non_finite_iterate_stops_the_run():
    barrier = pk.Smooth(lambda x: np.sum(x - np.log(x)), lambda x: 1 - 1 / x)
    assert assert_failure("diverged", barrier, [3.0], method=pk.ProximalGradient(step=9)).x == [3]


@pytest.mark.parametrize("penalty", [pk.L1(0.1), pk.L1(0.1).shift(2) + pk.NonNegative()])
def test_a_small_step_is_not_success(penalty):
    assert_failure("stalled", SQUARE + penalty, [1.0], method=pk.ProximalGradient(step=1e-30))


@pytest.mark.parametrize(
    ("fun", "grad"),
    [(lambda x: -x @ x, lambda x: -2 * x), (lambda x: x @ x, lambda x: -2 * x), (lambda x: x @ x, lambda x: 2 * x - 1)],
    ids=["concave", "wrong sign", "wrong gradient"],
)
def test_detected_nonconvexity_ends_the_run(fun, grad):
    assert_failure("nonconvex", pk.Smooth(fun, grad) + pk.Box(-5, 5), [1.0, 2])


def test_contradictory_bounds_are_infeasible():
    assert assert_failure("infeasible", LASSO + pk.Box(0, 1) + pk.Box(2, 3)).violation > 0


def test_unbounded_with_and_without_a_certificate():
    assert_failure("unbounded", pk.Quadratic([[1, 1], [1, 1]], [3, -3]) + pk.L1() + pk.Box([-np.inf, 0], None))
    assert_failure("unbounded", pk.Quadratic(np.zeros((2, 2)), [-1, 1]) + pk.NonNegative())
    assert_failure("max_iter", pk.Smooth(np.sum, np.ones_like), [0.0], max_iter=200)
    with pytest.warns(pk.ConvergenceWarning, match="minimum"):
        assert not pk.minimize(pk.Smooth(np.sum, np.ones_like), [0.0]).success


@pytest.mark.parametrize("method", ["coordinate", "fista"])
def test_an_optimum_of_zero_succeeds(method):
    result = pk.minimize(pk.LeastSquares(A.T, b[:20]), method=method)
    assert result.fun <= result.gap + 1e-25 < 1e-20


@pytest.mark.parametrize("method", ["coordinate", "fista"])
@pytest.mark.parametrize(("a", "c"), [(1e-8, 1), (1e8, 1e-8), (1, 1e8)])
def test_rescaling_the_data_rescales_the_solution(method, a, c):
    scaled = pk.minimize(pk.LeastSquares(A * a, b * c) + pk.L1(a * c), method=method)
    assert_allclose(scaled.x * a / c, pk.minimize(LASSO, method=method).x, atol=1e-6)


def test_distant_x0_reaches_the_same_solution():
    wide = pk.LeastSquares(A.T, b[:20]) + pk.L1(0.01)
    assert_allclose(pk.minimize(wide, np.full(40, 1e10)).x, pk.minimize(wide).x, atol=1e-9)


def test_every_rule_is_reached_and_explained():
    pieces = [pk.LogSumExp().shift(np.full(300, center)) + pk.SquaredL2() for center in (1, -2)]
    blurred = pk.L1().compose(aslinearoperator(pk.Convolution([1, 0.3], 1500)), 1) + pk.SquaredL2()
    objectives = [
        LASSO,
        pk.Huber().compose(A, b) + pk.L1(),
        pk.L1().compose(A, b),
        pk.SquaredL2().shift(A) + pk.TotalVariation(),
        pk.L1(0.1).shift(np.vander(np.linspace(0, 1, 50))) + pk.Nuclear(),
        pk.LeastSquares(aslinearoperator(np.tile(A, 100)), b) + pk.L1(),
        pk.LeastSquares(A, b) + pk.TotalVariation(),
        pk.LeastSquares(A, b) + pk.MonotoneCone(),
        pk.LeastSquares(aslinearoperator(A), b) + pk.L1(),
        pk.L1().compose(A, b) + pk.TotalVariation(),
        pk.LeastSquares(A, b) + pk.Nuclear().compose(np.tri(20), output_shape=(5, 4)),
        blurred,
        pk.Max(pieces),
        pk.Nonsmooth(lambda x: np.abs(x - 1).sum() + 1, lambda x: np.sign(x - 1)) + pk.SquaredL2(np.ones(3)),
    ]
    for rule, objective in zip(RULES, objectives, strict=True):
        plan, result = pk.explain(objective), pk.minimize(objective)
        assert plan.structure == rule.structure and plan.rate in str(plan) and result.success
        assert (plan.method, plan.reason) == (result.method, result.reason) == (rule.solver.name, rule.reason)
    assert pk.explain(pk.NegativeLogDet() + pk.Linear(A.T @ A) + pk.L1()).method == "primal-dual"
    assert str(pk.explain(SQUARE + pk.L1())).startswith("fista: ")


@pytest.mark.parametrize(
    ("call", "expected_message"),
    [
        (lambda: pk.minimize(abs, [1.0]), "objective"),
        (lambda: pk.minimize(SQUARE), "x0"),
        (lambda: pk.minimize(SQUARE, []), "x0"),
        (lambda: pk.minimize(LASSO, np.ones(3)), "x0"),
        (lambda: pk.minimize(LASSO, np.full(20, np.nan)), "x0"),
        (lambda: pk.minimize(LASSO + pk.L1([1, 2])), "weight"),
        (lambda: pk.minimize(pk.Smooth(lambda x: np.inf, np.sign), [1.0]), "x0"),
        (lambda: pk.minimize(pk.Smooth(np.abs, np.sign), [1.0, 2]), "fun"),
        (lambda: pk.minimize(pk.Smooth(np.sum, np.sum), [1.0, 2]), "grad"),
        (lambda: pk.minimize(LASSO, method="simplex"), "method"),
        (lambda: pk.minimize(SQUARE, [1.0], method="coordinate"), "that do: ista, fista"),
        (lambda: pk.minimize(LASSO + pk.NonNegative().compose(A), method="fista"), "no exact prox"),
        (lambda: pk.minimize(SQUARE, [1.0], method=pk.FISTA(backtracking=False)), "lipschitz"),
        (lambda: pk.minimize(pk.LeastSquares(LinearOperator(A.shape, A.dot, (1.05 * A).T.dot), b)), "adjoint"),
        (lambda: pk.minimize(LASSO, tol=-1), "tol"),
        (lambda: pk.minimize(LASSO, max_iter=2.5), "max_iter"),
        (lambda: pk.minimize(LASSO, max_time=-1), "max_time"),
        (lambda: pk.minimize(LASSO, callback=3), "callback"),
        (lambda: pk.FISTA(step=0), "step"),
        (lambda: pk.FISTA(momentum="heavy"), "momentum"),
    ],
)
def test_invalid_arguments_are_named_in_the_error(call, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        call()


@pytest.mark.parametrize(
    ("progress_option", "is_terminal", "is_slow", "expected"),
    [
        (True, False, False, True),
        (None, True, True, True),
        (None, True, False, False),
        (None, False, True, False),
        (False, True, True, False),
    ],
)
def test_progress_bar(progress_option, is_terminal, is_slow, expected, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", stream)
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0 if is_slow else 1e9)
    pk.minimize(LASSO, method="fista", progress=progress_option)
    assert ("it/s" in stream.getvalue()) == expected


def test_array_api_input_selects_the_engine_and_keeps_its_type():
    result = pk.minimize(pk.LeastSquares(xp.asarray(A), xp.asarray(b)) + pk.L1() + pk.NonNegative())
    assert result.method == "coordinate" and type(result.x) is type(xp.asarray(b))
    assert abs(result.fun - pk.minimize(LASSO + pk.NonNegative()).fun) <= result.gap + 1e-12
