"""Every estimator's objective, from its parameters alone, in NumPy and in CVXPY."""

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from scipy.special import huber, logsumexp, xlogy

from tests.reference import project_out, solve_with_cvxpy
from tests.survival.definitions import Sample, compute_loss

_UNITLESS_KINDS = ("LogisticLasso", "PoissonLasso", "TweedieLasso", "CoxLasso", "LinearSVC")  # Of the linear predictor.


class Objective:
    """``mean loss + alpha * penalty``. Independent fits, such as those of several quantiles, are added."""

    def __init__(self, model, X, y, sample_weight=None, offset=None):
        self.model, self.kind, self._minimizers = model, type(model).__name__, {}
        X = X.toarray() if sp.issparse(X) else np.asarray(X, float)
        weights = np.ones(len(X)) if sample_weight is None else np.asarray(sample_weight, float)
        rows = weights > 0
        self.X, self.y, weights = X[rows], np.asarray(y)[rows], weights[rows]
        self.offset = np.zeros((rows.sum(), 1)) if offset is None else np.asarray(offset)[rows, None]
        self.outputs = np.size(self.y[0]) if self.kind != "QuantileRegressor" else np.size(model.quantile)
        if self.kind in ("LogisticLasso", "LinearSVC"):
            classes, labels = np.unique(self.y, return_inverse=True)
            if model.class_weight == "balanced":
                weights = weights * (weights.sum() / len(classes) / np.bincount(labels, weights))[labels]
            elif model.class_weight:
                weights = weights * [model.class_weight.get(label, 1) for label in self.y]
            self.y = np.eye(len(classes))[labels][:, -1 if len(classes) == 2 else 0 :]
            self.outputs = self.y.shape[1]
        if self.kind == "CoxLasso":
            zeros = np.zeros(len(weights))
            self.outputs, stop, event = 1, self.y[:, 0], self.y[:, 1] > 0
            self.sample = Sample(self.X, zeros - np.inf, stop, event, weights / weights.sum(), zeros, zeros)
        self.y, self.weights = self.y.reshape(len(self.X), -1) * 1.0, weights / weights.sum()
        self.weight_sum = weights.sum()
        self.first_row = self.X[0] * model.fit_intercept
        deviations = self.X - self.X[0] - self.weights @ (self.X - self.X[0])
        self.deviation = np.sqrt(self.weights @ deviations**2)
        self._read_penalty(
            np.where(self.deviation > 0, self.deviation, np.abs(self.X[0])) if model.standardize else 1.0
        )

    def _read_penalty(self, scale):
        model, p = self.model, self.X.shape[1]
        factor = np.ones(p) if model.penalty_factor is None else np.asarray(model.penalty_factor, float)
        groups = 1 if self.kind == "MultiTaskLasso" else getattr(model, "groups", None)
        ratio = getattr(model, "l1_ratio", float(getattr(model, "penalty", "l1") != "l2"))
        if groups is None and self.kind != "GroupLasso":
            self.l1, self.l2, self.groups = ratio * factor * scale, (1 - ratio) * factor * scale**2, []
        else:
            labels = (
                np.arange(p) // (groups or 1) if np.ndim(groups) == 0 else np.unique(groups, return_inverse=True)[1]
            )
            factor = factor if len(factor) == p else factor[labels]
            group_ratio, l1, l2 = (1 - ratio, ratio, 0) if self.kind == "GroupLasso" else (ratio, 0, 1 - ratio)
            self.l1, self.l2 = l1 * factor * scale, l2 * factor * scale**2
            members = [np.flatnonzero(labels == label) for label in range(labels.max() + 1)]
            self.groups = [(group, group_ratio * len(group) ** 0.5 * (factor * scale)[group]) for group in members]
        lower, upper = (-np.inf, np.inf) if model.bounds is None else model.bounds
        self.lower = np.broadcast_to(np.maximum(lower, 0 if model.positive else -np.inf), p)
        self.upper = np.broadcast_to(upper, p)

    def _compute_losses(self, eta, xp):
        """The loss of each row. ``xp`` is NumPy or CVXPY."""
        y, is_cp = self.y, xp is cp
        if self.kind == "LogisticLasso" and self.outputs == 1:
            return cp.logistic(xp.multiply(1 - 2 * y, eta)) if is_cp else np.logaddexp(0, (1 - 2 * y) * eta)
        if self.kind == "LogisticLasso":
            shifted = eta - xp.sum(xp.multiply(y, eta), axis=1, keepdims=True)
            return (cp.log_sum_exp if is_cp else logsumexp)(shifted, axis=1, keepdims=True)
        if self.kind == "PoissonLasso":
            return xp.exp(eta + self.offset) - xp.multiply(y, eta + self.offset) + xlogy(y, y) - y
        if self.kind == "TweedieLasso":
            a, b, log_mean = 2 - self.model.power, self.model.power - 1, eta + self.offset
            increasing = (xp.exp(a * log_mean) - y**a) / a if a else log_mean - np.log(y)
            return increasing + (xp.multiply(y, xp.exp(-b * log_mean)) - y**a) / b
        if self.kind == "HuberLasso":
            delta = self.model.delta_  # Clarabel is inaccurate unless the residuals are in units of delta.
            return delta**2 * cp.huber((y - eta) / delta) / 2 if is_cp else huber(delta, y - eta)
        if self.kind == "QuantileRegressor":
            return xp.abs(y - eta) / 2 + xp.multiply(np.reshape(self.model.quantile, (1, -1)) - 0.5, y - eta)
        if self.kind == "LinearSVC":
            return xp.maximum(1 - xp.multiply(2 * y - 1, eta), 0)
        return xp.square(y - eta) / 2

    def _compute_mean_loss(self, eta, xp):
        if self.kind == "CoxLasso":  # With weights that sum to 1, each risk set's sum is too small by `weight_sum`.
            event_fraction = self.weights @ self.sample.event
            return compute_loss(self.sample, self.model.ties, eta[:, 0]) + event_fraction * np.log(self.weight_sum)
        return xp.sum(self.weights @ self._compute_losses(eta, xp))

    def evaluate(self, alpha, coef, intercept):
        coef = np.reshape(coef, (self.outputs, -1))
        eta = (self.X - self.first_row) @ coef.T + (coef @ self.first_row + intercept)
        penalty = np.sum(self.l1 * np.abs(coef) + self.l2 * coef**2 / 2)
        penalty += sum(np.linalg.norm(weights * coef[:, group]) for group, weights in self.groups)
        return self._compute_mean_loss(eta, np) + alpha * penalty

    def compute_lower_bound(self, alpha, coef):
        """Return the dual objective at a feasible multiple of the residual, or -inf unless the loss is squared.

        Dropping the bounds other than ``coef >= 0`` can only lower the result.
        """
        if self.kind not in ("GroupLasso", "MultiTaskLasso") or self.l2.any():
            return -np.inf
        X, y = self.X - self.first_row, self.y - self.model.fit_intercept * self.y[0]
        X, y = (np.sqrt(self.weights)[:, None] * (a - self.model.fit_intercept * (self.weights @ a)) for a in (X, y))
        labels, group_weights = np.zeros(X.shape[1], int), np.zeros(X.shape[1])
        for label, (group, weights) in enumerate(self.groups):
            labels[group], group_weights[group] = label, alpha * weights
        is_free = (alpha * self.l1 == 0) & (group_weights == 0)
        residual = project_out(X[:, is_free], y - X @ coef.T)
        correlations = residual.T @ X * ~is_free
        magnitudes = np.where(self.lower >= 0, np.maximum(correlations, 0), np.abs(correlations))
        factor, infeasible_factor = 0.0, 2.0
        for _ in range(55):  # Bisect for the largest feasible factor up to 1.
            midpoint = min((factor + infeasible_factor) / 2, 1.0)
            excess = np.maximum(midpoint * magnitudes - alpha * self.l1, 0)
            with np.errstate(divide="ignore", invalid="ignore"):
                squared_ratios = np.where(excess > 0, excess / group_weights, 0) ** 2
            if np.bincount(labels, squared_ratios.sum(axis=0)).max() <= 1:
                factor = midpoint
            else:
                infeasible_factor = midpoint
        return np.sum(factor * residual * (y - factor * residual / 2))

    def compute_optimum(self, alpha, magnitude):
        """Return the objective at CVXPY's minimizer. ``magnitude`` is an estimate of it."""
        key = f"{alpha:.12e}"  # An alpha that was converted to C and back differs by rounding.
        if key not in self._minimizers:
            self._minimizers[key] = self._find_minimizer(alpha, magnitude)
        return self.evaluate(alpha, *self._minimizers[key])

    def _build_penalty(self, u, scale):
        """Return the penalty of ``u * scale`` in CVXPY, with one vectorized norm per group size."""
        penalty, groups_by_size = 0, {}
        if self.l1.any():
            penalty += cp.sum(cp.abs(u) @ (self.l1 * scale))
        if self.l2.any():
            penalty += cp.sum(cp.square(u) @ (self.l2 * scale**2 / 2))
        indices = np.arange(u.size).reshape(u.shape)
        for group, weights in self.groups:
            if weights.any():
                entry = indices[:, group].ravel(), np.tile(weights * scale[group], self.outputs)
                groups_by_size.setdefault(len(group), []).append(entry)
        for entries in groups_by_size.values():
            members, weights = map(np.array, zip(*entries, strict=True))
            max_weights = weights.max(axis=1)
            arguments = cp.multiply(cp.vec(u, order="C")[members], weights / max_weights[:, None])
            penalty += max_weights @ cp.norm(arguments, 2, axis=1)
        return penalty

    def _find_minimizer(self, alpha, magnitude):
        """Return the coefficients and the intercept, solved for in variables of unit scale."""
        center = self.model.fit_intercept * (self.X[0] + self.weights @ (self.X - self.X[0]))
        if len(self.X) > 500:  # Keep the mostly zero columns sparse: their means are below their standard deviations.
            center = np.where(self.weights @ (self.X != 0) < 0.5, 0.0, center)
        column_scales = np.sqrt(self.weights @ (self.X - center) ** 2)
        is_numeric = self.kind not in _UNITLESS_KINDS
        baseline, target_range = (
            (self.y[0] * self.model.fit_intercept, np.ptp(self.y) or 1.0) if is_numeric else (0.0, 1.0)
        )
        # A column that the penalty holds far below its natural scale gets a smaller one.
        threshold = self.l1 + sum(np.bincount(group, weights, len(column_scales)) for group, weights in self.groups)
        scale = 1 / np.maximum(
            column_scales / target_range,
            alpha * threshold / (10 * magnitude) + np.sqrt(alpha * self.l2 / magnitude) / 10 + 1e-300,
        )
        scale = np.where(scale < 1e299, scale, 1.0)
        u, b = cp.Variable((self.outputs, len(scale))), cp.Variable((1, self.outputs))
        eta = ((self.X - center) * scale) @ u.T + self.model.fit_intercept * (target_range * b + baseline)
        penalty = self._build_penalty(u, scale)
        has_lower, has_upper = np.abs(self.lower / scale) < 1e8, np.abs(self.upper / scale) < 1e8
        constraints = [
            u[k, has_lower] >= (self.lower / scale)[has_lower] for k in range(self.outputs) if has_lower.any()
        ]
        constraints += [
            u[k, has_upper] <= (self.upper / scale)[has_upper] for k in range(self.outputs) if has_upper.any()
        ]
        solve_with_cvxpy((self._compute_mean_loss(eta, cp) + alpha * penalty) / magnitude, constraints)
        coef = np.clip(u.value * scale, self.lower, self.upper)
        return coef, self.model.fit_intercept * (target_range * b.value[0] + baseline - coef @ center)

    def compute_rounding_error(self, alpha, coef, intercept):
        coef, baseline = np.reshape(coef, (self.outputs, -1)), 0 if self.kind in _UNITLESS_KINDS else self.y[0]
        shift = np.abs(coef @ self.first_row).max() * 1e-15  # An intercept that cancels a large mean has few digits.
        change = self.evaluate(alpha, coef, intercept + shift) - self.evaluate(alpha, coef, intercept)
        return 1e-13 * self.evaluate(0, 0 * coef, 0 * np.asarray(intercept) + baseline) + abs(change)

    def check(self, alpha, coef, intercept, gap, tol=1e-6):
        """Assert that ``coef`` is feasible and that its suboptimality is at most ``gap`` and the relative ``tol``."""
        value, gap = self.evaluate(alpha, coef, intercept), np.sum(gap)
        coef = np.reshape(coef, (self.outputs, -1))
        rounding = self.compute_rounding_error(alpha, coef, intercept) + 1e-12 * value
        assert (self.lower <= coef).all() and (coef <= self.upper).all()
        assert gap <= tol * value + rounding
        # Where the lower bound is tight enough, weak duality proves the assertion without CVXPY.
        if value > rounding and not value - self.compute_lower_bound(alpha, coef) <= gap + rounding:
            assert value - self.compute_optimum(alpha, value) <= gap + rounding

    def _check_stationary_fit(self, tol):
        """A stationary point of MCP with ``gamma=3`` minimizes the lasso whose weights are the penalty's slopes."""
        model, l1 = self.model, self.l1
        assert model.penalty == "mcp" and model.stationarity_ <= max(tol, 1e-6)
        magnitudes = np.abs(model.coef_.ravel()) * (self.deviation**2 if model.standardize else 1.0)
        self.l1 = np.maximum(l1 - magnitudes / (3 * model.alpha_), 0)
        value = self.evaluate(model.alpha_, model.coef_, model.intercept_)
        self.check(model.alpha_, model.coef_, model.intercept_, max(tol, 1e-6) * value, max(tol, 1e-6))

    def check_fit(self, tol=1e-6):
        model = self.model
        if getattr(model, "stationarity_", None) is not None:
            self._check_stationary_fit(tol)
            return
        gap = model.dual_gap_ / (self.weight_sum * model.C if self.kind == "LinearSVC" else 1)
        self.check(model.alpha_, model.coef_, model.intercept_, gap, tol)
