// Hides event types and curve panels in the timeline. The list still shows every event.

import { dotted, element, preference, setPreference, showDialog } from "./dom.js";
import { facts } from "./facts.js";

/** @typedef {{ types: Set<string>, panels: Set<string> }} HiddenRows */

const PREFERENCE = "hidden rows";

/** @returns {HiddenRows} */
export function readHiddenRows() {
  const { types, panels } = preference(PREFERENCE, {});
  return { types: new Set(types), panels: new Set(panels) };
}

/** @param {{ hiddenRows: HiddenRows, labels: { name: string }[], draw(): void }} viewer */
export function showRowDialog(viewer) {
  const { types, panels } = viewer.hiddenRows;
  /** @type {(hiddenNames: Set<string>, name: string, title: Node | string) => HTMLElement} */
  const createCheckbox = (hiddenNames, name, title) => {
    const checkbox = element("input", { type: "checkbox", checked: !hiddenNames.has(name) });
    checkbox.onchange = () => {
      if (checkbox.checked) hiddenNames.delete(name);
      else hiddenNames.add(name);
      setPreference(PREFERENCE, { types: [...types], panels: [...panels] });
      viewer.draw();
    };
    return element("label", { className: "row" }, checkbox, title);
  };
  /** @type {(title: string, checkboxes: HTMLElement[]) => HTMLElement} */
  const createGroup = (title, checkboxes) =>
    element("fieldset", {}, element("legend", {}, title), ...checkboxes);
  /** @type {{ panel: string }[]} */
  const curves = facts.curves;
  const panelNames = [...new Set(curves.map((curve) => curve.panel))];
  const typeCheckboxes = viewer.labels.map((label) =>
    createCheckbox(types, label.name, dotted("span", label)),
  );
  const panelCheckboxes = panelNames.map((name) => createCheckbox(panels, name, name));
  const groups = [createGroup("Types", typeCheckboxes), createGroup("Curves", panelCheckboxes)];
  showDialog("row-choices", "Rows of the timeline", ...groups);
}
