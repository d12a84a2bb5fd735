// Draws a face's points, and a tag above it.

import { boxOf, clamp } from "./numbers.js";

const EYE_CORNERS = [
  [36, 39],
  [45, 42],
];
const GAZE_LENGTH = 0.4; // in face sizes, for a gaze at 90 degrees from the lens
const BAR = { step: 15, height: 22 };
const MIN_BARS_FACE_SIZE = 60;

/** Return the scale and the corner at which a picture fits a canvas whole. */
export function fitted(canvas, width, height) {
  const scale = Math.min(canvas.clientWidth / width, canvas.clientHeight / height);
  const left = (canvas.clientWidth - width * scale) / 2;
  const top = (canvas.clientHeight - height * scale) / 2;
  return { scale, left, top };
}

/** Turn a picture's pixels into a canvas's. */
export function onScreen(points, { scale, left, top }) {
  return points.map((value, index) => (index % 2 ? top : left) + (value + 0.5) * scale);
}

export function drawPoints(pen, points, contours) {
  pen.save();
  pen.beginPath();
  for (const [first, ...rest] of contours) {
    pen.moveTo(points[2 * first], points[2 * first + 1]);
    for (const point of rest) pen.lineTo(points[2 * point], points[2 * point + 1]);
  }
  Object.assign(pen, { strokeStyle: "#8ff0ffb0", lineJoin: "round" }).stroke();
  const radius = clamp(boxOf(points).size / 120, 0.8, 2);
  pen.beginPath();
  for (let i = 0; i < points.length; i += 2) {
    pen.moveTo(points[i] + radius, points[i + 1]);
    pen.arc(points[i], points[i + 1], radius, 0, 2 * Math.PI);
  }
  Object.assign(pen, { strokeStyle: "#04222c", lineWidth: 1.2 }).stroke(); // shows on any skin
  Object.assign(pen, { fillStyle: "#d8faff" }).fill();
  pen.restore();
}

/** Draw the gaze from each eye, and a bar for each action unit. `signals` maps names to values. */
export function drawSignals(pen, points, signals) {
  const box = boxOf(points);
  const toRadians = (name) => ((signals[name] ?? NaN) * Math.PI) / 180;
  const [pitch, yaw] = [toRadians("gaze_pitch"), toRadians("gaze_yaw")];
  const length = GAZE_LENGTH * box.size;
  pen.save();
  pen.beginPath();
  for (const [outer, inner] of points.length === 2 * 68 && !Number.isNaN(yaw) ? EYE_CORNERS : []) {
    const [x, y] = [0, 1].map((axis) => (points[2 * outer + axis] + points[2 * inner + axis]) / 2);
    pen.moveTo(x, y);
    pen.lineTo(x - length * Math.cos(pitch) * Math.sin(yaw), y + length * Math.sin(pitch));
  }
  Object.assign(pen, { strokeStyle: "#ffe646", lineWidth: 2, lineCap: "round" }).stroke();
  const units = Object.keys(signals).filter((name) => /^au\d\d$/.test(name));
  const bottom = Math.min(box.bottom + BAR.height + 8, pen.canvas.clientHeight - 14);
  Object.assign(pen, { font: "9px sans-serif", textAlign: "center" });
  for (const [index, name] of box.size < MIN_BARS_FACE_SIZE ? [] : units.sort().entries()) {
    if (!Number.isFinite(signals[name])) continue;
    const x = box.x + BAR.step * (index - units.length / 2);
    pen.fillStyle = "#0e1117c8";
    pen.fillRect(x, bottom - BAR.height, BAR.step - 2, BAR.height + 12);
    pen.fillStyle = "#8ff0ff";
    pen.fillRect(x, bottom, BAR.step - 2, -BAR.height * signals[name]);
    pen.fillText(String(Number(name.slice(2))), x + BAR.step / 2 - 1, bottom + 7);
  }
  pen.restore();
}

/** Write a person's name above their face, followed by the labels of what they are doing. */
export function drawTag(pen, box, name, labels, isActive) {
  const own = { name, colour: isActive ? "#e7ebf2" : "#0e1117c8" };
  const tags = [own, ...labels];
  const widths = tags.map((tag) => pen.measureText(tag.name).width + 14);
  const whole = widths.reduce((sum, width) => sum + width + 3, 0);
  let x = Math.min(box.x - widths[0] / 2, pen.canvas.clientWidth - whole);
  const y = Math.max(box.top - 0.14 * box.size - 20, 3);
  if (box.right < 0 || box.left > pen.canvas.clientWidth) return;
  tags.forEach((tag, index) => {
    pen.beginPath();
    pen.roundRect(x, y, widths[index], 19, 9.5);
    Object.assign(pen, { fillStyle: tag.colour }).fill();
    pen.fillStyle = tag === own && !isActive ? "#e7ebf2" : "#0e1117";
    pen.fillText(tag.name, x + 7, y + 10);
    x += widths[index] + 3;
  });
}
