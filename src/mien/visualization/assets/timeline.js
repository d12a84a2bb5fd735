// The timeline: a bar for the whole recording, a ruler, and the people's lanes.

import { Axis } from "./axis.js";
import { intersectChecked } from "./checked.js";
import { $, penFor } from "./dom.js";
import { endOf, keyOf } from "./events.js";
import { END } from "./facts.js";
import { ACCENT, GOOD, QUIET, WARN, drawLane, paint, write } from "./lane.js";
import { RULER, layOut } from "./layout.js";
import { clockText } from "./numbers.js";
import { OVERVIEW, Pointer } from "./pointer.js";

const MARGIN = 10;
const CLOSE_SPAN = 20; // seconds shown around an event

export class Timeline {
  canvas = $("lanes");
  axis = new Axis();
  lanes = [];
  /** The selected event as it would be if the drag in hand ended now. */
  dragged = null;
  #request = 0;
  #followed = null;

  constructor(viewer) {
    this.viewer = viewer;
    new Pointer(viewer, this);
    new ResizeObserver(() => this.draw()).observe(this.canvas);
  }

  /** Bring an event into view, large enough to see and to drag. */
  reveal(event) {
    const { axis } = this;
    if (this.viewer.sampleInterval && event.onset < axis.to && endOf(event) > axis.from) return;
    const span = Math.max(axis.span > 60 ? CLOSE_SPAN : axis.span, 1.5 * event.duration);
    if (span !== axis.span || event.onset - 0.4 < axis.from || endOf(event) + 0.3 > axis.to) {
      axis.show(event.onset + event.duration / 2 - span / 2, span);
    }
  }

  /** Move the playhead, and turn the page when it leaves the view. */
  follow(time) {
    const { axis } = this;
    if (time !== this.#followed && (time < axis.from || time > axis.to)) {
      axis.show(time - 0.1 * axis.span);
      this.redraw();
    }
    this.#followed = time;
    $("playhead").hidden = time < axis.from || time > axis.to;
    $("playhead").style.transform = `translateX(${axis.x(time)}px)`;
  }

  /** Draw before the screen next changes, however often this is called. */
  redraw() {
    this.#request ||= requestAnimationFrame(() => this.draw());
  }

  arrange() {
    const { axis, canvas } = this;
    axis.width = Math.max(canvas.clientWidth - axis.left - MARGIN, 1);
    this.lanes = layOut(this.viewer, axis.from, axis.to, canvas.clientHeight);
  }

  draw() {
    const { axis, canvas, viewer } = this;
    this.#request = 0;
    this.arrange();
    const pen = penFor(canvas);
    this.#drawOverview(pen);
    this.#drawRuler(pen);
    for (const lane of this.lanes) drawLane(pen, axis, viewer, lane, this.eventsIn(lane));
    this.#drawRange(pen);
    this.follow(viewer.player.time);
  }

  /** Return a lane's events that are in view. */
  eventsIn(lane) {
    const { axis, dragged, viewer } = this;
    const isInView = (event) => endOf(event) >= axis.from && event.onset <= axis.to;
    const isShown = (event) => isInView(event) && viewer.isTypeShown(event.trial_type);
    const events = viewer.eventsOf(lane.faceId).filter(isShown);
    if (!dragged) return events;
    const others = events.filter((event) => keyOf(event) !== viewer.selectedKey);
    return dragged.face_id === lane.faceId ? [...others, dragged] : others;
  }

  #drawOverview(pen) {
    const { left, width, from, to } = this.axis;
    const mark = (colour, start, end, top, height) => {
      const length = Math.max(((end - start) / END) * width, 4);
      paint(pen, colour, left + (start / END) * width, top, length, height);
    };
    mark("#2c3546", 0, END, 4, OVERVIEW - 6);
    const { checked, people, sample } = this.viewer;
    const checkedForAll = intersectChecked(checked, people.map((person) => person.face_id));
    for (const [start, end] of sample) mark(WARN, start, end, 4, OVERVIEW - 6);
    for (const [start, end] of checked) mark("#3a7a62", start, end, 4, OVERVIEW - 6);
    for (const [start, end] of checkedForAll) mark(GOOD, start, end, 4, OVERVIEW - 6);
    if (to - from < END) mark(`${ACCENT}b0`, from, to, 2, OVERVIEW - 2);
  }

  #drawRuler(pen) {
    const { step, times } = this.axis.ticks();
    for (const time of times) {
      const x = Math.round(this.axis.x(time));
      paint(pen, "#3a4458", x, OVERVIEW + 4, 1, RULER - OVERVIEW - 4);
      paint(pen, "#ffffff0b", x, RULER, 1, this.canvas.clientHeight);
      const text = clockText(time, step < 1 ? 1 : 0);
      if (x < this.axis.right - 36) write(pen, text, x + 5, RULER - 9, QUIET);
    }
  }

  #drawRange(pen) {
    const { axis, viewer: { range } } = this;
    if (!range || range.end < axis.from || range.start > axis.to) return;
    const start = Math.max(range.start, axis.from);
    const [left, width] = axis.extent(start, Math.min(range.end, axis.to));
    const height = this.canvas.clientHeight;
    paint(pen, `${ACCENT}22`, left, OVERVIEW, width, height);
    for (const x of [left, left + width - 1]) paint(pen, ACCENT, x, OVERVIEW, 1, height);
  }
}
