"""Simulate lighting and cameras: shadows, flicker, blur, noise and compression."""

import math

import torch
from scipy.fft import dct
from torch import Tensor
from torch.nn.functional import pad

from training.simulation.geometry import (
    build_pixel_grid,
    compute_power,
    compute_ramp,
    sample_images,
)
from training.simulation.sampler import Sampler

BLOCK_SIZE = 8
BLUR_MARGIN = 8
CLEAN_FRACTION = 0.35  # of the patches, which get a good camera in good light


def composite_background(luma: Tensor, background: Tensor, opacity: Tensor, rng: Sampler) -> Tensor:
    """Blend `luma` over `background`, which is sometimes made uniform or backlit."""
    background = background.lerp(rng.uniform(), rng.choose(0.25, rng.uniform(0.7, 1)))
    is_backlit = rng.bernoulli(0.1)
    foreground = torch.where(is_backlit, luma * rng.log_uniform(0.12, 0.6), luma)
    background = torch.where(is_backlit, background + rng.uniform(0.2, 0.9), background)
    return background.lerp(foreground, opacity)


def simulate_camera(luma: Tensor, rng: Sampler, max_downscale: float) -> Tensor:
    """Return uint8 images from a camera whose pixels span up to `max_downscale` patch pixels."""
    clean = 255 * rng.log_uniform(0.6, 1.15) * compute_power(luma, rng.normal(0.2).exp())
    levels = rng.choose(CLEAN_FRACTION, clean, _degrade_image(luma, rng, max_downscale))
    return levels.round().clamp(0, 255).byte()


def _degrade_image(luma: Tensor, rng: Sampler, max_downscale: float) -> Tensor:
    downscale = rng.choose(0.45, rng.log_uniform(1, max_downscale), 1)
    luma = _blur_image(_vary_lighting(luma, rng), rng, downscale)
    height, width = luma.shape[1:]
    # The downscaled image occupies one corner of the patch until it is upscaled again.
    corner = complex(1, height / width) / 2
    positions = build_pixel_grid(width, height) + corner
    levels = _expose_image(sample_images(luma, positions * downscale - corner), rng)
    levels = rng.choose(0.35, _compress_blocks(levels, rng), levels).round()
    return sample_images(levels, positions * (1 / downscale) - corner)


def _vary_lighting(luma: Tensor, rng: Sampler) -> Tensor:
    log_gain = rng.choose(0.4, rng.uniform(0, 1)) * rng.draw_field(3, luma)
    shadow = compute_ramp(rng.draw_field(4, luma), rng.log_uniform(0.05, 0.8))
    shadow = rng.choose(0.12, rng.uniform(0.2, 1.2)) * shadow
    rotation = rng.choose(0.2, rng.draw_direction(), 1)
    y = (build_pixel_grid(luma.shape[2], luma.shape[1]) * rotation).imag
    bands = (y * rng.log_uniform(2, 30) + rng.independent.uniform(0, math.tau)).sin()
    flicker = rng.choose(0.12, rng.uniform(0, 0.3)) * bands
    return luma.clamp(min=0) * (log_gain - shadow + flicker).exp()


def _blur_image(luma: Tensor, rng: Sampler, downscale: Tensor) -> Tensor:
    """Apply defocus, motion blur and sharpening as one transfer function."""
    padded = pad(luma, (BLUR_MARGIN,) * 4, "replicate")
    x_frequency = torch.fft.rfftfreq(padded.shape[2])
    y_frequency = torch.fft.fftfreq(padded.shape[1])[:, None]
    squared_frequency = x_frequency**2 + y_frequency**2
    sigma = 0.4 * (downscale**2 - 1).sqrt() + rng.choose(0.15, rng.uniform(0, 1.3))
    motion = rng.choose(0.12, rng.independent.complex_normal(3))
    high_pass = 1 - (-25 * squared_frequency * downscale**2).exp()
    sharpening = rng.choose(0.2, rng.uniform(0, 1.5)) * high_pass
    transfer = (-2 * math.pi**2 * sigma**2 * squared_frequency).exp() * (1 + sharpening)
    transfer = transfer * (x_frequency * motion.real + y_frequency * motion.imag).sinc()
    blurred = torch.fft.irfft2(torch.fft.rfft2(padded) * transfer, padded.shape[1:])
    return blurred[:, BLUR_MARGIN:-BLUR_MARGIN, BLUR_MARGIN:-BLUR_MARGIN].clamp(min=0)


def _expose_image(luma: Tensor, rng: Sampler) -> Tensor:
    gain = rng.choose(0.2, rng.log_uniform(0.1, 0.6), rng.uniform(0.6, 1.25))
    gain = rng.choose(0.06, rng.uniform(1.2, 2.2), gain) * rng.independent.normal(0.12).exp()
    haze = rng.choose(0.15, rng.uniform(0, 0.45), rng.uniform(-0.03, 0.1) * gain)
    levels = 255 * (gain * compute_power(luma, rng.normal(0.3).exp()) * (1 - haze) + haze)
    noise_sigma = rng.choose(0.5, rng.log_uniform(0.7, 12)) * (gain + 0.25).clamp(max=1)
    return (levels + noise_sigma * torch.randn_like(levels)).clamp(0, 255)


def _compress_blocks(levels: Tensor, rng: Sampler) -> Tensor:
    """Quantize each block's discrete cosine transform, as JPEG and video codecs do."""
    basis = torch.as_tensor(dct(torch.eye(BLOCK_SIZE).numpy(), axis=0, norm="ortho"))
    height, width = levels.shape[1:]
    y_basis = torch.block_diag(*[basis] * (height // BLOCK_SIZE))
    x_basis = torch.block_diag(*[basis] * (width // BLOCK_SIZE))
    frequency = torch.arange(width) % BLOCK_SIZE + torch.arange(height)[:, None] % BLOCK_SIZE
    contrast = levels.std((1, 2), keepdim=True) + 10
    step = rng.log_uniform(0.05, 0.5) * contrast * (1 + rng.uniform(0, 0.35) * frequency)
    return y_basis.T @ ((y_basis @ levels @ x_basis.T / step).round() * step) @ x_basis
