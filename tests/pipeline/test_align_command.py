import csv
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image
from support.synthetic_stacks import SIDE, compute_errors, make_stack, make_texture, to_uint8

from mien.core.errors import MienError
from mien.media import images as image_files
from mien.media.images import ImageSet
from mien.pipeline.align import align_files
from mien.subspace import Subspace, warp_image


@pytest.mark.parametrize(("dtype", "gain"), [(np.uint8, 200), (np.uint16, 4000), (np.float32, 1)])
def test_aligned_tiff_keeps_its_dtype(run_cli, tmp_path, dtype, gain):
    images, truth = make_stack(16)
    tifffile.imwrite(tmp_path / "stack.tif", (gain * images.clip(0)).astype(dtype))
    output_directory = tmp_path / "out"
    process = run_cli(
        "align", tmp_path / "stack.tif", "-o", output_directory, "--weights", "--rank", 2
    )
    assert (process.returncode, process.stderr) == (0, "")
    assert compute_errors(np.load(output_directory / "transforms.npy"), truth).max() < 0.1
    aligned = tifffile.imread(output_directory / "aligned.tif")
    assert (aligned.shape, aligned.dtype) == (images.shape, dtype)
    expected = warp_image(
        gain * images[5], np.load(output_directory / "transforms.npy")[5], (SIDE, SIDE)
    )
    assert np.abs(aligned[5] - expected).max() < 0.01 * gain
    assert tifffile.imread(output_directory / "weights.tif").shape == images.shape
    assert Subspace.load(output_directory / "model.npz").ranks == (2,)
    assert cv2.imread(str(output_directory / "overview.png")).std() > 10


def make_channels(count):
    """Return (count, 2, height, width): a bright and a dim channel of different scenes."""
    images, truth = make_stack(count, scene=np.dstack([make_texture(seed) for seed in range(3)]))
    return (np.moveaxis(images, 3, 1)[:, :2].clip(0) * [[[30000]], [[900]]]).astype("u2"), truth


@pytest.mark.parametrize(
    ("axes", "options"),
    [("TCYX", {"imagej": True}), ("ZCYX", {"imagej": True}), ("CTYX", {"ome": True})],
)
def test_hyperstack_channels_share_a_transform_and_keep_their_axes(tmp_path, axes, options):
    images, truth = make_channels(8)
    stored = images.swapaxes(0, 1) if axes[0] == "C" else images
    metadata = {"axes": axes} | ({"unit": "um"} if "imagej" in options else {})
    tifffile.imwrite(tmp_path / "in.tif", stored, resolution=(4, 4), metadata=metadata, **options)
    assert align_files(tmp_path / "in.tif", tmp_path / "out").count == 8
    transforms = np.load(tmp_path / "out/transforms.npy")
    assert compute_errors(transforms, truth).max() < 0.2
    with tifffile.TiffFile(tmp_path / "out/aligned.tif") as file:
        assert (file.series[0].axes, file.pages.first.resolution) == (axes, (4, 4))
        assert (file.imagej_metadata or {}).get("unit") == metadata.get("unit")
        aligned = file.asarray().swapaxes(0, 1) if axes[0] == "C" else file.asarray()
    for plane, source in zip(aligned[5], images[5], strict=True):
        assert np.array_equal(plane, warp_image(source, transforms[5], (SIDE, SIDE)))


def test_multichannel_files_in_a_directory_are_time_points(tmp_path):
    images, truth = make_channels(6)
    (tmp_path / "in").mkdir()
    for index, image in enumerate(images):
        tifffile.imwrite(tmp_path / f"in/t{index}.tif", image, imagej=True)
    align_files(tmp_path / "in", tmp_path / "out")
    assert compute_errors(np.load(tmp_path / "out/transforms.npy"), truth).max() < 0.2
    with tifffile.TiffFile(tmp_path / "out/aligned/t5.tif") as file:
        assert (file.series[0].axes, file.series[0].shape) == ("CYX", images[5].shape)


def test_channels_of_a_single_time_point_are_aligned_to_each_other(tmp_path):
    images, truth = make_stack(6)
    tifffile.imwrite(tmp_path / "in.tif", images, imagej=True)
    align_files(tmp_path / "in.tif", tmp_path / "out")
    assert compute_errors(np.load(tmp_path / "out/transforms.npy"), truth).max() < 0.2


