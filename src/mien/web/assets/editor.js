// What a coder can do to events and stretches. The server has the last word on each result.

import { isChecked } from "./checked.js";
import { $, notice } from "./dom.js";
import { endOf, isKept, keyOf } from "./events.js";
import { END, FRAME, facts, index } from "./facts.js";
import { Labels } from "./labels.js";
import { clamp, clockText, nextOf } from "./numbers.js";
import { drawPeopleDialog } from "./people.js";
import { SampleGuide } from "./sample.js";
import { portraitAddress } from "./server.js";
import { Store } from "./store.js";

const NEW_SECONDS = { eyes: 0.25, other: 1 };
const rounded = (seconds) => Number(seconds.toFixed(4));

export class Editor {
  constructor(viewer, name, onNewTracks) {
    Object.assign(this, { viewer, onNewTracks });
    this.store = new Store(name, (event) => this.#show(event));
    this.sample = new SampleGuide(viewer, this.store);
    this.labels = new Labels(viewer, (label) => this.add(label));
  }

  portraitAddress(person) {
    return portraitAddress(this.store.name, person);
  }

  /** After an undo or a redo, go to the event that it changed. */
  #show(event) {
    const { viewer } = this;
    const { key, analysis } = this.store.saved;
    if (key !== facts.key || analysis !== facts.coding.analysis) return location.reload();
    viewer.setCoding(this.store.coding);
    if (this.store.saved.stamp !== index.stamp) this.onNewTracks();
    if (!event) return;
    viewer.list.placeKey = keyOf(event);
    viewer.point(event);
    viewer.list.scrollToPlace();
    viewer.player.show(event.onset);
  }

  draw() {
    const { outbox, isConnected } = this.store;
    const count = outbox.waiting.length;
    let status = count ? ["Saving…", "quiet"] : ["All edits saved", "good"];
    if (outbox.trouble) status = [`${count} ${count > 1 ? "edits" : "edit"} not saved`, "bad"];
    else if (!isConnected && !count) status = ["All edits saved · not connected", "warn"];
    [$("status").textContent, $("status").className] = status;
    this.labels.draw();
    this.sample.draw();
    drawPeopleDialog(this);
  }

  showTime() {
    this.sample.recordPlayhead();
    const title = this.#getAddRange() ? "Add over selection" : "Add";
    if ($("add-title").textContent !== title) $("add-title").textContent = title;
  }

  /** Change the selected event. Only accepting or relabelling it takes back a rejection. */
  #change(values) {
    const { viewer } = this;
    const before = viewer.selected;
    const after = { ...before, ...values };
    [after.onset, after.duration] = [rounded(after.onset), rounded(after.duration)];
    const isAltered = keyOf(after) !== keyOf(before);
    if (!isAltered && before.review && isKept(after) === isKept(before)) return;
    const isDuplicate = isAltered && viewer.events.some((event) => keyOf(event) === keyOf(after));
    if (isDuplicate) return notice("refused", `There is already such a ${after.trial_type}.`);
    if (isKept(after)) {
      const isEdited = isAltered || before.review === "edited";
      after.review = before.score === undefined ? "added" : isEdited ? "edited" : "accepted";
    }
    if (viewer.list.placeKey === keyOf(before)) viewer.list.placeKey = keyOf(after);
    viewer.selectedKey = keyOf(after);
    viewer.activeId = after.face_id;
    this.store.edit({ action: "event", before, after });
  }

  judge(review) {
    const next = this.viewer.list.neighbour(1);
    this.#change({ review });
    this.viewer.select(next);
  }

  relabel(label) {
    this.#change({ trial_type: label, review: "edited" });
  }

  move(onset, duration) {
    const length = clamp(duration, 0, END);
    this.#change({ onset: clamp(onset, 0, END - length), duration: length });
  }

  /** Put one end at the playhead. If that passes the other end, the whole event moves. */
  startHere() {
    const { selected, player: { time } } = this.viewer;
    this.move(time, time < endOf(selected) ? endOf(selected) - time : selected.duration);
  }

  endHere() {
    const { selected: { onset, duration }, player: { time } } = this.viewer;
    if (time > onset) this.move(onset, time - onset);
    else this.move(time - duration, duration);
  }

  /** Return who else the selected event could be given to: the next who is seen during it. */
  otherFace() {
    const { viewer, viewer: { selected } } = this;
    if (!selected) return undefined;
    const isSeen = (faceId) => viewer.track(faceId).isSeenDuring(selected.onset, endOf(selected));
    const ids = viewer.people.map((person) => person.face_id);
    const ring = ids.filter((faceId) => faceId === selected.face_id || isSeen(faceId));
    return ring.length > 1 ? nextOf(ring, selected.face_id) : undefined;
  }

  giveAway() {
    this.#change({ face_id: this.otherFace() });
  }

  /** Return the selected interval if it has a length, and the playhead is where it was selected. */
  #getAddRange() {
    const { range, player } = this.viewer;
    if (!range || range.end - range.start < FRAME / 2 || player.playing) return null;
    return Math.abs(range.playhead - player.time) < 1.5 * FRAME ? range : null;
  }

  /** Add an event over the interval that was just selected, or else at the playhead. */
  add(label) {
    const { viewer, viewer: { player } } = this;
    const range = this.#getAddRange();
    const usual = NEW_SECONDS[viewer.label(label).signal] ?? NEW_SECONDS.other;
    const onset = rounded(range?.start ?? player.time);
    const length = range ? Math.max(range.end - range.start, FRAME) : usual;
    const duration = rounded(Math.min(length, END - onset));
    const face_id = this.#faceFor(onset, range ? onset + duration : onset);
    if (face_id === undefined) return;
    const after = { onset, duration, trial_type: label, face_id, review: "added" };
    if (range) viewer.range = null;
    const twin = viewer.events.find((event) => keyOf(event) === keyOf(after));
    if (!twin) this.store.edit({ action: "event", before: null, after });
    viewer.point(after);
    if (twin) this.#change({ review: "added" });
  }

  /** Return the face that was chosen if it is seen, or else the only one that is. */
  #faceFor(start, end) {
    const { viewer, viewer: { activeId, filterId } } = this;
    const ids = viewer.people.map((person) => person.face_id);
    const seen = ids.filter((faceId) => viewer.track(faceId).isSeenDuring(start, end));
    notice("whose");
    if (seen.includes(activeId)) return activeId;
    if (seen.length === 1 && filterId === null) return seen[0];
    const absent = seen.length ? `${viewer.name(filterId)} is not seen` : "Nobody is seen";
    const isUnclear = seen.length && filterId === null;
    const reason = isUnclear ? "Click whose it is first" : `${absent} at ${clockText(start)}`;
    notice("whose", `${reason}: no event was added.`);
    return undefined;
  }

  /** Say whether all of the marked stretch is checked, for those whose events are listed. */
  isRangeChecked() {
    const { range, checked, filterId, people } = this.viewer;
    const faceIds = filterId === null ? people.map((person) => person.face_id) : [filterId];
    return Boolean(range) && isChecked(checked, faceIds, rounded(range.start), rounded(range.end));
  }

  toggleChecked() {
    const { viewer, viewer: { range, filterId } } = this;
    const checked = !this.isRangeChecked();
    const [start, end] = [rounded(range.start), rounded(range.end)];
    viewer.range = null;
    this.store.edit({ action: "check", start, end, face_id: filterId, checked });
  }
}
