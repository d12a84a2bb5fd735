"""Every supported image encoding decodes to the same pixels, or raises a one-line error."""

import io
import os

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from mien.core.errors import MienError
from mien.media.images import ImageSet, read_image, write_image

NOISE = np.random.default_rng(0).integers(0, 256, (5, 32, 48, 3), np.uint8)
RGB = np.array([cv2.GaussianBlur(image, (0, 0), 4) for image in NOISE]) + np.uint8([60, 0, 200])
GRAY = NOISE[..., 0]
RGB_16_BIT = NOISE.astype(np.uint16) * 251


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("José 山田")


def read_image_set(path):
    with ImageSet(path) as images:
        return np.array(images[:])


def assert_images_match(actual, expected, tolerance=0):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert np.abs(actual.astype(float) - expected).max() <= tolerance


@pytest.mark.parametrize(
    ("stack", "layout"),
    [
        (GRAY, {"compression": "lzw", "predictor": True}),
        (GRAY, {"compression": "packbits"}),
        (GRAY, {"compression": "zstd", "tile": (16, 16)}),
        (GRAY, {"volumetric": True, "tile": (16, 16)}),
        (GRAY, {"imagej": True}),
        (GRAY, {"truncate": True}),
        (GRAY, {"ome": True}),
        (NOISE, {"imagej": True, "truncate": True}),
        (RGB_16_BIT, {"compression": "zlib", "bigtiff": True}),
        (RGB_16_BIT[..., 0], {"imagej": True, "truncate": True, "byteorder": ">"}),
        (GRAY / np.float32(3), {"compression": "zlib", "predictor": True}),
        (GRAY.astype(np.int16) - 99, {"byteorder": ">"}),
    ],
)
def test_tiff_pixels_are_independent_of_layout(directory, stack, layout):
    tifffile.imwrite(directory / "stack.tif", stack, **layout)
    assert_images_match(read_image_set(directory / "stack.tif"), stack)


PALETTE = np.random.default_rng(1).integers(0, 256, (3, 256), np.uint16)
PALETTE_RGB = PALETTE.T.astype(np.uint8)[GRAY]


@pytest.mark.parametrize(
    ("stored", "layout", "expected"),
    [
        (
            np.moveaxis(RGB_16_BIT, -1, 1),
            {"photometric": "rgb", "planarconfig": "separate"},
            RGB_16_BIT,
        ),
        (NOISE[..., [0, 1, 2, 0]], {"photometric": "rgb"}, NOISE),
        (NOISE[..., :2], {"photometric": "minisblack", "extrasamples": ["unassalpha"]}, GRAY),
        (GRAY, {"colormap": PALETTE * 257}, PALETTE_RGB),
        (GRAY, {"colormap": PALETTE}, PALETTE_RGB),
        (GRAY, {"photometric": "miniswhite"}, 255 - GRAY),
        (GRAY > 99, {"photometric": "minisblack"}, np.where(GRAY > 99, 255, 0).astype(np.uint8)),
        (GRAY.astype(np.float16), {}, GRAY.astype(np.float32)),
    ],
    ids=["planes", "rgba", "alpha", "palette", "8-bit palette", "negative", "1 bit", "half"],
)
def test_tiff_photometric_interpretation_is_applied(directory, stored, layout, expected):
    tifffile.imwrite(directory / "stack.tif", stored, **layout)
    assert_images_match(read_image_set(directory / "stack.tif"), expected)


@pytest.mark.parametrize("mode", ["CMYK", "YCbCr", "LAB"])
def test_other_color_spaces_convert_to_rgb(directory, mode):
    Image.fromarray(RGB[0]).convert(mode).save(directory / "image.tif")
    assert_images_match(read_image(directory / "image.tif"), RGB[0], tolerance=12)


def test_jpeg_compressed_tiff_is_rgb(directory):
    tifffile.imwrite(directory / "stack.tif", RGB, compression="jpeg")
    assert_images_match(read_image_set(directory / "stack.tif"), RGB, tolerance=6)


