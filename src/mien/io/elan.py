"""Write an ELAN document with its video and curves linked, and read the annotations of any."""

import base64
import json
import mimetypes
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path, PurePosixPath
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import numpy as np

from mien.core.errors import MienError, report_read_errors
from mien.core.intervals import Interval
from mien.core.signals import get_plots
from mien.core.tracks import Tracks
from mien.io.elan_times import (
    SLOT_ATTRIBUTES,
    find_time_origin,
    read_slot_times,
    read_tiers,
    update_dependents,
)
from mien.io.files import get_portable_path
from mien.io.tiers import (
    INVALID_XML_CHARACTERS,
    get_milliseconds,
    list_face_annotations,
    make_annotation,
    parse_tier_name,
    select_event_tiers,
)
from mien.io.track_files import CSV_BLOCK_ROWS, format_csv_rows

MAX_BYTES = 200 << 20
CURVES_FILE, CONFIGURATION_FILE = "curves_face{face_id}.csv", "{stem}_tsconf.xml"
_SCHEMA = {
    "xmlns:xsi": "http://www.w3.org/2001/XMLSchema-instance",
    "xsi:noNamespaceSchemaLocation": "http://www.mpi.nl/tools/elan/EAFv3.0.xsd",
}
_DATE = "2000-01-01T00:00:00+00:00"  # fixed, so that the output is reproducible
_PROVIDER = "mpi.eudico.client.annotator.timeseries.csv.CSVServiceProvider"
_GENERATED_LINK = re.compile(r".*(curves_face\d+\.csv|_tsconf\.xml)")
_HEADER_ORDER = "MEDIA_DESCRIPTOR", "LINKED_FILE_DESCRIPTOR", "PROPERTY"


@dataclass(frozen=True)
class ElanDocument:
    """A parsed ELAN file. ELAN preserves `properties`, so mien stores its metadata there."""

    root: Element
    tiers: dict[str, list[Interval]]
    properties: dict[str, str]
    origin: int = 0  # the video's time, in milliseconds, at which the document's time is 0
    is_origin_ambiguous: bool = False

    @property
    def event_tiers(self) -> dict[str, list[Interval]]:
        """The tiers that hold mien's events."""
        children = {tier.get("TIER_ID") for tier in self.root.iterfind("TIER[@PARENT_REF]")}
        return select_event_tiers({k: v for k, v in self.tiers.items() if k not in children})

    @property
    def participants(self) -> dict[str, str]:
        """The participant of each tier that has one."""
        tiers = self.root.iter("TIER")
        names = {tier.attrib["TIER_ID"]: tier.get("PARTICIPANT", "").strip() for tier in tiers}
        return {tier: person for tier, person in names.items() if person}

    @property
    def has_user_content(self) -> bool:
        """Whether the user has added tiers or media, or set a time origin."""
        has_user_tiers = len(self.event_tiers) < len(self.tiers)
        has_user_media = len(self.root.findall("HEADER/MEDIA_DESCRIPTOR")) > 1
        return has_user_tiers or has_user_media or self.origin != 0


def write_elan(
    tiers: dict[str, list[Interval]],
    tracks: Tracks,
    video: Path | None,
    path: Path,
    output_directory: Path,
    properties: Mapping[str, str] | None = None,
    previous_document: ElanDocument | None = None,
) -> None:
    """Write the document to `path`, with links relative to `output_directory`.

    User content in `previous_document` is preserved. The `mien_marks` property records the
    annotations as written, so that later edits in ELAN can be diffed against them.
    """
    if previous_document is None or not previous_document.has_user_content:
        previous_document = ElanDocument(_create_document(), {}, {})
    root = previous_document.root
    last_id = _replace_tiers(previous_document, tiers, tracks)
    origin = previous_document.origin
    written_tiers = read_tiers(root, origin) if origin else tiers
    metadata = {**(properties or {}), "lastUsedAnnotationId": str(last_id)}
    metadata["mien_marks"] = encode_annotations(
        list_face_annotations({name: written_tiers[name] for name in tiers})
    )
    for face_id, person in tracks.people.items():
        if person.usual_x is not None:
            metadata[f"mien_face{face_id}_usual_place"] = f"{person.usual_x:g},{person.usual_y:g}"
    links = {CURVES_FILE.format(face_id=face_id): "text/plain" for face_id in tracks.face_ids}
    links[CONFIGURATION_FILE.format(stem=path.stem)] = "text/xml"
    header = root.find("HEADER")
    if header is None:
        root.insert(0, header := Element("HEADER", TIME_UNITS="milliseconds"))
    video_path = get_portable_path(video, output_directory) if video else None
    _replace_links(header, video_path, links, metadata)
    _write_xml(root, path)


