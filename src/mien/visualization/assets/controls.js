// The commands that change what is shown, and nothing that is saved.

import { $ } from "./dom.js";
import { END } from "./facts.js";
import { nextOf } from "./numbers.js";
import { showRowDialog } from "./row_filter.js";

const JUMP_SECONDS = 3;

export function viewCommands(viewer) {
  return [
    ...listCommands(viewer),
    ...playCommands(viewer),
    ...pictureCommands(viewer),
    ...zoomCommands(viewer),
    {
      id: "help", place: "help-tools", label: "Keys", keys: ["?"], showsKey: true,
      about: "Show these keys",
      run: () => viewer.commands.showKeys(),
    },
  ];
}

/** Make a command whose key steps through a menu. */
function menuCommand(control, key, about, onChange) {
  const menu = $(control);
  menu.onchange = () => {
    menu.blur();
    onChange(menu.value);
  };
  const run = () => {
    menu.selectedIndex = (menu.selectedIndex + 1) % menu.length;
    menu.onchange();
  };
  return { control, keys: [key], about, run };
}

function listCommands(viewer) {
  const ids = () => viewer.people.map((person) => person.face_id);
  const place = "list-tools";
  return [
    {
      id: "previous", place, label: "↑", keys: ["arrowup", "k"],
      about: "Play the previous event",
      run: () => viewer.select(viewer.list.neighbour(-1)),
    },
    {
      id: "next", place, label: "↓", keys: ["arrowdown", "j"],
      about: "Play the next event",
      run: () => viewer.select(viewer.list.neighbour(1)),
    },
    {
      id: "replay", place, label: "↻", keys: ["enter"],
      about: "Play the selected event again",
      isEnabled: () => Boolean(viewer.selected),
      run: () => viewer.player.playEvent(viewer.selected),
    },
    menuCommand("order", "t", "List by score or by time", () => viewer.filterBy()),
    menuCommand("filter", "q", "List one kind", () => viewer.filterBy()),
    {
      control: "people", keys: ["h"],
      about: "List one person's events",
      run: () => viewer.filterBy(nextOf([null, ...ids()], viewer.filterId)),
    },
    {
      control: "overlay", keys: ["g"],
      about: "Choose a face in the picture",
      run: () => viewer.activate(nextOf(viewer.inView(), viewer.activeId) ?? viewer.activeId),
    },
  ];
}

function playCommands({ player }) {
  const place = "play-tools";
  return [
    {
      id: "jump-back", place, label: "«", keys: [","],
      about: `Go back ${JUMP_SECONDS} seconds`,
      run: () => player.seek(player.time - JUMP_SECONDS),
    },
    {
      id: "step-back", place, label: "‹", keys: ["arrowleft"],
      about: "Go back a frame",
      run: () => player.step(-1),
    },
    {
      id: "play", place, label: () => (player.playing ? "Pause" : "Play"), keys: [" "],
      about: "Play or pause",
      run: () => player.toggle(),
    },
    {
      id: "step-on", place, label: "›", keys: ["arrowright"],
      about: "Go on a frame",
      run: () => player.step(1),
    },
    {
      id: "jump-on", place, label: "»", keys: ["."],
      about: `Go on ${JUMP_SECONDS} seconds`,
      run: () => player.seek(player.time + JUMP_SECONDS),
    },
    menuCommand("speed", "s", "Change the speed", (value) => (player.speed = Number(value))),
  ];
}

function pictureCommands(viewer) {
  const { stage, player: { video } } = viewer;
  const place = "view-tools";
  const toggle = (owner, name) => () => {
    owner[name] = !owner[name];
    viewer.draw();
  };
  return [
    {
      id: "close-up", place, label: "Face", keys: ["x"], showsKey: true,
      about: "Zoom the video to the face",
      isOn: () => stage.isZoomed,
      run: toggle(stage, "isZoomed"),
    },
    {
      id: "points", place, label: "Points", keys: ["p"],
      about: "Show or hide the points",
      isOn: () => stage.showsPoints,
      run: toggle(stage, "showsPoints"),
    },
    {
      id: "sound", place, label: "Sound", keys: ["m"],
      about: "Turn the sound on or off",
      isOn: () => !video.muted,
      run: toggle(video, "muted"),
    },
  ];
}

function zoomCommands(viewer) {
  const { timeline, player } = viewer;
  const place = "zoom-tools";
  const zoom = (factor) => () => {
    timeline.axis.zoom(factor, player.time);
    timeline.redraw();
  };
  return [
    { id: "zoom-out", place, label: "−", keys: ["-"], about: "Zoom out in time", run: zoom(2) },
    { id: "zoom-in", place, label: "+", keys: ["+", "="], about: "Zoom in", run: zoom(0.5) },
    {
      id: "zoom-whole", place, label: "All", keys: ["w"],
      about: "Show the whole recording",
      run: zoom(END / 0.1),
    },
    {
      id: "row-filter", place, label: "Rows…", keys: ["shift q"],
      about: "Show or hide types and curves in the timeline",
      run: () => showRowDialog(viewer),
    },
  ];
}
