"""Signals and images: denoising, trends, deblurring and inpainting."""