def write_curves(tracks: Tracks, stem: str, directory: Path) -> None:
    """Write each face's curves, and the configuration from which ELAN draws them."""
    names = [name for name in get_plots() if not np.isnan(tracks.curve(name)).all()] or ["pitch"]
    configuration = Element("timeseries", date=_DATE, version="1.0")
    for face_id in tracks.face_ids:
        name = CURVES_FILE.format(face_id=face_id)
        _write_face_curves(tracks.of_face(face_id), names, directory / name)
        _add_track_source(configuration, face_id, names, _format_urls(name)[0])
    _write_xml(configuration, directory / CONFIGURATION_FILE.format(stem=stem))


def read_document(path: Path, video: str | None = None) -> ElanDocument:
    """Read any ELAN file, in the time of `video`: by default, the linked file with its stem."""
    with _report_elan_errors(path):
        if path.stat().st_size > MAX_BYTES:
            raise MienError(f"{path}: ELAN files are limited to {MAX_BYTES >> 20} MB")
        root = ElementTree.fromstring(path.read_bytes().lstrip())
        if root.tag != "ANNOTATION_DOCUMENT":
            raise MienError(f"{path}: is XML, but not an ELAN document")
        elements = root.iterfind("HEADER/PROPERTY")
        properties = {element.get("NAME", ""): (element.text or "").strip() for element in elements}
        origin, is_ambiguous = find_time_origin(root, video or path.name)
        return ElanDocument(root, read_tiers(root, origin), properties, origin, is_ambiguous)


def read_elan_tiers(path: Path, video: str | None = None) -> dict[str, list[Interval]]:
    """Return each tier's annotations. Reference annotations divide their parent's span evenly."""
    return read_document(path, video).tiers


def encode_annotations(annotations: Iterable[Interval]) -> str:
    """Serialize `annotations` as compressed JSON in Base64."""
    rows = sorted((item.face_id, *get_milliseconds(item), item.label) for item in annotations)
    return base64.b64encode(zlib.compress(json.dumps(rows).encode(), 1)).decode()


def decode_annotations(encoded: str, path: Path) -> list[Interval]:
    """Invert `encode_annotations`. `path` is the file to name in errors."""
    with _report_elan_errors(path):
        rows = json.loads(zlib.decompressobj().decompress(base64.b64decode(encoded), MAX_BYTES))
        return [
            make_annotation(int(start), int(end), str(label), int(face_id))
            for face_id, start, end, label in rows
        ]


@contextmanager
def _report_elan_errors(path: Path) -> Iterator[None]:
    errors = ElementTree.ParseError, zlib.error, LookupError, TypeError, ValueError, OverflowError
    try:
        with report_read_errors(path):
            yield
    except KeyError as error:
        raise MienError(f"{path}: not a readable ELAN file ({error} is missing)") from error
    except errors as error:
        raise MienError(f"{path}: not a readable ELAN file ({error})") from error


def _create_document() -> Element:
    versions = {"FORMAT": "3.0", "VERSION": "3.0"}
    root = Element("ANNOTATION_DOCUMENT", _SCHEMA | versions, AUTHOR="mien", DATE=_DATE)
    SubElement(root, "HEADER", MEDIA_FILE="", TIME_UNITS="milliseconds")
    SubElement(root, "TIME_ORDER")
    return root


