"""Every command's flags. A field is a command-line option and a Python keyword at once."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, MISSING, dataclass
from typing import Any, NamedTuple

from ..errors import InputError

PathLike = str | os.PathLike[str]


class Flag(NamedTuple):
    summary: str
    convert: Callable[[Any], Any]  # from the command line's text or a Python value
    remembered: bool  # by the checkpoint, for a resumed run
    parser: dict[str, Any]  # further arguments of argparse's `add_argument`


def parse_path(value: PathLike) -> str:
    """Return `value` as text, with a leading `~` expanded."""
    return os.path.expanduser(value)


def define_flag(
    summary: str,
    convert: Any = parse_path,
    default: Any = None,
    remembered: bool = False,
    **parser: Any,
) -> Any:
    return dataclasses.field(
        default=default, metadata={"flag": Flag(summary, convert, remembered, parser)}
    )


def make_int_parser(minimum: int, maximum: int = 10**12) -> Callable[[Any], int]:
    def convert(value: Any) -> int:
        if not (str(value).isdecimal() and minimum <= int(value) <= maximum):
            raise ValueError(f"expected an integer from {minimum} to {maximum}")
        return int(value)

    return convert


def parse_fraction(value: Any) -> float:
    if not 0 <= float(value) <= 1:
        raise ValueError("expected a number from 0 to 1")
    return float(value)


def parse_bool(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("expected True or False")
    return value


def parse_overrides(value: Mapping[str, Any] | Sequence[str]) -> dict[str, Any]:
    """From a dict, or from KEY=VALUE strings."""
    if isinstance(value, Mapping):
        return dict(value)
    from argparse import Namespace

    from mmengine import DictAction

    if isinstance(value, str) or not all("=" in pair for pair in value):
        raise ValueError("expected KEY=VALUE pairs, or in Python a dict")
    if len({pair.partition("=")[0] for pair in value}) < len(value):
        raise ValueError("a key is given twice")
    DictAction([], "pairs")(None, parsed := Namespace(), value)  # type: ignore[arg-type]
    return dict(parsed.pairs)


def _parse_directories(value: Any) -> str | list[str]:
    directories = list(map(parse_path, value if isinstance(value, list | tuple) else [value]))
    if not directories:
        raise ValueError("expected a directory")
    return directories if len(directories) > 1 else directories[0]


def _parse_resume(value: Any) -> str | None:
    return ("auto" if value else None) if isinstance(value, bool) else parse_path(value)


parse_positive_int, _SIDE, _SEED = (
    make_int_parser(1),
    make_int_parser(32, 8192),
    make_int_parser(0, 2**32 - 1),
)
_PAIR: dict[str, Any] = {"nargs": 2, "metavar": ("H", "W")}
_MANY: dict[str, Any] = {"nargs": "+", "action": "extend"}
_LAUNCHERS = ("none", "pytorch", "slurm", "mpi")
_IMAGE_SIZE = "detection: the box that images are fitted into; segmentation: the crop"
_DATA = "a dataset directory; repeat it to join several by class name"
_FORMAT = "the dataset format, if the directory has several"
_VAL_DATA = "the validation set; nothing is then held out of --data"
_SPLITS = ("val", "test", "train", "all")
_LABEL_FORMATS = ("coco", "yolo", "labelme", "masks")
_CHECKPOINT = "a file, a URL, or the name of a published model"
_RESUME = "continue a run (default: from the work dir's latest checkpoint)"
_CONFIG = "a config file, or the name of a packaged one"
_OTHER_CONFIG = "for another tool's checkpoint, or a model with parts of your own"
_NO_CUDA_GRAPHS = "on a GPU, run each step eagerly"
_TILE = "work at each image's own scale, in squares of this side (default: as in training)"


@dataclass
class Options:
    """Values are checked and converted on construction."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if (value := getattr(self, field.name)) is not None:
                setattr(self, field.name, _convert_value(field, value))
            elif field.default is MISSING:
                raise InputError(f"{field.name} is required.")

    def get_saved_flags(self) -> dict[str, Any]:
        fields = [f for f in dataclasses.fields(self) if f.metadata["flag"].remembered]
        return {field.name: getattr(self, field.name) for field in fields}


def format_option_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def _convert_value(field: "dataclasses.Field[Any]", value: Any) -> Any:
    _, convert, _, parser = field.metadata["flag"]
    count = None if convert is parse_overrides else parser.get("nargs")
    try:
        if "choices" in parser and value not in parser["choices"]:
            raise ValueError(f"expected one of {', '.join(parser['choices'])}")
        if count in (None, "?"):
            return convert(value)
        if not isinstance(value, list | tuple) or count not in ("+", len(value)):
            raise ValueError(f"expected {'a list of' if count == '+' else count} values")
        return list(map(convert, value))
    except (TypeError, ValueError, AssertionError) as error:
        name = format_option_name(field.name) if field.kw_only else field.name
        raise InputError(f"{name} cannot be {value!r:.80}: {error}.") from None


