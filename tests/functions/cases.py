"""Every function at non-default parameters, beside its definition written again in CVXPY."""

from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import aslinearoperator

import proxkit as pk


class Case(NamedTuple):
    f: pk.Function
    formula: Any = lambda u: 0 * cp.sum(u)
    constraints: Any = lambda u: []
    shape: tuple = (6,)


rng = np.random.default_rng(0)
A, B = rng.standard_normal((4, 6)), rng.standard_normal((9, 6))
b, c, w = rng.standard_normal(4), rng.standard_normal(6), np.arange(6.0) / 4
FRAME = 3 * np.linalg.qr(A.T)[0].T
LABELS, PROBABILITIES = np.array([1, -1, -1, 1]), np.array([0, 0.1, 0.5, 0.7, 0.9, 1])
WIDE, SQUARE = (3, 4), (3, 3)


def make_indicator_case(f, constraints, shape=(6,)):
    return Case(f, constraints=constraints, shape=shape)


def constrain_symmetric(u):
    return [u == u.T]


def sum_group_norms(u, groups, weights):
    return sum(weight * cp.norm2(u[group]) for group, weight in zip(groups, weights, strict=True))


def compute_isotropic_tv(u):
    down, right = cp.vstack([cp.diff(u, axis=0), np.zeros((1, 4))]), cp.hstack([cp.diff(u, axis=1), np.zeros((3, 1))])
    return cp.sum(cp.norm(cp.vstack([cp.vec(down, order="C"), cp.vec(right, order="C")]), axis=0))


def constrain_to_simplex(u, total=1):
    return [u >= 0, cp.sum(u) == total]


def compute_l2_prox(v, step):
    return v * max(1 - step / (np.linalg.norm(v) or 1), 0)


