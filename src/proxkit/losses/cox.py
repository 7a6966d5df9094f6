"""The negative log partial likelihood of the proportional hazards model.

Cox (1972), "Regression models and life-tables". The rules for ties are those of Breslow (1974), "Covariance analysis of
censored survival data", and Efron (1977), "The efficiency of Cox's likelihood function for censored data".
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from proxkit.core.types import Array, Floats
from proxkit.losses import base, cox_gap
from proxkit.losses import cox_kernels as kernels
from proxkit.losses.cox_risk_sets import build_risk_set_graph, find_risk_intervals
from proxkit.terms.datafit import Datafit


class CoxDatafit(Datafit):
    """Half the deviance: the negative log partial likelihood minus that of the saturated model.

    ``target`` is the event weight of each row. ``indices`` holds the node of each event's risk set, the two ends of the
    edges, and each row's first and last time. ``auxiliary_values`` holds the log weights of the rows, the weights of
    the terms, and the tie fractions.
    """

    coupling_kernel = kernels.add_coupling
    is_row_separable, can_have_separation = False, True

    def __init__(self, y: Array, sqrt_weights: Floats, offset: Floats | None = None, is_efron: bool = True) -> None:
        weights, row_count = sqrt_weights**2, len(sqrt_weights)
        super().__init__(weights * y["event"], sqrt_weights, offset)
        intervals = self.intervals = find_risk_intervals(y, weights)
        graph = self.graph = build_risk_set_graph(intervals, weights, is_efron)
        event_nodes, event_times = np.arange(row_count), intervals.last[intervals.event_rows]
        event_nodes[intervals.event_rows] = row_count + event_times
        ends = np.column_stack([intervals.first, intervals.last]) * (intervals.first <= intervals.last)[:, None]
        self.indices = np.concatenate([event_nodes, graph.sources, graph.targets, ends.ravel()])
        log_weights = np.log(np.where(weights > 0, weights, 1.0))
        self.auxiliary_values = np.concatenate([log_weights, graph.term_weights, graph.tie_fractions])
        event_weight = self.target.sum()
        sizes = graph.node_count, len(graph.sources), graph.tree_edge_count, len(graph.term_times), len(intervals.times)
        self.constants = np.array([*sizes, event_weight, event_weight / weights.sum()])
        self.extra_workspace_row_count = (3 * graph.node_count + len(graph.sources)) // row_count
        self.extra_workspace_row_count += cox_gap.CG_VECTOR_COUNT * (graph.tree_edge_count < 0)
        # The saturated model leaves only the events of its time in each risk set.
        log_sums = np.log(np.bincount(event_times, weights[intervals.event_rows]))[graph.term_times]
        log_sums[len(intervals.times) :] += np.log(graph.tie_fractions)
        self.lower_bound, self.cancellation_scale = float(graph.term_weights @ log_sums), 4 * float(event_weight)

    def _get_kernels(self) -> tuple[Any, Any, Any]:
        gap_kernel = cox_gap.compute_nested_gap if self.graph.tree_edge_count >= 0 else cox_gap.compute_interval_gap
        return kernels.compute_value, kernels.compute_hessian, gap_kernel

    def fit_intercepts(self, predictions: Floats) -> Floats:
        return np.zeros(1)

    def compute_log_hazards(self, predictions: Floats) -> Floats:
        """The log of the baseline hazard's increment at each event time, for unscaled ``predictions``."""
        graph, row_count = self.graph, len(predictions)
        point = self.evaluate_loss(self.scale_predictions(predictions), np.zeros(1))
        _, shifts, sums = point.workspace.ravel()[: 3 * graph.node_count].reshape(3, -1)[:, row_count:]
        increments = np.bincount(graph.term_times, graph.term_weights / sums[: len(graph.term_times)])
        return np.log(increments) - shifts[: len(increments)]

    def scale_predictions(self, predictions: Floats) -> Floats:
        """A row of zero weight may have any prediction."""
        return (np.where(self.sqrt_weights > 0, predictions, 0.0) * self.sqrt_weights)[None]


@dataclass(frozen=True)
class CoxFamily(base.SmoothFamily):
    """``y`` is a structured array from `read_survival_targets`."""

    is_efron: bool = True
    score_name, ratio_name, datafit_class = "partial likelihood deviance", "hazard_ratio", CoxDatafit
    link, can_have_separation, is_partial_likelihood = "log", True, True

    def check_targets(self, data: base.Targets) -> None:
        if not data.y["event"][data.weights > 0].any():
            raise ValueError("y has no event with a positive sample_weight, so the partial likelihood is constant")

    def create_datafit(self, task: base.Task, sqrt_weights: Floats, offset: Floats | None) -> CoxDatafit:
        return CoxDatafit(task.target, sqrt_weights, offset, self.is_efron)

    def _evaluate_datafit(self, y: Array, predictions: Floats, weights: Floats) -> Floats:
        datafit = CoxDatafit(y, np.sqrt(weights), None, self.is_efron)
        points = (datafit.evaluate_loss(datafit.scale_predictions(z), np.zeros(1)) for z in predictions[0].T)
        return np.array([point.value[0] for point in points])

    def sum_errors(self, y: Array, predictions: Floats, weights: Floats) -> Floats:
        return 2 * self._evaluate_datafit(y, predictions, weights)

    def compute_numeric_targets(self, data: base.Targets) -> Floats:
        """The martingale residuals of the model without features."""
        datafit = CoxDatafit(data.y, np.sqrt(data.weights), None, self.is_efron)
        point = datafit.evaluate_loss(np.zeros((1, len(data.y))), np.zeros(1))
        return point.residual[0] * datafit.inverse_sqrt_weights

    def get_cancellation_magnitudes(self, task: base.Task) -> Array:
        return 100.0 * task.target["event"]  # A logarithm of a sum over the rows, and a prediction.