@dataclass(kw_only=True)
class _OnDevice(Options):
    device: str | None = define_flag(
        "such as cpu or cuda:1 (default: a GPU that works, or cpu)", str
    )


@dataclass(kw_only=True)
class RunOptions(_OnDevice):
    """What training and testing share."""

    data: Any = define_flag(
        _DATA, _parse_directories, remembered=True, metavar="DIR", action="append"
    )
    format: str | None = define_flag(_FORMAT, remembered=True, metavar="NAME")
    work_dir: PathLike | None = define_flag(
        "where to write (default: work_dirs/CONFIG)", metavar="DIR"
    )
    image_size: Sequence[int] | None = define_flag(
        _IMAGE_SIZE, parse_positive_int, remembered=True, **_PAIR
    )
    batch_size: int | None = define_flag(
        "images for each device", parse_positive_int, remembered=True, metavar="N"
    )
    seed: int | None = define_flag("default: random", _SEED, remembered=True, metavar="N")
    amp: bool | None = define_flag("mixed precision", parse_bool, remembered=True)
    show_dir: PathLike | None = define_flag(
        "draw each scored image, with its labels", metavar="DIR"
    )
    cfg_options: Any = define_flag(
        "override the config", parse_overrides, (), metavar="KEY=VALUE", **_MANY
    )
    tile: int | None = define_flag(_TILE, parse_positive_int, remembered=True, metavar="N")
    no_cuda_graphs: bool = define_flag(_NO_CUDA_GRAPHS, parse_bool, False)
    launcher: str | None = define_flag("not needed for torchrun", choices=_LAUNCHERS)


@dataclass
class TrainOptions(RunOptions):
    """Train a model, and validate it."""

    config: PathLike = define_flag(_CONFIG, default=MISSING)
    _: KW_ONLY
    val_data: PathLike | None = define_flag(_VAL_DATA, remembered=True, metavar="DIR")
    max_iters: int | None = define_flag(
        "the length, in steps", parse_positive_int, remembered=True, metavar="N"
    )
    checkpoint_every: int | None = define_flag(
        "in steps", parse_positive_int, remembered=True, metavar="N"
    )
    val_every: int | None = define_flag(
        "in steps", parse_positive_int, remembered=True, metavar="N"
    )
    resume: Any = define_flag(_RESUME, _parse_resume, nargs="?", const="auto", metavar="FILE")
    pretrained: str | None = define_flag(
        "the backbone's file, URL or hub id, or 'none'", metavar="SOURCE"
    )
    load_from: PathLike | None = define_flag(
        f"start from a whole model: {_CHECKPOINT}", metavar="SOURCE"
    )
    match_recipe: bool | None = define_flag(
        "accumulate up to the recipe's batch", parse_bool, remembered=True
    )


@dataclass
class EvaluateOptions(RunOptions):
    """Score a checkpoint."""

    checkpoint: PathLike = define_flag(_CHECKPOINT, default=MISSING)
    config: PathLike | None = define_flag(f"{_CONFIG} (default: the checkpoint's own)", nargs="?")
    _: KW_ONLY
    out: PathLike | None = define_flag("save the metrics as one flat object", metavar="FILE.json")
    split: str | None = define_flag(
        "default: val, or all for a directory without splits", choices=_SPLITS
    )
    tta: bool = define_flag("segmentation: average over scales and flips", parse_bool, False)


@dataclass
class PredictOptions(_OnDevice):
    """Draw and save a model's predictions for images, videos and directories."""

    checkpoint: str = define_flag(f"{_CHECKPOINT}; or FILE.onnx from export", default=MISSING)
    inputs: list[str] = define_flag(
        "files and directories", default=MISSING, nargs="+", metavar="INPUT"
    )
    _: KW_ONLY
    out: str = define_flag("where to write", default=MISSING, metavar="DIR")
    config: str | None = define_flag(_OTHER_CONFIG)
    tile: int | None = define_flag(_TILE, parse_positive_int, metavar="N")
    min_score: float | None = define_flag(
        "the lowest score drawn or saved as a label (default: the one with the best F1)",
        parse_fraction,
        metavar="S",
    )
    save_labels: str | None = define_flag(
        "also write DIR/dataset, to correct and to train on", choices=_LABEL_FORMATS
    )
    batch_size: int | None = define_flag(
        "default: 4 on a GPU, 1 on a CPU", parse_positive_int, metavar="N"
    )
    amp: bool = define_flag("mixed precision", parse_bool, False)
    no_cuda_graphs: bool = define_flag(_NO_CUDA_GRAPHS, parse_bool, False)
    overwrite: bool = define_flag("replace files of the same name in DIR", parse_bool, False)