CATALOG = {
    "l1": Case(pk.L1(0.7), lambda u: 0.7 * cp.norm1(u)),
    "l1-weights": Case(2 * pk.L1(w), lambda u: 2 * w @ cp.abs(u)),
    "squared": Case(pk.SquaredL2() / 4, lambda u: cp.sum_squares(u) / 4),
    "box": make_indicator_case(0 * pk.Box(-w, 0.2), lambda u: [u >= -w, u <= 0.2]),
    "non-negative": make_indicator_case(pk.NonNegative(), lambda u: [u >= 0]),
    "real": Case(pk.Real()),
    "constant": Case(pk.Constant(-1.5), lambda u: 0 * cp.sum(u) - 1.5),
    "linear": Case(3 * pk.Linear(c), lambda u: 3 * c @ u),
    "least-squares": Case(pk.LeastSquares(A, b), lambda u: cp.sum_squares(A @ u - b) / 2),
    "least-squares-targets": Case(
        pk.LeastSquares(A[:, :3], B[:4, :2]), lambda u: cp.sum_squares(A[:, :3] @ u - B[:4, :2]) / 2, shape=(3, 2)
    ),
    "least-squares-sparse": Case(
        np.float64(3) * pk.LeastSquares(sp.coo_array(A), b), lambda u: 1.5 * cp.sum_squares(A @ u - b)
    ),
    "least-squares-operator": Case(
        pk.LeastSquares(aslinearoperator(B), 1).shift(c), lambda u: cp.sum_squares(B @ (u - c) - 1) / 2
    ),
    "quadratic": Case(pk.Quadratic(A.T @ A, c), lambda u: cp.sum_squares(A @ u) / 2 + c @ u),
    "quadratic-sparse": Case(pk.Quadratic(sp.csr_array(B.T @ B), c), lambda u: cp.sum_squares(B @ u) / 2 + c @ u),
    "relu": Case(0.6 * pk.ReLU(), lambda u: 0.6 * cp.sum(cp.pos(u))),
    "hinge": Case(pk.Hinge(), lambda u: cp.sum(cp.pos(1 - u))),
    "pinball": Case(pk.Pinball(0.2), lambda u: cp.sum(cp.maximum(0.2 * u, -0.8 * u))),
    "epsilon": Case(pk.EpsilonInsensitive(0.4), lambda u: cp.sum(cp.pos(cp.abs(u) - 0.4))),
    "huber": Case(pk.Huber(0.4), lambda u: cp.sum(cp.huber(u, 0.4)) / 2),
    "squared-hinge": Case(pk.SquaredHinge(), lambda u: cp.sum_squares(cp.pos(1 - u))),
    "log-barrier": Case(0.3 * pk.LogBarrier(), lambda u: -0.3 * cp.sum(cp.log(u))),
    "entropy": Case(2 * pk.NegativeEntropy(), lambda u: -2 * cp.sum(cp.entr(u))),
    "kl": Case(3 * pk.KullbackLeibler(w + 0.1), lambda u: 3 * cp.sum(cp.kl_div(u, w + 0.1))),
    "poisson": Case(pk.Poisson(w), lambda u: cp.sum(u) - w[1:] @ cp.log(u[1:]), lambda u: [u >= 0]),
    "log-poisson": Case(pk.LogPoisson(w), lambda u: cp.sum(cp.exp(u)) - w @ u),
    "softplus": Case(5 * pk.Softplus(), lambda u: 5 * cp.sum(cp.logistic(u))),
    "cross-entropy": Case(
        pk.CrossEntropy(PROBABILITIES),
        lambda u: -PROBABILITIES[1:] @ cp.log(u[1:]) - (1 - PROBABILITIES[:-1]) @ cp.log(1 - u[:-1]),
        lambda u: [u >= 0, u <= 1],
    ),
    "multinomial": Case(
        pk.Multinomial(A[:, :3], [0, 2, 1, 2]),
        lambda u: cp.sum(cp.log_sum_exp(A[:, :3] @ u, axis=1)) - cp.sum((A[:, :3] @ u)[range(4), [0, 2, 1, 2]]),
        shape=SQUARE,
    ),
    "logistic": Case(pk.Logistic(A, LABELS > 0), lambda u: cp.sum(cp.logistic(-cp.multiply(LABELS, A @ u)))),
    "l2": Case(pk.L2Norm(0.7), lambda u: 0.7 * cp.norm2(u)),
    "l2-zero-weight": Case(pk.L2Norm(0.0)),
    "l2-cubed": Case(0.5 * pk.CubedL2(), lambda u: 0.5 * cp.norm2(u) ** 3),
    "linf": Case(pk.LinfNorm(1.5), lambda u: 1.5 * cp.norm_inf(u)),
    "l21": Case(pk.L21(axis=0, weight=0.6), lambda u: 0.6 * cp.sum(cp.norm(u, axis=0)), shape=WIDE),
    "groups-labels": Case(
        pk.GroupL2(list("babcab"), [1, 2, 0.5]), lambda u: sum_group_norms(u, [[1, 4], [0, 2, 5], [3]], [1, 2, 0.5])
    ),
    "groups-size": Case(pk.GroupL2(3), lambda u: sum_group_norms(u, [[0, 1, 2], [3, 4, 5]], [1, 1])),
    "groups-partial": Case(pk.GroupL2([[4, 0], [1]]), lambda u: sum_group_norms(u, [[4, 0], [1]], [1, 1])),
    "groups-overlap": Case(
        pk.GroupL2([[0, 1, 2], [2, 3], [3, 4, 0]]),
        lambda u: sum_group_norms(u, [[0, 1, 2], [2, 3], [3, 4, 0]], [1] * 3),
    ),
    "sorted-l1": Case(pk.SortedL1(w[::-1]), lambda u: cp.dotsort(cp.abs(u), w)),
    "sum-largest": Case(pk.SumLargest(3), lambda u: cp.sum_largest(u, 3)),
    "cvar": Case(pk.CVaR(0.6), lambda u: cp.cvar(u, 0.6)),
    "maximum": Case(2 * pk.SumLargest(), lambda u: 2 * cp.max(u)),
    "log-sum-exp": Case(pk.LogSumExp(0.5), lambda u: 0.5 * cp.log_sum_exp(2 * u)),
    "max-affine": Case(pk.MaxAffine(A, b), lambda u: cp.max(A @ u + b)),
    "max": Case(
        pk.Max([pk.LeastSquares(A, b), pk.SquaredL2().shift(c), pk.Linear(w)]),
        lambda u: cp.maximum(cp.sum_squares(A @ u - b) / 2, cp.sum_squares(u - c), w @ u),
    ),
    "tv": Case(0.4 * pk.TotalVariation(), lambda u: 0.4 * cp.tv(u)),
    "tv-weights": Case(pk.TotalVariation(weights=w[:5]), lambda u: w[:5] @ cp.abs(cp.diff(u))),
    "tv-axis": Case(
        pk.TotalVariation(axes=0, weights=[0.2, 1]),
        lambda u: cp.sum(np.array([0.2, 1]) @ cp.abs(cp.diff(u, axis=0))),
        shape=WIDE,
    ),
    "tv-isotropic": Case(0.3 * pk.TotalVariation(), lambda u: 0.3 * compute_isotropic_tv(u), shape=WIDE),
    "tv-anisotropic": Case(
        pk.TotalVariation(isotropic=False, weights=0.3),
        lambda u: 0.3 * (cp.sum(cp.abs(cp.diff(u, axis=0))) + cp.sum(cp.abs(cp.diff(u, axis=1)))),
        shape=WIDE,
    ),
    "simplex": make_indicator_case(pk.Simplex(2), lambda u: constrain_to_simplex(u, 2)),
    "simplex-rows": make_indicator_case(pk.Simplex(0.5, axis=1), lambda u: [u >= 0, cp.sum(u, axis=1) == 0.5], WIDE),
    "capped-simplex": make_indicator_case(
        pk.CappedSimplex(1.7, 0.5), lambda u: [*constrain_to_simplex(u, 1.7), u <= 0.5]
    ),
    "l1-ball": make_indicator_case(pk.L1Ball(1.5), lambda u: [cp.norm1(u) <= 1.5]),
    "l2-ball": make_indicator_case(pk.L2Ball(1.5).shift(c), lambda u: [cp.norm2(u - c) <= 1.5]),
    "linf-ball": make_indicator_case(pk.LinfBall(w), lambda u: [cp.abs(u) <= w]),
    "halfspace": make_indicator_case(pk.Halfspace(c, -0.5), lambda u: [c @ u <= -0.5]),
    "hyperplane": make_indicator_case(pk.Hyperplane(c, 2), lambda u: [c @ u == 2]),
    "slab": make_indicator_case(pk.Slab(2, -1, 0.5), lambda u: [2 * cp.sum(u) >= -1, 2 * cp.sum(u) <= 0.5]),
    "affine": make_indicator_case(pk.Affine(np.vstack([A, 2 * A[0]]), [*b, 2 * b[0]]), lambda u: [A @ u == b]),
    "affine-sparse": make_indicator_case(pk.Affine(sp.csr_array(A), b), lambda u: [A @ u == b]),
    "affine-targets": make_indicator_case(
        pk.Affine(A[:2, :3], B[:2, :2]), lambda u: [A[:2, :3] @ u == B[:2, :2]], (3, 2)
    ),
    "hankel": make_indicator_case(pk.Hankel(), lambda u: [u[1:, :-1] == u[:-1, 1:]], WIDE),
    "second-order": make_indicator_case(pk.SecondOrderCone(), lambda u: [cp.norm2(u[1:]) <= u[0]]),
    "rotated": make_indicator_case(
        pk.RotatedCone(), lambda u: [cp.norm2(cp.hstack([2**0.5 * u[2:], u[:1] - u[1:2]])) <= u[0] + u[1]]
    ),
    "exponential": make_indicator_case(pk.ExponentialCone(), lambda u: [cp.ExpCone(u[0], u[1], u[2])], (3,)),
    "monotone": make_indicator_case(pk.MonotoneCone(increasing=False), lambda u: [cp.diff(u) <= 0]),
    "nuclear": Case(pk.Nuclear(0.8), lambda u: 0.8 * cp.normNuc(u), shape=WIDE),
    "spectral-norm": Case(pk.SpectralNorm(2), lambda u: 2 * cp.sigma_max(u), shape=WIDE),
    "nuclear-ball": make_indicator_case(pk.NuclearBall(2), lambda u: [cp.normNuc(u) <= 2], WIDE),
    "psd": make_indicator_case(pk.PSDCone(), lambda u: [*constrain_symmetric(u), u >> 0], SQUARE),
    "log-det": Case(0.5 * pk.NegativeLogDet(), lambda u: -0.5 * cp.log_det((u + u.T) / 2), constrain_symmetric, SQUARE),
    "largest-eigenvalue": Case(
        pk.LargestEigenvalue(), lambda u: cp.lambda_max((u + u.T) / 2), constrain_symmetric, SQUARE
    ),
    "spectral": make_indicator_case(
        pk.Spectral(pk.Simplex(2), symmetric=True),
        lambda u: [*constrain_symmetric(u), u >> 0, cp.trace(u) == 2],
        SQUARE,
    ),
    "distance": Case(0.7 * pk.Distance(pk.Box(-0.2, 0.5)), lambda u: 0.7 * cp.norm2(cp.pos(cp.abs(u - 0.15) - 0.35))),
    "squared-distance": Case(pk.SquaredDistance(pk.L2Ball(0.5)), lambda u: cp.square(cp.pos(cp.norm2(u) - 0.5))),
    "support": Case(pk.SupportFunction(pk.Box(-w, 0.3)), lambda u: cp.sum(cp.maximum(-cp.multiply(w, u), 0.3 * u))),
    "sublevel": make_indicator_case(pk.Huber(0.4) <= 0.5, lambda u: [cp.sum(cp.huber(u, 0.4)) <= 1]),
    "blocks": Case(
        pk.SeparableSum([pk.L2Norm(), pk.Simplex()], [2, 4]),
        lambda u: cp.norm2(u[:2]),
        lambda u: constrain_to_simplex(u[2:]),
    ),
    "blocks-indexed": Case(
        pk.SeparableSum([pk.Hinge(), pk.L1().compose(A[:, :3])], [[5, 1], slice(2, 5)]),
        lambda u: cp.sum(cp.pos(1 - u[[5, 1]])) + cp.norm1(A[:, :3] @ u[2:5]),
    ),
    "own-smooth": Case(pk.Smooth(lambda x: np.sum(x**4), lambda x: 4 * x**3), lambda u: cp.sum(u**4)),
    "own-prox": Case(pk.Nonsmooth(np.linalg.norm, lambda x: x / (np.linalg.norm(x) or 1), compute_l2_prox), cp.norm2),
}

