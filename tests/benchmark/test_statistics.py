"""The confidence interval of a difference, on simulated runs whose true difference is known."""

import numpy as np
import pytest
from scipy import stats

from swin_dense.benchmark.statistics import (
    MetricSamples,
    collect_samples,
    compute_interval,
    draw_resample_weights,
    resample_run,
)
from swin_dense.evaluation.image_statistics import ClassRatios, DetectionMatches
from tests.helpers import mark_slow


def summarize_runs(runs, weights):
    identity = np.ones((len(weights), 1), np.float32)
    metrics = [{"m": run.compute_metrics(identity)[""][0]} for run in runs]
    return collect_samples(metrics, [resample_run({"m": run}, weights) for run in runs])["m"]


def simulate_segmenter(random, mean, pixels, seed_count, seed_std, image_std, interaction_std):
    image_effects = random.normal(0, image_std, (len(pixels), 1))
    for seed_effect in random.normal(0, seed_std, seed_count):
        ious = mean + seed_effect + image_effects + random.normal(0, interaction_std, pixels.shape)
        yield ClassRatios(ious * pixels, pixels)


@pytest.mark.parametrize(
    ("seed_count", "image_count", "stds"),
    [
        (3, 20, (1, 0, 0)),
        (3, 20, (0, 7, 0)),
        mark_slow(3, 50, (1, 4, 4)),
        mark_slow(3, 4, (1, 4, 4)),
        mark_slow(3, 4, (0, 4, 0)),
        mark_slow(3, 50, (0, 0, 10)),
        mark_slow(2, 50, (1, 4, 4)),
        mark_slow(5, 200, (1, 8, 8)),
    ],
)
def test_interval_covers_true_miou_difference(seed_count, image_count, stds, record_property):
    random, is_covered = np.random.default_rng(0), []
    for trial in range(1000):
        if trial % 20 == 0:
            weights = draw_resample_weights(image_count, trial)
        pixels = random.gamma(4, size=(image_count, 3))
        low, high = compute_interval(
            *(
                summarize_runs(
                    list(simulate_segmenter(random, mean, pixels, seed_count, *stds)), weights
                )
                for mean in (50, 52)
            )
        )
        is_covered.append(low <= 2 <= high)
    record_property("coverage", float(np.mean(is_covered)))
    assert 0.93 <= np.mean(is_covered) <= 0.995


def simulate_detector(random, skill, object_counts, seed_count):
    """Each object has one detection, which is true more often for a better run or easier image."""
    image_count = len(object_counts)
    cells = np.indices(object_counts.shape).reshape(2, -1)
    images, labels = cells.repeat(object_counts.ravel(), axis=1)
    objects = np.column_stack([*cells, object_counts.ravel(), np.zeros((cells.shape[1], 3), int)])
    image_effects = random.normal(0, 0.5, image_count)[images]
    for seed_effect in random.normal(0, 0.15, seed_count):
        is_true = random.normal(skill + seed_effect + image_effects) > 0
        order = np.lexsort((-random.normal(is_true), labels))
        outcomes = np.tile(is_true[order].astype(np.int8), (4, 1, 1))
        is_within_limit = np.ones(len(order), bool)
        yield DetectionMatches(
            np.array([0.5]), images[order], labels[order], outcomes, is_within_limit, objects
        )


@pytest.mark.slow
@pytest.mark.parametrize("image_count", [4, 40])
def test_interval_covers_true_ap_difference(image_count, record_property):
    random, skills = np.random.default_rng(0), (0.2, 0.6)
    counts = random.poisson(2, (10_000, 2))
    expected = [
        np.mean(
            [
                run.compute_metrics(np.ones((len(counts), 1), np.float32))[""]
                for run in simulate_detector(np.random.default_rng(1), skill, counts, 300)
            ]
        )
        for skill in skills
    ]
    weights, is_covered = draw_resample_weights(image_count), []
    for _ in range(400):
        counts = random.poisson(2, (image_count, 2))
        runs = (list(simulate_detector(random, skill, counts, 3)) for skill in skills)
        low, high = compute_interval(*(summarize_runs(item, weights) for item in runs))
        is_covered.append(low <= expected[1] - expected[0] <= high)
    record_property("coverage", float(np.mean(is_covered)))
    assert 0.93 <= np.mean(is_covered) <= 0.995


def test_interval_equals_welch_without_image_variance():
    values = np.array([[1.0, 2, 4], [5, 5.5, 7]])
    samples = (MetricSamples(row, row[:, None].repeat(9, 1), 10) for row in values)
    expected = stats.ttest_ind(values[1], values[0], equal_var=False).confidence_interval()
    assert compute_interval(*samples) == pytest.approx(tuple(expected))


@pytest.mark.parametrize(("seed_count", "image_count"), [(1, 10), (3, 1)])
def test_interval_needs_two_seeds_and_two_images(seed_count, image_count):
    samples = MetricSamples(np.arange(seed_count), np.ones((seed_count, 9)), image_count)
    assert compute_interval(samples, samples) is None
