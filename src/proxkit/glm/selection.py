"""Selection of the `GLMProblem` subclass, and so of the engine, for a dataset and its settings."""

from proxkit.design.device_features import DeviceFeatures
from proxkit.glm.data import Dataset, is_partitioned, require_host_matrix
from proxkit.glm.problems.base import GLMProblem
from proxkit.glm.problems.smooth import SmoothProblem
from proxkit.glm.settings import Settings
from proxkit.losses.base import SmoothFamily


def create_problem(data: Dataset, settings: Settings) -> GLMProblem:
    if not settings.concavity.is_convex:
        from proxkit.glm.problems.concave import ConcaveProblem

        model_name = f"penalty={settings.concavity.name!r}"
        if is_partitioned(data):
            raise ValueError(f"{model_name} needs X in memory; partitioned data support penalty='adaptive'")
        return ConcaveProblem(data._replace(X=require_host_matrix(data.X, model_name)), settings)
    if is_partitioned(data):
        from proxkit.glm.partitioned.problem import PartitionedProblem

        return PartitionedProblem(data, settings)
    if settings.has_engine and isinstance(settings.family, SmoothFamily):
        if not isinstance(data.X, DeviceFeatures):
            return SmoothProblem(data, settings)
        from proxkit.glm.problems.device import DeviceProblem

        return DeviceProblem(data, settings)
    if settings.has_engine:
        from proxkit.glm.problems.piecewise_linear import PiecewiseLinearProblem

        return PiecewiseLinearProblem(data._replace(X=require_host_matrix(data.X, "a piecewise-linear loss")), settings)
    from proxkit.glm.problems.clustered import ClusteredGLMProblem, match_cluster_penalty  # The catalog imports slowly.

    if match_cluster_penalty(data, settings) is not None:
        problem = ClusteredGLMProblem(data, settings)
        if problem.tasks[0].output_count == 1:
            return problem
    from proxkit.glm.problems.generic import GenericProblem

    return GenericProblem(data, settings)
