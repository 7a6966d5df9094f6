"""The parts of the GPU benchmark that run without a GPU."""

import numpy as np
import pytest
import scipy.ndimage

from benchmarks import gpu, gpu_workloads

pytest.importorskip("torch", reason="PyTorch is not installed")


def get_verdicts(output):
    return [line.split(" | ")[-1].rstrip(" |") for line in output.splitlines() if "| proxkit" in line]


def test_benchmark_exits_without_a_gpu(monkeypatch):
    monkeypatch.setattr(gpu, "find_gpu_backends", list)
    with pytest.raises(SystemExit, match="No GPU"):
        gpu.main([])


def test_every_row_is_accurate_in_a_dry_run(capsys):
    assert gpu.main(["--dry-run", "--no-sweep"]) == 0
    assert get_verdicts(capsys.readouterr().out) == ["accurate"] * 16


def test_failures_are_reported_and_do_not_stop_the_run(capsys, monkeypatch):
    def solve_inaccurately(A, b, weight, tol):
        return gpu_workloads.solve_lasso(A, b, weight * (2 if tol > 1e-5 else 1), tol)

    workloads = gpu.WORKLOADS
    monkeypatch.setitem(workloads, "deblur", workloads["deblur"]._replace(solve=None, make_baseline=None))
    monkeypatch.setitem(workloads, "lasso", workloads["lasso"]._replace(solve=solve_inaccurately))
    assert gpu.main(["--dry-run", "--only", "deblur", "lasso", "robust-pca"]) == 1
    output = capsys.readouterr().out
    assert get_verdicts(output) == ["FAILED"] * 2 + ["INACCURATE"] * 2 + ["accurate"] * 2
    assert output.partition("Faster")[2].count("RobustPCA") == 1


def test_blur_matches_scipy():
    y, _, psf = gpu_workloads.make_blurred_image(2e-4)
    np.testing.assert_allclose(gpu_workloads.blur_symmetrically(y, psf), scipy.ndimage.convolve(y, psf), atol=1e-6)