EXACT_SUMS = {
    "elastic-box": Case(
        pk.L1(w) + pk.Box(0.1, 1) + pk.SquaredL2(w),
        lambda u: w @ cp.abs(u) + w @ cp.square(u),
        lambda u: [u >= 0.1, u <= 1],
    ),
    "hinge-box": Case(pk.Hinge() + pk.Box(0, w), lambda u: cp.sum(cp.pos(1 - u)), lambda u: [u >= 0, u <= w]),
    "shifted-l1-bound": Case(pk.L1().shift(c) + pk.NonNegative(), lambda u: cp.norm1(u - c), lambda u: [u >= 0]),
    "two-ridges": Case(pk.SquaredL2() + pk.SquaredL2(w), lambda u: (1 + w) @ cp.square(u)),
    "shifted-l1-box": Case(
        pk.L1().shift(c) + pk.SquaredL2() + pk.NonNegative(),
        lambda u: cp.norm1(u - c) + cp.sum_squares(u),
        lambda u: [u >= 0],
    ),
    "group-ridge": Case(pk.L2Norm() + 2 * pk.SquaredL2().shift(c), lambda u: cp.norm2(u) + 2 * cp.sum_squares(u - c)),
    "tilted": Case(pk.Linear(c) + pk.LinfNorm(), lambda u: c @ u + cp.norm_inf(u)),
    "sparse-group": Case(
        0.5 * pk.GroupL2(3) + pk.L1(w / 2) + pk.NonNegative(),
        lambda u: sum_group_norms(u, [[0, 1, 2], [3, 4, 5]], [0.5, 0.5]) + w / 2 @ cp.abs(u),
        lambda u: [u >= 0],
    ),
    "fused": Case(pk.TotalVariation() + 0.3 * pk.L1(), lambda u: cp.tv(u) + 0.3 * cp.norm1(u)),
    "fused-box": Case(
        0.5 * pk.TotalVariation() + pk.Box(-0.1, 0.6), lambda u: 0.5 * cp.tv(u), lambda u: [u >= -0.1, u <= 0.6]
    ),
    "monotone-box": make_indicator_case(pk.MonotoneCone() + pk.Box(0, 1), lambda u: [cp.diff(u) >= 0, u >= 0, u <= 1]),
    "norm-norm": Case(pk.LinfNorm() + pk.L2Norm(0.5), lambda u: cp.norm_inf(u) + 0.5 * cp.norm2(u)),
    "cone-ball": make_indicator_case(
        pk.SecondOrderCone() + pk.L2Ball(0.5), lambda u: [cp.norm2(u[1:]) <= u[0], cp.norm2(u) <= 0.5]
    ),
    "turnover": Case(
        0.3 * pk.L1().shift(w / 4) + pk.Box(0, 0.4) + pk.Hyperplane(1, 1),
        lambda u: 0.3 * cp.norm1(u - w / 4),
        lambda u: [*constrain_to_simplex(u), u <= 0.4],
    ),
    "simplex-l1": Case(pk.Simplex() + pk.L1(w), lambda u: w @ cp.abs(u), constrain_to_simplex),
    "group-halfspace": Case(pk.L2Norm() + pk.Halfspace(c, -1), cp.norm2, lambda u: [c @ u <= -1]),
    "tight-frame": Case(
        (pk.L1() + pk.Box(-0.3, 0.1)).compose(FRAME, b, orthogonal=True),
        lambda u: cp.norm1(FRAME @ u - b),
        lambda u: [FRAME @ u - b >= -0.3, FRAME @ u - b <= 0.1],
    ),
    "affine-difference": Case(2 * (1.5 + pk.L1() - pk.Linear(c / 4) - 4), lambda u: 2 * cp.norm1(u) - c @ u / 2 - 5),
    "shifted-sum": Case((pk.L1() + pk.L2Norm()).shift(c), lambda u: cp.norm1(u - c) + cp.norm2(u - c)),
}

