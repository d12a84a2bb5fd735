// Draws one person's lane of the timeline.

import { intersectChecked } from "./checked.js";
import { drawCurve, rangeOf } from "./curves.js";
import { element, inkOf } from "./dom.js";
import { endOf, isKept, keyOf } from "./events.js";
import { END, FRAME } from "./facts.js";
import { HEAD, depthOf, panelOf } from "./layout.js";
import { clamp, clockText } from "./numbers.js";

/** The width of the grip outside each end of the selected event. */
export const GRIP = 9;
export const [TEXT, QUIET, ACCENT, GOOD] = ["#e7ebf2", "#98a3b6", "#7cc4ff", "#5fd6a0"];
export const WARN = "#ffcf70";
const INDENT = 10;

export function write(pen, text, x, y, fillStyle, textAlign = "left", room = Infinity) {
  const letters = [...text].slice(0, 200);
  while (letters.length > 1 && pen.measureText(letters.join("")).width > room) {
    letters.splice(-2, 2, "…");
  }
  Object.assign(pen, { fillStyle, textAlign }).fillText(letters.join(""), x, y);
}

export function paint(pen, fillStyle, left, top, width, height) {
  Object.assign(pen, { fillStyle }).fillRect(left, top, width, height);
}

/** Return the top and the height of an event's bar. */
export function barOf(viewer, lane, event) {
  if (!lane.isOpen) {
    const depth = depthOf(viewer.label(event.trial_type));
    return { top: lane.top + 3 + depth * (HEAD - 5), height: 4 };
  }
  const row = lane.rows.find(({ names }) => names.includes(event.trial_type));
  return { top: row.top + 1, height: row.height - 2 };
}

/** `events` are those of this person that are in view. */
export function drawLane(pen, axis, viewer, lane, events) {
  const track = viewer.track(lane.faceId);
  paint(pen, "#2c3546", 0, lane.top, axis.right + 20, 1);
  drawGutter(pen, axis, viewer, lane);
  pen.save();
  pen.beginPath();
  pen.rect(axis.left, lane.top + 1, axis.width, lane.height - 1);
  pen.clip();
  drawUnseen(pen, axis, track, lane);
  for (const [start, end, faceId] of viewer.sample) {
    if (faceId !== lane.faceId) continue;
    const [left, width] = axis.extent(start, end);
    paint(pen, WARN, left, lane.top + 1, width, 2);
    for (const x of [left, left + width - 1]) paint(pen, `${WARN}90`, x, lane.top, 1, lane.height);
  }
  for (const [start, end] of intersectChecked(viewer.checked, [lane.faceId])) {
    const [left, width] = axis.extent(start, end);
    paint(pen, `${GOOD}18`, left, lane.top, width, lane.height);
    paint(pen, GOOD, left, lane.top + 1, width, 2);
  }
  if (lane.isOpen) write(pen, caption(viewer, lane), axis.left + 4, lane.top + 11.5, QUIET);
  const isSelected = (event) => event.isDragged || keyOf(event) === viewer.selectedKey;
  const selected = events.find(isSelected);
  for (const event of events) drawEvent(pen, axis, viewer, lane, event);
  for (const panel of lane.panels) drawPanel(pen, axis, track, panel);
  if (selected) drawSelection(pen, axis, viewer, lane, selected);
  pen.restore();
}

function drawGutter(pen, axis, viewer, lane) {
  const room = axis.left - 2 * INDENT;
  const isActive = lane.faceId === viewer.activeId;
  const font = pen.font;
  pen.font = `600 ${font}`;
  const colour = isActive ? ACCENT : TEXT;
  write(pen, viewer.name(lane.faceId), INDENT, lane.top + 11.5, colour, "left", room);
  pen.font = font;
  const kept = viewer.eventsOf(lane.faceId).filter(isKept);
  for (const { label, names, top, height } of lane.rows) {
    const count = kept.filter((event) => names.includes(event.trial_type)).length;
    const y = top + height / 2 + 0.5;
    paint(pen, "#ffffff09", axis.left, top + 1, axis.width, height - 2);
    write(pen, label.name, INDENT, y, inkOf(label), "left", room - 26);
    write(pen, String(count), axis.left - 8, y, QUIET, "right");
  }
  pen.font = font.replace("11px", "9px");
  for (const { curves, top, height } of lane.panels) {
    const step = Math.min(height / curves.length, 11);
    curves.forEach((curve, index) => {
      const y = top + height / 2 + step * (index - (curves.length - 1) / 2);
      paint(pen, curve.colour, axis.left - 16, y - 1, 9, 2);
      write(pen, curve.name, axis.left - 20, y, QUIET, "right");
    });
  }
  pen.font = font;
}

