"""Matplotlib figures, saved without a display."""

from pathlib import Path

from matplotlib.figure import Figure

from ..utils.files import VISUALIZATION_TAG, atomic_write


def save_figure(figure: Figure, path: Path) -> None:
    with atomic_write(path) as temp_path:
        figure.savefig(temp_path, format="png", dpi=110, metadata={"Comment": VISUALIZATION_TAG})
