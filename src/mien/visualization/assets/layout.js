// Shares the timeline's height among people, kinds of event and curves.
//
// One person's lane is open: each kind that they show has a row, above the curves that it is read
// from. Everyone else gets one thin lane.

import { facts } from "./facts.js";
import { clamp } from "./numbers.js";

export const RULER = 30;
export const HEAD = 20;
const ROW = { least: 12, usual: 14, most: 18 };
const PANEL = { least: 24, usual: 36 };
const GAP = 4;
const CURVE_NAME_HEIGHT = 10;
const MIN_ROWS_WITH_CURVES = 10;
const MOST_OTHERS = 3;
// The action units are drawn as bars on the video instead.
const PANELS = [...new Set(facts.curves.map((curve) => curve.panel))].filter(
  (name) => name !== "action_units",
);

/** Return the name of the curves' panel that a label's row stands above. */
export function panelOf(label) {
  const name = ["partner", "camera"].includes(label.signal) ? "gaze" : label.signal;
  return PANELS.includes(name) ? name : PANELS.at(-1);
}

/** Return a number for a label's panel from 0 to under 1, from the top down. */
export function depthOf(label) {
  return PANELS.indexOf(panelOf(label)) / PANELS.length;
}

function contents(viewer, faceId) {
  const used = new Set(viewer.eventsOf(faceId).map((event) => event.trial_type));
  const labels = viewer.labels.filter(({ name }) => used.has(name) && viewer.isTypeShown(name));
  const measured = viewer.track(faceId).curves;
  const curves = facts.curves.filter((curve) => curve.name in measured && viewer.isPanelShown(curve.panel));
  const panels = PANELS.filter((name) => curves.some((curve) => curve.panel === name));
  return { labels, curves, panels, hiddenCount: used.size - labels.length };
}

/** Return the height at which every row and curve has room. */
export function wantedHeight(viewer) {
  const heights = viewer.people.slice(0, MOST_OTHERS + 1).map((person) => {
    const { labels, panels } = contents(viewer, person.face_id);
    return Math.max(labels.length, 4) * ROW.usual + panels.length * (PANEL.usual + GAP);
  });
  return RULER + heights.length * HEAD + Math.max(...heights, 60) + GAP;
}

/** Return the lanes of the open person and of those seen in the span, from the top down. */
export function layOut(viewer, start, end, height) {
  const ids = viewer.people.map((person) => person.face_id);
  const inView = ids.filter((faceId) => viewer.track(faceId).isSeenDuring(start, end));
  const openId = viewer.activeId ?? inView[0] ?? ids[0];
  const candidates = ids.length > MOST_OTHERS + 1 ? inView : ids;
  const others = candidates.filter((faceId) => faceId !== openId).slice(0, MOST_OTHERS);
  const openHeight = height - RULER - others.length * HEAD;
  let top = RULER;
  return ids.filter((faceId) => faceId === openId || others.includes(faceId)).map((faceId) => {
    const isOpen = faceId === openId;
    const lane = { faceId, isOpen, top, height: isOpen ? openHeight : HEAD, rows: [], panels: [] };
    if (isOpen) divide(viewer, lane);
    top += lane.height;
    return lane;
  });
}

/** Return at most `maxCount` rows. Surplus types share the last, except the selected event's. */
function assignRows(labels, maxCount, selectedName) {
  const makeRow = (label) => ({ label, names: [label.name] });
  if (labels.length <= maxCount) return labels.map(makeRow);
  const ranked = labels.toSorted((a, b) => (b.name === selectedName) - (a.name === selectedName));
  const surplus = ranked.slice(maxCount - 1);
  const label = { name: `${surplus.length} more types`, colour: "#8c96a8" };
  const sharedRow = { label, names: surplus.map(({ name }) => name) };
  return [...labels.filter((item) => !surplus.includes(item)).map(makeRow), sharedRow];
}

/** Short of room, only the curves of the selected event stay, and then none. */
function divide(viewer, lane) {
  const { labels, curves, panels: all, hiddenCount } = contents(viewer, lane.faceId);
  const room = lane.height - HEAD - GAP;
  const selectedName = viewer.selected?.trial_type;
  const selected = viewer.selected && panelOf(viewer.label(selectedName));
  const one = all.includes(selected) ? [selected] : all.slice(0, 1);
  const listCurves = (name) => curves.filter((curve) => curve.panel === name);
  const getMinHeight = (name) => Math.max(PANEL.least, listCurves(name).length * CURVE_NAME_HEIGHT);
  const getRowSpace = (names) => names.reduce((rest, name) => rest - getMinHeight(name) - GAP, room);
  const rowCount = Math.floor(getRowSpace(one) / ROW.least);
  const maxRowCount = rowCount >= MIN_ROWS_WITH_CURVES ? rowCount : Math.floor(room / ROW.least);
  const rows = assignRows(labels, Math.max(maxRowCount, 1), selectedName);
  const panels = [all, one].find((names) => getRowSpace(names) >= rows.length * ROW.least) ?? [];
  const spareAt = (extra) => (getRowSpace(panels) - panels.length * extra) / (rows.length || 1);
  const tight = Math.min(spareAt(0), ROW.usual);
  const row = clamp(Math.max(spareAt(PANEL.usual - PANEL.least), tight), ROW.least, ROW.most);
  const extraHeight = (getRowSpace(panels) - rows.length * row) / panels.length;
  let top = lane.top + HEAD;
  lane.hiddenCount = hiddenCount;
  for (const name of PANELS) {
    for (const item of rows.filter(({ label }) => panelOf(label) === name)) {
      lane.rows.push({ ...item, top, height: row });
      top += row;
    }
    if (!panels.includes(name)) continue;
    const height = getMinHeight(name) + extraHeight;
    lane.panels.push({ name, curves: listCurves(name), top: top + GAP / 2, height });
    top += height + GAP;
  }
}