function caption(viewer, lane) {
  const { seconds_seen: seconds, perclos, flags } = viewer.person(lane.faceId);
  const parts = [seconds ? `seen for ${clockText(seconds, 0)}` : "never seen"];
  if (typeof perclos === "number") parts.push(`PERCLOS ${(100 * perclos).toFixed(1)}%`);
  if (lane.hiddenCount) parts.unshift(`${lane.hiddenCount} hidden`);
  return [...parts, ...(flags ?? [])].join("   ·   ");
}

function drawUnseen(pen, axis, track, lane) {
  const tile = element("canvas", { width: 8, height: 8 });
  for (let i = 0; i < 8; i++) paint(tile.getContext("2d"), "#ffffff26", i, 7 - i, 1, 1);
  const hatching = pen.createPattern(tile, "repeat");
  let reached = 0;
  for (const [from, to] of [...track.seen, [END, END]]) {
    if (from - reached > FRAME / 2 && from > axis.from && reached < axis.to) {
      const [left, width] = axis.extent(reached, from);
      paint(pen, hatching, left, lane.top, width, lane.height);
      const y = lane.top + lane.height / 2;
      if (width > 70) write(pen, "not seen", left + width / 2, y, QUIET, "center");
    }
    reached = to;
  }
}

function drawPanel(pen, axis, track, { curves, top, height }) {
  const [low, high] = rangeOf(track, curves);
  const yOf = (value) => top + height * clamp((high - value) / (high - low), 0, 1);
  paint(pen, "#ffffff14", axis.left, Math.round(yOf(0)), axis.width, 1);
  for (const curve of curves.toReversed()) drawCurve(pen, axis, track, curve, yOf);
  if (curves[0].units !== "degrees" || height < 30) return;
  write(pen, `${Math.round(high)}°`, axis.right - 2, top + 5, QUIET, "right");
  write(pen, `${Math.round(low)}°`, axis.right - 2, top + height - 5, QUIET, "right");
}

/** A bar is fainter the less certain it is, solid once reviewed, and hollow if rejected. */
function drawEvent(pen, axis, viewer, lane, event) {
  const label = viewer.label(event.trial_type);
  const [left, width] = axis.extent(event.onset, endOf(event));
  const { top, height } = barOf(viewer, lane, event);
  const panel = lane.panels.find(({ name }) => name === panelOf(label));
  if (panel && width > 3 && isKept(event)) {
    paint(pen, `${label.colour}16`, left, panel.top, width, panel.height);
  }
  pen.beginPath();
  pen.roundRect(left, top, width, height, width > 4 ? 3 : 0);
  Object.assign(pen, { fillStyle: label.colour, strokeStyle: `${label.colour}90`, lineWidth: 1 });
  pen.globalAlpha = event.review ? 1 : 0.45 + 0.45 * (event.score ?? 1);
  if (isKept(event)) pen.fill();
  else pen.stroke();
  pen.globalAlpha = 1;
  if (event.review && isKept(event) && width > 14 && height > 8) {
    write(pen, "✓", left + 3, top + height / 2 + 1, "#0e1117");
  }
}

function drawSelection(pen, axis, viewer, lane, event) {
  const [left, width] = axis.extent(event.onset, endOf(event));
  const { top, height } = barOf(viewer, lane, event);
  paint(pen, "#ffffff10", left, lane.top, width, lane.height);
  pen.beginPath();
  pen.roundRect(left, top, width, height, 3);
  Object.assign(pen, { strokeStyle: "#fff", lineWidth: 1.2 }).stroke();
  if (!viewer.canMove(event) || !lane.isOpen) return;
  for (const x of [left - GRIP / 2, left + width + GRIP / 2]) {
    paint(pen, "#fff", x - 1.5, top - 1, 3, height + 2);
  }
}
