"""The review server's access control, request validation and edit operations, with no browser."""

import http.client
import json
import shutil
import socket
from itertools import count
from urllib.parse import urlsplit

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import factories

import mien
from mien.annotation.operations import EventKey, set_checked, set_event
from mien.annotation.requests import parse_request
from mien.annotation.state import Coding
from mien.core.events import Events, describe_event
from mien.core.intervals import Interval
from mien.storage.corpus_table import write_corpus_table
from mien.storage.editor import Editor
from mien.web.preview import Preview

pytest_plugins = ["support.browser"]
REQUEST_IDS = count()
NOD = describe_event(factories.EVENTS[1])


@pytest.fixture
def address(directory):
    with mien.review(directory.parent, open_browser=False, wait=False) as review:
        yield review.address


def send_request(address, path, body=None, headers=()):
    """Send `path` verbatim, which other clients would normalize. Return the status and body."""
    parts = urlsplit(address)
    connection = http.client.HTTPConnection(parts.hostname, parts.port)
    path = path if path.startswith("/") else parts.path + path
    headers = {"Content-Type": "application/json", **dict(headers)}
    connection.request("GET" if body is None else "POST", path, body and json.dumps(body), headers)
    with connection.getresponse() as response:
        return response.status, response.read()


def send_edit(address, query="", headers=(), **edit):
    return send_request(
        address, f"edit?recording=talk{query}", {"id": str(next(REQUEST_IDS)), **edit}, headers
    )


def reject_nod(address, query="", headers=()):
    after = NOD | {"review": "rejected"}
    return send_edit(address, query, headers, action="event", before=NOD, after=after)[0]


def test_request_needs_the_token_and_a_local_host_and_origin(address, directory):
    with Preview(open_browser=False) as preview:
        for url, page in ((address, "study"), (preview.address, "")):
            parts = urlsplit(url)
            assert parts.hostname == "127.0.0.1" and send_request(url, page)[0] == 200
            for path in ("/", f"/{page}", "/assets/dom.js", f"{parts.path[:-2]}!/{page}", "/%ff"):
                assert send_request(url, path)[0] == 403
            for host in (f"elsewhere.test:{parts.port}", "127.0.0.1:1", "127.0.0.1"):
                assert send_request(url, page, headers={"Host": host})[0] == 403
            for origin in ("http://elsewhere.test", "null", "http://127.0.0.1:1"):
                assert send_request(url, page, headers={"Origin": origin})[0] == 403
    assert reject_nod(address, headers={"Origin": "http://elsewhere.test"}) == 403
    assert reject_nod(address, headers={"Content-Type": "text/plain"}) == 415
    assert not mien.load(directory).rejected


def test_index_lists_failed_and_incomplete_recordings(address, directory, tmp_path):
    (source := tmp_path / "broken.mp4").touch()
    write_corpus_table(directory.parent, {source: "no <moov> atom"})
    (shutil.copytree(directory, directory.with_name("unsynced")) / "summary.json").unlink()
    page = send_request(address, "study")[1].decode()
    assert "broken.mp4 could not be analysed: no &lt;moov&gt; atom" in page
    assert "unsynced is incomplete" in page


def test_only_results_and_their_videos_are_served(address, directory, tmp_path):
    secret = tmp_path / "secret.txt"
    secret.write_text("private")
    factories.make_analysis(tmp_path / "talk.mp4").save(tmp_path / "other")
    response = send_request(address, "video?recording=talk", headers={"Range": "bytes=4-11"})
    assert response == (206, (tmp_path / "talk.mp4").read_bytes()[4:12])
    (directory / "playable.mp4").symlink_to(secret)
    summary = json.loads((directory / "summary.json").read_text("utf-8"))
    (directory / "summary.json").write_text(json.dumps(summary | {"source": "../../secret.txt"}))
    paths = ["../secret.txt", "assets/../server.py", "assets/..%2Fserver.py", "talk/events.tsv"]
    paths += [
        "video?recording=talk",
        "video?recording=talk&location=result",
        "state?recording=../other",
    ]
    for path in paths:
        status, body = send_request(address, path)
        assert status >= 400 and b"private" not in body, path
    assert reject_nod(address, "&coder=../../x") >= 400


