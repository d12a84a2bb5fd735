// Shows each new frame of `mien live`, with its faces' points and the latest events.

import { $, dotted, element, fill, penFor } from "./dom.js";
import { nameOf } from "./events.js";
import { boxOf, clockText } from "./numbers.js";
import { drawPoints, drawSignals, drawTag, fitted, onScreen } from "./sketch.js";

const LINGER_SECONDS = 1; // an event's tag stays for this long after it is reported

function drawFrame(picture, { size, time, faces, begun, events }, labels) {
  const pen = penFor($("picture"));
  const view = fitted($("picture"), ...size);
  pen.drawImage(picture, view.left, view.top, size[0] * view.scale, size[1] * view.scale);
  const recent = events.filter((event) => time - event.reported_at < LINGER_SECONDS);
  const doing = [...begun, ...recent.map((event) => [event.face_id, event.trial_type])];
  for (const face of faces) {
    const points = onScreen(face.points, view);
    const own = new Set(doing.filter(([id]) => id === face.face_id).map(([, kind]) => kind));
    drawPoints(pen, points, face.contours);
    drawSignals(pen, points, face.signals);
    drawTag(pen, boxOf(points), nameOf(face), [...own].map((kind) => labels.get(kind)), true);
  }
}

function drawEvents(events, labels) {
  const quiet = (text) => element("span", { className: "quiet" }, text);
  const lineOf = (event) => {
    const label = dotted("span", labels.get(event.trial_type));
    const parts = [label, quiet(nameOf(event)), quiet(clockText(event.onset))];
    return element("div", { className: "row" }, ...parts);
  };
  fill($("events"), events, () => events.toReversed().map(lineOf));
}

async function run() {
  for (let shown = 0; ; ) {
    const frame = await (await fetch(`frame?after=${shown}`)).json();
    if (!frame.number) continue;
    shown = frame.number;
    const picture = element("img", { src: `data:image/jpeg;base64,${frame.jpeg}` });
    await picture.decode();
    const labels = new Map(frame.labels.map((label) => [label.name, label]));
    drawFrame(picture, frame, labels);
    drawEvents(frame.events, labels);
    $("status").textContent = clockText(frame.time, 0);
    await new Promise(requestAnimationFrame); // a hidden tab stops here, and so costs nothing
  }
}

run().catch(() => ($("status").textContent = "mien live has stopped"));
