"""Confidence intervals for a difference between two models, over seeds and validation images."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from ..evaluation.image_statistics import ImageStatistics

CONFIDENCE = 0.95
# Only a standard error is estimated from the resamples, here to within 3%.
RESAMPLE_COUNT = 500


class MetricSamples(NamedTuple):
    """One metric of one model."""

    values: np.ndarray  # (seeds,), on the validation set
    resamples: np.ndarray | None = None  # (seeds, resamples), NaN where undefined
    image_count: int = 0  # of the images with labels that the metric scores


def draw_resample_weights(image_count: int, seed: int = 0) -> np.ndarray:
    """Return how often each bootstrap resample contains each image: (images, resamples)."""
    probabilities = np.full(image_count, 1 / image_count)
    counts = np.random.default_rng(seed).multinomial(image_count, probabilities, RESAMPLE_COUNT)
    return np.ascontiguousarray(counts.T, np.float32)


def resample_run(
    statistics: ImageStatistics, weights: np.ndarray
) -> dict[str, tuple[np.ndarray, int]]:
    """Return each metric's value on every resample, and its count of labeled images."""
    results = {}
    for key, item in statistics.items():
        counts = item.count_labeled_images()
        for suffix, values in item.compute_metrics(weights).items():
            results[key + suffix] = values, counts[suffix]
    return results


def collect_samples(
    metrics: Sequence[Mapping[str, float]],
    resampled: Sequence[Mapping[str, tuple[np.ndarray, int]]],
) -> dict[str, MetricSamples]:
    """Group one model's runs by metric, leaving out the metrics that a run lacks."""
    samples = {}
    for key in metrics[0]:
        if all(key in run for run in metrics):
            values = np.array([run[key] for run in metrics])
            samples[key] = MetricSamples(values)
            if all(key in run for run in resampled):
                resamples, counts = zip(*(run[key] for run in resampled), strict=True)
                samples[key] = MetricSamples(values, np.array(resamples), min(counts))
    return samples


def compute_interval(
    baseline: MetricSamples, candidate: MetricSamples
) -> tuple[float, float] | None:
    """Return the confidence interval of the mean of `candidate` minus that of `baseline`.

    Seeds contribute Welch's margin. Images contribute the margin of a bootstrap that gives every
    run the same resamples. The two add in quadrature, each with its own degrees of freedom, since
    pooling those undercovers when a few seeds happen to agree.

    Returns:
        None if there are fewer than two seeds or two labeled images, or no resamples.
    """
    seed_count, image_count = len(baseline.values), min(baseline.image_count, candidate.image_count)
    if (
        baseline.resamples is None
        or candidate.resamples is None
        or min(seed_count, image_count) < 2
    ):
        return None
    variances = np.array([item.values.var(ddof=1) / seed_count for item in (baseline, candidate)])
    seed_margin = 0.0
    if (total := variances.sum()) > 0:
        seed_margin = _compute_margin(total, (seed_count - 1) / ((variances / total) ** 2).sum())
    differences = candidate.resamples.mean(0) - baseline.resamples.mean(0)
    # What a seed does on single images is already a part of the variance between seeds.
    shared_variance = sum(
        np.nanvar(resamples - resamples.mean(0), axis=1).sum() / (seed_count * (seed_count - 1))
        for resamples in (baseline.resamples, candidate.resamples)
    )
    image_variance = max(0, np.nanvar(differences) - shared_variance)
    image_variance *= image_count / (image_count - 1)
    margin = np.hypot(seed_margin, _compute_margin(image_variance, image_count - 1))
    difference = candidate.values.mean() - baseline.values.mean()
    return float(difference - margin), float(difference + margin)


def _compute_margin(variance: float, degrees_of_freedom: float) -> float:
    return float(stdtrit(degrees_of_freedom, (1 + CONFIDENCE) / 2) * np.sqrt(variance))
