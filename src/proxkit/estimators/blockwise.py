"""Decorators that let ``predict`` and ``score`` methods accept Dask collections and matrices on a device."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from proxkit.core.arrays import move_to_host
from proxkit.core.types import Floats
from proxkit.design.device_features import is_device_matrix
from proxkit.estimators.frames import has_factors
from proxkit.glm.data import is_dask


class LinearPredictions(NamedTuple):
    """Precomputed ``X @ coef_.T + intercept_``, which a fitted model accepts in place of ``X``."""

    values: Floats


def predict_blockwise(method: Callable[..., Any]) -> Callable[..., Any]:
    """Make ``method`` return a lazy Dask array when ``X`` is a Dask collection."""

    @functools.wraps(method)
    def predict(self: Any, X: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_dask(X):
            return method(self, X, *args, **kwargs)
        from proxkit.glm.partitioned.dask_input import predict_lazily

        if has_factors(self):
            raise ValueError("X must be a frame in memory, since fit had factors: predict in X.map_partitions")
        offset = inspect.signature(method).bind(self, X, *args, **kwargs).arguments.get("offset")
        return predict_lazily(functools.partial(_call_method, copy.copy(self), method.__name__), X, offset)

    return predict


def score_blockwise(method: Callable[..., Any]) -> Callable[..., Any]:
    """Make ``method`` score a Dask collection or a device's matrix on the host, from its linear predictions."""

    @functools.wraps(method)
    def score(self: Any, X: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_dask(X):
            X = LinearPredictions(move_to_host(self._predict_linear(X))) if is_device_matrix(X) else X
            return method(self, X, *map(move_to_host, args), **{name: move_to_host(kwargs[name]) for name in kwargs})
        from proxkit.glm.partitioned.dask_input import gather_predictions

        arguments = dict(list(inspect.signature(method).bind(self, X, *args, **kwargs).arguments.items())[2:])
        linear, *columns = gather_predictions(functools.partial(_call_method, self, "_predict_linear"), X, arguments)
        return method(self, LinearPredictions(linear), **dict(zip(arguments, columns, strict=True)))

    return score


def _call_method(model: Any, name: str, X: Any, **options: Any) -> Any:
    return getattr(model, name)(X, **options)
