// What the mouse does on the timeline.

import { endOf, keyOf } from "./events.js";
import { END, FRAME } from "./facts.js";
import { GRIP, barOf } from "./lane.js";
import { RULER } from "./layout.js";
import { clamp } from "./numbers.js";

/** The height of the bar that stands for the whole recording. */
export const OVERVIEW = 10;
const SLIP = 6; // pixels that a hand may move in a click
const NEAR = 4;
const CURSORS = { overview: "grab", ruler: "ew-resize", event: "pointer", whole: "grab" };

export class Pointer {
  #press = null;

  constructor(viewer, timeline) {
    Object.assign(this, { viewer, timeline, axis: timeline.axis });
    const { canvas } = timeline;
    canvas.addEventListener("wheel", (wheel) => this.#wheel(wheel), { passive: false });
    canvas.onpointerdown = (down) => {
      if (down.button) return;
      canvas.setPointerCapture(down.pointerId);
      this.#press = { ...this.#targetAt(down), x: down.offsetX, from: this.axis.from };
    };
    canvas.onpointermove = (move) => {
      if (this.#press) return this.#drag(move.offsetX);
      const { part } = this.#targetAt(move);
      canvas.style.cursor = ["start", "end"].includes(part) ? "col-resize" : (CURSORS[part] ?? "");
    };
    canvas.onpointerup = () => this.#release();
    canvas.onpointercancel = () => this.#forget();
  }

  #wheel(wheel) {
    const { axis } = this;
    wheel.preventDefault();
    if (wheel.shiftKey || Math.abs(wheel.deltaX) > Math.abs(wheel.deltaY)) {
      axis.show(axis.from + axis.seconds(wheel.deltaX || wheel.deltaY));
    } else axis.zoom(Math.exp(clamp(wheel.deltaY / 300, -0.5, 0.5)), axis.timeAt(wheel.offsetX));
    this.timeline.redraw();
  }

  /** Return the part of the timeline at a place, with its lane and its event if it has them. */
  #targetAt({ offsetX: x, offsetY: y }) {
    const { axis, timeline, viewer } = this;
    timeline.arrange();
    const lane = timeline.lanes.find(({ top, height }) => top <= y && y < top + height);
    if (x < axis.left) return { part: "gutter", lane };
    if (y < RULER) return { part: y < OVERVIEW + 2 ? "overview" : "ruler" };
    if (!lane) return { part: "ruler" };
    const inRow = timeline.eventsIn(lane).filter((event) => {
      const { top, height } = barOf(viewer, lane, event);
      return top - 1 <= y && y <= top + height + 1;
    });
    const distance = (event) => Math.max(axis.x(event.onset) - x, x - axis.x(endOf(event)), 0);
    const selected = inRow.find((event) => keyOf(event) === viewer.selectedKey);
    if (selected && viewer.canMove(selected) && distance(selected) <= GRIP) {
      return { part: this.#gripAt(x, selected), lane, event: selected };
    }
    const near = inRow.filter((event) => distance(event) <= NEAR);
    const [event] = near.sort((a, b) => distance(a) - distance(b) || a.duration - b.duration);
    return { part: event ? "event" : "lane", lane, event };
  }

  /** The grips lie outside an event's ends, so that the shortest blink has both, and a middle. */
  #gripAt(x, event) {
    const [left, right] = [this.axis.x(event.onset), this.axis.x(endOf(event))];
    const inside = right - left > 16 ? 3 : 0;
    if (x <= left + inside) return "start";
    return x >= right - inside ? "end" : "whole";
  }

  #drag(x) {
    const { axis, viewer } = this;
    const press = this.#press;
    press.hasMoved ||= Math.abs(x - press.x) > SLIP;
    if (!press.hasMoved || press.part === "gutter") return;
    if (press.part === "event" && viewer.editor) {
      viewer.selectedKey = keyOf(press.event);
      press.part = press.lane.isOpen && viewer.canMove(press.event) ? "whole" : "gutter";
      viewer.activate(press.event.face_id);
      return this.#drag(x);
    }
    const time = clamp(axis.timeAt(x), axis.from, axis.to);
    if (press.part === "overview") this.#centre(x);
    else if (press.part === "ruler") viewer.player.show(time);
    else if (["start", "end", "whole"].includes(press.part)) this.#move(axis.seconds(x - press.x));
    else if (!viewer.editor) axis.show(press.from - axis.seconds(x - press.x));
    else {
      viewer.setRange(axis.timeAt(press.x), time, time);
      viewer.player.show(time);
    }
    this.timeline.redraw();
  }

  #centre(x) {
    const { axis } = this;
    axis.show(((x - axis.left) / axis.width) * END - axis.span / 2);
  }

  #move(shift) {
    const { part, event } = this.#press;
    let [onset, end] = [event.onset, endOf(event)];
    if (part === "start") onset = Math.max(Math.min(onset + shift, end - FRAME), 0);
    else if (part === "end") end = Math.min(Math.max(end + shift, onset + FRAME), END);
    else {
      onset = clamp(onset + shift, 0, END - event.duration);
      end = onset + event.duration;
    }
    this.timeline.dragged = { ...event, onset, duration: end - onset, isDragged: true };
    this.viewer.player.show(part === "end" ? end : onset);
  }

  #release() {
    const { viewer, timeline: { dragged } } = this;
    if (!this.#press) return;
    const { part, lane, event, x, hasMoved } = this.#press;
    this.#forget();
    if (dragged) viewer.editor.move(dragged.onset, dragged.duration);
    else if (event && !hasMoved) viewer.select(event);
    else if (lane) viewer.activate(lane.faceId);
    if (hasMoved) return;
    if (part === "overview") this.#centre(x);
    if (part === "ruler" || part === "lane") viewer.player.show(this.axis.timeAt(x));
  }

  #forget() {
    this.#press = this.timeline.dragged = null;
    this.timeline.redraw();
  }
}
