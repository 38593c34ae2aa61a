"""Videos through `swin-dense predict` and `Predictor.predict_video`."""

import csv
import json
import os
import re
import shutil
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from swin_dense import InputError, Predictor
from tests.helpers import ROOT

av = pytest.importorskip("av")
from swin_dense.inference.video import VideoReader, VideoWriter  # noqa: E402

CHECKPOINT = ROOT / "tests/fixtures/mask_rcnn_format_1.pth"


def make_frames(count, height=48, width=64):
    blocks = np.random.default_rng(0).integers(256, size=(count, 4, 4, 3), dtype=np.uint8)
    return [np.asarray(Image.fromarray(b).resize((width, height), Image.BILINEAR)) for b in blocks]


def write_video(path, frames, codec="libx264", milliseconds=None, audio=None, **settings):
    """`settings` are `rotation` (degrees, hflip), `container` options and `encoder` options."""
    time_base = Fraction(1, 1000 if milliseconds else 10)
    with av.open(str(path), "w", container_options=settings.get("container", {})) as container:
        stream = container.add_stream(codec, 10, settings.get("encoder"))
        stream.cctx.height, stream.cctx.width = frames[0].shape[:2]
        stream.cctx.pix_fmt = {"ffv1": "bgr0", "mjpeg": "yuvj420p"}.get(codec, "yuv420p")
        stream.cctx.time_base = time_base
        if "rotation" in settings:
            stream.set_display_rotation(*settings["rotation"])
        if audio:
            track = container.add_stream(audio, 48_000, layout="mono")
            tone = np.float32(0.5 * np.sin(np.arange(4800 * len(frames)) * 2 * np.pi / 96))
            sound = av.AudioFrame.from_ndarray(tone[None], "fltp", "mono")
            sound.sample_rate, sound.pts = 48_000, 0
            container.mux([*track.encode(sound), *track.encode(None)])
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts, frame.time_base = milliseconds[index] if milliseconds else index, time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return Path(path)


def read_video(path):
    reader = VideoReader(Path(path))
    frames = list(reader)
    reader.close()
    return frames, reader.errors


def transcode(source):
    reader, writer = VideoReader(source), None
    for frame in reader:
        writer = writer or VideoWriter(Path("copy.mp4"), reader, frame)
        writer.write(frame, Image.fromarray(frame.pixels))
    writer.flush(), writer.close(), reader.close()
    assert reader.errors == []
    return read_video("copy.mp4")[0]


