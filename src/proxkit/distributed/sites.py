"""Federated fitting: one model from the rows of several sites, without pooling the rows."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

from sklearn.base import clone, is_classifier

from proxkit.core import validation
from proxkit.design.block_executor import BlockExecutor, LocalExecutor
from proxkit.distributed.consensus import ConsensusProblem
from proxkit.estimators.base import PathEstimator
from proxkit.estimators.cv import CVEstimator
from proxkit.glm.partitioned.blocks import read_block


def fit_sites(estimator: Any, sites: Any, *, method: str = "gram", min_count: int = 5) -> Any:
    """Fit an estimator on the rows of several sites, which send only sums over their rows.

    The result equals the fit on the pooled rows, within the estimator's ``tol``.

    Parameters
    ----------
    estimator : estimator
        A proxkit linear model with an ``alpha``, or its cross-validated form. It is not modified.
    sites : list or dict
        A site is ``(X, y)``, a Dask future of that tuple, or a function without arguments that loads it.
        ``sample_weight`` and an ``offset`` may follow ``y``. A dict maps the name or address of a Dask worker
        to its site. Sites run on the active Dask client, or in this process if there is none.
    method : {"gram", "consensus"}, default="gram"
        "gram" takes proximal Newton steps from summed Gram blocks, in few rounds. "consensus" runs consensus ADMM,
        which takes many rounds, sends only vectors and cannot cross-validate.
    min_count : int, default=5
        A site raises `ValueError` instead of sending the statistics of a column, class or cross-validation fold in
        which between 1 and ``min_count - 1`` rows differ from the rest, and its errors contain no data value.
        A pinball or hinge loss is rejected, since its responses disclose the rows that the fit interpolates.
        0 disables these checks. They are not a formal privacy guarantee.

    Returns
    -------
    estimator
        A fitted clone of ``estimator``. It also has ``n_rounds_``, the number of communication rounds, and
        ``bytes_sent_``, the total size of the sites' responses.

    Examples
    --------
    >>> import numpy as np
    >>> from proxkit import Lasso, fit_sites
    >>> X = np.random.default_rng(0).standard_normal((100, 3))
    >>> y = X @ [2.0, 0.0, -1.0]
    >>> model = fit_sites(Lasso(alpha=0.1), [(X[:40], y[:40]), (X[40:], y[40:])])
    >>> model.coef_.round(1)
    array([ 1.9,  0. , -0.9])
    >>> model.n_rounds_
    3
    """
    is_consensus = validation.validate_choice("method", method, ("gram", "consensus")) == "consensus"
    min_count = validation.validate_integer("min_count", min_count, min_value=0)
    if not isinstance(estimator, PathEstimator | CVEstimator):
        raise ValueError(f"estimator must be a proxkit model with an alpha, or its cross-validation; got {estimator!r}")
    if is_consensus and not isinstance(estimator, PathEstimator):
        raise ValueError("method='consensus' would take too many rounds to cross-validate: give alpha, or use 'gram'")
    model = clone(estimator)
    executor = create_site_executor(sites, is_classifier(model), min_count)
    executor.min_count = min_count
    if not is_consensus:
        return model.fit(executor, None)
    data = model._prepare_data(executor, None, None)
    return model._fit(executor, data, ConsensusProblem(data, model._create_problem(data).settings))


def create_site_executor(sites: Any, has_classes: bool, min_count: int = 0) -> BlockExecutor:
    worker_names = list(sites) if isinstance(sites, Mapping) else []
    if not hasattr(sites, "__iter__") or not (sites := list(sites.values() if worker_names else sites)):
        raise ValueError(f"sites must be a list of at least one site, got {sites!r}")
    readers = [
        functools.partial(read_block, has_classes=has_classes, name=f"site {name!r}", min_count=min_count)
        for name in worker_names or range(len(sites))
    ]
    client = None
    if "distributed" in sys.modules:  # Otherwise there can be no client.
        import distributed

        from proxkit.design import dask_executor

        is_future = [isinstance(site, distributed.Future) for site in sites]
        items = [item for site in sites if isinstance(site, tuple | list) for item in site]
        if any(isinstance(item, distributed.Future) for item in items):
            raise ValueError("a site must be one future of the pair (X, y), not a pair of futures")
        client = sites[is_future.index(True)].client if any(is_future) else dask_executor.get_active_client()
    loaders = [functools.partial(_load_site, *pair) for pair in zip(readers, sites, strict=True)]
    if client is None:
        return LocalExecutor([load() for load in loaders])
    blocks = [site if is_future[index] else loaders[index] for index, site in enumerate(sites)]
    return dask_executor.FutureExecutor(client, blocks, readers, worker_names)


def _load_site(read: Callable[[Any], Any], site: Any) -> Any:
    return read(site() if callable(site) else site)
