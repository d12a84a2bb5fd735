// The selected event and its measures, and the people to choose among.

import { $, element, fill, inkOf, portrait } from "./dom.js";
import { endOf, nameOf } from "./events.js";
import { clockText } from "./numbers.js";

const milliseconds = (value) => `${Math.round(1000 * value)} ms`;
const percent = (value) => `${Math.round(100 * value)}%`;
const MEASURES = [
  ["score", "score", (value) => value.toFixed(2)],
  ["duration", "lasts", milliseconds],
  ["closing_time", "closing", milliseconds],
  ["shut_time", "shut", milliseconds],
  ["reopening_time", "reopening", milliseconds],
  ["depth", "depth", percent],
  ["amplitude", "amplitude", (value) => `${value.toFixed(1)}°`],
  ["cycles", "cycles", String],
  ["frequency", "frequency", (value) => `${value.toFixed(1)} Hz`],
  ["peak_speed", "peak", (value) => `${Math.round(value)}°/s`],
  ["direction", "starts", String],
  ["strength", "strength", percent],
  ["speaking", "speaking", String],
  ["target", "looks at", String],
];

export function drawCard(viewer) {
  const event = viewer.selected;
  const review = event?.review ?? "";
  const prompt = viewer.events.length ? "Press ↓ to go through the events" : "No events";
  $("kind").textContent = event?.trial_type ?? prompt;
  $("kind").style.color = event ? inkOf(viewer.label(event.trial_type)) : "";
  $("kind").style.fontSize = event ? "" : "inherit";
  Object.assign($("review"), { textContent: review, className: review });
  const times = event && `${clockText(event.onset)} to ${clockText(endOf(event))}`;
  $("when").textContent = event ? `${viewer.name(event.face_id)} · ${times}` : "";
  const known = MEASURES.filter(([name]) => event?.[name] !== undefined);
  const pairs = known.map(([name, title, spell]) =>
    element("div", {}, element("dt", {}, title), element("dd", {}, spell(event[name]))),
  );
  $("measures").replaceChildren(...pairs);
}

export function drawPeople(viewer) {
  const { people, filterId } = viewer;
  const choice = (faceId, ...children) => {
    const onclick = () => viewer.filterBy(faceId === viewer.filterId ? null : faceId);
    return element("button", { onclick, value: faceId }, ...children);
  };
  fill($("people"), people, () => [
    ...(people.length > 1 ? [choice(null, "All")] : []),
    ...people.map((person) => {
      const address = viewer.editor?.portraitAddress(person);
      const name = element("span", { className: "clipped" }, nameOf(person));
      return choice(person.face_id, address ? portrait(person, address) : "", name);
    }),
  ]);
  for (const button of $("people").children) {
    button.ariaPressed = String(button.value === String(filterId));
  }
}
