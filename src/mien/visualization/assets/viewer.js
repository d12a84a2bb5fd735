// Holds what a recording's page shows, and joins its parts.

import { drawCard, drawPeople } from "./card.js";
import { Commands } from "./commands.js";
import { viewCommands } from "./controls.js";
import { $, notice, sentence } from "./dom.js";
import { byTime, isKept, keyOf, nameOf } from "./events.js";
import { END, FRAME, facts, recording } from "./facts.js";
import { wantedHeight } from "./layout.js";
import { List } from "./list.js";
import { clockText } from "./numbers.js";
import { setUpPanes } from "./panes.js";
import { Player } from "./player.js";
import { readHiddenRows } from "./row_filter.js";
import { Stage } from "./stage.js";
import { Timeline } from "./timeline.js";
import { Track } from "./tracks.js";

const NEVER_SEEN = new Track();
const NEW_LABEL = { colour: "#8c96a8", signal: "face", description: "" };

export class Viewer {
  selectedKey = null;
  selected;
  /** The person whose lane is open and who gets new events, and the one whose events are listed. */
  activeId = null;
  filterId = null;
  /** The stretch of time that is marked, as { start, end }. */
  range = null;
  /** The sampled intervals as [start, end, face id], and the one under review, if any. */
  sample = [];
  sampleInterval = null;
  hiddenRows = readHiddenRows();
  /** What changes the events. A page that is only for viewing has none. */
  editor = null;

  constructor(tracks, onUnplayable) {
    this.tracks = tracks;
    this.player = new Player(tracks, () => this.#showTime(), onUnplayable);
    this.stage = new Stage(this);
    this.timeline = new Timeline(this);
    this.list = new List(this);
    this.commands = new Commands();
    this.commands.add(...viewCommands(this));
    this.#take(facts.coding);
    setUpPanes(wantedHeight(this));
  }

  start() {
    const size = recording.width ? [`${recording.width} × ${recording.height}`] : [];
    const rate = `${Number((1 / FRAME).toFixed(1))} frames a second`;
    $("about").textContent = [clockText(END, 0), ...size, rate].join(" · ");
    for (const text of recording.warnings) notice(text, sentence(text));
    if (facts.videos.length) this.player.open(facts.videos);
    this.draw();
  }

  /** Show these events, people, labels and checked stretches. */
  setCoding(coding) {
    this.#take(coding);
    this.draw();
  }

  #take({ events, people, labels, checked, sample = [] }) {
    this.sample = sample;
    this.events = events.toSorted(byTime);
    this.checked = checked;
    this.byPerson = new Map(people.map((person) => [person.face_id, { person, events: [] }]));
    this.byLabel = new Map(labels.map((label) => [label.name, label]));
    for (const event of this.events) {
      const { face_id, trial_type: name } = event;
      if (!this.byLabel.has(name)) this.byLabel.set(name, { ...NEW_LABEL, name });
      if (!this.person(face_id)) this.byPerson.set(face_id, { person: { face_id }, events: [] });
      this.eventsOf(face_id).push(event);
    }
    this.people = [...this.byPerson.values()].map(({ person }) => person);
    this.labels = [...this.byLabel.values()];
    // A merge or a discard removes a person. An interval selected for them is for nobody else.
    if (this.filterId !== null && !this.person(this.filterId)) this.filterId = this.range = null;
    if (!this.person(this.activeId)) this.activeId = null;
    if (this.people.length === 1) this.activeId = this.people[0].face_id;
  }

  person = (faceId) => this.byPerson.get(faceId)?.person;
  eventsOf = (faceId) => this.byPerson.get(faceId).events;
  name = (faceId) => nameOf(this.person(faceId) ?? { face_id: faceId });
  track = (faceId) => this.tracks.get(faceId) ?? NEVER_SEEN;
  label = (name) => this.byLabel.get(name) ?? { ...NEW_LABEL, name };
  canMove = (event) => Boolean(this.editor) && isKept(event);
  isTypeShown = (name) => !this.hiddenRows.types.has(name) || name === this.selected?.trial_type;
  isPanelShown = (name) => !this.hiddenRows.panels.has(name);

  /** Return the ids of the people who are seen at the playhead. */
  inView() {
    const ids = this.people.map((person) => person.face_id);
    return ids.filter((faceId) => this.track(faceId).rowAt(this.player.time) >= 0);
  }

  /** Select an event, make it one's place in the list, and play it. */
  select(event) {
    if (!event) return;
    this.list.placeKey = keyOf(event);
    this.point(event);
    this.list.scrollToPlace();
    this.player.playEvent(event);
  }

  /** Select an event, and leave the list and the playhead where they are. */
  point(event) {
    this.selectedKey = keyOf(event);
    this.activeId = event.face_id;
    this.timeline.reveal(event);
    this.draw();
  }

  activate(faceId) {
    this.activeId = faceId;
    this.draw();
  }

  /** List one person's events, or with null everyone's, from the top. */
  filterBy(faceId = this.filterId) {
    if (faceId !== this.filterId) this.sampleInterval = null;
    this.filterId = faceId;
    this.activeId = faceId ?? this.activeId;
    this.list.placeKey = null;
    $("list").scrollTop = 0;
    this.draw();
  }

  /** `playhead` is the time at which the selection ended, if it may hold a new event. */
  setRange(one, other, playhead = NaN) {
    this.range = { start: Math.min(one, other), end: Math.max(one, other), playhead };
    this.#showTime();
    this.timeline.redraw();
  }

  draw() {
    this.selected = this.events.find((event) => keyOf(event) === this.selectedKey);
    drawPeople(this);
    drawCard(this);
    this.list.draw();
    this.editor?.draw();
    this.timeline.redraw();
    this.#showTime();
  }

  #showTime() {
    $("clock").textContent = clockText(this.player.time);
    this.timeline.follow(this.player.time);
    this.editor?.showTime();
    this.commands.draw();
    this.stage.draw();
  }
}
