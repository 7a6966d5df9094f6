"""Deblur an image with a denoiser in place of a penalty. Saves plug_and_play.png."""

import itertools

import matplotlib.pyplot as plt
import numpy as np
import scipy.fft

import proxkit as pk

rows, columns = np.mgrid[:64, :64]
truth = 0.5 * (np.hypot(rows - 22, columns - 22) < 14) + (abs(rows - 46) < 9) * (0.5 + 0.4 * np.sin(0.9 * columns))
blur = pk.Convolution(np.ones((5, 5)) / 25, truth.shape)
blurred = (blur @ truth).reshape(truth.shape) + 0.01 * np.random.default_rng(0).standard_normal(truth.shape)


def denoise(image, step):
    """Shrink the cosine transform of each 8 x 8 block, and average over 16 positions of the blocks."""
    total = np.zeros(image.shape)
    for shift in itertools.product(range(0, 8, 2), repeat=2):
        spectra = scipy.fft.dctn(np.roll(image, shift, (0, 1)).reshape(8, 8, 8, 8), axes=(1, 3), norm="ortho")
        spectra -= np.clip(spectra, -step, step)
        blocks = scipy.fft.idctn(spectra, axes=(1, 3), norm="ortho")
        total += np.roll(blocks.reshape(image.shape), np.negative(shift), (0, 1))
    return total / 16


result = pk.minimize(pk.LeastSquares(blur, blurred) + 0.001 * pk.Prox(denoise), blurred, tol=1e-3)
print(f"{result.status} after {result.nit} iterations")
figure, axes = plt.subplots(1, 3, figsize=(10, 3.8), layout="constrained")
for panel, image, title in zip(axes, [truth, blurred, result.x], ["Truth", "Blurred", "Restored"], strict=True):
    if image is not truth:
        print(title := f"{title}: PSNR {-10 * np.log10(np.mean((image - truth) ** 2)):.1f} dB")
    panel.imshow(image, cmap="gray", vmin=0, vmax=1)
    panel.set(title=title, xticks=[], yticks=[])
figure.savefig("plug_and_play.png", dpi=100)
