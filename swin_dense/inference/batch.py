"""The `predict` command. An input that fails is reported, and the others are still predicted."""

import collections
import contextlib
import itertools
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from ..config.options import PredictOptions
from ..datasets.formats.point_clouds import is_point_cloud
from ..errors import InputError, format_truncated_list
from ..results.prediction import Prediction
from ..results.writers import ImageWriter, build_frame_record
from ..tasks import ImageTask
from ..utils.background import submit_ahead
from ..utils.files import atomic_write
from ..utils.garbage_collection import pause_garbage_collection
from ..utils.progress_bar import ProgressBar
from .exported_model import load_prediction_model
from .inputs import assign_output_names, find_inputs, is_image, is_video, to_input_error
from .predictor import Predictor
from .trained_model import TrainedModel


def predict_files(options: PredictOptions) -> tuple[int, list[Path]]:
    """Write the results. Return the number of inputs, and the inputs that had errors."""
    with pause_garbage_collection():
        trained = load_prediction_model(options.checkpoint, options.config)
    output_directory, takes_images = Path(options.out), isinstance(trained.task, ImageTask)
    if options.tile:
        trained.task.require_image_task("--tile")
    is_input = (lambda path: is_image(path) or is_video(path)) if takes_images else is_point_cloud
    inputs = find_inputs(list(map(Path, options.inputs)), is_input, output_directory)
    if inputs.unsupported:
        unsupported = format_truncated_list([path.name for path in inputs.unsupported])
        _print_message(f"Ignored, as files of an unsupported type: {unsupported}.")
    names = assign_output_names(inputs.paths, inputs.root)
    video_names = {path: names.pop(path) for path in list(names) if takes_images and is_video(path)}
    video_outputs = {
        path: [output_directory / "videos" / f"{name}{suffix}" for suffix in (".mp4", ".jsonl")]
        for path, name in video_names.items()
    }
    predictor, writer = _create_predictor_and_writer(trained, options, names)
    if options.save_labels:
        from ..labeling.dataset_writer import DatasetWriter

        task_name = trained.task.require_image_task("--save-labels").name
        writer = DatasetWriter(writer, options.save_labels, task_name, _print_message)
        if video_names:
            _print_message("--save-labels adds no video frames to the dataset.")
    output_paths = itertools.chain(writer.get_output_paths(), *video_outputs.values())
    check_output_paths(output_paths, inputs.paths, options.overwrite)
    output_directory.mkdir(parents=True, exist_ok=True)

    failed_paths: list[Path] = []

    def report_error(path: Path, error: Exception) -> None:
        _print_message(f"Error: {to_input_error(path, error)}")
        failed_paths.append(path)

    for source, source_error in inputs.errors.items():
        report_error(source, source_error)
    with writer.open():
        run_prediction_pipeline(list(names), predictor, writer.write, report_error)
        for path, outputs in video_outputs.items():
            try:
                name = path.relative_to(inputs.root).as_posix()
                _write_video_results(predictor, writer, path, name, *outputs)
            except Exception as error:
                report_error(path, error)
    return len(inputs.paths) + len(inputs.errors), failed_paths


def check_output_paths(outputs: Iterable[Path], inputs: Iterable[Path], overwrite: bool) -> None:
    """Raise `InputError` if an output is an input, or exists while `overwrite` is false."""
    existing = [path for path in outputs if path.exists()]
    input_paths = {path.resolve() for path in inputs} if existing else set()
    if conflicts := [path for path in existing if path.resolve() in input_paths]:
        raise InputError(
            f"{format_truncated_list(conflicts)} is both an input and an output. Choose another "
            "--out."
        )
    if existing and not overwrite:
        raise InputError(
            f"{format_truncated_list(existing)} would be replaced. Choose another --out, or add "
            "--overwrite."
        )


