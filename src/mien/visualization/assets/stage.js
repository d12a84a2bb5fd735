// The video with the faces drawn over it, whole or zoomed to one of them.

import { $, penFor } from "./dom.js";
import { endOf, isKept } from "./events.js";
import { SLACK, index, recording } from "./facts.js";
import { boxOf } from "./numbers.js";
import { drawPoints, drawSignals, drawTag, fitted, onScreen } from "./sketch.js";

const FACE_SHARE = 0.58; // of the stage's shorter side, when zoomed

export class Stage {
  canvas = $("overlay");
  showsPoints = true;
  isZoomed = false;
  /** Where each face in view is on the canvas, by its id. */
  boxes = new Map();
  #size = recording.width ? [recording.width, recording.height] : null;
  #aim = null;

  constructor(viewer) {
    this.viewer = viewer;
    new ResizeObserver(() => this.draw()).observe(this.canvas);
    this.canvas.onclick = (click) => {
      const faceId = this.#faceAt(click);
      if (faceId === undefined) viewer.player.toggle();
      else viewer.activate(faceId);
    };
    this.canvas.onpointermove = (move) => {
      this.canvas.style.cursor = this.#faceAt(move) === undefined ? "" : "pointer";
    };
  }

  #faceAt({ offsetX, offsetY }) {
    const distance = (box) => Math.hypot(box.x - offsetX, box.y - offsetY) / box.size;
    const near = [...this.boxes].filter(([, box]) => distance(box) < 0.9);
    return near.sort(([, a], [, b]) => distance(a) - distance(b))[0]?.[0];
  }

  draw() {
    const { player, tracks, activeId, events } = this.viewer;
    const faces = new Map();
    for (const [faceId, track] of tracks) {
      const points = track.pointsAt(player.time, () => this.draw());
      if (points && !Number.isNaN(points[0])) faces.set(faceId, points);
    }
    const pen = penFor(this.canvas);
    const view = this.#view(faces);
    this.boxes.clear();
    if (!view) return;
    const isNow = (event) => event.onset <= player.time + SLACK && player.time <= endOf(event);
    const doing = events.filter((event) => isNow(event) && isKept(event));
    for (const [faceId, points] of faces) {
      const shown = onScreen(points, view);
      const own = doing.filter((event) => event.face_id === faceId);
      const labels = own.map((event) => this.viewer.label(event.trial_type));
      this.boxes.set(faceId, boxOf(shown));
      if (this.showsPoints) {
        drawPoints(pen, shown, index.contours);
        drawSignals(pen, shown, tracks.get(faceId).getSignals(player.time));
      }
      drawTag(pen, boxOf(shown), this.viewer.name(faceId), labels, faceId === activeId);
    }
  }

  /** Place the video, and return its scale and corner. */
  #view(faces) {
    const [first] = faces.values();
    // A table gives no picture size, so the points are set in one that holds them.
    if (first) this.#size ??= [1.5 * boxOf(first).right, 1.5 * boxOf(first).bottom];
    if (!this.#size) return null;
    const [width, height] = this.#size;
    const followed = faces.get(this.viewer.activeId) ?? (faces.size === 1 ? first : null);
    if (followed) this.#follow(boxOf(followed));
    const view = this.isZoomed && this.#aim ? this.#zoomed() : fitted(this.canvas, width, height);
    Object.assign(this.viewer.player.video.style, {
      left: `${view.left}px`,
      top: `${view.top}px`,
      width: `${width * view.scale}px`,
      height: `${height * view.scale}px`,
    });
    return view;
  }

  /** The view holds still until the face nears its edge: one that followed would hide a nod. */
  #follow(box) {
    const aim = this.#aim;
    const hasMoved = aim && Math.hypot(box.x - aim.x, box.y - aim.y) > 0.35 * aim.size;
    const hasGrown = aim && Math.abs(Math.log(box.size / aim.size)) > 0.3;
    if (!aim || !this.isZoomed || hasMoved || hasGrown) this.#aim = box;
  }

  #zoomed() {
    const { clientWidth, clientHeight } = this.canvas;
    const scale = (FACE_SHARE * Math.min(clientWidth, clientHeight)) / this.#aim.size;
    const left = clientWidth / 2 - this.#aim.x * scale;
    const top = 0.55 * clientHeight - this.#aim.y * scale;
    return { scale, left, top };
  }
}
