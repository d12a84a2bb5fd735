"""Run the manual's examples in a workspace with the files that they name, and check its links."""

import re
import runpy
import shlex
import shutil
from dataclasses import replace
from math import nan
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pympi
import pytest
import skimage
from typer.testing import CliRunner

import mien
from mien.cli import app
from mien.core.intervals import Interval
from mien.demo.scripts import NOD_COUNTS, PERSON_NAMES, ScriptedEvent, render_script
from mien.media.frame import Frame
from mien.media.images import write_image
from mien.media.tiff import write_tiff_stack
from mien.media.writing import write_video
from mien.storage.corpus_table import list_result_directories
from mien.storage.editor import Editor
from mien.study.methods import TRACKS_ACCURACY, VIDEO_ACCURACY

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
CODE_BLOCK_PATTERN = re.compile(r"^```(sh|python)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
HARDWARE_PATTERN = re.compile(r"^mien live( 1| rtsp\S+| --preview)? +#|SLURMCluster")
SCRIPT = ScriptedEvent("blink", 0.2, 0.3), ScriptedEvent("nod", 0.7, 0.7, 10, 2)
CUSTOM_POINT_INDICES = [36, 37, 39, 40, 42, 44, 45, 47, 30, 48, 54, 8, 27]
VIDEO_STEMS = "interview", "talk", "infant", "video", "clip", "me", "call"


def get_page_id(page):
    return page.relative_to(ROOT).as_posix()


def extract_examples(page):
    for language, text in CODE_BLOCK_PATTERN.findall(page.read_text(encoding="utf-8")):
        snippets = [text]
        if language == "sh":
            snippets = [line for line in text.splitlines() if line.startswith("mien ")]
        yield from ((language, code) for code in snippets if not HARDWARE_PATTERN.search(code))


STUDY_PAGE = ROOT / "docs/study.md"
PAGES_WITH_EXAMPLES = [page for page in PAGES if page != STUDY_PAGE and any(extract_examples(page))]


def mark_all_checked(results_directory):
    """Simulate a review session that adds an event to, and checks every recording."""
    for directory in list_result_directories(Path(results_directory)):
        editor = Editor(directory)
        if face_ids := editor.tracks.face_ids:
            added = mien.Events([mien.Event(0.1, 0.2, "blink", face_ids[0], nan, review="added")])
            editor.apply_edit(
                lambda state, added=added: replace(state, events=state.events + added)
            )
        checked = (Interval(0, editor.summary.end),)
        editor.apply_edit(lambda state, checked=checked: replace(state, checked=checked))


def run_examples(page, run_cli, namespace):
    for language, text in extract_examples(page):
        if language == "python":
            # A shell example on the same page may have written the file already.
            for saved_path in re.findall(r'\.save\("(.+?\.npz)"', text):
                Path(saved_path).unlink(missing_ok=True)
            exec(text, namespace)
            continue
        _, command, *arguments = shlex.split(text.replace("~/", ""), comments=True)
        if command == "review":
            mark_all_checked(arguments[0])
        elif command == "live":  # installs signal handlers, so it needs its own process
            process = run_cli(command, *arguments)
            assert process.returncode == 0, f"{text}\n{process.stderr}"
        else:
            result = CliRunner().invoke(app, [command, *arguments], catch_exceptions=False)
            assert result.exit_code == 0, f"{text}\n{result.stderr}"


@pytest.fixture(scope="module")
def face_images(puppet):
    margins = (70, 40), (130, 10), (0, 0)  # moves the face into the box that the examples use
    frames = render_script(puppet, SCRIPT, np.arange(45) / 25)
    enlarged_images = (cv2.resize(rgb, None, fx=1.3, fy=1.3) for _, rgb in frames)
    return [np.pad(rgb, margins, "edge")[60:400] for rgb in enlarged_images]


@pytest.fixture(scope="module")
def workspace(face_images, build_shared_directory):
    return build_shared_directory("docs", lambda path: write_workspace(path, face_images))


def write_workspace(workspace, face_images):
    for directory in ("mien-demo", "recordings", "shots", "labelled", "Downloads", "codings"):
        (workspace / directory).mkdir()
    frames = ((index / 25, rgb) for index, rgb in enumerate(face_images))
    write_video(workspace / "recordings/session1.mov", frames, 25)
    for name in (*VIDEO_STEMS, "mien-demo/demo", "recordings/a"):
        shutil.copyfile(workspace / "recordings/session1.mov", workspace / f"{name}.mp4")
    result = mien.analyze(workspace / "mien-demo/demo.mp4")
    result.save(workspace / "mien-demo/demo", exports="openface")
    shutil.copyfile(workspace / "mien-demo/demo/openface.csv", workspace / "openface.csv")
    mien.analyze(workspace / "interview.mp4").save(workspace / "mien-results/interview")
    shutil.copy(workspace / "mien-results/interview/events.tsv", workspace / "Downloads")
    rows = "onset\tduration\ttrial_type\n0.2\t0.3\tlids\n0.7\t0.7\tnod\n1.5\t0.2\tlids\n"
    for stem in ("a", "session1"):
        (workspace / f"codings/{stem}.tsv").write_text(rows)
    coding = pympi.Elan.Eaf()
    coding.add_annotation("default", 200, 500, "Lids")
    coding.add_annotation("default", 700, 1400, "Nicken")
    coding.to_file(str(workspace / "coding.eaf"))
    thumbnails = [rgb[::4, ::4] for rgb in face_images[::2]]
    write_tiff_stack(workspace / "cells.tif", thumbnails, sum(rgb.nbytes for rgb in thumbnails))
    custom_landmarks = result.tracks.points[::2, CUSTOM_POINT_INDICES]
    for index, (rgb, points) in enumerate(zip(face_images[::2], custom_landmarks, strict=True)):
        write_image(workspace / f"shots/{index}.png", thumbnails[index])
        write_image(workspace / f"labelled/{index}.png", rgb)
        np.savetxt(workspace / f"labelled/{index}.pts", points + 1)
    page = (ROOT / "docs/train.md").read_text("utf-8")
    (workspace / "parts.toml").write_text(re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1])
    shutil.copyfile(Path(mien.__file__).parent / "models/asm.npz", workspace / "infant.npz")
    mien.learn(workspace / "me.mp4").save(workspace / "you.npz")