@dataclass
class InspectOptions(_OnDevice):
    """Draw a backbone's attention, features and receptive fields for one image."""

    checkpoint: str = define_flag(f"{_CHECKPOINT}; with --config, also a backbone", default=MISSING)
    image: str = define_flag("an image file", default=MISSING)
    _: KW_ONLY
    out: str = define_flag("where to write", default=MISSING, metavar="DIR")
    point: Sequence[int] | None = define_flag(
        "a pixel of IMAGE (default: its center)", make_int_parser(0), nargs=2, metavar=("X", "Y")
    )
    config: str | None = define_flag(_OTHER_CONFIG)
    tile: int | None = define_flag(
        "use a square of this side around the point, at the image's own scale (default: as in "
        "training)",
        parse_positive_int,
        metavar="N",
    )
    overwrite: bool = define_flag("replace earlier results in DIR", parse_bool, False)


@dataclass
class ExportOptions(Options):
    """Write a model as ONNX."""

    checkpoint: PathLike = define_flag(_CHECKPOINT, default=MISSING)
    _: KW_ONLY
    out: PathLike = define_flag("where to write", default=MISSING, metavar="FILE.onnx")
    config: PathLike | None = define_flag(_OTHER_CONFIG)
    backbone_only: bool = define_flag("leave out the neck and heads", parse_bool, False)
    data: Any = define_flag(
        "also score the file on this dataset", _parse_directories, metavar="DIR", action="append"
    )
    winograd: bool = define_flag(
        "faster convolutions, for float32 on a CPU only", parse_bool, False
    )
    device: str = define_flag("where PyTorch runs, to check the file (default: cpu)", str, "cpu")


@dataclass
class BenchmarkOptions(_OnDevice):
    """Compare configs by size, cost, speed, memory and accuracy."""

    configs: list[str] = define_flag(_CONFIG, default=MISSING, nargs="+", metavar="CONFIG")
    _: KW_ONLY
    backbones: list[str] = define_flag(
        "run CONFIG with each: swin_t, swinv2_t, resnet50, a timm name; NAME=SOURCE sets weights",
        str,
        (),
        metavar="NAME",
        **_MANY,
    )
    cfg_options: Any = define_flag(
        "override every config", parse_overrides, (), metavar="KEY=VALUE", **_MANY
    )
    image_size: list[int] | None = define_flag(
        "default: 800 1280; segmenters 512 512", _SIDE, **_PAIR
    )
    sweep: list[int] | None = define_flag("several square sizes", _SIDE, nargs="+", metavar="SIDE")
    batch_size: int | None = define_flag(
        "default: 1, and 2 in training", parse_positive_int, metavar="N"
    )
    backbone_only: bool = define_flag("leave out the neck and heads", parse_bool, False)
    amp: bool = define_flag("mixed precision", parse_bool, False)
    no_training: bool = define_flag("time inference alone", parse_bool, False)
    rounds: int | None = define_flag(
        "default: at least 3, more for quick steps", parse_positive_int, metavar="N"
    )
    json: bool = define_flag("print a list of rows in place of the table", parse_bool, False)
    out: list[str] = define_flag(
        ".md, .tex, .csv, .json, .png, .svg, .pdf", default=(), metavar="FILE", **_MANY
    )
    data: str | None = define_flag(
        "also train each config on this dataset, and score it", metavar="DIR"
    )
    val_data: str | None = define_flag(_VAL_DATA, metavar="DIR")
    format: str | None = define_flag(_FORMAT, metavar="NAME")
    max_iters: int | None = define_flag(
        "each run's steps (default: as in train)", parse_positive_int, metavar="N"
    )
    seeds: int = define_flag(
        "runs of each config, with --data (default: 1)", make_int_parser(1, 1000), 1, metavar="N"
    )
    seed: int = define_flag("the first seed (default: 0)", _SEED, 0, metavar="N")
    work_dir: str = define_flag("for --data", default="work_dirs/benchmark", metavar="DIR")


@dataclass
class CheckDataOptions(Options):
    """Report on a dataset directory, or say why it is unusable."""

    folder: PathLike = define_flag("the dataset", default=MISSING, metavar="DIR")
    _: KW_ONLY
    json: bool = define_flag("print one JSON object", parse_bool, False)
    format: str | None = define_flag(_FORMAT, metavar="NAME")
    task: str | None = define_flag(
        "detection, segmentation, panoptic or points, if DIR has several"
    )
    show_dir: PathLike | None = define_flag("draw some images with their labels", metavar="DIR")


@dataclass
class DownloadOptions(Options):
    """Fetch and lay out COCO 2017 or ADE20K."""

    dataset: str = define_flag("coco or ade20k", default=MISSING)
    _: KW_ONLY
    to: str | None = define_flag("default: where the configs look, under data/", metavar="DIR")
    mirror: str | None = define_flag(
        "a server directory that has the same archives by name", metavar="URL"
    )


@dataclass
class ConfigsOptions(Options):
    """List the packaged configs, with the scores of their published weights and their paths."""


@dataclass(kw_only=True)
class DemoOptions(_OnDevice):
    """Train and test a detector on generated images."""

    work_dir: str | None = define_flag("where to write (default: work_dirs/demo)", metavar="DIR")
    max_iters: int = define_flag("optimizer steps", parse_positive_int, 120, metavar="N")
    pretrained: str | None = define_flag(
        "a Swin-T file, or 'none', to run offline", metavar="SOURCE"
    )