def run_prediction_pipeline(
    paths: list[Path],
    predictor: Any,
    write: Callable[[Path, Any], None],
    report_error: Callable[[Path, Exception], None],
) -> None:
    """Predict `paths`, while one thread reads the next batch and another writes the last one.

    Args:
        predictor: a `Predictor` or a `CloudPredictor`.
        write: takes a path and its prediction.
        report_error: takes a path and the error from reading, predicting or writing it.
    """
    pending_paths: collections.deque[Path] = collections.deque()
    batch_size = getattr(predictor, "batch_size", 1)

    def iter_prepared_inputs() -> Iterator[Any]:
        for path, future in submit_ahead(predictor.prepare, paths, batch_size):
            try:
                prepared = future.result()
            except Exception as error:
                report_error(path, error)
                progress.update()
            else:
                pending_paths.append(path)
                yield prepared

    def write_result(pair: tuple[Path, Any]) -> None:
        if isinstance(pair[1], Exception):
            raise pair[1]
        write(*pair)

    with ProgressBar(total=len(paths), unit="file", disable=not paths) as progress:
        results = predictor.run(iter_prepared_inputs())
        pairs = ((pending_paths.popleft(), result) for result in results)
        # The thread must have finished before the writer's files are closed.
        with contextlib.closing(submit_ahead(write_result, pairs, batch_size)) as writes:
            for (path, _), future in writes:
                try:
                    future.result()
                except Exception as error:
                    report_error(path, error)
                progress.update()


def _create_predictor_and_writer(
    trained: TrainedModel, options: PredictOptions, names: dict[Path, str]
) -> tuple[Any, Any]:
    if not isinstance(trained.task, ImageTask):
        from .point_cloud import CloudPredictor, PointCloudWriter

        writer = PointCloudWriter(Path(options.out), names)
        return CloudPredictor(trained, device=options.device), writer
    settings = {name: getattr(options, name) for name in ("device", "tile", "batch_size", "amp")}
    predictor = Predictor(trained, **settings, cuda_graphs=not options.no_cuda_graphs)
    min_score = predictor.draw_threshold if options.min_score is None else options.min_score
    arguments = trained.output_labels, Path(options.out), names, min_score
    return predictor, trained.task.writer_class(*arguments, trained.image_format.bands)


def _write_video_results(
    predictor: Predictor,
    writer: ImageWriter,
    path: Path,
    name: str,
    video_path: Path,
    records_path: Path,
) -> None:
    """Write the results of every decodable frame, and then raise `InputError` if any was lost."""
    from .video import VideoFrame, VideoReader, VideoWriter

    with contextlib.ExitStack() as stack:
        reader = stack.enter_context(contextlib.closing(VideoReader(path)))
        video_path.parent.mkdir(parents=True, exist_ok=True)
        records = stack.enter_context(stack.enter_context(atomic_write(records_path)).open("w"))
        temp_path = stack.enter_context(atomic_write(video_path))
        frame_count = reader.stream.frames or None
        results = stack.enter_context(contextlib.closing(predictor.predict_frames(reader)))
        # VideoReader yields a frame or raises.
        first_result = next(results)
        encoder = VideoWriter(temp_path, reader, first_result[0])
        stack.callback(encoder.close)

        def write_frame(result: tuple[VideoFrame, Prediction]) -> None:
            frame, prediction = result
            encoder.write(frame, prediction.draw(writer.min_score, by_class=True))
            records.write(json.dumps(build_frame_record(prediction)) + "\n")

        all_results = itertools.chain([first_result], results)
        writes = submit_ahead(write_frame, all_results, predictor.batch_size)
        stack.callback(writes.close)
        for _, future in stack.enter_context(ProgressBar(writes, total=frame_count, unit="frame")):
            future.result()
        encoder.flush()
        # A full disk must be noticed before either file is renamed.
        records.flush()
    with records_path.open() as lines:
        for record in map(json.loads, lines):
            writer.write_object_rows(name, record["frame"], record.get("objects", ()))
    reader.raise_errors()


def _print_message(message: str) -> None:
    # A file name that is not UTF-8 contains surrogates.
    ProgressBar.write(message.encode(errors="backslashreplace").decode(), file=sys.stderr)