def test_tiff_thumbnails_are_skipped(directory):
    with tifffile.TiffWriter(directory / "stack.tif") as tiff:
        for image in GRAY:
            tiff.write(image)
            tiff.write(image[::4, ::4], subfiletype=1)
    assert_images_match(read_image_set(directory / "stack.tif"), GRAY)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", [".tif", ".png", ".webp"])
def test_exif_orientation_is_applied(directory, suffix, orientation):
    image = Image.fromarray(NOISE[0])
    exif = image.getexif()
    exif[274] = orientation
    image.save(directory / f"image{suffix}", exif=exif, lossless=True)
    assert_images_match(
        read_image(directory / f"image{suffix}"), np.array(ImageOps.exif_transpose(image))
    )


@pytest.mark.parametrize("suffix", [".png", ".pnm", ".jp2"])
@pytest.mark.parametrize("image", [GRAY[0], NOISE[0], RGB_16_BIT[0], RGB_16_BIT[0, ..., 0]])
def test_bit_depth_is_preserved(directory, suffix, image):
    if suffix == ".jp2":
        data = imagecodecs.jpeg2k_encode(image)
    else:
        data = cv2.imencode(suffix, image[..., ::-1] if image.ndim == 3 else image)[1].tobytes()
    (directory / f"image{suffix}").write_bytes(data)
    assert_images_match(read_image(directory / f"image{suffix}"), image)


@pytest.mark.parametrize(
    ("suffix", "mode"),
    [
        (".png", "P"),
        (".png", "1"),
        (".png", "LA"),
        (".bmp", "P"),
        (".jpg", "CMYK"),
        (".avif", "RGB"),
    ],
)
def test_image_modes_match_pillow_conversion(directory, suffix, mode):
    image = Image.fromarray(RGB[0]).convert(mode)
    image.save(directory / f"image{suffix}", quality=98)
    expected = np.array(image.convert("L" if mode in ("1", "LA") else "RGB"))
    assert_images_match(read_image(directory / f"image{suffix}"), expected, tolerance=4)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_write_image_round_trips(directory, suffix):
    write_image(directory / f"é{suffix}", RGB_16_BIT[0])
    assert_images_match(read_image(directory / f"é{suffix}"), RGB_16_BIT[0])


def encode_file(file_format):
    file = io.BytesIO()
    if isinstance(file_format, dict):
        tifffile.imwrite(file, GRAY, **file_format)
        return "image.tif", file.getvalue()
    Image.fromarray(NOISE[0]).save(file, file_format)
    return "image.png", file.getvalue()


TIFFS = [{"compression": "lzw"}, {"imagej": True}, {"imagej": True, "truncate": True}]
FILES = st.sampled_from(["PNG", "JPEG", "WEBP", "BMP", "PPM", "JPEG2000", *TIFFS]).map(encode_file)


@given(FILES, st.floats(0, 0.9))
def test_truncated_file_raises_one_line_error(directory, file, fraction):
    name, data = file
    (directory / name).write_bytes(data[: int(fraction * len(data))])
    with pytest.raises(MienError, match=rf"\A[^\n]*{name}: [^\n]*\Z"):
        read_image_set(directory / name)


def test_corrupt_file_decodes_or_raises_without_stderr_output(directory, capfd, monkeypatch):
    @given(FILES, st.integers(0, 300), st.binary(min_size=1, max_size=3))
    def read_corrupt_file(file, offset, replacement):
        name, data = file
        (directory / name).write_bytes(
            data[:offset] + replacement + data[offset + len(replacement) :]
        )
        try:
            assert read_image(directory / name).ndim in (2, 3)
        except MienError as error:
            assert name in str(error)

    with monkeypatch.context() as patch:
        patch.delattr(os, "dup2")
        read_corrupt_file()
    assert capfd.readouterr().err == ""


def test_tiff_page_with_5_channels_is_rejected(directory):
    bands = np.moveaxis(GRAY, 0, -1)
    tifffile.imwrite(
        directory / "image.tif", bands, photometric="minisblack", planarconfig="contig"
    )
    with pytest.raises(MienError, match="has 5 channels"):
        read_image(directory / "image.tif")
