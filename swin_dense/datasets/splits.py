"""Keeps the evaluated samples apart from the training samples, for every format."""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Collection

from .index import DatasetIndex, Sample

# Roboflow names each augmented copy of an image SOURCE.rf.HASH.
_AUGMENTED_COPY = re.compile(r"(.+)\.rf\.[0-9a-zA-Z]{16,}\.\w+")
_HOLD_OUT_FRACTION = 0.2


def exclude_duplicates(dataset: DatasetIndex, trained: Collection[int]) -> None:
    """Skip the val and test samples that equal a training sample or a fingerprint in `trained`."""
    excluded = {sample.fingerprint for sample in dataset.splits.get("train", ())}.union(trained)
    for split in [split for split in dataset.splits if split != "train"]:
        reason = f"{split} files were trained on, or are copies of training files"
        exclude_fingerprints(dataset, split, excluded, reason)


def exclude_fingerprints(
    dataset: DatasetIndex, split: str, fingerprints: Collection[int], reason: str
) -> None:
    """Skip the samples of `split` that have one of `fingerprints`, and drop it if none is left."""
    samples = dataset.splits.get(split, [])
    dataset.skip_samples(
        [s for s in samples if s.fingerprint in fingerprints], len(samples), reason
    )
    dataset.splits[split] = [s for s in samples if s.fingerprint not in fingerprints]
    if not dataset.splits[split]:
        del dataset.splits[split]


def hold_out_validation(dataset: DatasetIndex, trained: Collection[int]) -> None:
    """Move a fixed fifth of train to val. It has no copy or augmented sibling of a trained sample.

    The choice depends on file names and contents only, not on directories or the seed.
    """
    samples = [sample for sample in dataset.splits["train"] if not sample.is_model_labeled]
    if not samples:
        return
    groups = [g for g in group_related(samples) if all(s.fingerprint not in trained for s in g)]
    selected: list[Sample] = []
    for group in sorted(groups, key=lambda group: min(map(_get_shuffle_key, group))):
        if len(selected) >= max(1, round(len(samples) * _HOLD_OUT_FRACTION)):
            break
        selected += group
    if not 0 < len(selected) < len(samples):
        dataset.warnings.append(
            "There is no val split, and none can be held out: all files are copies of one file, "
            "are model-labeled, or have been trained on."
        )
        return
    fingerprints = {sample.fingerprint for sample in selected}
    dataset.splits["train"] = [
        s for s in dataset.splits["train"] if s.fingerprint not in fingerprints
    ]
    dataset.splits["val"] = [s for s in samples if s.fingerprint in fingerprints]
    dataset.held_out = True
    dataset.warnings.append(
        f"There is no val split, so {len(selected)} of {len(samples)} files, which are never "
        "trained on, are held out. To choose them, use a val directory, val.txt or --val-data."
    )


def select_untrained(
    dataset: DatasetIndex, trained: Collection[int], samples: list[Sample], split: str
) -> None:
    """Set `split` to `samples`, without those in `trained` and their augmented siblings."""
    dataset.splits[split] = samples = list({sample.image: sample for sample in samples}.values())
    groups = (g for g in group_related(samples) if any(s.fingerprint in trained for s in g))
    excluded = {sample.fingerprint for group in groups for sample in group}
    exclude_fingerprints(dataset, split, excluded, "files were trained on")
    dataset.clear_repeated_ids()


def group_related(samples: list[Sample]) -> list[list[Sample]]:
    """Group the samples that have the same content or are augmented copies of one source image."""
    from scipy.cluster.hierarchy import DisjointSet

    related = DisjointSet(sample.fingerprint for sample in samples)
    first_copy: dict[str, int] = {}
    for sample in samples:
        if match := _AUGMENTED_COPY.fullmatch(sample.image):
            related.merge(first_copy.setdefault(match[1], sample.fingerprint), sample.fingerprint)
    groups = defaultdict(list)
    for sample in samples:
        groups[related[sample.fingerprint]].append(sample)
    return list(groups.values())


def _get_shuffle_key(sample: Sample) -> tuple[bytes, int]:
    return hashlib.sha256(os.fsencode(os.path.basename(sample.image))).digest(), sample.fingerprint