@pytest.mark.parametrize(
    "change",
    [
        {"onset": -1},
        {"onset": 6},
        {"duration": float("nan")},
        {"onset": "1"},
        {"face_id": 7},
        {"trial_type": " "},
        {"trial_type": "rejected_nod"},
        {"trial_type": "a\0b"},
        {"trial_type": "\ud800"},
    ],
)
def test_invalid_edit_is_refused_and_changes_nothing(address, directory, change):
    before = (directory / "events.tsv").read_bytes()
    assert send_edit(address, action="event", before=NOD, after=NOD | change)[0] == 409
    assert (directory / "events.tsv").read_bytes() == before


def test_resent_edit_is_applied_once_across_restarts(directory):
    edit = {"id": "x", "action": "event", "before": None, "after": NOD | {"trial_type": "Tilt"}}
    for _ in range(2):
        with mien.review(directory, open_browser=False, wait=False) as review:
            assert send_request(review.address, "edit?recording=talk", edit)[0] == 200
    assert len(mien.load(directory).events.of_kind("tilt")) == 1


def test_fixed_coder_cannot_access_other_codings(address, directory):
    assert reject_nod(address) == 200
    with mien.review(directory, "Ana", blank=True, open_browser=False, wait=False) as review:
        assert (
            json.loads(send_request(review.address, "state?recording=talk&coder=")[1])["events"]
            == []
        )
        assert b'"rejected"' not in send_request(review.address, "recording?recording=talk")[1]
        assert reject_nod(review.address) == 403
        assert send_edit(review.address, "&coder=Ana", action="discard", face_id=0)[0] == 409


def test_equal_event_is_not_stored_twice(address, directory):
    tilt = NOD | {"trial_type": "tilt"}
    for _ in range(2):
        assert send_edit(address, action="event", before=None, after=tilt)[0] == 200
    assert send_edit(address, action="event", before=NOD, after=tilt)[0] == 409
    assert len(mien.load(directory).events.of_kind("tilt")) == 1


def test_edit_for_other_contents_or_other_tracks_is_not_applied(address):
    assert reject_nod(address, "&key=other") == 503
    assert send_edit(address, "&analysis=other", action="discard", face_id=0)[0] == 409
    assert reject_nod(address, "&analysis=other") == 200


@pytest.mark.parametrize("edit", [{"action": "discard"}, {"action": "split", "at": 2.8}])
def test_identity_edit_is_undone_after_a_second_coder_edits(address, directory, edit):
    assert send_edit(address, face_id=1, **edit)[0] == 200
    assert reject_nod(address, "&coder=Ana") == 200
    check = {"action": "check", "start": 0, "end": 4, "face_id": None, "checked": True}
    assert send_edit(address, "&coder=Ana", **check)[0] == 200
    assert send_edit(address, action="undo")[0] == 200
    events, checked = mien.load(directory).coders["Ana"]
    expected = [(0, None), (0, "rejected"), (1, None), (1, None)]
    assert [(event.face_id, event.review) for event in events] == expected
    assert checked == (Interval(0, 4, 0 if edit["action"] == "discard" else None),)


def test_blank_start_is_remembered_and_reserved_names_are_refused(directory):
    mien.review(directory.parent, "Ana B.", blank=True, open_browser=False, wait=False).close()
    with mien.review(directory, "ana b.", open_browser=False, wait=False) as review:
        assert json.loads(send_request(review.address, "state?recording=talk")[1])["events"] == []
        edit = {"action": "event", "before": None, "after": NOD}
        assert send_edit(review.address, "&coder=ana+b.", **edit)[0] == 200
    assert len(mien.load(directory).coders["ana b."].events) == 1
    for name in ("First", "mien"):
        with pytest.raises(mien.MienError, match="cannot be a coder's name"):
            mien.review(directory, name, open_browser=False, wait=False)


