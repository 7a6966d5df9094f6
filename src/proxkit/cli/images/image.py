"""The samples of an image, with the metadata that determines how they are displayed."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from tifffile import EXTRASAMPLE, PHOTOMETRIC, RESUNIT

from proxkit.core.types import Array, Mask

BYTES_PER_SAMPLE = 60  # The memory that denoising needs.
ORIENTATION_TAG = 274


class Image(NamedTuple):
    """The fields use TIFF's model, which is the more general of the two formats."""

    samples: Array  # Channels last.
    photometric: PHOTOMETRIC
    extra_samples: Sequence[EXTRASAMPLE] = ()  # The roles of the last channels.
    packed_bits: int | None = None  # Bits per sample, if fewer than the dtype has.
    orientation: int = 1
    icc_profile: bytes | None = None
    resolution: tuple[float, float] = (1.0, 1.0)
    resolution_unit: int = RESUNIT.NONE
    channel_axes: str | None = None  # The TIFF's axes, if each channel is a page.
    tiff_color_tags: Sequence[tuple[Any, ...]] = ()  # As `tifffile.imwrite` takes `extratags`.
    png_color_chunks: Mapping[bytes, bytes] = {}

    @property
    def is_color_channel(self) -> Mask:
        """False for alpha channels. An extra sample without a role, such as a spectral band, is a color."""
        is_color = np.ones(self.samples.shape[-1], bool)
        is_color[len(is_color) - len(self.extra_samples) :] = np.equal(self.extra_samples, EXTRASAMPLE.UNSPECIFIED)
        return is_color

    @property
    def _has_signed_chroma(self) -> bool:
        """CIELAB's a* and b* are signed, whatever the sample format says (TIFF 6.0, section 23)."""
        return self.photometric == PHOTOMETRIC.CIELAB and self.samples.dtype.kind == "u"

    def extract_colors(self) -> Array:
        colors = self.samples[..., self.is_color_channel]
        if self._has_signed_chroma:
            signed_colors, colors = colors.view(f"i{colors.itemsize}"), colors.astype(float)
            colors[..., 1:3] = signed_colors[..., 1:3]
        return colors

    def replace_colors(self, colors: Array) -> "Image":
        """Return the image with ``colors``, in the units of `extract_colors`, rounded to its dtype."""
        samples, is_color = self.samples.copy(), self.is_color_channel
        if samples.dtype.kind != "f":
            colors = np.rint(colors)
        if self._has_signed_chroma:
            colors = colors % 2 ** (8 * samples.itemsize)
        if EXTRASAMPLE.ASSOCALPHA in self.extra_samples:  # A premultiplied color must not come to exceed its alpha.
            alpha = samples[..., self.extra_samples.index(EXTRASAMPLE.ASSOCALPHA) - len(self.extra_samples), None]
            colors = np.minimum(colors, np.maximum(alpha, samples[..., is_color]))
        samples[..., is_color] = colors
        return self._replace(samples=samples)