def _replace_tiers(document: ElanDocument, tiers: dict[str, list[Interval]], tracks: Tracks) -> int:
    """Replace mien's tiers, and return the number of the last annotation id."""
    root, event_tiers = document.root, document.event_tiers
    origin, times = document.origin, read_slot_times(root)
    if (time_order := root.find("TIME_ORDER")) is None:
        root.insert(1, time_order := Element("TIME_ORDER"))
    used_ids = (element.attrib["ANNOTATION_ID"] for element in root.iterfind("TIER/ANNOTATION/*"))
    numbers = count(1 + max((int(re.sub(r"\D", "", text) or 0) for text in used_ids), default=0))
    elements = {tier.attrib["TIER_ID"]: tier for tier in root.iterfind("TIER")}
    parents = {tier.get("PARENT_REF") for tier in elements.values()}
    for name in event_tiers.keys() - tiers.keys():
        deleted = [(element, None) for element in elements[name].iterfind("ANNOTATION/*")]
        update_dependents(root, name, [*deleted], times)
        elements[name][:] = []
        if name not in parents:
            root.remove(elements.pop(name))
    for name, intervals in tiers.items():
        if name not in elements:
            elements[name] = Element("TIER", LINGUISTIC_TYPE_REF="event", TIER_ID=name)
            root.insert(len(elements) + list(root).index(time_order), elements[name])
        tier, (face_id, _) = elements[name], parse_tier_name(name) or (0, "")
        person = str(tracks.person_columns(face_id)["person"])
        tier.set("PARTICIPANT", INVALID_XML_CHARACTERS.sub(" ", person))
        existing = dict(zip(document.tiers.get(name, ()), tier.iterfind("ANNOTATION"), strict=True))
        changed = sorted(existing.keys() - set(intervals))
        added = [interval for interval in intervals if interval not in existing]
        predecessors = _match_moved_annotations(changed, added)
        replacements: dict[Interval, Element] = {}
        tier[:] = []
        for interval in intervals:
            if interval in existing:
                tier.append(existing[interval])
                continue
            # A moved annotation keeps its id, and therefore its dependent annotations.
            old = predecessors.pop(interval, None)
            annotation_id = existing[old][0].attrib["ANNOTATION_ID"] if old else f"a{next(numbers)}"
            element = SubElement(SubElement(tier, "ANNOTATION"), "ALIGNABLE_ANNOTATION")
            for attribute, time in zip(SLOT_ATTRIBUTES, get_milliseconds(interval), strict=True):
                element.set(attribute, slot := f"new{len(times)}")
                times[slot] = max(time - origin, 0)
                SubElement(time_order, "TIME_SLOT", TIME_SLOT_ID=slot, TIME_VALUE=str(times[slot]))
            element.set("ANNOTATION_ID", annotation_id)
            SubElement(element, "ANNOTATION_VALUE").text = interval.label
            if old:
                replacements[old] = element
        changes = [(existing[old][0], replacements.get(old)) for old in changed]
        update_dependents(root, name, changes, times)
    if root.find("LINGUISTIC_TYPE[@LINGUISTIC_TYPE_ID='event']") is None:
        attributes = {"LINGUISTIC_TYPE_ID": "event", "TIME_ALIGNABLE": "true"}
        index = len(elements) + list(root).index(time_order) + 1
        root.insert(index, Element("LINGUISTIC_TYPE", attributes, GRAPHIC_REFERENCES="false"))
    _remove_orphans(root)
    _renumber_slots(root, time_order, times)
    return next(numbers) - 1


def _match_moved_annotations(old: list[Interval], new: list[Interval]) -> dict[Interval, Interval]:
    """Map each of `new` to one of `old` that it overlaps, or else to one of the same duration."""

    def has_same_duration(first: Interval, second: Interval) -> bool:
        return abs(first.duration - second.duration) < 5e-4

    unmatched, predecessors = list(old), dict[Interval, Interval]()
    for is_match in (Interval.overlaps, has_same_duration):
        for interval in (interval for interval in new if interval not in predecessors):
            if match := next((item for item in unmatched if is_match(item, interval)), None):
                unmatched.remove(match)
                predecessors[interval] = match
    return predecessors


def _remove_orphans(root: Element) -> None:
    """Recursively remove the reference annotations whose parent no longer exists."""
    ids = {element.get("ANNOTATION_ID") for element in root.iterfind("TIER/ANNOTATION/*")}
    orphans = defaultdict(list)
    for tier in root.iterfind("TIER[@PARENT_REF]"):
        for wrapper in tier.iterfind("ANNOTATION[REF_ANNOTATION]"):
            if wrapper[0].get("ANNOTATION_REF") not in ids:
                orphans[tier].append(wrapper)
    for tier, wrappers in orphans.items():
        tier[:] = [wrapper for wrapper in tier if wrapper not in wrappers]
    if orphans:
        _remove_orphans(root)


def _renumber_slots(root: Element, time_order: Element, times: dict[str, float]) -> None:
    elements = [*root.iter("ALIGNABLE_ANNOTATION")]
    used_ids = {element.attrib[key] for element in elements for key in SLOT_ATTRIBUTES}
    slots = [slot for slot in time_order if slot.get("TIME_SLOT_ID") in used_ids]
    time_order[:] = sorted(slots, key=lambda slot: times[slot.attrib["TIME_SLOT_ID"]])
    new_ids = {slot.attrib["TIME_SLOT_ID"]: f"ts{i}" for i, slot in enumerate(time_order, 1)}
    for slot in time_order:
        slot.set("TIME_SLOT_ID", new_ids[slot.attrib["TIME_SLOT_ID"]])
    for element in elements:
        element.attrib |= {key: new_ids[element.attrib[key]] for key in SLOT_ATTRIBUTES}