def test_assigning_an_existing_name_swaps_the_names(address, directory):
    for face_id, name in [(0, "Parent"), (1, "Child"), (0, "Child")]:
        assert send_edit(address, action="name", face_id=face_id, name=name)[0] == 200
    assert [face["person"] for face in mien.load(directory).summary["faces"]] == ["Child", "Parent"]


def test_undo_keeps_a_later_external_edit(address, directory):
    assert send_edit(address, action="check", start=0, end=2, face_id=None, checked=True)[0] == 200
    assert reject_nod(address) == 200
    mien.export(directory)
    table = directory / "events.tsv"
    table.write_text(table.read_text("utf-8-sig").replace("1.0\t1.2\t", "1.1\t1.2\t"), "utf-8")
    assert [send_edit(address, action="undo")[0] for _ in range(3)] == [200, 200, 409]
    result = mien.load(directory)
    assert result.rejected[0].onset == 1.1 and not result.checked


def test_startup_errors_are_reported_in_one_line(run_cli, directory, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        process = run_cli("review", directory, "--port", port, "--no-browser")
    assert (process.returncode, process.stderr.count("\n")) == (
        1,
        1,
    ) and f"port {port}" in process.stderr
    with pytest.raises(mien.MienError, match="holds no results"):
        mien.review(tmp_path / "nothing")


integer_spans = st.lists(st.integers(0, 8), min_size=2, max_size=2, unique=True).map(sorted)
checks = st.tuples(integer_spans, st.sampled_from([None, 0, 1]), st.booleans())


@given(st.lists(checks, max_size=8))
def test_checked_intervals_cover_exactly_the_marked_seconds(edits):
    def list_cells(start, end, face_id):
        faces = (0, 1) if face_id is None else (face_id,)
        return {(second, face) for second in range(start, end) for face in faces}

    coding, expected = Coding(), set()
    for span, face_id, is_checked in edits:
        coding = set_checked(coding, Interval(*span, face_id), is_checked, [0, 1])
        changed = list_cells(*span, face_id)
        expected = expected | changed if is_checked else expected - changed
    assert set().union(*(list_cells(*interval[:3]) for interval in coding.checked)) == expected


changes = st.fixed_dictionaries(
    {"verdict": st.sampled_from(["kept", "rejected"])},
    optional={"onset": st.sampled_from([0.5, 1.0]), "trial_type": st.sampled_from(["nod", "tilt"])},
)


@settings(max_examples=15)
@given(factories.event_lists, st.lists(st.tuples(st.integers(0, 20), changes), max_size=6))
def test_only_detections_are_accepted_and_undo_and_redo_are_inverse(
    tmp_path_factory, detected, edits
):
    def get_rows(events):
        return sorted(json.dumps([event.record(), event.event_id]) for event in events)

    directory = tmp_path_factory.mktemp("undo")
    factories.make_analysis(directory / "v.mp4", detected).save(directory)
    editor = Editor(directory)
    history = [get_rows(editor.review.events)]
    for index, change in edits:
        state = editor.review
        before = EventKey.from_event(state.events[index]) if index < len(state.events) else None
        after = (before or EventKey(2.0, 0.5, "nod", 0, None))._replace(**change)
        coding = set_event(state.get_coding(), before, after, editor.read_detections())
        editor.apply_edit(lambda state, coding=coding: state.with_coding(None, coding))
        if (rows := get_rows(editor.review.events)) != history[-1]:
            history.append(rows)
    assert get_rows(Editor(directory).review.events) == history[-1]
    accepted = Events(event for event in editor.review.events if event.review == "accepted")
    detected_keys = {EventKey.from_event(event)[:4] for event in detected}
    assert {EventKey.from_event(event)[:4] for event in accepted} <= detected_keys
    for kind, expected in (("undo", history[-2::-1]), ("redo", history[1:])):
        for expected_rows in expected:
            editor.apply_step(parse_request({"id": str(next(REQUEST_IDS)), "action": kind}))
            assert get_rows(editor.review.events) == expected_rows
