// Measures the Euclidean distance between two points on a viewer's mesh, selected by pointer or keyboard.

import { drawDimensionLines, strokeWithOutline } from "./dimension-lines.js";
import { clamp, createElement } from "./dom.js";
import { pickSurfacePoint } from "./geometry.js";
import { ARROW_DIRECTIONS } from "./viewer.js";

const CROSSHAIR_STEP_PX = 8;

export class Ruler {
  #points = [];
  #crosshair = null;
  #relativeError = null;

  constructor(viewer, output) {
    Object.assign(this, { viewer, output });
    viewer.clickHandlers.push((x, y) => {
      this.#crosshair = null;
      this.#addPoint(x, y);
    });
    viewer.drawHandlers.push((context) => this.#drawMarkers(context));
    viewer.canvas.addEventListener("keydown", (event) => this.#handleKey(event));
  }

  /** Clears the points. `relativeError` is the relative uncertainty of the mesh's scale; null disables the ruler. */
  reset(relativeError = this.#relativeError) {
    [this.#points, this.#crosshair, this.#relativeError] = [[], null, relativeError];
    if (relativeError !== null) this.output.textContent = "Drag to rotate · Click two points to measure";
    this.viewer.redraw();
  }

  #addPoint(x, y) {
    if (this.#relativeError === null || !this.viewer.mesh) return;
    const point = pickSurfacePoint(this.viewer.mesh, this.viewer.camera, x, y);
    if (!point) return this.reset();
    this.#points = this.#points.length === 1 ? [...this.#points, point] : [point];
    const [start, end] = this.#points;
    const distanceMm = Math.hypot(...start.map((value, axis) => value - (end ?? start)[axis]));
    const uncertainty = ` ± ${(distanceMm * this.#relativeError).toFixed(1)} from scale`;
    const measurement = [createElement("strong", {}, `${distanceMm.toFixed(1)} mm`), uncertainty];
    this.output.replaceChildren(...(end ? measurement : ["Now the second point"]));
    this.viewer.redraw();
  }

  #handleKey(event) {
    const size = [this.viewer.canvas.clientWidth, this.viewer.canvas.clientHeight];
    const direction = event.shiftKey && ARROW_DIRECTIONS[event.key];
    if (event.key === "Escape") return this.reset();
    if (this.#relativeError === null || (!direction && event.key !== "Enter")) return;
    event.preventDefault();
    this.viewer.orbit.setView();
    const position = this.#crosshair ?? size.map((side) => side / 2);
    this.#crosshair = size.map((side, axis) => clamp(position[axis] + CROSSHAIR_STEP_PX * (direction?.[axis] ?? 0), 0, side));
    if (!direction) this.#addPoint(...this.#crosshair);
  }

  #drawMarkers(context) {
    drawDimensionLines(context, this.viewer.camera, [{ endpoints: this.#points, isHighlighted: true }]);
    if (this.#crosshair) strokeWithOutline(context, new Path2D(`M${this.#crosshair} m-9,0 h18 m-9,-9 v18`));
  }
}
