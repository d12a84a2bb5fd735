"""Results that release 0.2.0 wrote open with all of their contents.

`release_0_2/study.tar.xz` holds two renderings of the demo portrait, and these directories:

reviewed
    Two people, with audio and a TextGrid export. Five review sessions accepted, rejected, moved,
    relabelled and added events; exchanged the two identities at 5.9 s by splits and merges;
    discarded one from 9.2 s; named both; and marked checked intervals. The last edit was undone.
    Ana coded it again from the detections, and Ben from no events.
edited_in_table, edited_in_elan
    One person, with edits in `events.tsv` or in the ELAN file that mien has not yet imported.
shape_model
    The same recording, tracked by a shape model with 8 points.
live
    The log of `mien live`, which was killed with SIGKILL after its fifth event.
shared
    The output of `mien share reviewed`.
"""

import copy
import tarfile
import time

import pympi
import pytest
import release_0_2_contents as contents
from playwright.sync_api import expect
from release_0_2_contents import assert_contents_match, load_expected_contents

import mien

RESULT_NAMES = "reviewed", "edited_in_table", "edited_in_elan", "shape_model", "live"
SAVE_TIMEOUT_SECONDS = 60


@pytest.fixture
def study_directory(tmp_path):
    with tarfile.open(contents.FIXTURE_DIRECTORY / "study.tar.xz") as archive:
        archive.extractall(tmp_path)
    return tmp_path


@pytest.fixture
def reviewed_directory(study_directory):
    return study_directory / "reviewed/pair"


def remove_uncoded_rates(result):
    """Remove the rates of a user's own labels, which 0.2.0 divided by unchecked time too."""
    for face in result["summary"]["faces"]:
        for label in face["per_minute"].keys() - result["summary"]["kinds"]:
            face["per_minute"][label] = None
            result["faces"].pop(f"{label}_per_minute", None)


def select_rows(table, predicate):
    rows = (dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True))
    return [*filter(predicate, rows)]


def wait_for_annotations(directory, expected):
    deadline = time.monotonic() + SAVE_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        if not any(contents.find_differences(contents.read_annotations(directory), expected)):
            return
        time.sleep(0.2)
    assert_contents_match(contents.read_annotations(directory), expected)


@pytest.mark.parametrize("name", RESULT_NAMES)
def test_result_has_its_contents_before_and_after_export(study_directory, name):
    [directory] = (study_directory / name).glob("[!.]*/")
    expected = copy.deepcopy(load_expected_contents()["results"][name])
    remove_uncoded_rates(expected)
    assert_contents_match(contents.read_result(directory), expected)
    mien.export(directory)
    assert_contents_match(contents.read_result(directory), expected)


def test_reviewed_result_has_the_annotations_that_were_made(reviewed_directory):
    result = mien.load(reviewed_directory)
    reviewed_events = [event for event in result.events + result.rejected if event.review]
    assert [(event.trial_type, event.person, event.review) for event in reviewed_events] == [
        ("blink", "Parent", "accepted"),
        ("turn", "=Jiří", "edited"),
        ("nod", "Parent", "edited"),
        ("tilt", "=Jiří", "rejected"),
        ("lip_press", "=Jiří", "added"),
    ]
    assert contents.convert_intervals(result.checked) == [[0, 4.75, None], [6, 8, 1]]
    assert sorted(result.coders) == ["Ana", "Ben"]
    parent_tracks = result.tracks.of_face(0)
    is_on_left = parent_tracks.points[:, 30, 0] < result.summary["width"] / 2
    assert is_on_left.tolist() == (parent_tracks.time < 5.9).tolist()
    assert parent_tracks.time.max() < 9.2


def test_rates_and_agreement_are_unchanged(study_directory):
    tables = contents.read_study_tables(study_directory / "reviewed")
    expected = dict(load_expected_contents()["study_tables"])
    for item in (tables, expected):  # its exposure is now the checked time
        item["rates"] = select_rows(item["rates"], lambda row: row["trial_type"] != "lip_press")
    assert_contents_match(tables, expected)


