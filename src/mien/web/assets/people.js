// The dialog that corrects who is who: name, merge, split or discard.

import { $, element, fill, portrait, showDialog } from "./dom.js";
import { nameOf } from "./events.js";
import { clockText } from "./numbers.js";

export function showPeopleDialog(editor) {
  editor.viewer.player.pause();
  const hint = "To swap two names, give one person the other's. Each change here can be undone.";
  const lines = element("div", { id: "people-lines" });
  showDialog("who", "People", lines, element("p", { className: "quiet" }, hint));
  drawPeopleDialog(editor);
  lines.querySelector("input")?.focus();
}

export function drawPeopleDialog(editor) {
  if (!$("people-lines")) return;
  const { people } = editor.viewer;
  const ids = people.map((person) => person.face_id);
  fill($("people-lines"), ids, () => people.map((person) => lineOf(editor, person)));
  for (const field of $("people-lines").querySelectorAll("input")) {
    const name = typedName(editor.viewer.person(Number(field.name)));
    const isBeingEdited = field.value !== field.defaultValue;
    if (!isBeingEdited && field.value !== name) field.value = field.defaultValue = name;
  }
  for (const option of $("people-lines").querySelectorAll("option[value]:not([value=''])")) {
    option.textContent = editor.viewer.name(Number(option.value));
  }
}

function typedName(person) {
  return nameOf(person) === person.person ? person.person : "";
}

function lineOf(editor, person) {
  const { viewer, store } = editor;
  const { face_id } = person;
  const finish = (edit) => {
    $("who").close();
    store.edit({ ...edit, face_id });
  };

  const placeholder = `face ${face_id}`;
  const name = element("input", { name: face_id, placeholder, ariaLabel: "Name", maxLength: 100 });
  name.defaultValue = typedName(person);
  // Closing with Escape leaves the field too, so the name is saved on leaving and on Enter.
  name.onchange = name.onblur = () => {
    if (name.value === name.defaultValue) return;
    name.defaultValue = name.value;
    store.edit({ action: "name", face_id, name: name.value });
  };

  const others = viewer.people.filter((other) => other.face_id !== face_id);
  const options = others.map((other) => new Option(nameOf(other), other.face_id));
  const prompt = new Option("Is the same as…", "");
  const into = element("select", { ariaLabel: "Is the same as" }, prompt, ...options);
  const merge = element("button", { disabled: true }, "Merge");
  into.disabled = !others.length;
  into.onchange = () => (merge.disabled = !into.value);
  merge.onclick = () => finish({ action: "merge", into: Number(into.value) });

  const { time } = viewer.player;
  const times = viewer.track(face_id).curves.time;
  const split = element("button", {}, `Split at ${clockText(time)}`);
  split.disabled = !(times[0] < time && time <= times.at(-1));
  split.onclick = () => finish({ action: "split", at: time - 0.001 });

  const discard = element("button", { title: "It is not a participant" }, "Discard");
  discard.onclick = () => finish({ action: "discard" });

  const span = times.length ? `${clockText(times[0], 0)} to ${clockText(times.at(-1), 0)}` : "";
  const about = `${span}\n${viewer.eventsOf(face_id).length} events`;
  const picture = portrait(person, editor.portraitAddress(person));
  const facts = element("span", { className: "quiet" }, about);
  return element("div", { className: "row" }, picture, name, facts, into, merge, split, discard);
}