# The first four are almost matched by a rule, but composing their proxes would be wrong.
ITERATED_SUMS = {
    "weighted-l1-tv": Case(pk.L1(w) + pk.TotalVariation(), lambda u: w @ cp.abs(u) + cp.tv(u)),
    "group-box": Case(pk.L2Norm() + pk.Box(-0.2, 0.1), cp.norm2, lambda u: [u >= -0.2, u <= 0.1]),
    "shifted-l1-group": Case(pk.L1().shift(c) + pk.L2Norm(), lambda u: cp.norm1(u - c) + cp.norm2(u)),
    "l1-isotropic": Case(
        0.2 * (pk.L1() + pk.TotalVariation()), lambda u: 0.2 * (cp.sum(cp.abs(u)) + compute_isotropic_tv(u)), shape=WIDE
    ),
    "composed": Case(pk.L1().compose(B, 0.5), lambda u: cp.norm1(B @ u - 0.5)),
    "composed-twice": Case(
        pk.Hinge().compose(A, b).compose(B.T @ B / 9, c).shift(w),
        lambda u: cp.sum(cp.pos(1 - (A @ (B.T @ B / 9 @ (u - w) - c) - b))),
    ),
    "polyhedron": make_indicator_case(
        pk.Box(None, 0.3).compose(B) + pk.L2Ball(2), lambda u: [B @ u <= 0.3, cp.norm2(u) <= 2]
    ),
    "lasso": Case(pk.LeastSquares(A, b) + pk.L1(), lambda u: cp.sum_squares(A @ u - b) / 2 + cp.norm1(u)),
    "two-planes": make_indicator_case(
        pk.Hyperplane(c, 1) + pk.Halfspace(w, 0) + pk.Box(-1, 1), lambda u: [c @ u == 1, w @ u <= 0, cp.abs(u) <= 1]
    ),
}

CASES = CATALOG | EXACT_SUMS | ITERATED_SUMS
