"""Class names as pixels, in matplotlib's font or a system font that has their characters."""

import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import matplotlib
from matplotlib import ft2font
from PIL import Image, ImageDraw, ImageFont


@lru_cache(maxsize=4096)
def render_text(text: str, size: int) -> Image.Image | None:
    """Return one line of `size` pixels as a grayscale image, or None if no font covers it."""
    text = " ".join(unicodedata.normalize("NFC", text).split())
    if not (path := find_font(text)):
        return None
    font = _load_font(path, size)
    bitmap = Image.new("L", (max(1, round(font.getlength(text))), round(1.3 * size)))
    ImageDraw.Draw(bitmap).text((0, size), text, fill=255, font=font, anchor="ls")
    return bitmap


def find_font(text: str) -> str | None:
    """Return the path of the first font that has every character of `text`."""
    return _find_font_with(
        frozenset(c for c in text if unicodedata.category(c) not in ("Cf", "Zs"))
    )


@lru_cache(maxsize=4096)
def _find_font_with(characters: frozenset[str]) -> str | None:
    for path in _iter_font_paths():
        try:
            font = ft2font.FT2Font(path)
        except (RuntimeError, OSError):
            continue
        if font.scalable and all(font.get_char_index(ord(c)) for c in characters):
            return path
    return None


def _iter_font_paths() -> Iterator[str]:
    yield str(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"))
    yield from _list_system_fonts()


@lru_cache(maxsize=1)
def _list_system_fonts() -> list[str]:
    # On first use, this import scans the system's fonts.
    from matplotlib import font_manager

    return sorted(font_manager.findSystemFonts(), key=lambda path: ("Regular" not in path, path))


@lru_cache
def _load_font(path: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, size)
