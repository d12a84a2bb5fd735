// The labels that a coder can give, their digit keys, and the dialog that takes any other.

import { $, dotted, element, fill, preference, setPreference, showDialog } from "./dom.js";
import { sitting } from "./server.js";

export const DIGITS = [..."1234567890"];
const PREFERENCE = `labels ${sitting.study} ${sitting.coder ?? ""}`;

/** As `tidy_label` in kinds.py, but for the study's own labels too. */
function plain(label) {
  return label.normalize("NFKC").toLowerCase().replace(/^[. ]+|[. ]+$/g, "").replaceAll(" ", "_");
}

export class Labels {
  /** The labels typed in this study, and the digits given to labels, over all its recordings. */
  #own = preference(PREFERENCE, { typed: [], digits: {} });

  constructor(viewer, onAdd) {
    Object.assign(this, { viewer, onAdd });
  }

  get names() {
    return [...new Set([...this.viewer.labels.map((label) => label.name), ...this.#own.typed])];
  }

  /** Return the label of a digit: the one that it was given, or else the one in that place. */
  ofDigit(digit) {
    const { digits } = this.#own;
    const usual = this.names[DIGITS.indexOf(digit)];
    return digits[digit] ?? (Object.values(digits).includes(usual) ? undefined : usual);
  }

  #digitOf(name) {
    return DIGITS.find((digit) => this.ofDigit(digit) === name);
  }

  /** Return the label that was meant: `Blink` is `blink`. A new one is remembered. */
  #meant(typed) {
    const text = typed.trim().replace(/\s+/g, " ");
    const name = this.names.find((known) => plain(known) === plain(text)) ?? text;
    if (!this.names.includes(name)) this.#own.typed.push(name);
    setPreference(PREFERENCE, this.#own);
    return name;
  }

  #giveDigit(name, digit) {
    const others = Object.entries(this.#own.digits).filter(([, label]) => label !== name);
    this.#own.digits = { ...Object.fromEntries(others), [digit]: name };
    setPreference(PREFERENCE, this.#own);
    this.draw();
  }

  /** Take a label that no event here has, such as a slip of the keys, off the buttons. */
  #forget(name) {
    const digits = Object.entries(this.#own.digits).filter(([, label]) => label !== name);
    const typed = this.#own.typed.filter((label) => label !== name);
    this.#own = { typed, digits: Object.fromEntries(digits) };
    setPreference(PREFERENCE, this.#own);
    this.draw();
  }

  #button(name, onclick) {
    const label = this.viewer.label(name);
    return dotted("button", label, { title: label.description, value: name, onclick });
  }

  draw() {
    const shown = this.names.map((name) => [this.viewer.label(name), this.#digitOf(name)]);
    fill($("adders"), shown, () =>
      shown.map(([{ name }, digit]) => {
        const button = this.#button(name, ({ detail }) => detail > 1 || this.onAdd(name));
        button.title = `Add ${name}${digit ? ` (Shift ${digit})` : ""}. ${button.title}`;
        if (digit) button.append(element("kbd", {}, `⇧${digit}`));
        return button;
      }),
    );
    for (const menu of document.querySelectorAll("#labels select")) {
      menu.value = this.#digitOf(menu.name) ?? "";
    }
  }

  #line(name, onclick) {
    const options = ["", ...DIGITS].map((digit) => new Option(digit && `key ${digit}`, digit));
    options[0].hidden = true;
    const menu = element("select", { name, ariaLabel: `Key of ${name}` }, ...options);
    menu.onchange = () => this.#giveDigit(name, menu.value);
    const line = element("div", { className: "tools" }, this.#button(name, onclick), menu);
    const forget = element("button", { ariaLabel: `Forget ${name}`, title: "Forget it" }, "×");
    forget.onclick = () => {
      this.#forget(name);
      line.remove();
    };
    if (!this.viewer.byLabel.has(name)) line.append(forget);
    return line;
  }

  /** Ask for a label. Clicking one, or typing one and pressing Enter, hands it to `use`. */
  ask(title, use) {
    const choose = (name) => {
      dialog.close();
      use(name);
    };
    const placeholder = "Type any label, then Enter";
    const field = element("input", { placeholder, ariaLabel: "Label", maxLength: 200 });
    const form = element("form", { className: "row" }, field, element("button", {}, "Use"));
    form.onsubmit = (submit) => {
      submit.preventDefault();
      if (field.value.trim()) choose(this.#meant(field.value));
    };
    const lines = this.names.map((name) => this.#line(name, () => choose(name)));
    const choices = element("div", { className: "choices" }, ...lines);
    const dialog = showDialog("labels", title, form, choices);
    this.draw();
    field.focus();
  }
}
