// Labels the faces of a group's scene in a viewer, and reports clicks on them.

import { clamp, createBidiText, createElement } from "./dom.js";
import { projectPoint } from "./geometry.js";
import { describeFace, formatFaceNumber } from "./group.js";

const GAP_PX = 4;
const MIN_TARGET_RADIUS_PX = 16;

export class SceneLabels {
  #layer = createElement("div", { className: "scene-labels", ariaHidden: true });
  #labels = [];
  #onPick = null;

  constructor(viewer) {
    this.viewer = viewer;
    viewer.canvas.after(this.#layer);
    viewer.drawHandlers.push(() => this.#positionLabels());
    viewer.clickHandlers.push((x, y) => this.#pickFace(x, y));
  }

  /** Labels the `faces` of a group with their names in `decisions`. A click on a face calls `onPick(index)`. */
  show(faces, decisions, onPick) {
    this.#onPick = onPick;
    const labels = faces.filter(({ mesh }) => mesh).map((face) => {
      const { name } = describeFace(face, decisions[face.face]);
      const element = createElement("span", { className: name ? "named" : "" }, createBidiText(name ?? formatFaceNumber(face.face)));
      return { ...face, element, isNamed: Boolean(name) };
    });
    this.#labels = labels.sort((a, b) => b.isNamed - a.isNamed); // A name takes precedence where labels overlap.
    this.#layer.replaceChildren(...labels.map(({ element }) => element));
    this.viewer.redraw();
  }

  clear() {
    this.show([], [], null);
  }

  /** Returns each label with its face's centre, depth and half height on the canvas, in pixels. */
  #projectFaces() {
    const { camera } = this.viewer;
    return this.#labels.map((label) => {
      const [x, y, depth] = projectPoint(camera, label.mesh.centre);
      return { ...label, x, y, depth, radius: (camera.focal * label.mesh.size[1]) / 2 / depth };
    });
  }

  #positionLabels() {
    // All sizes are read before any style is written, so that the browser computes the layout once.
    const boxes = this.#projectFaces().map((face) => ({ ...face, width: face.element.offsetWidth, height: face.element.offsetHeight }));
    const [canvasWidth, placedBoxes] = [this.viewer.canvas.clientWidth, []];
    for (const { element, x, y, depth, radius, width, height } of boxes) {
      const [left, top] = [clamp(x - width / 2, GAP_PX, canvasWidth - width - GAP_PX), y + radius + GAP_PX];
      const overlaps = (other) => left < other.right && other.left < left + width && Math.abs(top - other.top) < height;
      const isVisible = depth > 0 && x > 0 && x < canvasWidth && !placedBoxes.some(overlaps);
      if (isVisible) placedBoxes.push({ left, top, right: left + width });
      Object.assign(element.style, { translate: `${left}px ${top}px`, visibility: isVisible ? "visible" : "hidden" });
    }
  }

  #pickFace(x, y) {
    const isHit = (face) => face.depth > 0 && Math.hypot(face.x - x, face.y - y) < Math.max(face.radius, MIN_TARGET_RADIUS_PX);
    const [nearest] = this.#projectFaces().filter(isHit).sort((a, b) => a.depth - b.depth);
    if (nearest) this.#onPick(nearest.face);
  }
}
