from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mien.core.errors import MienError
from mien.core.face import Parts
from mien.face.asm.training.datasets import read_parts, read_pts

EYES = [[-0.3, -0.2], [-0.1, -0.2], [0.1, -0.2], [0.3, -0.2]]
MEAN = np.array([*EYES, [0, 0.05], [-0.15, 0.3], [0.15, 0.3]])
PARTS = """left_eye = [2, 3]
right_eye = [0, 1]
nose_tip = 4
mirror = [[0, 3], [1, 2], [5, 6]]
"""
PTS = "version: 1\nn_points: 2\n{\n10.5 20\n30 40.25\n}\n"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("readers") / "face.pts"


@given(
    st.lists(st.tuples(st.floats(-500, 9000), st.floats(-500, 9000)), min_size=1, max_size=80),
    st.sampled_from([(" ", "."), ("\t", "."), (",", "."), (", ", "."), (";", ","), ("  ", ",")]),
    st.sampled_from(["\n", "\r\n", "\r", " \n\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.booleans(),
)
def test_pts_round_trips_in_any_dialect(path, points, delimiters, newline, encoding, is_headerless):
    separator, decimal = delimiters
    lines = [f"{x:.3f}{separator}{y:.3f}".replace(".", decimal) for x, y in points]
    lines = (
        lines if is_headerless else ["version: 1", f"n_points:  {len(points)}", "{", *lines, "}"]
    )
    path.write_bytes(newline.join(lines).encode(encoding))
    assert read_pts(path) == pytest.approx(np.array(points) - 1, abs=1e-3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no points"),
        (PTS.replace("30 40.25\n", ""), "n_points is 2, but it has 1"),
        (PTS.replace("30 40.25", "30"), "line 5"),
        (PTS.replace("30 40.25", "30 nan"), "line 5"),
        (PTS.replace("20", "20 7"), "line 4"),
        (PTS[:-5], "truncated"),
        (PTS + PTS, "line 10"),
        pytest.param(PTS + " " * (1 << 20), "limit of 1 MB", id="huge"),
    ],
)
def test_malformed_pts_error_names_file_and_cause(path, text, message):
    path.write_text(text)
    with pytest.raises(MienError, match=f"face.pts: .*{message}"):
        read_pts(path)


def corrupt_text(text):
    return st.builds(
        lambda offset, length, replacement: (
            text.encode()[:offset] + replacement + text.encode()[offset + length :]
        ),
        st.integers(0, len(text)),
        st.integers(0, 4),
        st.binary(max_size=4) | st.text("0123456789[]-.,= \n", max_size=4).map(str.encode),
    )


@given(corrupt_text(PTS))
def test_corrupt_pts_gives_finite_points_or_mien_error(path, data):
    path.write_bytes(data)
    with suppress(MienError):
        points = read_pts(path)
        assert points.shape[1] == 2 and np.isfinite(points).all()


@given(corrupt_text(PARTS))
def test_corrupt_parts_file_gives_valid_parts_or_mien_error(path, data):
    path.write_bytes(data)
    with suppress(MienError):
        parts = read_parts(path, MEAN)
        assert {*parts.left_eye, *parts.right_eye, *parts.nose_tip} <= set(range(7))
        assert parts.mirror in ((), (3, 2, 1, 0, 4, 6, 5))


def test_parts_file_may_have_bom_and_crlf(path):
    path.write_bytes(PARTS.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_parts(path, MEAN) == Parts((2, 3), (0, 1), (4,), (3, 2, 1, 0, 4, 6, 5))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("nose = 4", "unknown key 'nose'"),
        ("nose_tip = 7", "not a point from 0 to 6"),
        ("left_eye = [2, 3]", "both eyes"),
        ("left_eye = [0, 1]\nright_eye = [2, 3]", "swap the two eyes"),
        ("mirror = [[0, 3], [1, 2]]", "misplaces point [56]"),
        ("mirror = [[0, 3], [3, 2]]", "at most once"),
        ("nose_tip: 4", "is not TOML"),
    ],
)
def test_invalid_parts_error_names_cause(path, text, message):
    path.write_text(text)
    with pytest.raises(MienError, match=message):
        read_parts(path, MEAN)
