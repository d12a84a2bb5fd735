// Making elements. Text is always set as text, so that a name or a label is never read as HTML.

import { nameOf } from "./events.js";

export const $ = (id) => document.getElementById(id);

/** Make an element with these properties. Its children are elements or strings. */
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** Make an element that shows a label after a dot of its colour. */
export function dotted(tag, label, properties = {}) {
  const made = element(tag, { className: "dotted clipped", ...properties }, label.name);
  made.style.setProperty("--colour", label.colour);
  return made;
}

/** Return a label's colour, made light enough for text on a dark page. */
export function inkOf(label) {
  return `color-mix(in srgb, ${label.colour} 70%, white)`;
}

/** Make a person's thumbnail. Their initial shows until it comes, or if there is none. */
export function portrait(person, address) {
  const name = nameOf(person);
  const initial = name === person.person ? [...name][0] : String(person.face_id);
  const made = element("span", { className: "portrait", ariaHidden: "true" }, initial);
  if (address) {
    const onerror = ({ target }) => target.remove();
    made.append(element("img", { loading: "lazy", alt: "", onerror, src: address }));
  }
  return made;
}

const shown = new WeakMap();

/** Fill an element only if `source` has changed, so that a click or the focus in it is not lost. */
export function fill(parent, source, makeChildren) {
  const text = JSON.stringify(source);
  if (shown.get(parent) !== text) parent.replaceChildren(...makeChildren());
  shown.set(parent, text);
}

/** Show a dialog, which is removed when it closes. */
export function showDialog(id, title, ...children) {
  $(id)?.remove();
  const close = element("button", { onclick: () => dialog.close() }, "Close");
  const spring = element("span", { className: "spring" });
  const top = element("div", { className: "row" }, element("h2", {}, title), spring, close);
  const dialog = element("dialog", { id, ariaLabel: title }, top, ...children);
  dialog.onclose = () => dialog.remove();
  document.body.append(dialog);
  document.activeElement?.blur(); // otherwise closing focuses the opener, which Space then clicks
  dialog.showModal();
  return dialog;
}

/** Make a sentence of one of mien's messages, which have no capital and no full stop. */
export function sentence(message) {
  return `${message[0].toUpperCase()}${message.slice(1)}.`;
}

const notices = new Map();

/** Show a line of text, in place of the last one with this name. With no text, remove that one. */
export function notice(name, text) {
  if (notices.get(name)?.firstChild.textContent === text) return; // even if it has been closed
  notices.get(name)?.remove();
  notices.delete(name);
  if (!text) return;
  const close = element("button", { ariaLabel: "Close", onclick: () => line.remove() }, "×");
  const line = element("div", { className: "notice" }, element("span", {}, text), close);
  notices.set(name, line);
  $("notices").append(line);
}

/** Size a canvas to the screen's pixels, clear it, and return a pen that draws in CSS pixels. */
export function penFor(canvas) {
  canvas.width = Math.round(canvas.clientWidth * devicePixelRatio);
  canvas.height = Math.round(canvas.clientHeight * devicePixelRatio);
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = `11px ${getComputedStyle(document.body).fontFamily}`;
  pen.textBaseline = "middle";
  return pen;
}

/** Return a preference that the browser keeps, such as the size of a pane. */
export function preference(name, otherwise) {
  try {
    return JSON.parse(localStorage.getItem(`mien ${name}`)) ?? otherwise;
  } catch {
    return otherwise;
  }
}

export function setPreference(name, value) {
  try {
    localStorage.setItem(`mien ${name}`, JSON.stringify(value));
  } catch {
    // A browser that keeps nothing starts from the defaults next time.
  }
}
