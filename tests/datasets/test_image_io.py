"""Decoding TIFFs."""

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from swin_dense.datasets.image_io import decode_image
from swin_dense.datasets.reader import read_dataset

PIXELS = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)


@pytest.mark.parametrize("compression", ["zlib", "zstd", "lerc", "lzma", "jpeg"])
def test_decode_image_reads_every_compression(compression):
    tifffile.imwrite("a.tif", PIXELS, photometric="rgb", compression=compression)
    assert np.array_equal(decode_image("a.tif"), tifffile.imread("a.tif"))


@pytest.mark.parametrize("mode", ["1", "L", "P", "CMYK"])
def test_decode_image_converts_color_spaces_as_pillow_does(mode):
    Image.fromarray(PIXELS).convert(mode).save("a.tif")
    assert (decode_image("a.tif") == np.asarray(Image.open("a.tif").convert("RGB"))).all()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_decode_image_applies_tiff_orientation(orientation):
    tifffile.imwrite("a.tif", PIXELS[:40], extratags=[(274, "H", 1, orientation)])
    expected = Image.fromarray(PIXELS[:40])
    expected.getexif()[274] = orientation
    assert np.array_equal(decode_image("a.tif"), ImageOps.exif_transpose(expected))


def test_fourth_band_of_zeros_is_data(own_shapes):
    for index, path in enumerate(list(own_shapes.glob("images/*/*.png"))):
        band = PIXELS[..., :1] * (index == 0)
        tifffile.imwrite(path.with_suffix(".tif"), np.dstack([Image.open(path), band]))
        path.unlink()
    assert read_dataset(own_shapes, "segmentation").image_format.bands == 4