@pytest.mark.parametrize(
    ("name", "recording", "options"),
    [
        ("reviewed", "pair", {}),
        ("edited_in_table", "single", {"names": ["Łucja"], "min_score": 0.35}),
        ("edited_in_elan", "single", {"names": ["Łucja"], "min_score": 0.35}),
    ],
)
def test_repeated_analysis_keeps_the_annotations(study_directory, name, recording, options):
    video_path = study_directory / f"recordings/{recording}.mp4"
    assert not mien.analyze_all(video_path, study_directory / name, jobs=1, **options).failures
    actual = contents.read_annotations(study_directory / name / recording)
    expected = load_expected_contents()["results"][name]
    assert actual["checked"] == expected["checked"]
    assert actual["people"]["person"] == expected["people"]["person"]
    codings = zip([actual, *actual["coders"]], [expected, *expected["coders"]], strict=True)
    tables = [(actual["rejected"], expected["rejected"])]
    for new, old in [*tables, *((new["events"], old["events"]) for new, old in codings)]:
        columns = "onset", "duration", "trial_type", "face_id", "person", "review"
        new_rows, old_rows = (
            select_rows({name: table[name] for name in columns}, lambda row: row["review"])
            for table in (new, old)
        )
        assert new_rows == old_rows


def test_rewritten_elan_file_keeps_the_users_tier(study_directory):
    directory = study_directory / "edited_in_elan/single"
    mien.restore(directory, 0)
    document = pympi.Eaf(str(directory / "single.eaf"))
    assert document.get_annotation_data_for_tier("face0_shake") == []
    assert document.get_annotation_data_for_tier("phase") == [(0, 2500, "reading")]


def test_every_version_in_the_history_can_be_restored(reviewed_directory):
    expected = load_expected_contents()
    assert_contents_match(contents.read_history(reviewed_directory), expected["history"])
    assert len(expected["versions"]) == 12
    for version_number, annotations in enumerate(expected["versions"]):
        mien.restore(reviewed_directory, version_number)
        assert_contents_match(contents.read_annotations(reviewed_directory), annotations)


# The first coder's 10 steps cover edits of events, checked intervals, names and identities.
@pytest.mark.parametrize(("coder", "step_count"), [(None, 10), ("Ana", 3)])
def test_stored_edits_can_be_redone_and_undone(browser, reviewed_directory, coder, step_count):
    steps = load_expected_contents()["undo"][coder or "first"][:step_count]
    assert len(steps) == step_count
    with (
        mien.review(reviewed_directory, coder, open_browser=False, wait=False) as review,
        browser.new_context() as context,
    ):
        page = context.new_page()
        page.goto(review.address)
        for step in steps:
            page.get_by_role("button", name=step["action"]).click()
            wait_for_annotations(reviewed_directory, step["annotations"])
            expect(page.get_by_text("All edits saved")).to_be_visible()


def test_shared_set_can_be_read_as_a_coding(study_directory, reviewed_directory):
    agreement = mien.compare(study_directory / "shared/recording1/events.tsv", reviewed_directory)
    assert len(agreement.pairs) == len(mien.load(reviewed_directory).events) == 11
    assert (agreement.table.f1 == 1).all()


def test_shared_set_can_be_overwritten_with_the_same_contents(study_directory):
    directory = study_directory / "shared"
    expected = load_expected_contents()["shared_set"]
    assert_contents_match(contents.read_shared_set(directory), expected)
    (directory / "people.tsv").unlink()
    expected = copy.deepcopy(expected)
    del expected["people"]["lip_press_per_minute"]  # 0.2.0 divided it by unchecked time too
    mien.share(study_directory / "reviewed", directory, overwrite=True)
    assert_contents_match(contents.read_shared_set(directory), expected)
