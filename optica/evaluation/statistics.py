"""Means with standard errors, in the form that report.json stores. Clips are the sampling unit."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

Metrics = dict[str, Any]  # a JSON-serializable section of report.json
_BOOTSTRAP_RESAMPLE_COUNT = 1000
_STORED_DECIMAL_COUNT = 6


def estimate_mean(values: ArrayLike) -> Metrics:
    """Return the mean and its standard error over clips, and over training seeds in quadrature.

    Args:
        values: (models, clips, ...), where the models differ only in their training seed.

    Returns:
        "mean" and "error", each of shape (...). For 2-D values of several models, "seeds" has each
        model's mean.
    """
    values = np.asarray(values)
    clip_means = values.mean(0)
    model_means = values.mean(1)
    variance = clip_means.var(0, ddof=1) / len(clip_means)
    seed_entry = {}
    if len(model_means) > 1:
        variance = variance + model_means.var(0, ddof=1) / len(model_means)
        if values.ndim == 2:
            seed_entry["seeds"] = model_means
    return round_arrays(mean=clip_means.mean(0), error=np.sqrt(variance), **seed_entry)


def estimate_ratio(numerators: np.ndarray, denominators: np.ndarray) -> Metrics | None:
    """Return the ratio of the means of two paired (models, clips) arrays, as `estimate_mean` does.

    The error is the delta method's. The result is None if every denominator is 0.
    """
    if not denominators.any():
        return None
    ratio = numerators.mean() / denominators.mean()
    return estimate_mean(ratio + (numerators - ratio * denominators) / denominators.mean())


def estimate_bootstrap_interval(values: np.ndarray) -> Metrics:
    """Return the "mean" of (clips, ...) `values`, and its 95% interval as "low" and "high"."""
    clip_count = len(values)
    resample_counts = np.random.default_rng(0).multinomial(
        clip_count, [1 / clip_count] * clip_count, _BOOTSTRAP_RESAMPLE_COUNT
    )
    resample_means = np.tensordot(resample_counts / clip_count, values, 1)
    low, high = np.quantile(resample_means, [0.025, 0.975], axis=0)
    return round_arrays(mean=values.mean(0), low=low, high=high)


def round_arrays(**arrays: ArrayLike) -> Metrics:
    """Convert each array to a float or to nested lists of floats, rounded to 6 decimals."""
    return {
        name: np.round(np.asarray(array, float), _STORED_DECIMAL_COUNT).tolist()
        for name, array in arrays.items()
    }
