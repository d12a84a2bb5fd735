// Binds each thing that the page does to both a key and a control, and lists them all.

import { $, element, showDialog } from "./dom.js";
import { resolveKey } from "./keyboard.js";

const KEY_NAMES = {
  arrowup: "↑",
  arrowdown: "↓",
  arrowleft: "←",
  arrowright: "→",
  " ": "Space",
  "-": "−",
  escape: "Esc",
  pageup: "PgUp",
  pagedown: "PgDn",
};

function spell(key) {
  if (key.startsWith("shift ")) return `⇧${spell(key.slice("shift ".length))}`;
  return KEY_NAMES[key] ?? key[0].toUpperCase() + key.slice(1);
}

/**
 * A command has `keys`, `about` for the list of keys, and `run`, which is given the key.
 *
 * Its control is either the element with the id `control`, or a new button in the element `place`
 * that says `label` and has the id `id`. `isEnabled`, `isOn` and `label` are asked at each draw.
 * One that is `deliberate` takes no notice of a held key or of the second click of a double click.
 */
export class Commands {
  all = [];

  constructor() {
    addEventListener("keydown", (press) => this.#press(press));
    // After a click or a choice the keys are the page's again, so Space plays and does not click.
    addEventListener("click", ({ target, detail }) => {
      if (detail && !target.closest("dialog")) target.closest("button")?.blur();
    });
  }

  add(...commands) {
    for (const command of commands) {
      if (command.place) this.#addButton(command);
      const control = $(command.control);
      control.title = `${control.title}\n${command.about} (${this.#keysText(command)})`.trim();
      this.all.push(command);
    }
  }

  #addButton(command) {
    const button = element("button", { id: command.id }, element("span"));
    if (command.showsKey) button.append(element("kbd", {}, spell(command.keys[0])));
    button.onclick = ({ detail }) => (command.deliberate && detail > 1) || command.run();
    $(command.place).append(button);
    command.control = command.id;
  }

  #keysText(command) {
    return command.keysText ?? command.keys.map(spell).join(" or ");
  }

  draw() {
    for (const { place, id, label, isEnabled, isOn } of this.all) {
      if (!place) continue;
      const text = typeof label === "function" ? label() : label;
      if ($(id).firstChild.textContent !== text) $(id).firstChild.textContent = text;
      if (isEnabled) $(id).disabled = !isEnabled();
      if (isOn) $(id).ariaPressed = String(isOn());
    }
  }

  showKeys() {
    const lines = this.all.map((command) => {
      const keys = element("dt", {}, this.#keysText(command));
      return element("div", {}, keys, element("dd", {}, command.about));
    });
    showDialog("keys", "Keys", element("dl", {}, ...lines));
  }

  #press(press) {
    const key = resolveKey(press);
    const isTyping = press.target.closest("input") || document.querySelector("dialog[open]");
    const isMoving = key.startsWith("arrow") && press.target.closest("select, .edge");
    const isPushing = [" ", "enter"].includes(key) && press.target.closest("button, select");
    const isBrowsers = press.altKey || ((press.ctrlKey || press.metaKey) && !"zy".includes(key));
    if (isTyping || isMoving || isPushing || isBrowsers) return;
    const withKey = (name) => this.all.find((command) => command.keys.includes(name));
    const command = (press.shiftKey && withKey(`shift ${key}`)) || withKey(key);
    if (!command) return;
    press.preventDefault();
    if (command.deliberate && press.repeat) return;
    if (command.isEnabled?.() ?? true) command.run(key);
  }
}
