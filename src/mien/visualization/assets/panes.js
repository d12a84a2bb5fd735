// Lets the edges between the panes be dragged. A double click gives a pane its own size back.

import { $, preference, setPreference } from "./dom.js";
import { clamp } from "./numbers.js";

const STEP = 20;
const main = document.querySelector("main");
const ownSizes = {};

function apply(pane) {
  const pixels = preference(`${pane} size`, ownSizes[pane]);
  main.style.setProperty(`--${pane}`, pixels ? `${pixels}px` : "");
}

function makeResizable(pane, least, sizeNow, sizeAt) {
  const edge = $(`${pane}-edge`);
  const resize = (pixels) => {
    setPreference(`${pane} size`, pixels === null ? null : Math.max(pixels, least));
    apply(pane);
  };
  edge.onpointerdown = (down) => edge.setPointerCapture(down.pointerId);
  edge.onpointermove = (move) => edge.hasPointerCapture(move.pointerId) && resize(sizeAt(move));
  edge.onpointerup = () => edge.blur();
  edge.ondblclick = () => resize(null);
  edge.onkeydown = ({ key }) => {
    if (["ArrowUp", "ArrowLeft"].includes(key)) resize(sizeNow() + STEP);
    if (["ArrowDown", "ArrowRight"].includes(key)) resize(sizeNow() - STEP);
  };
  apply(pane);
}

/** The timeline starts at the height that it wants, as far as that leaves the video room. */
export function setUpPanes(wantedHeight) {
  const fit = () => {
    const share = innerWidth > 1000 ? 0.41 : 0.29;
    const roomy = Math.max(wantedHeight, 0.3 * innerHeight);
    ownSizes.timeline = Math.round(clamp(roomy, 120, share * innerHeight));
    apply("timeline");
  };
  addEventListener("resize", fit);
  fit();
  const [timeline, side] = [$("timeline"), $("listing")];
  const heightAt = ({ clientY }) => timeline.getBoundingClientRect().bottom - clientY - 4;
  const widthAt = ({ clientX }) => side.getBoundingClientRect().right - clientX - 4;
  makeResizable("timeline", 100, () => timeline.clientHeight, heightAt);
  makeResizable("side", 250, () => side.clientWidth, widthAt);
}
