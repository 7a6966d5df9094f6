"""Kernels index within bounds at degenerate sizes.

By default the kernels run as Python, where NumPy checks every index. With ``--slow`` they are also compiled with
Numba's bounds checks, which takes minutes but allows the large sizes.
"""

import itertools
import math
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp

import proxkit as pk
from tests.core.test_processes import run_python


def patch_for_interpreter():
    """Substitute Python equivalents for what only compiled code supports: LLVM intrinsics and nested records."""
    from proxkit.core import vector_math
    from proxkit.design import sparse_kernels
    from proxkit.engines.glm_path import step_control
    from proxkit.engines.piecewise_linear import dual_coordinate_kernels

    def add_scaled_row(target, i, factor, source, j):
        target[i] += target.dtype.type(factor) * source[j]

    def combine_rows(target, i, factor, values, rows, offset, source):
        target[i] += factor * values @ source[rows - offset]

    vector_math._fma = math.fma
    sparse_kernels._add_scaled_row, sparse_kernels._combine_rows = add_scaled_row, combine_rows
    dual_coordinate_kernels._prefetch_element = lambda array, position: None  # A prefetch may be out of bounds.
    step_control.NewtonState.tuning = property(lambda state: step_control.NewtonTuning(*state["tuning"].item()))
    np.seterr(all="ignore")  # Compiled arithmetic does not warn.


def sample_matrix(rng, row_count, column_count, density):
    return rng.standard_normal((row_count, column_count)) * (rng.random((row_count, column_count)) < density)


def fit_elastic_net_paths(is_compiled):
    from proxkit.engines.quadratic.subproblem_solver import SubproblemSolver

    rng, formats = np.random.default_rng(0), [np.array, np.asfortranarray, sp.csc_array]
    sizes = [*itertools.product([1, 2, 3], [1, 2, 3], [0, 0.5, 1])]
    sizes += [(3, 40_000, 0.5), (40, 3000, 0.5)] if is_compiled else [(3, 600, 0.5)]
    for method, convert in itertools.product(["active_set", "gram", "columns"], formats):
        SubproblemSolver._find_cheapest_method = lambda *_, method=method: (method, 100)
        for size in sizes:
            X, y = convert(sample_matrix(rng, *size)), rng.standard_normal(size[0])
            assert np.isfinite(pk.fit_path(pk.ElasticNet(l1_ratio=0.9), X, y, alphas=20, eps=0.1).gaps).all()


def fit_glm_paths(is_compiled):
    rng, sizes = np.random.default_rng(0), [*itertools.product([2, 3], [1, 2, 3], [0, 0.5, 1])]
    sizes += [(70, 600, 0.5), (3000, 4, 0.5)] if is_compiled else [(12, 60, 0.5), (150, 4, 0.5)]
    for convert, size in itertools.product([np.array, sp.csr_array], sizes):
        X, y = convert(sample_matrix(rng, *size)), np.arange(size[0]) % 3
        models = [pk.LogisticLasso(), pk.PoissonLasso(), pk.QuantileRegressor(), pk.LinearSVC()]
        if size[0] < 12:
            penalties = pk.SortedL1(np.linspace(2, 1, size[1])), pk.L1() + pk.TotalVariation(), pk.TotalVariation()
            models += [pk.SparseGLM("squared", penalty) for penalty in penalties]
        for model in [*models, pk.GroupLasso(np.arange(size[1]) // 2)]:
            assert np.isfinite(pk.fit_path(model, X, y, alphas=8, eps=0.05).gaps).all()


def fit_cox_paths(is_compiled):
    rng = np.random.default_rng(0)
    for row_count, has_ties, has_start in itertools.product([1, 2, 3, 9], [False, True], [False, True]):
        rows, X = np.arange(row_count), sample_matrix(rng, row_count, 2, 0.8)
        y = np.c_[rows // (1 + has_ties) * has_start - rows % 4, rows // (1 + has_ties) + 1, rows % 3 < 2]
        y[:, 0] *= has_start
        assert np.isfinite(pk.fit_path(pk.CoxLasso(), X, y, alphas=3, eps=0.3).gaps).all()
        assert row_count < 9 or 0 <= pk.CoxLasso(0.1).fit(X, y).score(X, y) <= 1


def restore_images_and_matrices(is_compiled):
    rng = np.random.default_rng(0)
    for ndim in (1, 2, 3):
        for shape in itertools.product([1, 2, 3], repeat=ndim):
            y = rng.standard_normal(shape)
            missing = np.arange(y.size).reshape(shape) % 3 == 1
            results = [pk.denoise_tv(y, 0.3, isotropic=isotropic) for isotropic in (True, False)]
            results += [pk.inpaint(y, missing, 0.3), pk.deblur(y, np.ones([2] * ndim) / 2**ndim, 0.3)]
            if ndim == 2:
                results.append(pk.MatrixCompletion(0.1).fit_transform(np.where(missing, np.nan, y)))
            assert all(np.isfinite(result).all() for result in results)


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["python", "compiled"])
@pytest.mark.parametrize("workload", [fit_elastic_net_paths, fit_glm_paths, fit_cox_paths, restore_images_and_matrices])
def test_kernels_index_within_bounds(tmp_path, workload, is_compiled):
    setup = "" if is_compiled else "patch_for_interpreter(); "
    code = f"from {__name__} import *; {setup}{workload.__name__}({is_compiled})"
    variable = "NUMBA_BOUNDSCHECK" if is_compiled else "NUMBA_DISABLE_JIT"
    run_python(code, Path(__file__).parents[2], **{variable: "1"}, NUMBA_CACHE_DIR=str(tmp_path))
