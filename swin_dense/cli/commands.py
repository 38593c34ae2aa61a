"""The subcommands. Each imports what it needs when it runs."""

import contextlib
import itertools
import json
import sys
from pathlib import Path
from typing import Any

from .. import apis
from ..apis import with_options
from ..config import options as flags
from ..errors import InputError, format_suggestion, format_truncated_list
from ..utils.garbage_collection import pause_garbage_collection

# Three objects per image need few proposals, which keeps the demo to minutes on a laptop.
_DEMO_CFG_OPTIONS = {
    "model.train_cfg.rcnn.sampler.num": 48,
    "model.train_cfg.rpn_proposal.max_per_img": 200,
    "model.test_cfg.rpn.max_per_img": 100,
    "model.test_cfg.rcnn.max_per_img": 20,
}


@with_options(flags.PredictOptions)
def predict(options: flags.PredictOptions) -> None:
    with pause_garbage_collection():
        from ..inference.batch import predict_files

    count, skipped = predict_files(options)
    print(f"The results for {count - len(skipped)} of {count} files are in {options.out}.")
    if skipped:
        raise InputError(
            f"These inputs failed, for the reasons above: {format_truncated_list(skipped)}."
        )


@with_options(flags.InspectOptions)
def inspect_model(options: flags.InspectOptions) -> None:
    with pause_garbage_collection():
        from ..inference.inspection import inspect_checkpoint

    print(f"Wrote {', '.join(inspect_checkpoint(options))} to {options.out}.")


@with_options(flags.BenchmarkOptions)
def benchmark(options: flags.BenchmarkOptions) -> None:
    from ..benchmark import comparison, report

    paths = list(map(Path, options.out))
    for path in paths:
        report.check_output_format(path)
    with contextlib.redirect_stdout(sys.stderr):
        result = comparison.compare_configs(options)
    if options.data and not paths:
        paths = [comparison.get_results_dir(options) / name for name in report.DEFAULT_FILENAMES]
        print(f"Writing {', '.join(map(str, paths))}", file=sys.stderr)
    try:
        report.save_reports(result, paths)
    finally:
        rows = result.rows
        print(json.dumps(rows, indent=2) if options.json else report.format_markdown(rows))


@with_options(flags.CheckDataOptions, uses_torch=False)
def check_data(options: flags.CheckDataOptions) -> None:
    from prettytable import PrettyTable

    from ..apis.data_check import check_dataset

    dataset = check_dataset(options)
    report, unit = dataset.build_report(), dataset.unit
    if options.json:
        print(json.dumps(report))
        return
    splits = report["splits"]
    table = PrettyTable(["label", "class", *(f"{split} {unit}" for split in splits)], align="r")
    for label, name in enumerate(dataset.classes):
        table.add_row([label, name, *(f"{row[unit][name]:,}" for row in splits.values())])
    summary, *warnings = dataset.get_log_messages()
    print(summary, table, *warnings, sep="\n")


@with_options(flags.DownloadOptions, uses_torch=False)
def download(options: flags.DownloadOptions) -> None:
    from ..datasets.download import PUBLIC_DATASETS, fetch_archive

    if options.dataset not in PUBLIC_DATASETS:
        raise InputError(
            f"Unknown dataset {options.dataset}. "
            f"{format_suggestion(options.dataset, PUBLIC_DATASETS)}"
        )
    dataset = PUBLIC_DATASETS[options.dataset]
    directory = Path(options.to or dataset.directory)
    for archive in dataset.archives:
        if options.mirror:
            archive = archive._replace(url=f"{options.mirror.rstrip('/')}/{Path(archive.url).name}")
        fetch_archive(archive, directory)
    print(f"{options.dataset} is in {directory}. Its makers' terms of use apply.")


@with_options(flags.ConfigsOptions)
def configs(_: flags.ConfigsOptions) -> None:
    from ..config.loading import list_packaged_configs
    from ..weights.model_zoo import PUBLISHED_MODELS

    for name, path in list_packaged_configs().items():
        model = PUBLISHED_MODELS.get(name)
        print(f"{name:<33}{f'{model.dataset} {model.score}' if model else '-':<20}{path}")


@with_options(flags.DemoOptions)
def demo(options: flags.DemoOptions) -> None:
    from ..datasets.synthetic import write_shapes_dataset

    names = (f"work_dirs/demo{f'_{n}' if n > 1 else ''}" for n in itertools.count(1))
    directory = options.work_dir or next(name for name in names if not Path(name).exists())
    write_shapes_dataset(Path(directory, "shapes"), train=120, val=16)
    common_options: Any = {
        "data": f"{directory}/shapes",
        "work_dir": directory,
        "device": options.device,
    }
    run = apis.train(
        "mask_rcnn_swin_t",
        max_iters=options.max_iters,
        image_size=[192, 192],
        pretrained=options.pretrained,
        seed=0,
        cfg_options=_DEMO_CFG_OPTIONS,
        **common_options,
    )
    show_dir = f"{directory}/visualizations"
    metrics = apis.evaluate(
        run.best, show_dir=show_dir, out=f"{directory}/metrics.json", **common_options
    )
    print(
        f"\nBox mAP {metrics['coco/bbox_mAP']:.2f} and mask mAP {metrics['coco/segm_mAP']:.2f} on "
        f"16 unseen images. Their labels and predictions are drawn in {show_dir}."
    )


COMMANDS: dict[str, Any] = {
    "train": apis.train,
    "test": apis.evaluate,
    "predict": predict,
    "inspect": inspect_model,
    "export": apis.export,
    "benchmark": benchmark,
    "check-data": check_data,
    "download": download,
    "configs": configs,
    "demo": demo,
}
