"""Imaging and low rank on a device, against high-accuracy NumPy solutions."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import proxkit as pk

rng = np.random.default_rng(0)
GRAY = np.kron(np.eye(2), np.ones((6, 7))) + 0.2 * rng.standard_normal((12, 14))
COLOR, MISSING = GRAY[..., None] + 0.1 * rng.standard_normal((12, 14, 3)), rng.random((12, 14)) < 0.3
PSF, ASYMMETRIC_PSF = np.outer([1, 2, 1], [1, 2, 1]) / 16, np.array([[0.5, 0.3], [0.0, 0.2]])
LOW_RANK = rng.standard_normal((24, 2)) @ rng.standard_normal((2, 30))
INCOMPLETE = np.where(rng.random(LOW_RANK.shape) < 0.3, np.nan, LOW_RANK + 0.1 * rng.standard_normal(LOW_RANK.shape))
CORRUPTED = np.where(rng.random(LOW_RANK.shape) < 0.05, np.nan, LOW_RANK + 8 * (rng.random(LOW_RANK.shape) < 0.05))
RESTORATIONS = {
    "gray": lambda to_device, **options: pk.denoise_tv(to_device(GRAY), 0.2, **options),
    "anisotropic": lambda to_device, **options: pk.denoise_tv(to_device(GRAY), 0.2, isotropic=False, **options),
    "color": lambda to_device, **options: pk.denoise_tv(to_device(COLOR), 0.2, channel_axis=-1, **options),
    "volume": lambda to_device, **options: pk.denoise_tv(to_device(COLOR), 0.1, **options),
    "signal": lambda to_device, **options: pk.denoise_tv(to_device(GRAY[0]), 0.2, **options),
    "constant": lambda to_device, **options: pk.denoise_tv(to_device(GRAY), 50.0, **options),
    "automatic-weight": lambda to_device, **options: pk.denoise_tv(to_device(GRAY), **options),
    "inpaint": lambda to_device, **options: pk.inpaint(
        to_device(COLOR), to_device(MISSING), 0.1, channel_axis=2, **options
    ),
    "nan": lambda to_device, **options: pk.inpaint(
        to_device(np.where(MISSING, np.nan, GRAY)), None, 0.1, bounds=(0, 1), **options
    ),
    "deblur": lambda to_device, **options: pk.deblur(to_device(GRAY), to_device(PSF), 0.05, **options),
    "asymmetric-psf": lambda to_device, **options: pk.deblur(
        to_device(GRAY), ASYMMETRIC_PSF, 0.05, bounds=(0, 1), **options
    ),
}


@functools.cache
def compute_reference(name):
    return RESTORATIONS[name](np.asarray, tol=1e-7, full_output=True)


@pytest.mark.parametrize("name", RESTORATIONS)
def test_restorations_match_numpy_and_have_a_valid_gap(device, name):
    actual, result = RESTORATIONS[name](device.to_device, full_output=True)
    expected, reference = compute_reference(name)
    assert result.success and result.gap <= 1e-4 * result.fun
    assert reference.fun - reference.gap - 1e-12 <= result.fun <= reference.fun + result.gap + 1e-12
    assert_allclose(device.to_host(actual), expected, atol=0.05)


def test_the_reported_objective_is_that_of_the_image(device):
    actual, result = RESTORATIONS["gray"](device.to_device, full_output=True)
    objective = pk.SquaredL2(0.5).shift(GRAY) + 0.2 * pk.TotalVariation()
    assert objective(device.to_host(actual)) == pytest.approx(result.fun, rel=1e-7)


@pytest.mark.parametrize(("input_dtype", "output_dtype"), [(np.float32, np.float32), (np.uint8, np.float64)])
def test_output_dtype_depends_on_the_input_dtype(device, input_dtype, output_dtype):
    image = (100 * GRAY + 100).astype(input_dtype)
    actual, result = pk.denoise_tv(device.to_device(image), 20.0, full_output=True)
    distance = np.linalg.norm(device.to_host(actual, output_dtype) - pk.denoise_tv(image, 20.0, tol=1e-9))
    assert result.success and distance <= (2 * result.gap) ** 0.5


@pytest.mark.parametrize(("name", "batch_size"), [("gray", 16), ("inpaint", 16), ("deblur", 20)])
def test_restorations_rarely_synchronize(sync_device, name, batch_size):
    with sync_device.record_syncs() as reads:
        _, result = RESTORATIONS[name](sync_device.to_device, tol=1e-7, full_output=True)
    assert len(reads) < batch_size * result.nit / 4


@pytest.mark.parametrize("matrix", [CORRUPTED, CORRUPTED.T.astype(np.float32)], ids=["wide", "tall-single"])
def test_robust_pca(device, matrix):
    def compute_objective(low_rank):
        return np.linalg.norm(low_rank, "nuc") + np.nansum(abs(matrix - low_rank)) / 30**0.5

    model, reference = pk.RobustPCA(), pk.RobustPCA(tol=1e-7).fit(matrix)
    fun = compute_objective(actual := device.to_host(model.fit_transform(device.to_device(matrix))))
    assert fun - compute_objective(reference.low_rank_) <= model.dual_gap_ <= 1e-4 * fun
    assert_allclose(actual + device.to_host(model.sparse_), np.where(np.isnan(matrix), actual, matrix), atol=1e-12)
    assert device.to_host(model.outliers_, bool)[abs(np.nan_to_num(matrix - actual)) > 1].all()
    assert_allclose(device.to_host(model.transform(device.to_device(matrix[:2]))), actual[:2], atol=0.05)


@pytest.mark.parametrize("options", [{"alpha": 1.0, "center": False}, {"alpha": 1.0}, {}], ids=str)
def test_completion(device, options):
    model, reference = pk.MatrixCompletion(**options), pk.MatrixCompletion(**options, tol=1e-8).fit(INCOMPLETE)
    filled, observed_mask = device.to_host(model.fit_transform(device.to_device(INCOMPLETE))), ~np.isnan(INCOMPLETE)
    reconstruction, values = device.to_host(model.reconstruct()), device.to_host(model.singular_values_)
    fun = np.nansum((INCOMPLETE - reconstruction) ** 2) / 2 + model.alpha_ * values.sum()
    optimum = (
        np.nansum((INCOMPLETE - reference.reconstruct()) ** 2) / 2 + reference.alpha_ * reference.singular_values_.sum()
    )
    assert model.alpha_ == pytest.approx(reference.alpha_, rel=1e-9)
    assert fun - optimum - 1e-12 <= model.dual_gap_ <= 1e-4 * fun
    assert_array_equal(filled, np.where(observed_mask, INCOMPLETE, reconstruction))
    assert_allclose(
        device.to_host(model.transform(device.to_device(INCOMPLETE[:3]))),
        reference.transform(INCOMPLETE[:3]),
        atol=0.02,
    )
    assert_allclose(device.to_host(model.predict([0, 1], [2, 3])), reconstruction[[0, 1], [2, 3]], atol=1e-12)


@pytest.mark.parametrize("call", [pk.RobustPCA().fit, pk.MatrixCompletion().fit, lambda y: pk.denoise_tv(y, 0.1)])
def test_infinity_is_rejected(device, call):
    with pytest.raises(ValueError, match="infinit"):
        call(device.to_device(np.where(MISSING, np.inf, GRAY)))


def test_a_trend_is_fitted_on_the_host(device):
    assert_array_equal(pk.trend_filter(device.to_device(GRAY[0]), 0.5), pk.trend_filter(GRAY[0], 0.5))
