// Which span of time the timeline shows, and where on it a time lies.

import { END } from "./facts.js";
import { clamp } from "./numbers.js";

const SHORTEST = Math.min(0.5, END);
const TICKS = [0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 21600];
const TICK_PIXELS = 80;

export class Axis {
  from = 0;
  span = END;
  left = 138;
  width = 1;

  get to() {
    return this.from + this.span;
  }

  get right() {
    return this.left + this.width;
  }

  x(time) {
    return this.left + ((time - this.from) / this.span) * this.width;
  }

  timeAt(x) {
    return this.from + this.seconds(x - this.left);
  }

  seconds(pixels) {
    return (pixels / this.width) * this.span;
  }

  /** Return the left edge and the width of a span, cut off a little outside the view. */
  extent(start, end) {
    const [left, right] = [start, end].map((time) => {
      return clamp(this.x(time), this.left - 20, this.right + 20);
    });
    return [left, Math.max(right - left, 1.5)];
  }

  show(from, span = this.span) {
    this.span = clamp(span, SHORTEST, END);
    this.from = clamp(from, 0, END - this.span);
  }

  /** Zoom so that the time `about` stays where it is. */
  zoom(factor, about) {
    const span = clamp(this.span * factor, SHORTEST, END);
    this.show(about - clamp((about - this.from) / this.span, 0, 1) * span, span);
  }

  /** Return the seconds between ticks, and the times of those in view. */
  ticks() {
    const step = TICKS.find((tick) => tick >= this.seconds(TICK_PIXELS)) ?? END;
    const times = [];
    for (let n = Math.ceil(this.from / step); n * step <= this.to; n++) times.push(n * step);
    return { step, times };
  }
}
