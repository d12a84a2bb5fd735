// The list of events to go through, and one's place in it.

import { describeChecked } from "./checked.js";
import { $, dotted, element, fill } from "./dom.js";
import { endOf, keyOf } from "./events.js";
import { clamp, clockText } from "./numbers.js";

const ITEM_HEIGHT = 24;

export class List {
  events = [];
  /** The key of the event that stepping goes on from. Adding an event does not move it. */
  placeKey = null;

  constructor(viewer) {
    this.viewer = viewer;
    $("list").onscroll = () => this.#drawRows();
    new ResizeObserver(() => this.#drawRows()).observe($("list"));
    $("rows").onpointerdown = ({ target, button }) => {
      const item = target.closest(".item");
      if (item && !button) viewer.select(this.events[item.dataset.index]);
    };
  }

  /** Return the event after one's place, or before it. With no place, the first not reviewed. */
  neighbour(direction) {
    const keys = this.events.map(keyOf);
    const place = direction > 0 ? keys.lastIndexOf(this.placeKey) : keys.indexOf(this.placeKey);
    if (place >= 0) return this.events[place + direction];
    return this.events.find((event) => !event.review) ?? this.events[0];
  }

  scrollToPlace() {
    const list = $("list");
    const top = this.events.findIndex((event) => keyOf(event) === this.placeKey) * ITEM_HEIGHT;
    if (top < 0) return;
    list.scrollTop = clamp(list.scrollTop, top + 2 * ITEM_HEIGHT - list.clientHeight, top);
    this.#drawRows();
  }

  draw() {
    const { events, labels, filterId, sampleInterval: interval } = this.viewer;
    const kind = $("filter").value;
    fill($("filter"), labels, () => [
      new Option("All kinds", ""),
      ...labels.map(({ name }) => new Option(name, name, false, name === kind)),
    ]);
    const isWanted = (event) =>
      (!$("filter").value || event.trial_type === kind) &&
      (!interval || (event.onset <= interval.end && endOf(event) >= interval.start)) &&
      (filterId === null || event.face_id === filterId);
    // An event that an edit takes out of the filter stays until one steps on.
    this.events = events.filter((event) => isWanted(event) || keyOf(event) === this.placeKey);
    if ($("order").value === "score") this.events.sort((a, b) => (a.score ?? 2) - (b.score ?? 2));
    this.#drawTally();
    this.#drawRows();
  }

  #drawTally() {
    const { checked, filterId, people } = this.viewer;
    const done = this.events.filter((event) => event.review).length;
    const parts = [`${done} of ${this.events.length} reviewed`];
    const faceIds = filterId === null ? people.map((person) => person.face_id) : [filterId];
    parts.push(...describeChecked(checked, faceIds));
    $("tally").textContent = parts.join(" · ");
    Object.assign($("progress"), { max: this.events.length || 1, value: done });
  }

  /** Only the rows on screen exist. */
  #drawRows() {
    $("rows").style.height = `${this.events.length * ITEM_HEIGHT}px`;
    const first = Math.floor($("list").scrollTop / ITEM_HEIGHT);
    const count = Math.ceil($("list").clientHeight / ITEM_HEIGHT) + 1;
    const shown = this.events.slice(first, first + count);
    $("rows").replaceChildren(...shown.map((event, offset) => this.#item(event, first + offset)));
  }

  #item(event, index) {
    const { viewer } = this;
    const cell = (text, className = "quiet clipped") => element("span", { className }, text);
    const ariaSelected = String(keyOf(event) === viewer.selectedKey);
    const item = element(
      "div",
      { className: "item", role: "option", ariaSelected },
      dotted("span", viewer.label(event.trial_type)),
      cell(viewer.people.length > 1 && viewer.filterId === null ? viewer.name(event.face_id) : ""),
      cell(clockText(event.onset)),
      cell(event.score?.toFixed(2) ?? ""),
      cell(event.review ?? "", event.review ?? ""),
    );
    item.classList.toggle("place", keyOf(event) === this.placeKey);
    item.dataset.index = index;
    item.style.top = `${index * ITEM_HEIGHT}px`;
    return item;
  }
}
