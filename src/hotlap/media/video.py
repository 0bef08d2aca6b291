"""Video files. A file appears once it is complete, or after Ctrl-C with the frames so far."""

import abc
import contextlib
import math
from fractions import Fraction
from pathlib import Path
from typing import Any

from PIL import Image

from hotlap.core.errors import RunError, UsageError
from hotlap.media.screen import Screen, enlarged_size
from hotlap.runs import files

_FASTEST_GIF = 25
"""Frames a second. A gif counts time in hundredths, and browsers slow down the shortest."""


class Video(Screen):
    def __init__(self, path: Path, show_observation: bool) -> None:
        super().__init__(show_observation)
        self._path, self._frames, self._open = path, 0, contextlib.ExitStack()
        try:
            if path.is_dir():
                raise UsageError(f"{path} is a folder. Name a file for the video.")
            path.parent.mkdir(parents=True, exist_ok=True)
            self._partial = self._open.enter_context(files.replacing(path))
            self._partial.touch()
        except OSError as error:
            with contextlib.suppress(OSError):
                self._open.close()
            raise UsageError(f"Cannot write {path}: {error.strerror}.") from None

    @abc.abstractmethod
    def _write(self, picture: Image.Image, rate: float) -> None: ...

    @abc.abstractmethod
    def _finish(self) -> None: ...

    def _show(self, picture: Image.Image, rate: float) -> None:
        try:
            self._write(picture, rate)
        except OSError as error:
            raise RunError(f"Cannot write {self._path}: {error}.") from None
        self._frames += 1

    def __exit__(self, kind: type[BaseException] | None, *details: Any) -> None:
        if not self._frames or (kind and issubclass(kind, Exception)):
            self._open.__exit__(kind or RunError, *details)
            return
        try:
            with self._open:
                self._finish()
        except OSError as error:
            raise RunError(f"Cannot write {self._path}: {error}.") from None


class _Mp4(Video):
    def _write(self, picture: Image.Image, rate: float) -> None:
        import av

        if not self._frames:
            self._file = self._open.enter_context(av.open(self._partial.resolve(), "w", "mp4"))
            self._stream = self._file.add_stream("h264", Fraction(rate).limit_denominator(1000))
            # Video players expect yuv420p, which needs an even width and height.
            width, height = (side + side % 2 for side in enlarged_size(picture))
            self._size, codec = (width, height), self._stream.codec_context
            codec.width, codec.height, codec.pix_fmt = width, height, "yuv420p"
            codec.options = {"preset": "veryfast", "crf": "20"}
        frame = av.VideoFrame.from_image(picture.resize(self._size, Image.Resampling.NEAREST))
        self._file.mux(self._stream.encode(frame))

    def _finish(self) -> None:
        self._file.mux(self._stream.encode())


class _Gif(Video):
    def _write(self, picture: Image.Image, rate: float) -> None:
        if not self._frames:
            self._kept: list[Image.Image] = []
            self._size, self._every = picture.size, math.ceil(rate / _FASTEST_GIF)
            self._milliseconds = round(100 * self._every / rate) * 10
        if self._frames % self._every == 0:
            self._kept.append(picture.resize(self._size).quantize(method=Image.Quantize.FASTOCTREE))

    def _finish(self) -> None:
        first, *rest = self._kept
        first.save(self._partial, "gif", append_images=rest, duration=self._milliseconds, loop=0)


def open_video(path: Path, show_observation: bool = False) -> Video:
    kinds: dict[str, type[Video]] = {".mp4": _Mp4, ".gif": _Gif}
    if path.suffix.lower() not in kinds:
        raise UsageError(f"The video {path} has to end in .mp4 or .gif.")
    return kinds[path.suffix.lower()](path, show_observation)
