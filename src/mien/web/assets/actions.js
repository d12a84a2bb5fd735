// The commands that change what is saved, and those that lead to the rest of the study.

import { $, element, notice } from "./dom.js";
import { FRAME } from "./facts.js";
import { DIGITS } from "./labels.js";
import { showPeopleDialog } from "./people.js";
import { address, sitting } from "./server.js";

export function editCommands(editor) {
  return [
    ...eventCommands(editor),
    ...addCommands(editor),
    ...rangeCommands(editor),
    ...editor.sample.listCommands(),
    ...historyCommands(editor),
    ...studyCommands(editor),
  ];
}

/** These all need a selected event. */
function eventCommands(editor) {
  const { viewer, labels } = editor;
  const verdict = { place: "verdict-tools", showsKey: true, deliberate: true };
  const timing = { place: "timing-tools" };
  const nudge = (frames) => () => {
    const { onset, duration } = viewer.selected;
    editor.move(onset + frames * FRAME, duration);
  };
  const commands = [
    {
      ...verdict, id: "accept", label: "Accept", keys: ["a"],
      about: "Accept the event, and go on",
      run: () => editor.judge("accepted"),
    },
    {
      ...verdict, id: "reject", label: "Reject", keys: ["r", "delete"],
      about: "Reject the event, and go on",
      run: () => editor.judge("rejected"),
    },
    {
      ...verdict, id: "relabel", label: "Relabel…", keys: ["l"],
      about: "Give it any other label",
      run: () => labels.ask("Relabel as", (label) => viewer.selected && editor.relabel(label)),
    },
    {
      control: "relabel", keys: DIGITS, keysText: "1 to 0",
      about: "Relabel it as the label with that digit",
      run: (digit) => labels.ofDigit(digit) && editor.relabel(labels.ofDigit(digit)),
    },
    {
      ...timing, id: "start-here", label: "Start here", keys: ["i"], showsKey: true,
      about: "Start it at the playhead",
      run: () => editor.startHere(),
    },
    {
      ...timing, id: "end-here", label: "End here", keys: ["o"], showsKey: true,
      about: "End it at the playhead",
      run: () => editor.endHere(),
    },
    {
      ...timing, id: "earlier", label: "←", keys: ["shift arrowleft"],
      about: "Move it a frame earlier",
      run: nudge(-1),
    },
    {
      ...timing, id: "later", label: "→", keys: ["shift arrowright"],
      about: "Move it a frame later",
      run: nudge(1),
    },
    {
      ...timing, id: "give", label: "Other face", keys: ["f"], showsKey: true,
      about: "Give it to the next person in view",
      isEnabled: () => editor.otherFace() !== undefined,
      run: () => editor.giveAway(),
    },
  ];
  return commands.map((command) => ({ isEnabled: () => Boolean(viewer.selected), ...command }));
}

function addCommands(editor) {
  const { labels } = editor;
  const title = element("span", { id: "add-title", className: "quiet" }, "Add");
  $("palette").append(title, element("span", { id: "add-tools" }), element("span", { id: "adders" }));
  return [
    {
      control: "adders", keys: DIGITS.map((digit) => `shift ${digit}`), keysText: "⇧1 to ⇧0",
      about: "Add that label at the playhead, or over the stretch just marked", deliberate: true,
      run: (digit) => labels.ofDigit(digit) && editor.add(labels.ofDigit(digit)),
    },
    {
      id: "add", place: "add-tools", label: "Other…", keys: ["n"], showsKey: true,
      about: "Add any label, or give one a digit",
      run: () => {
        editor.viewer.player.pause();
        labels.ask("Add", (label) => editor.add(label));
      },
    },
  ];
}

function rangeCommands(editor) {
  const { viewer, viewer: { player, timeline: { axis } } } = editor;
  const shared = { place: "range-tools", showsKey: true };
  const hasLength = () => Boolean(viewer.range) && viewer.range.end - viewer.range.start > 0.001;
  const whose = () => (viewer.filterId === null ? "" : ` for ${viewer.name(viewer.filterId)}`);
  return [
    {
      ...shared, id: "range-start", label: "From", keys: ["b"],
      about: "Begin a stretch at the playhead; or drag over a lane",
      run: () => {
        const end = Math.max(viewer.range?.end ?? 0, player.time);
        notice("range");
        viewer.setRange(player.time, end, player.time);
      },
    },
    {
      ...shared, id: "range-end", label: "To", keys: ["e"],
      about: "End the stretch at the playhead",
      run: () => {
        if (!viewer.range) return notice("range", "Press B where the stretch begins, and then E.");
        player.pause();
        viewer.setRange(viewer.range.start, player.time, player.time);
      },
    },
    {
      ...shared, id: "range-view", keys: ["v", "escape"], keysText: "V, Esc",
      label: () => (viewer.range ? "Clear" : "In view"),
      about: "Mark the stretch that the timeline shows, or clear it",
      run: (key) => {
        if (viewer.range || key === "escape") viewer.range = null;
        else viewer.setRange(axis.from, axis.to);
        viewer.draw();
      },
    },
    {
      ...shared, id: "check", keys: ["c"], deliberate: true,
      label: () => (editor.isRangeChecked() ? "Unmark checked" : "Mark checked") + whose(),
      about: "Say that no event in the stretch is wrong or missing",
      isEnabled: () => hasLength() || Boolean(viewer.sampleInterval),
      run: () => (hasLength() ? editor.toggleChecked() : editor.sample.markChecked()),
    },
  ];
}

function historyCommands({ store }) {
  const shared = { place: "history-tools", showsKey: true };
  return [
    {
      ...shared, id: "undo", label: "Undo", keys: ["z"], about: "Undo",
      isEnabled: () => store.canStep("undo"),
      run: () => store.step("undo"),
    },
    {
      ...shared, id: "redo", label: "Redo", keys: ["y", "shift z"], about: "Redo",
      isEnabled: () => store.canStep("redo"),
      run: () => store.step("redo"),
    },
  ];
}

function studyCommands(editor) {
  const place = "study-tools";
  const neighbour = (step) => {
    const recording = sitting.recordings[sitting.recordings.indexOf(editor.store.name) + step];
    return {
      place,
      isEnabled: () => recording !== undefined,
      run: () => location.assign(address("recording", { recording })),
    };
  };
  const study = {
    id: "study", place, label: "Study", keys: ["u"], about: "Go up to the study's front page",
    run: () => location.assign(address("study")),
  };
  const recordings = [
    { ...neighbour(-1), id: "before", label: "‹", keys: ["pageup"], about: "Previous recording" },
    { ...neighbour(1), id: "after", label: "›", keys: ["pagedown"], about: "Next recording" },
  ];
  const people = {
    id: "edit-people", place: "people-tools", label: "People…", keys: ["d"],
    about: "Name, merge, split or discard people",
    run: () => showPeopleDialog(editor),
  };
  return [
    ...(sitting.coder ? [] : [people]),
    study,
    ...(sitting.recordings.length > 1 ? recordings : []),
  ];
}