@pytest.mark.parametrize("page", PAGES_WITH_EXAMPLES, ids=get_page_id)
def test_examples_run(page, workspace, face_images, run_cli, tmp_path, monkeypatch):
    shutil.copytree(workspace, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    images = [rgb[::4, ::4, 1] for rgb in face_images[::2]]
    video_frames = [
        Frame.from_rgb(rgb, index, index / 25) for index, rgb in enumerate(face_images[:5])
    ]
    namespace = {"__name__": "__main__", "mien": mien, "cv2": cv2, "skimage": skimage}
    namespace |= {"rgb": face_images[0], "colour_original": face_images[6]}
    namespace |= {"images": images, "new_images": images[:5], "points": np.ones((3, 2))}
    namespace["frames"] = images if page.name == "align.md" else video_frames
    run_examples(page, run_cli, namespace)


def test_study_example_recovers_the_scripted_counts(run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(STUDY_PAGE, run_cli, namespace := {})
    nods = pd.read_csv("study/rates.tsv", sep="\t").query("trial_type == 'nod'")
    counts = nods.groupby(["input", "person"])["count"].agg(tuple).to_dict()
    assert counts == {
        (f"{recording}.mp4", name): expected_counts
        for recording, person_counts in NOD_COUNTS.items()
        for name, expected_counts in zip(PERSON_NAMES, person_counts, strict=True)
    }
    assert "added" in [event.review for event in mien.load("study/results/pair1").events]
    assert "F1 = 1.00 [1.00, 1.00]" in mien.methods("study/results")
    log_rate_ratio = namespace["model"].params.filter(like="play").item()
    assert log_rate_ratio == pytest.approx(np.log(14 / 4), abs=0.05)


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_links_resolve(page):
    text = page.read_text(encoding="utf-8")
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
            assert anchor in slugs, f"{target}#{anchor}"


def test_reference_is_up_to_date():
    script = runpy.run_path(str(ROOT / "docs/make_reference.py"))
    assert script["render_reference"]() == script["REFERENCE_PATH"].read_text(encoding="utf-8")


def test_methods_paragraph_quotes_the_benchmark_pages():
    paths = [ROOT / "docs/benchmarks" / name for name in ("accuracy.md", "teaching.md")]
    benchmark_text = "".join(path.read_text("utf-8") for path in paths)
    for sentence in (VIDEO_ACCURACY | TRACKS_ACCURACY).values():
        for figure in re.findall(r"0\.\d+", sentence):
            assert re.search(rf"{re.escape(figure)}\b", benchmark_text), sentence