def read_records(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def test_predict_writes_each_frames_results_as_h264(cli):
    frames, milliseconds = make_frames(4), [0, 40, 500, 730]
    write_video("clip.mkv", frames, "ffv1", milliseconds)
    cli("predict", CHECKPOINT, "clip.mkv", "--out", "out", "--batch-size", 1)
    predictor, records = Predictor(CHECKPOINT), read_records("out/videos/clip.jsonl")
    expected = [[list(o.box) for o in result.objects] for result in predictor(frames)]
    assert [[o["box"] for o in record["objects"]] for record in records] == expected
    streamed = list(predictor.predict_video("clip.mkv"))
    assert [[list(o.box) for o in result.objects] for result in streamed] == expected
    seconds = [n / 1000 for n in milliseconds]
    assert [record["seconds"] for record in records] == [r.seconds for r in streamed] == seconds
    with av.open("out/videos/clip.mp4") as container:
        decoder = container.streams.video[0].cctx
        assert (decoder.name, decoder.pix_fmt) == ("h264", "yuv420p")
        assert [frame.time for frame in container.decode(video=0)] == seconds
    rows = list(csv.reader(Path("out/objects.csv").read_text("utf-8-sig").splitlines()))[1:]
    assert [int(row[1]) for row in rows] == [n for n, boxes in enumerate(expected) for _ in boxes]
    assert rows


def test_predict_continues_after_bad_videos_and_ignores_earlier_outputs(cli):
    Path("in").mkdir()
    content = bytearray(write_video("in/damaged.avi", make_frames(5), "mjpeg").read_bytes())
    match = list(re.finditer(b"00dc(....)\xff\xd8", content, re.S))[3]
    size = int.from_bytes(match[1], "little")
    content[match.end() - 2 : match.end() - 2 + size] = bytes(size)
    Path("in/damaged.avi").write_bytes(content)
    Path("in/broken.mp4").write_text("no video")
    names = os.fsdecode(b"caf\xe9"), "http:a%03d"
    for name in names:
        shutil.copy(write_video("clip.mp4", make_frames(1)), f"in/{name}.mp4")
    for directory in ("in/first", "in/second"):
        message = cli("predict", CHECKPOINT, "in", "--out", directory, status=2)
        assert "broken.mp4 cannot be read as a video" in message
        assert "damaged.avi is damaged: the frame at 0.300 s is lost" in message
        assert sorted(os.listdir(f"{directory}/videos")) == sorted(
            f"{name}.{suffix}" for name in (*names, "damaged") for suffix in ("mp4", "jsonl")
        )
    assert [r["frame"] for r in read_records("in/second/videos/damaged.jsonl")] == [0, 1, 2, 4]


def test_predict_leaves_no_partial_video_after_a_write_error(cli):
    resource = pytest.importorskip("resource")
    noise = np.random.default_rng(0).integers(256, size=(3, 160, 160, 3), dtype=np.uint8)
    clip, limits = write_video("clip.mkv", noise, "ffv1"), resource.getrlimit(resource.RLIMIT_FSIZE)
    cli("predict", CHECKPOINT, clip, "--out", "complete")
    size_limit = Path("complete/videos/clip.mp4").stat().st_size - 100
    assert Path("complete/videos/clip.jsonl").stat().st_size < size_limit
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit, limits[1]))
    try:
        message = cli("predict", CHECKPOINT, clip, "--out", "out", status=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "disk is full (out/videos/clip." in message and os.listdir("out/videos") == []


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_video_reader_applies_the_display_matrix(degrees, is_mirrored):
    (pixels,) = make_frames(1)
    source = write_video("clip.mp4", [pixels], rotation=(degrees, is_mirrored))
    expected = np.rot90(pixels, degrees // 90)[:, :: -1 if is_mirrored else 1]
    (frame,) = transcode(source)
    assert frame.pixels.shape == expected.shape
    assert np.abs(frame.pixels - expected.astype(int)).mean() < 10


@pytest.mark.parametrize(
    ("name", "codec", "audio"),
    [
        ("a.mp4", "libx264", "aac"),
        ("a.ts", "libx264", "aac"),
        ("a.avi", "libx264", "pcm_s16le"),
        ("a.webm", "libvpx", "libopus"),
        ("a.mpg", "mpeg4", "mp2"),
        ("a.wmv", "wmv2", "mp2"),
    ],
)
def test_video_writer_keeps_the_frames_and_the_audio(name, codec, audio):
    source = write_video(name, make_frames(10), codec, audio=audio)
    expected, actual = (
        [float(f.timestamp) for f in v] for v in (read_video(source)[0], transcode(source))
    )
    assert len(actual) == 10 and actual == pytest.approx(expected, abs=1e-3)
    with av.open("copy.mp4") as container:
        assert container.streams.audio[0].cctx.name == "aac"
        samples = np.concatenate([f.to_ndarray()[0] for f in container.decode(audio=0)])
    assert len(samples) == pytest.approx(48_000, abs=3000)
    assert np.abs(np.fft.rfft(samples, 48_000)).argmax() == 500


def test_video_writer_pads_odd_sides_and_keeps_colors():
    pixels = np.full((33, 47, 3), (200, 30, 90), np.uint8)
    (frame,) = transcode(write_video("clip.mkv", [pixels], "ffv1"))
    assert frame.pixels.shape == (34, 48, 3) and np.abs(frame.pixels - [200, 30, 90]).max() <= 3


@pytest.mark.parametrize("suffix", ["mp4", "avi", "mkv"])
def test_video_reader_reports_truncation_between_frames(suffix):
    options = {"movflags": "faststart"} if suffix == "mp4" else {}
    path = write_video(f"clip.{suffix}", make_frames(20), "mjpeg", container=options)
    assert read_video(path)[1] == []
    content = path.read_bytes()
    path.write_bytes(content[: [match.end() for match in re.finditer(b"\xff\xd9", content)][-2]])
    frames, errors = read_video(path)
    assert len(frames) == 19 and "missing" in " ".join(errors)


def test_video_reader_reports_concealed_and_undecodable_h264_frames():
    path = write_video("clip.mp4", make_frames(10), encoder={"g": "5", "bf": "0"})
    with av.open("clip.mp4") as container:
        packet = list(container.demux(video=0))[7]
        start, end = packet.pos + packet.size // 3, packet.pos + packet.size
    content = bytearray(path.read_bytes())
    content[start:end] = bytes(end - start)
    path.write_bytes(content)
    with pytest.raises(InputError, match=r"clip\.mp4 is damaged: the frame at 0\.700 s"):
        list(Predictor(CHECKPOINT).predict_video(path))


def test_video_reader_rejects_a_playlist():
    write_video("private.mp4", make_frames(1))
    Path("clip.mp4").write_text("ffconcat version 1.0\nfile private.mp4\n")
    with pytest.raises(InputError, match="cannot be read as a video"):
        read_video("clip.mp4")
