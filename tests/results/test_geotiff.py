"""The georeferencing and no-data pixels of predicted label maps."""

from pathlib import Path

import numpy as np
import pytest
import tifffile

from swin_dense.datasets.image_io import decode_image
from swin_dense.results.geotiff import read_geotiff_tags, read_no_data_mask, save_geotiff
from tests.helpers import ROOT

CHECKPOINT = ROOT / "tests/fixtures/upernet_format_1.pth"
PIXEL_SCALE = (33550, "d", 3, (2.0, 2.0, 0.0), True)


def test_predict_copies_text_tags_verbatim_and_accepts_an_empty_no_data_tag(cli):
    citations = {"utf8": " Gauß-Krüger 3|".encode(), "latin1": "Gauß-Krüger 3|".encode("latin1")}
    pixels = np.zeros((40, 50, 3), np.uint8)
    Path("in").mkdir()
    for name, citation in citations.items():
        tags = [PIXEL_SCALE, (34737, "s", 0, citation, True), (42113, "s", 0, "", True)]
        tifffile.imwrite(f"in/{name}.tif", pixels, extratags=tags, byteorder=">")
    cli("predict", CHECKPOINT, "in", "--out", "out")
    for name, citation in citations.items():
        assert citation + b"\0" in Path(f"out/labels/{name}.tif").read_bytes()
        with tifffile.TiffFile(f"out/labels/{name}.tif") as file:
            assert file.pages.first.tags[33550].value == PIXEL_SCALE[3]
            assert file.asarray().max() < 255


@pytest.mark.parametrize(("band_count", "expected_rows"), [(3, 2), (4, 0)])
def test_read_no_data_mask_ignores_alpha_that_the_model_takes(band_count, expected_rows):
    bands = np.ones((5, 6, 4), np.uint8)
    bands[:2, :, 3] = 0
    tifffile.imwrite("scene.tif", bands, extratags=[(42113, "s", 0, "9", True)])
    expected = np.broadcast_to(np.arange(5)[:, None] < expected_rows, (5, 6))
    assert np.array_equal(read_no_data_mask(Path("scene.tif"), band_count), expected)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_save_geotiff_aligns_labels_with_the_stored_raster(orientation):
    stored = np.arange(30, dtype=np.uint8).reshape(5, 6)
    tifffile.imwrite("scene.tif", stored, extratags=[PIXEL_SCALE, (274, "H", 1, orientation, True)])
    displayed = decode_image("scene.tif")[..., 0]
    save_geotiff(displayed, 255, read_geotiff_tags(Path("scene.tif")), Path("labels.tif"))
    assert np.array_equal(tifffile.imread("labels.tif"), stored)
    assert np.array_equal(decode_image("labels.tif")[..., 0], displayed)
