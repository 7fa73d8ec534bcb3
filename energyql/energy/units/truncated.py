"""exp(linear x - precision x^2 / 2) on a half-line or an interval, in float64 so that far tails stay right."""

import math

import torch
from torch import Tensor
from torch.special import log_ndtr, ndtri

LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


def _standardised(linear: Tensor, precision: Tensor, low: Tensor, high: Tensor | None) -> tuple[Tensor, ...]:
    """The mean and signed scale that map the support to (bottom, top) in the lower tail of a standard normal.

    Returns them with log Phi(top) and Phi(bottom) / Phi(top).
    """
    mean, scale = linear.double() / precision.double(), precision.double().rsqrt()
    start = (low.double() - mean) / scale
    if high is None:
        return mean, -scale, log_ndtr(-start), torch.zeros_like(start)
    end = (high.double() - mean) / scale
    flip = start + end > 0
    log_top = log_ndtr(torch.where(flip, -start, end))
    return mean, torch.where(flip, -scale, scale), log_top, (log_ndtr(torch.where(flip, -end, start)) - log_top).exp()


def log_normaliser(linear: Tensor, precision: Tensor, low: Tensor, high: Tensor | None = None) -> Tensor:
    mean, scale, log_top, below = _standardised(linear, precision, low, high)
    return ((mean / scale) ** 2 / 2 + scale.abs().log() + LOG_ROOT_TWO_PI + log_top + (-below).log1p()).to(linear.dtype)


def draw(uniform: Tensor, linear: Tensor, precision: Tensor, low: Tensor, high: Tensor | None = None) -> Tensor:
    mean, scale, log_top, below = _standardised(linear, precision, low, high)
    log_level = log_top + (1 - uniform * (1 - below)).log()
    # Where the level underflows, invert the tail's asymptotic series instead.
    square = -2 * log_level.clamp(max=-600)
    for _ in range(2):
        square = -2 * (log_level.clamp(max=-600) + LOG_ROOT_TWO_PI + 1 / square) - square.log()
    standard = torch.where(log_level > -600, ndtri(log_level.exp().clamp(max=1 - 1e-16)), -square.sqrt())
    return (mean + scale * standard).to(linear.dtype).clamp(low, high)


def exponential_log_normaliser(linear: Tensor, low: float, high: float) -> Tensor:
    """The case of no precision, on an interval."""
    half = linear.double() * (high - low) / 2
    size = half.abs().clamp(min=1e-4)
    log_sinhc = torch.where(half.abs() < 1e-4, half**2 / 6, size + (-(-2 * size).expm1() / (2 * size)).log())
    return (math.log(high - low) + linear * (high + low) / 2 + log_sinhc).to(linear.dtype)


def exponential_draw(uniform: Tensor, linear: Tensor, low: float, high: float) -> Tensor:
    rate = (linear.double().abs() * (high - low)).clamp(min=1e-12)
    distance = -(uniform * (-rate).expm1()).log1p() / rate * (high - low)
    return torch.where(linear > 0, high - distance, low + distance).to(linear.dtype).clamp(low, high)
