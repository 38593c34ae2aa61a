"""Rendering class names."""

import numpy as np
import pytest

from swin_dense.visualization.text import find_font, render_text


@pytest.mark.parametrize("names", [("дерево", "небо"), ("道路", "天空"), ("자동차", "자전거")])
def test_render_text_draws_other_scripts(names):
    if names[0] != "дерево" and not find_font(names[0]):
        pytest.skip("needs a system font for this script")
    first, second = (render_text(name, 20) for name in names)
    assert np.asarray(first).any() and first != second
    assert render_text("\U000f0000\U000f0001", 20) is None
