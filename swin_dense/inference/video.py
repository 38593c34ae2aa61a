"""Decoding a video with a record of every lost frame, and encoding its overlays as H.264."""

import bisect
import contextlib
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from PIL import Image

from ..errors import InputError
from ..utils.files import VISUALIZATION_TAG

_DEFAULT_FRAME_RATE, _AUDIO_SAMPLE_RATE = 25, 48_000
# FFmpeg's code for BT.709 as a matrix, as primaries and as a transfer function.
_BT709 = 1
_CONTAINER_FORMATS = "mov,avi,matroska,mpeg,mpegts,mpegvideo,asf,flv,ogg,mxf,m4v,h264,hevc"


class VideoFrame(NamedTuple):
    """A decoded frame. Times are in seconds."""

    pixels: np.ndarray  # (H, W, 3) RGB, oriented as displayed
    number: int  # from 0, counting lost frames
    timestamp: Fraction
    duration: Fraction
    pixel_aspect_ratio: Fraction


class VideoReader:
    """Iterates over the main video stream of `path`, and continues after a damaged frame.

    Attributes:
        errors: a message for each lost or damaged frame. It is complete after the iteration.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.errors: list[str] = []
        self._lost_timestamps: list[Fraction] = []
        with _capture_error_log() as log:
            self.container = _open_container(path)
        self._report_container_errors(log)
        self.stream = self.container.streams.best("video")
        if self.stream is None or self.stream.cctx is None:
            self.close()
            raise InputError(f"{path} cannot be read as a video: it has no decodable video stream.")
        # With several threads, the H.264 decoder does not flag the frames that it conceals.
        self.stream.cctx.thread_count = 1
        self.time_base = 1 * self.stream.time_base
        self.frame_rate = Fraction(1 * self.stream.guessed_rate or _DEFAULT_FRAME_RATE)

    def close(self) -> None:
        self.container.close()

    def raise_errors(self) -> None:
        """Raise `InputError` with all of `errors`, if there are any."""
        if self.errors:
            raise InputError(f"{self.path} is damaged: {'; '.join(self.errors)}.")

    def __iter__(self) -> Iterator[VideoFrame]:
        previous = None
        for count, frame in enumerate(self._decode_frames()):
            timestamp = max(frame.best_effort_timestamp or 0, 0) * self.time_base
            # Raw streams have no timestamps, and concatenated ones repeat them.
            if previous and timestamp <= previous.timestamp:
                timestamp = previous.timestamp + previous.duration
            number = count + bisect.bisect_left(self._lost_timestamps, timestamp)
            if frame.is_corrupt or frame.decode_error_flags:
                self.errors.append(f"the frame at {float(timestamp):.3f} s has decoding errors")
            duration = frame.duration * self.time_base or max(1 / self.frame_rate, self.time_base)
            pixels, ratio = _orient_frame(frame, Fraction(1 * self.stream.sample_aspect_ratio or 1))
            yield (previous := VideoFrame(pixels, number, timestamp, duration, ratio))
        if previous is None:
            raise InputError(f"{self.path} cannot be read as a video: no frame can be decoded.")

    def _decode_frames(self) -> Iterator[Any]:
        # Decoders silently drop the packets that precede the first key frame.
        leading_timestamps: list[int] | None = []
        for packet in self._demux_packets():
            try:
                frames = self.stream.decode(packet)
            except av.FFmpegError as error:
                timestamp = packet.dts if packet.pts is None else packet.pts
                self._report_lost_frame(timestamp or 0, error.strerror)
                continue
            if packet.is_corrupt:
                seconds = float((packet.pts or packet.dts or 0) * self.time_base)
                self.errors.append(f"the data of the frame at {seconds:.3f} s is incomplete")
            if leading_timestamps is not None:
                if packet.pts is not None and not packet.is_discard:
                    leading_timestamps.append(packet.pts)
                if frames:
                    for timestamp in leading_timestamps:
                        if timestamp < (frames[0].pts or 0):
                            self._report_lost_frame(timestamp, "No key frame precedes it")
                    leading_timestamps = None
            yield from frames

    def _demux_packets(self) -> Iterator[Any]:
        """Yield the stream's packets, and then an empty one that flushes the decoder."""
        packets, count, last_dts, interval = self.container.demux(self.stream), 0, 0, 1
        indexed_count = len(self.stream.index_entries)
        while True:
            with _capture_error_log() as log:
                try:
                    packet = next(packets, None)
                except av.FFmpegError as error:
                    self.errors.append(f"reading stops after {count} frames ({error.strerror})")
                    packet = None
            self._report_container_errors(log)
            if packet is None:
                break
            if packet.size:
                dts = packet.dts or 0
                count, last_dts, interval = count + 1, dts, max(dts - last_dts, 1)
                yield packet
        missing_count = indexed_count - count
        if self.container.format.name == "avi":
            # Truncation removes the index. The header has the length, in units of the time base.
            missing_count = max(missing_count, (self.stream.frames - last_dts) // interval - 1)
        if missing_count > 0:
            self.errors.append(f"{missing_count} of {count + missing_count} frames are missing")
        yield av.Packet()

    def _report_lost_frame(self, timestamp: int, cause: str | None) -> None:
        seconds = timestamp * self.time_base
        bisect.insort(self._lost_timestamps, seconds)
        self.errors.append(f"the frame at {float(seconds):.3f} s is lost ({cause})")

    def _report_container_errors(self, log: list[tuple[int, str, str]]) -> None:
        """The Matroska demuxer skips damaged clusters, and reports that only in its log."""
        name = self.container.format.name
        self.errors += [
            f"frames may be missing ({message.strip()})"
            for _, source, message in log
            if source == name == "matroska,webm"
        ]


class VideoWriter:
    """Writes H.264 in MP4 to `path`, with the timestamps and the audio of the source.

    Args:
        reader: the source. Damage in its audio is added to its `errors`.
        first_frame: sets the size of the output.
    """

    def __init__(self, path: Path, reader: VideoReader, first_frame: VideoFrame) -> None:
        self.reader, self.size = reader, first_frame.pixels.shape[1::-1]
        self._durations: dict[int | None, int] = {}
        with contextlib.ExitStack() as stack:
            # A second demuxer keeps the audio level with the frames that have been written.
            self.source = stack.enter_context(_open_container(reader.path))
            self.container: Any = stack.enter_context(
                av.open(f"file:{path}", "w", "mp4", container_options={"movflags": "faststart"})
            )
            options = {"crf": "18", "preset": "veryfast", "bf": "0"}
            self.stream = self.container.add_stream("libx264", reader.frame_rate, options)
            # The handler's name precedes the sample tables, so `has_tag` finds it.
            self.stream.metadata["handler_name"] = VISUALIZATION_TAG
            encoder = self.stream.cctx
            # Browsers need 4:2:0 chroma, which needs even sides.
            encoder.width, encoder.height = (side + side % 2 for side in self.size)
            encoder.pix_fmt, encoder.time_base = "yuv420p", reader.time_base
            encoder.sample_aspect_ratio = first_frame.pixel_aspect_ratio
            encoder.colorspace = encoder.color_primaries = encoder.color_trc = _BT709
            self.audio_streams = {
                stream.index: self._add_audio_stream(stream)
                for stream in self.source.streams.audio
                if stream.cctx
            }
            if len(self.audio_streams) < len(self.source.streams.audio):
                reader.errors.append("an audio stream has no decoder, and is omitted")
            self._audio_times, self._audio_time = self._write_audio(), 0.0
            self.close = stack.pop_all().close

    def write(self, frame: VideoFrame, overlay: Image.Image) -> None:
        """Encode `overlay` in place of `frame`."""
        padding = (0, self.size[1] % 2), (0, self.size[0] % 2), (0, 0)
        pixels = np.pad(np.asarray(overlay.resize(self.size)), padding, "edge")
        output = av.VideoFrame.from_ndarray(pixels, "rgb24").reformat(
            format="yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG"
        )
        time_base = self.reader.time_base
        output.pts, output.time_base = int(frame.timestamp / time_base), time_base
        self._durations[output.pts] = round(frame.duration / time_base)
        self._encode_frame(output)
        while self._audio_time <= frame.timestamp:
            self._audio_time = next(self._audio_times, np.inf)

    def flush(self) -> None:
        """Write the frames that the encoder buffers, and the remaining audio."""
        self._encode_frame(None)
        for _ in self._audio_times:
            pass

    def _encode_frame(self, frame: Any) -> None:
        for packet in self.stream.encode(frame):
            packet.duration = self._durations.pop(packet.pts)
            self.container.mux(packet)

    def _add_audio_stream(self, source: Any) -> Any:
        if source.cctx.name == "aac":
            stream = self.container.add_stream_from_template(source)
        else:
            layout = f"{min(source.cctx.layout.nb_channels, 8) or 1}c"
            stream = self.container.add_stream("aac", _AUDIO_SAMPLE_RATE, layout=layout)
        stream.metadata["language"] = source.language or "und"
        return stream

    def _write_audio(self) -> Iterator[float]:
        """Copy AAC and transcode other audio. Yield the time of each packet, in seconds."""
        streams = [self.source.streams[index] for index in self.audio_streams]
        try:
            for packet in self.source.demux(streams) if streams else ():
                seconds = float((packet.pts or 0) * packet.time_base)
                try:
                    self._write_audio_packet(packet)
                except (av.InvalidDataError, ValueError) as error:
                    self.reader.errors.append(f"the audio at {seconds:.3f} s is lost ({error})")
                yield seconds
        except av.InvalidDataError as error:
            self.reader.errors.append(f"the audio ends early ({error.strerror})")

    def _write_audio_packet(self, packet: Any) -> None:
        target = self.audio_streams[packet.stream.index]
        if packet.stream.cctx.name != "aac":
            # An empty packet ends the stream, and None flushes the encoder.
            for frame in [*packet.decode(), *([] if packet.size else [None])]:
                self.container.mux(target.encode(frame))
        elif packet.size:
            packet.stream = target
            self.container.mux(packet)


def _open_container(path: Path) -> Any:
    try:
        # A playlist with a video's suffix must not make FFmpeg open other files or URLs.
        options = {"protocol_whitelist": "file", "format_whitelist": _CONTAINER_FORMATS}
        return av.open(f"file:{path}", "r", container_options=options)
    except av.FFmpegError as error:
        raise InputError(f"{path} cannot be read as a video: {error.strerror}.") from None


@contextlib.contextmanager
def _capture_error_log() -> Iterator[list[tuple[int, str, str]]]:
    """Yield a list that receives FFmpeg's errors as (level, source, message)."""
    with contextlib.ExitStack() as stack:
        stack.callback(av.logging.set_level, av.logging.get_level())
        stack.callback(av.logging.set_skip_repeated, av.logging.get_skip_repeated())
        av.logging.set_level(av.logging.ERROR)
        av.logging.set_skip_repeated(False)
        yield stack.enter_context(av.logging.Capture())


def _orient_frame(frame: Any, pixel_aspect_ratio: Fraction) -> tuple[np.ndarray, Fraction]:
    """Return the RGB pixels and their aspect ratio, after the display matrix's turns and flips."""
    pixels = frame.to_ndarray(format="rgb24")
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return pixels, pixel_aspect_ratio
    # It maps (x, y) to (a x + c y, b x + d y).
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
    if abs(b) > abs(a):
        pixels, a, d, pixel_aspect_ratio = pixels.swapaxes(0, 1), c, b, 1 / pixel_aspect_ratio
    return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1], pixel_aspect_ratio
