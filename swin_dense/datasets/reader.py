"""Reads dataset directories into a validated index.

1. Declarations are read first (`data_config`, `declarations`).
2. Every format claims files, and the one that accounts for the directory is chosen.
3. Splits come from a declaration or from a whole path component (`split_assignment`).
4. Every file is either used or skipped with a reason.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import InputError, format_truncated_list
from .data_config import read_data_config
from .declarations import is_declaration
from .file_index import FileIndex, list_files
from .format_selection import collect_claims, select_format
from .formats import FORMATS
from .formats.base import Claim
from .index import DatasetIndex
from .labels import check_class_count
from .layout import parse_split
from .merge import check_merge_roots, merge_datasets
from .model_labeled import MODEL_LABELED_FILENAME, exclude_model_labeled, mark_model_labeled
from .rasterize import check_polygons
from .split_assignment import assign_splits
from .splits import exclude_duplicates, exclude_fingerprints, hold_out_validation, select_untrained
from .validation.instances import check_instances
from .validation.label_maps import check_label_maps
from .validation.point_clouds import check_point_clouds
from .validation.segments import check_panoptic_class_count, check_segments

# Given a dataset with its splits as written, returns the fingerprints that a model has trained on.
FingerprintProvider = Callable[[DatasetIndex], Collection[int]]
# By the format's own task and the requested task.
_VALIDATORS = {
    ("detection", "detection"): check_instances,
    ("detection", "segmentation"): check_polygons,
    ("segmentation", "segmentation"): check_label_maps,
    ("panoptic", "panoptic"): check_segments,
    ("points", "points"): check_point_clouds,
}
_LABEL_RENDERING = re.compile(r"(^|/)(Segmentation(Class|Object)\w*|gtFine|gtCoarse)/")
_LABEL_SUFFIXES = ".json", ".xml", ".txt", ".yaml", ".yml", ".csv", ".npy", ".ply", ".bin"


def read_dataset(
    root: Any,
    task: str | None = None,
    get_trained: FingerprintProvider | None = None,
    *,
    format_name: str | None = None,
    val_root: str | os.PathLike[str] | None = None,
    scored_split: str | None = None,
) -> DatasetIndex:
    """Read and validate a dataset, and separate its scored samples from its training samples.

    Args:
        root: a directory, a list of directories to join by class name, or an index's `source`.
        task: "detection", "segmentation", "panoptic" or "points". By default, the format's.
        get_trained: the fingerprints that a checkpoint has trained on, which are never scored.
        format_name: a key of FORMATS, for a directory with several formats.
        val_root: a directory whose images are all the val split, so that nothing is held out.
        scored_split: the split to evaluate, or "all". Nothing is then held out: without a val
            split, every training sample that the checkpoint has not trained on is in it.
    """
    if isinstance(root, Mapping):
        format_name, val_root = format_name or root["format_name"], val_root or root["val_root"]
        root = root["roots"]
    roots = [Path(path).expanduser().resolve() for path in to_directory_list(root)]
    check_merge_roots(roots)
    parts = [_read_directory(path, task, format_name) for path in roots]
    # In --data D/train --data D/valid, the directories themselves are the splits.
    roles = [parse_split(p.root.name) if len(parts) > 1 == len(p.splits) else None for p in parts]
    if val_root:
        val_root = Path(val_root).expanduser().resolve()
        parts.append(_read_directory(val_root, parts[0].task, format_name, is_format_optional=True))
        roles.append("val")
    trained: set[int] = set()
    for part, role in zip(parts, roles, strict=True):
        if role:
            part.splits = {role: list({sample.image: sample for sample in part.samples}.values())}
        trained.update(get_trained(part) if get_trained else ())
        if val_root and part is not parts[-1]:
            samples = part.splits.pop("val", [])
            part.skip_samples(samples, len(samples), "val files are replaced by --val-data")
    exclude_model_labeled(parts, is_scored=scored_split not in (None, "train"))
    if val_root and not parts[-1].splits:
        raise InputError(
            f"--val-data {val_root} has only model-labeled images, which are never scored. Correct "
            f"them and delete {MODEL_LABELED_FILENAME}, or choose other images."
        )
    for part in parts if scored_split != "all" and "val" not in roles else ():
        exclude_duplicates(part, trained)
        if "val" not in part.splits and "train" in part.splits:
            if scored_split == "val":
                select_untrained(part, trained, part.splits.pop("train"), "val")
            elif scored_split != "train" or any(s.fingerprint not in trained for s in part.samples):
                hold_out_validation(part, trained)
    dataset = merge_datasets(parts, "val" in roles) if len(parts) > 1 else parts[0]
    if scored_split == "all":
        samples, dataset.splits = dataset.samples, {}
        select_untrained(dataset, trained, samples, "all")
    else:
        if val_root:
            validated = {sample.fingerprint for sample in dataset.splits["val"]} - trained
            exclude_fingerprints(dataset, "train", validated, "train files are in --val-data")
        exclude_duplicates(dataset, trained)
    dataset.source = list(map(str, roots)) if len(roots) > 1 else str(roots[0])
    if format_name or val_root:
        options = {"format_name": format_name, "val_root": val_root and str(val_root)}
        dataset.source = {"roots": dataset.source, **options}
    if not scored_split and "val" not in dataset.splits and "train" in dataset.splits:
        dataset.warnings.append("Nothing is validated, because there is no val split.")
    _check_classes(dataset, is_scored=scored_split is not None)
    return dataset


def to_directory_list(root: Any) -> Sequence[Any]:
    """Return the directories of `root`, which is None or an argument of `read_dataset`."""
    if isinstance(root, Mapping):
        return [*to_directory_list(root["roots"]), *to_directory_list(root["val_root"])]
    return [root] if isinstance(root, str | os.PathLike) else root or []


def _read_directory(
    root: Path, task: str | None, format_name: str | None, is_format_optional: bool = False
) -> DatasetIndex:
    files = list_files(root)
    # One split of a dataset takes its classes from the dataset's directory.
    if parse_split(root.name) and not any(map(is_declaration, files.other_files)):
        paths = (path for path in sorted(root.parent.iterdir()) if path.is_file())
        files.other_files += [f"../{path.name}" for path in paths if is_declaration(path.name)]
    try:
        config, config_error = read_data_config(files), None
    except InputError as error:
        config, config_error = None, error
    claims = collect_claims(files, config, format_name)
    if is_format_optional and not claims:
        claims, format_name = collect_claims(files, config, None), None
    name = select_format(files, claims, task, format_name) if claims or not config_error else "yolo"
    if config_error and name in ("yolo", "masks"):
        raise config_error
    dataset, native_task = claims[name].read(), FORMATS[name].tasks[0]
    dataset.task, dataset.format_name = task or native_task, name
    if config and name in ("voc", "labelme"):
        config.assign_splits(dataset)
    mark_model_labeled(dataset, files)
    assign_splits(dataset, files)
    if not dataset.splits:
        raise InputError(f"{root} has no labeled files. {' '.join(dataset.warnings)}")
    _VALIDATORS[native_task, dataset.task](dataset)
    _skip_remaining_files(dataset, files, claims)
    return dataset


def _skip_remaining_files(
    dataset: DatasetIndex, files: FileIndex, claims: dict[str, Claim]
) -> None:
    """Give a reason to every file that is neither used nor already skipped."""
    native_task, used = FORMATS[dataset.format_name].tasks[0], dataset.get_used_files()
    # Each file's reason, and whether it deserves a warning. Later entries take precedence.
    reasons = dict.fromkeys(files.other_files, ("files are not images or labels", False))
    reasons |= dict.fromkeys(
        files.filter_by_suffix(*_LABEL_SUFFIXES),
        ("files are not labels or declarations of this dataset", True),
    )
    reasons |= {n: ("files are documentation", False) for n in reasons if "readme" in n.lower()}
    reasons |= dict.fromkeys(files.images, ("images have no labels", True))
    renderings = filter(_LABEL_RENDERING.search, files.images + files.other_files)
    reasons |= dict.fromkeys(renderings, ("files are other renderings of the labels", False))
    reasons |= dict.fromkeys(files.outputs, ("files are swin_dense's own results", True))
    for name, claim in sorted(claims.items(), key=lambda item: item[0] == dataset.format_name):
        if name == dataset.format_name:
            reason = "label files have no image of their own", True
        elif FORMATS[name].tasks[0] == native_task:
            reason = f"label files are in the {name} format, not {dataset.format_name}", True
        else:
            reason = f"label files are for {FORMATS[name].tasks[0]}", False
            reasons |= dict.fromkeys(filter(is_declaration, files.other_files), reason)
        reasons |= dict.fromkeys([*claim.labels.values(), *claim.orphans], reason)
    unreported = defaultdict(list)
    for name, (text, has_warning) in reasons.items():
        if (path := files.get_path(name)) not in used:
            has_warning |= path in dataset.skipped
            text = dataset.skipped.setdefault(path, text)
            if has_warning:
                unreported[text].append(path)
    for text, paths in unreported.items():
        if not any(text in warning for warning in dataset.warnings):
            dataset.warn_unused(paths, None, text)


def _check_classes(dataset: DatasetIndex, is_scored: bool) -> None:
    spellings = defaultdict(list)
    for name in dataset.classes:
        spellings[name.casefold()].append(name)
    for names in (names for names in spellings.values() if len(names) > 1):
        dataset.warnings.append(
            f"The classes {format_truncated_list(names)} differ only in letter case."
        )
    if dataset.unit == "pixels" and not is_scored:
        check_class_count(len(dataset.classes), str(dataset.root))
    if dataset.unit == "segments":
        check_panoptic_class_count(len(dataset.classes), dataset.root)
    if not (dataset.classes and {"train", "val"} <= set(dataset.splits)):
        return
    train, val = (dataset.count_split(split)[dataset.unit] for split in ("train", "val"))
    if not any(val.values()):
        dataset.warnings.append("The val split has no labels, so its metrics are undefined.")
    if unseen := [name for name in dataset.classes if val[name] and not train[name]]:
        dataset.warnings.append(
            f"Classes in val that train lacks will score 0: {format_truncated_list(unseen)}."
        )
