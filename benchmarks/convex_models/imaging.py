"""Image restoration and reconstruction."""

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from scipy.ndimage import convolve1d
from scipy.special import xlogy

import proxkit as pk
from benchmarks.convex_models.model import IMAGE_TOL, Model, formulate_problem, scale_dimensions


def _load_image(name, n):
    from skimage import data, transform, util

    return transform.resize(util.img_as_float(getattr(data, name)()), (n, n), anti_aliasing=True)


def _build_gradient_matrices(n):
    """The vertical and horizontal forward differences of a flat n x n image, which are zero at the last pixel."""
    identity = sp.eye_array(n, format="csr")
    difference = sp.vstack([identity[1:], identity[-1:]]) - identity
    return sp.kron(difference, identity, format="csr"), sp.kron(identity, difference, format="csr")


def _sum_pixel_norms(*components):
    return cp.sum(cp.norm(cp.vstack(components), 2, axis=0))


def _express_total_variation(n, *channels):
    return _sum_pixel_norms(*(D @ channel for D in _build_gradient_matrices(n) for channel in channels))


def _build_projection_matrix(n, angle_count):
    """Parallel-beam projections, in which each pixel contributes linearly to the two nearest detector bins."""
    bin_count, views = int(1.5 * n), []
    rows, columns = np.indices((n, n)).reshape(2, -1) - (n - 1) / 2
    for angle in np.arange(angle_count) * np.pi / angle_count:
        fractions, bins = np.modf(columns * np.cos(angle) + rows * np.sin(angle) + (bin_count - 1) / 2)
        indices = np.append(bins, bins + 1).astype(int), np.tile(np.arange(n * n), 2)
        views.append(sp.csr_array((np.append(1 - fractions, fractions), indices), shape=(bin_count, n * n)))
    return sp.vstack(views, format="csr")