def _replace_links(
    header: Element, video: str | None, links: dict[str, str], properties: dict[str, str]
) -> None:
    def is_generated(element: Element) -> bool:
        name = element.get("NAME", "")
        is_property = name in properties or name.startswith("mien_")
        return is_property or bool(_GENERATED_LINK.fullmatch(element.get("LINK_URL", "")))

    header[:] = [element for element in header if not is_generated(element)]
    if video:
        url, relative = _format_urls(video)
        linked = header.findall("MEDIA_DESCRIPTOR") or [SubElement(header, "MEDIA_DESCRIPTOR")]
        name = url[url.rindex("/") :]  # the user may have linked other media before this video
        matches = (media for media in linked if media.get("MEDIA_URL", "").endswith(name))
        media = next(matches, linked[0])
        types = mimetypes.MimeTypes().types_map[True]
        mime_type = types.get(PurePosixPath(video).suffix.lower(), "video/*")
        media.attrib |= {"MEDIA_URL": url, "MIME_TYPE": mime_type, "RELATIVE_MEDIA_URL": relative}
    for name, mime_type in links.items():
        url, relative = _format_urls(name)
        link = {"LINK_URL": url, "RELATIVE_LINK_URL": relative, "MIME_TYPE": mime_type}
        SubElement(header, "LINKED_FILE_DESCRIPTOR", link)
    for name, value in properties.items():
        SubElement(header, "PROPERTY", NAME=name).text = value
    header[:] = [element for tag in _HEADER_ORDER for element in header if element.tag == tag]


def _format_urls(relative: str) -> tuple[str, str]:
    """Return a link's absolute and relative URL, unescaped, because ELAN does not percent-decode.

    The format requires an absolute URL, which gets only the file name. When that does not resolve,
    ELAN tries the document's directory and the relative URL.
    """
    relative = INVALID_XML_CHARACTERS.sub("_", relative)
    name = PurePosixPath(relative).name
    return f"file:///{name}", relative if relative.startswith("../") else f"./{relative}"


def _write_face_curves(face: Tracks, names: list[str], path: Path) -> None:
    """Write one face's curves. A NaN row after each tracklet stops ELAN from bridging the gap."""
    with path.open("wb") as file:
        file.write(f"#time,{','.join(names)}\n".encode())
        is_tracklet_end = np.append(np.diff(face.stretch) != 0, False)
        for start in range(0, len(face), CSV_BLOCK_ROWS):
            block = face[start : start + CSV_BLOCK_ROWS]
            values = np.column_stack([block.curve(name) for name in names])
            end_rows = np.flatnonzero(is_tracklet_end[start : start + CSV_BLOCK_ROWS])
            time = np.insert(block.time, end_rows + 1, block.time[end_rows] + 0.0005)
            rows = format_csv_rows(np.insert(values, end_rows + 1, np.nan, axis=0), missing=b"NaN")
            lines = [b"%.4f,%b\n" % row for row in zip(time.tolist(), rows, strict=True)]
            file.write(b"".join(lines))


def _add_track_source(configuration: Element, face_id: int, names: list[str], url: str) -> None:
    attributes = {"sample-type": "Discontinuous Rate", "source-url": url, "time-column": "0"}
    source = SubElement(configuration, "tracksource", attributes)
    SubElement(source, "property", key="provider", value=_PROVIDER)
    for column, name in enumerate(names, 1):
        plot = get_plots()[name]
        track = SubElement(source, "track", derivative="0", name=f"face{face_id}_{name}")
        SubElement(track, "property", key="detect-range", value="false")
        SubElement(SubElement(track, "sample-position"), "pos", col=str(column), row="0")
        SubElement(track, "description")
        SubElement(track, "units").text = plot.units
        SubElement(track, "range", max=str(float(plot.maximum)), min=str(float(plot.minimum)))
        SubElement(track, "color").text = ",".join(map(str, bytes.fromhex(plot.color[1:])))


def _write_xml(root: Element, path: Path) -> None:
    ElementTree.indent(root)
    path.write_bytes(ElementTree.tostring(root, "UTF-8", xml_declaration=True))