def test_directory_with_mixed_formats_and_extra_files(run_cli, tmp_path):
    images, truth = make_stack(
        12, scene=np.dstack([make_texture(0), make_texture(1) / 2, make_texture(2) / 4])
    )
    images[5] = 0
    (input_directory := tmp_path / "my shots é").mkdir()
    for index, image in enumerate(to_uint8(images)[:11]):
        Image.fromarray(image).convert("RGBA").save(input_directory / f"shot{index}.PNG")
    exif = Image.Exif()
    exif[274] = 6
    rotated = Image.fromarray(np.rot90(to_uint8(images[11])))
    rotated.save(input_directory / "shot11.jpg", exif=exif, quality=98)
    (input_directory / "notes.txt").write_text("lamp moved")
    (input_directory / "._shot0.PNG").write_bytes(b"\0")
    mask = np.pad(np.full((40, 20), 255, np.uint8), [(12, 12), (34, 10)])
    cv2.imwrite(str(tmp_path / "mask.png"), mask)
    regions = "--region", "8,8,26,48", "--mask", tmp_path / "mask.png"
    process = run_cli(
        "align", input_directory, "-o", output_directory := tmp_path / "out", *regions
    )
    assert process.returncode == 0
    assert "did not match the other images: shot5.PNG" in process.stderr
    assert "notes.txt" in process.stderr
    rows = list(csv.DictReader((output_directory / "images.csv").read_text().splitlines()))
    converged = np.array([row["converged"] == "1" for row in rows])
    assert np.flatnonzero(~converged).tolist() == [5]
    assert (
        compute_errors(
            np.load(output_directory / "transforms.npy")[converged], truth[converged]
        ).max()
        < 0.2
    )
    assert (
        np.asarray(Image.open(output_directory / "aligned/shot0.png")) == to_uint8(images[0])
    ).all()


def test_video_input_writes_one_image_per_frame(run_cli, tmp_path):
    images, truth = make_stack(10)
    with av.open(tmp_path / "clip.mkv", "w") as container:
        stream = container.add_stream("ffv1", 25, width=SIDE, height=SIDE, pix_fmt="yuv420p")
        for image in to_uint8(images):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "gray")))
        container.mux(stream.encode())
    assert run_cli("align", tmp_path / "clip.mkv", "-o", tmp_path / "out").returncode == 0
    assert compute_errors(np.load(tmp_path / "out/transforms.npy"), truth).max() < 0.1
    assert len(list((tmp_path / "out/aligned").iterdir())) == 10


@pytest.fixture
def invalid_inputs(tmp_path, monkeypatch):
    """Write invalid inputs to `tmp_path`, and make it the working directory."""
    monkeypatch.chdir(tmp_path)
    images = to_uint8(make_stack(6)[0])
    cv2.imwritemulti("stack.tif", list(images))
    Path("truncated.tif").write_bytes(Path("stack.tif").read_bytes()[:12000])
    cv2.imwrite("black.png", 0 * images[0])
    Path("empty").mkdir()
    Path("corrupted").mkdir()
    Path("corrupted/b.png").write_bytes(cv2.imencode(".png", images[0])[1][:900].tobytes())


@pytest.mark.parametrize(
    ("input_name", "options", "cause"),
    [
        ("missing", {}, "no such file"),
        ("empty", {}, "holds no images"),
        ("corrupted", {}, "b.png: is damaged"),
        ("stack.tif", {"mask_paths": [Path("black.png")]}, "the mask is empty"),
        ("stack.tif", {"boxes": [(50, 50, 40, 40)]}, "does not lie inside"),
    ],
)
def test_invalid_input_raises_one_line_and_writes_nothing(
    invalid_inputs, capfd, input_name, options, cause
):
    with pytest.raises(MienError, match=cause) as error:
        align_files(Path(input_name), Path("out"), **options)
    assert "\n" not in str(error.value)
    assert capfd.readouterr().err == ""
    assert not Path("out").exists()


def test_command_reports_invalid_input_in_one_line(run_cli, invalid_inputs):
    process = run_cli("align", "truncated.tif", "-o", "out")
    assert process.returncode == 1
    assert "truncated.tif" in process.stderr
    assert process.stderr.count("\n") == 1
    assert not Path("out").exists()


def test_existing_user_file_is_not_overwritten(run_cli, tmp_path):
    (tmp_path / "transforms.npy").write_text("user data")
    process = run_cli("align", tmp_path / "stack.tif", "-o", tmp_path)
    assert (process.returncode, (tmp_path / "transforms.npy").read_text()) == (1, "user data")
    assert "--overwrite" in process.stderr


def test_disk_backed_image_set_reads_the_same_images(tmp_path, monkeypatch):
    images = to_uint8(make_stack(9)[0])
    tifffile.imwrite(tmp_path / "stack.tif", images)
    monkeypatch.setattr(image_files, "MAX_IN_MEMORY_BYTES", 4 * images[0].nbytes)
    with ImageSet(tmp_path / "stack.tif") as stack:
        assert (np.stack(stack[:]) == images).all()