def _build_haar_matrix(n):
    """The orthogonal, separable Haar transform with two levels, of a flat n x n image."""
    pair_filters = np.array([[[1.0, 1.0]], [[1.0, -1.0]]]) / 2**0.5
    fine, coarse = (sp.vstack([sp.kron(sp.eye_array(n // k), taps) for taps in pair_filters]) for k in (2, 4))
    transform = sp.block_diag([coarse, sp.eye_array(n // 2)]) @ fine
    return sp.csr_array(sp.kron(transform, transform, format="csr"))


def build_tgv(rng, size):
    """Denoising by total generalized variation. The variable is the image, then the two components of its slope."""
    n, _ = scale_dimensions(size, 96, 96)
    (Dy, Dx), identity, zero = _build_gradient_matrices(n), sp.eye_array(n * n), sp.csr_array((n * n, n * n))
    image = sp.hstack([identity, zero, zero], format="csr")
    slope_error = sp.block_array([[Dy, -identity, None], [Dx, None, -identity]], format="csr")
    strain = sp.block_array([[zero, Dy, None], [None, None, Dx], [None, Dx / 2**0.5, Dy / 2**0.5]], format="csr")

    def build_objective(y):
        first_order, second_order = (pk.GroupL2(np.tile(np.arange(n * n), count)) for count in (2, 3))
        return pk.LeastSquares(image, y) + 0.06 * first_order.compose(slope_error) + 0.12 * second_order.compose(strain)

    def build_formulation(y):
        u, v, w = (cp.Variable(n * n) for _ in range(3))
        first_order = _sum_pixel_norms(Dy @ u - v, Dx @ u - w)
        second_order = _sum_pixel_norms(Dy @ v, Dx @ w, (Dx @ v + Dy @ w) / 2**0.5)
        return formulate_problem([u, v, w], cp.sum_squares(u - y) / 2 + 0.06 * first_order + 0.12 * second_order)

    noisy = _load_image("camera", n) + 0.08 * rng.standard_normal((n, n))
    return Model(noisy.ravel(), build_objective, build_formulation, tol=IMAGE_TOL)


def build_ct(rng, size):
    """Tomography from few angles, with total variation. The matrix has two entries per pixel and angle."""
    n, _, angle_count = scale_dimensions(size, 64, 64, 30)
    A = _build_projection_matrix(n, angle_count)
    sinogram = A @ _load_image("shepp_logan_phantom", n).ravel() + 0.1 * rng.standard_normal(A.shape[0])

    def build_objective(b):
        return pk.LeastSquares(A, b) + 0.2 * pk.TotalVariation() + pk.NonNegative()

    def build_formulation(b):
        u = cp.Variable(n * n)
        return formulate_problem([u], cp.sum_squares(A @ u - b) / 2 + 0.2 * _express_total_variation(n, u), u >= 0)

    return Model(sinogram, build_objective, build_formulation, np.zeros((n, n)), IMAGE_TOL)


def build_tv_l1(rng, size):
    """Removal of salt-and-pepper noise from 20% of the pixels."""
    n, _ = scale_dimensions(size, 128, 128)
    noisy = np.where(rng.random((n, n)) < 0.2, rng.integers(2, size=(n, n)), _load_image("camera", n))

    def build_formulation(y):
        u = cp.Variable(n * n)
        return formulate_problem([u], cp.norm1(u - y.ravel()) + 0.7 * _express_total_variation(n, u))

    return Model(noisy, lambda y: pk.L1().shift(y) + 0.7 * pk.TotalVariation(), build_formulation, tol=IMAGE_TOL)


def build_poisson_deconvolution(rng, size, peak=100.0, background=1.0):
    """Deconvolution of photon counts with total variation."""
    n, _ = scale_dimensions(size, 48, 48)
    taps = np.array([1.0, 4.0, 6.0, 4.0, 1.0]) / 16
    blur_1d = sp.csr_array(convolve1d(np.eye(n), taps, axis=0))
    blur = sp.kron(blur_1d, blur_1d, format="csr")
    counts = rng.poisson(blur @ (peak * _load_image("camera", n).ravel()) + background).astype(float)

    def build_objective(counts):
        loss = pk.Poisson(counts.reshape(n, n)).compose(pk.Convolution(np.outer(taps, taps), (n, n)), -background)
        loss += np.sum(xlogy(counts, counts) - counts)  # Makes it the Kullback-Leibler divergence.
        return loss + 0.03 * pk.TotalVariation() + pk.NonNegative()

    def build_formulation(counts):
        u = cp.Variable(n * n)
        loss = cp.sum(cp.kl_div(counts, blur @ u + background))
        return formulate_problem([u], loss + 0.03 * _express_total_variation(n, u), u >= 0)

    return Model(counts, build_objective, build_formulation, tol=IMAGE_TOL)


def build_mri(rng, size):
    """A complex image from a third of the rows of its Fourier transform, with wavelets and total variation."""
    import pylops

    n = 4 * scale_dimensions(size, 8, 8)[0]
    image = _load_image("shepp_logan_phantom", n) * np.exp(0.5j * np.linspace(-1, 1, n))
    density = 1 / (np.abs(np.fft.fftfreq(n)) + 0.02) ** 2
    rows = np.union1d(0, rng.choice(n, n // 3, replace=False, p=density / density.sum()))
    mask = np.isin(np.indices((n, n))[0], rows)
    fourier, wavelets = pylops.signalprocessing.FFT2D((n, n), norm="ortho"), _build_haar_matrix(n)
    samples = np.fft.fft2(image, norm="ortho")[rows] + 0.01 * rng.standard_normal((len(rows), n, 2)) @ [1, 1j]

    def build_objective(samples):
        loss = pk.LeastSquares(pk.Mask(mask), samples.ravel()).compose(fourier)
        return loss + 0.002 * pk.L1().compose(wavelets, orthogonal=True) + 0.01 * pk.TotalVariation()

    def build_formulation(samples):
        # The transform along each row is unitary. Applying it to the data leaves n entries per equation, not n^2.
        u, column_transform = cp.Variable(n * n, complex=True), np.fft.fft(np.eye(n), norm="ortho")[rows]
        residual = sp.kron(column_transform, sp.eye_array(n), format="csr") @ u
        residual -= np.fft.ifft(samples, norm="ortho").ravel()
        penalty = 0.002 * cp.norm1(wavelets @ u) + 0.01 * _express_total_variation(n, cp.real(u), cp.imag(u))
        return formulate_problem([u], cp.sum_squares(residual) / 2 + penalty)

    return Model(samples, build_objective, build_formulation, tol=IMAGE_TOL)


BUILDERS = [build_tgv, build_ct, build_tv_l1, build_poisson_deconvolution, build_mri]
