"""The `check-data` command. It imports PyTorch only for `--show-dir`."""

from pathlib import Path

from ..config.options import CheckDataOptions
from ..datasets.formats import FORMATS
from ..datasets.index import DatasetIndex
from ..datasets.reader import read_dataset
from ..datasets.validation.resize_check import DEFAULT_RESIZE_SCALES, check_downscale_loss
from ..errors import InputError, format_suggestion


def check_dataset(options: CheckDataOptions) -> DatasetIndex:
    """Read the dataset, and draw samples of it into `options.show_dir`."""
    tasks = dict.fromkeys(task for entry in FORMATS.values() for task in entry.tasks)
    if options.task not in (None, *tasks):
        raise InputError(
            f"Unknown task {options.task}. {format_suggestion(str(options.task), tasks)}"
        )
    index = read_dataset(options.folder, options.task, format_name=options.format)
    size = DEFAULT_RESIZE_SCALES.get(index.task)
    if size and (warning := check_downscale_loss(index, size)):
        index.warnings.append(warning)
    if options.show_dir:
        from ..tasks import TASKS

        task = TASKS[index.task].require_image_task("--show-dir")
        task.draw_dataset(index, Path(options.show_dir))
    return index
