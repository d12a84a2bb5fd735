// A study's front page: each recording with its people, their flags, and how far the review is.

import { describeChecked } from "./checked.js";
import { $, element, notice, portrait, sentence, showDialog } from "./dom.js";
import { nameOf } from "./events.js";
import { clockText } from "./numbers.js";
import { Outbox } from "./outbox.js";
import { describeSample } from "./sample_progress.js";
import { address, ask, followRestarts, portraitAddress, sitting } from "./server.js";

const MOST_PEOPLE = 6;
const entries = JSON.parse($("entries").textContent);
const cards = new Map();
const coders = new Set();
const line = (className, text) => element("div", { className }, text);

function personPart(recording, person) {
  const flags = (person.flags ?? []).map((flag) => line("warn", flag));
  const seen = line("quiet", `seen for ${clockText(person.seconds_seen, 0)}`);
  const words = element("div", {}, line("clipped", nameOf(person)), seen, ...flags);
  const picture = portrait(person, portraitAddress(recording, person));
  return element("div", { className: "row" }, picture, words);
}

function progressParts({ events, reviewed, checked, people, coders: others }) {
  const checkedParts = describeChecked(checked, people.map((person) => person.face_id));
  const isDone = events > 0 && reviewed === events;
  return [
    line(isDone ? "good" : "", events ? `${reviewed} of ${events} reviewed` : "No events"),
    element("progress", { max: events || 1, value: reviewed }),
    line("quiet", checkedParts.join(" · ") || "nothing checked"),
    line("quiet clipped", others.length ? `also coded by ${others.join(", ")}` : ""),
  ];
}

async function fillCard(recording) {
  const [, people, progress] = cards.get(recording).children;
  try {
    const state = await ask(address("progress", { recording }));
    const longest = state.people.toSorted((a, b) => b.seconds_seen - a.seconds_seen);
    const shown = state.people.filter((person) => longest.indexOf(person) < MOST_PEOPLE);
    const more = state.people.length - shown.length;
    people.replaceChildren(...shown.map((person) => personPart(recording, person)));
    if (more || !shown.length) people.append(line("quiet", more ? `and ${more} more` : "No face"));
    progress.replaceChildren(...progressParts(state));
    state.coders.forEach((coder) => coders.add(coder));
  } catch (error) {
    people.replaceChildren(line("bad", `${error.message}.`));
  }
}

/** A card is filled when it nears the screen, so that hundreds of recordings open at once. */
const watcher = new IntersectionObserver((changes) => {
  for (const { target } of changes.filter((change) => change.isIntersecting)) {
    watcher.unobserve(target);
    fillCard(target.dataset.name);
  }
}, { rootMargin: "300px" });

function cardOf({ name, input, end, warnings }) {
  const about = element("div", {}, element("h2", { title: name }, name));
  about.append(line("quiet clipped", `${clockText(end, 0)} · ${input}`));
  about.append(...warnings.map((warning) => line("warn", sentence(warning))));
  const href = address("recording", { recording: name });
  const card = element("a", { className: "entry", href }, about, line("people", ""), line("", ""));
  card.dataset.name = name;
  cards.set(name, card);
  watcher.observe(card);
  return card;
}

function askForCoder() {
  const about = "A second coder sees nobody else's work, and has a table of their own.";
  const known = element("datalist", { id: "coders" }, ...[...coders].map((one) => new Option(one)));
  const name = element("input", { name: "coder", placeholder: "Name", required: true });
  name.setAttribute("list", "coders");
  const blank = element("input", { type: "checkbox", name: "blank", value: "1" });
  const choice = element("label", { className: "row" }, blank, "Start from no events");
  const start = element("button", {}, "Start");
  const error = element("p", { className: "bad", role: "alert" });
  const form = element("form", {}, element("p", {}, about), name, known, choice, error, start);
  form.onsubmit = async (submit) => {
    submit.preventDefault();
    try {
      const coder = await ask("coder", { name: name.value, blank: blank.checked });
      location.assign(address("study", { coder: coder.name }));
    } catch ({ message }) {
      error.textContent = sentence(message);
    }
  };
  showDialog("second-coder", "Code as a second coder", form);
  name.focus();
}

async function drawSample() {
  try {
    const rows = await ask(address("sample"));
    const next = rows.find((row) => row.remaining);
    const href = next && `${address("recording", { recording: next.recording })}#sample`;
    const onclick = () => location.assign(href);
    const button = element("button", { onclick, hidden: !next }, "Check the next interval");
    $("sample").replaceChildren(element("span", {}, describeSample(rows)), button);
    $("sample").hidden = !rows.length;
  } catch (error) {
    notice("sample", sentence(error.message));
  }
}

const seconds = entries.reduce((sum, entry) => sum + entry.end, 0);
const count = `${entries.length} ${entries.length > 1 ? "recordings" : "recording"}`;
$("about").textContent = `${count} · ${clockText(seconds, 0)}`;
$("recordings").append(...entries.map(cardOf));
if (sitting.coder) $("coding").append(element("span", { className: "coder" }, sitting.coder));
else $("coding").append(element("button", { onclick: askForCoder }, "Second coder…"));
if (sitting.coder && !sitting.isFixed) {
  $("coding").append(element("button", { onclick: () => location.assign("study") }, "Leave"));
}
const onDelivered = ({ key, recording }, _answer, removeEntry) => {
  removeEntry();
  const name = sitting.recordings[sitting.keys.indexOf(key)] ?? recording;
  if (cards.has(name)) fillCard(name);
};
new Outbox(onDelivered, () => {}).send().then(drawSample);
followRestarts();
