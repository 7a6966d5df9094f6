"""Portfolio models."""

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

import proxkit as pk
from benchmarks.convex_models.model import Model, formulate_problem, scale_dimensions


def build_portfolio(rng, size, factor_count=50, sector_count=20):
    """Rebalancing under a factor model, with trading costs and limits on positions, leverage, turnover and sectors."""
    (n,) = scale_dimensions(size, 2000)
    loadings, variances = 0.03 * rng.standard_normal((factor_count, n)), rng.uniform(0.01, 0.09, n)
    loadings[0] += 0.15  # The market.
    returns, holdings = 0.05 + 0.03 * rng.standard_normal(n), rng.dirichlet(np.full(n, 2))
    sectors = sp.csr_array((np.ones(n), (rng.integers(sector_count, size=n), np.arange(n))))
    lower, upper = sectors @ holdings - 0.01, sectors @ holdings + 0.01

    def build_objective(returns):
        risk = 10 * pk.LeastSquares(loadings) + 5 * pk.SquaredL2(variances)
        cost = pk.Linear(-returns) + risk + 0.002 * pk.L1().shift(holdings)
        limits = pk.Hyperplane(1, 1) + pk.Box(-0.01, 0.02) + pk.L1Ball(1.3) + pk.L1Ball(0.8).shift(holdings)
        return cost + limits + pk.Box(lower, upper).compose(sectors)

    def build_formulation(returns):
        w = cp.Variable(n)
        risk, turnover = 5 * cp.sum_squares(loadings @ w) + 5 * variances @ w**2, cp.norm1(w - holdings)
        limits = [cp.sum(w) == 1, w >= -0.01, w <= 0.02, cp.norm1(w) <= 1.3, turnover <= 0.8]
        limits += [sectors @ w >= lower, sectors @ w <= upper]
        return formulate_problem([w], -returns @ w + risk + 0.002 * turnover, *limits)

    return Model(returns, build_objective, build_formulation)


def build_cvar(rng, size):
    """The long-only portfolio with a required return and the least mean loss in the worst 5% of the scenarios."""
    m, n = scale_dimensions(size, 4000, 150)
    common = rng.standard_t(4, (m, 5)) @ rng.normal(0.4, 0.4, (5, n))
    scenarios = 0.01 * (common + rng.standard_t(4, (m, n))) + rng.uniform(0, 0.002, n)
    losses, returns, tail_count = -scenarios, scenarios.mean(axis=0), m // 20
    required = np.quantile(returns, 0.75)

    def build_objective(returns):
        return pk.SumLargest(tail_count).compose(losses) / tail_count + pk.Simplex() + pk.Halfspace(-returns, -required)

    def build_formulation(returns):
        w = cp.Variable(n)
        cost = cp.sum_largest(losses @ w, tail_count) / tail_count
        return formulate_problem([w], cost, w >= 0, cp.sum(w) == 1, returns @ w >= required)

    return Model(returns, build_objective, build_formulation)


BUILDERS = [build_portfolio, build_cvar]
