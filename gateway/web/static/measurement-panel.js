// The Measure tool: a table of the face's measurements, of which the ticked ones are drawn on the neutral mesh.

import { createElement, formatPercent, getElement } from "./dom.js";
import { drawDimensionLines } from "./dimension-lines.js";
import { computeForeshortening } from "./geometry.js";
import { FRONTAL_VIEW } from "./viewer.js";

// Plain names by section. A measurement that is not listed here goes into the last section, under the API's name.
const SECTIONS = {
  Eyes: {
    interpupillary_distance: "Pupil to pupil",
    monocular_pd_right: "Right pupil to nose",
    monocular_pd_left: "Left pupil to nose",
    intercanthal_width: "Inner eye corners",
    biocular_width: "Outer eye corners",
  },
  Nose: { nasal_bridge_width: "Bridge width", nose_width: "Nose width", nose_length: "Nose length", nose_protrusion: "Nose protrusion" },
  Face: {
    bizygomatic_breadth: "Width at cheekbones",
    menton_sellion_length: "Nose bridge to chin",
    sublabiale_sellion_length: "Nose bridge to chin fold",
    mouth_width: "Mouth width",
  },
};
// Their lines do not overlap in a frontal view.
const DEFAULT_DRAWN = ["interpupillary_distance", "bizygomatic_breadth", "nose_width", "mouth_width"];
const SIDE_VIEW = { yaw: -70, pitch: 0 };
const MIN_FORESHORTENING = 0.45; // A line that is seen almost end-on would only add clutter.
const table = getElement("measurements");

export class MeasurementPanel {
  #result = null;
  #drawnNames = new Set(DEFAULT_DRAWN);
  #highlightedName = null;

  constructor(viewer) {
    this.viewer = viewer;
    viewer.drawHandlers.push((context) => this.#drawLines(context));
  }

  async load(callApi, face, region) {
    const [result, mesh] = await Promise.all([face.fetchFile(callApi, "measurements"), face.fetchMesh(callApi, { region, expression: "neutral" })]);
    return () => {
      this.#result = result;
      this.#renderTable();
      this.viewer.update({ mesh });
    };
  }

  clear() {
    [this.#result, this.#highlightedName] = [null, null];
    getElement("measurement-result").hidden = true;
    getElement("scale-note").textContent = "";
    for (const body of [...table.tBodies]) body.remove();
  }

  #renderTable() {
    const { measurements, scale } = this.#result;
    const sections = Object.entries(SECTIONS).map(([title, labels]) => [title, Object.entries(labels).filter(([name]) => name in measurements)]);
    const unlistedNames = Object.keys(measurements).filter((name) => !Object.values(SECTIONS).some((labels) => name in labels));
    sections.at(-1)[1].push(...unlistedNames.map((name) => [name, name[0].toUpperCase() + name.slice(1).replaceAll("_", " ")]));
    for (const [title, rows] of sections) {
      const heading = createElement("tr", {}, createElement("th", { scope: "rowgroup", colSpan: 3 }, title));
      table.append(createElement("tbody", {}, heading, ...rows.map(([name, label]) => this.#createRow(name, label))));
    }
    const scaleNote = scale.source === "ipd" ? "The size is now known" : "Without it, the size is only estimated";
    getElement("scale-note").textContent = `${scaleNote}, to ± ${formatPercent(scale.relative_error)}.`;
    getElement("measurement-result").hidden = false;
  }

  #createRow(name, label) {
    const { value_mm: valueMm, error_mm: errorMm } = this.#result.measurements[name];
    const checkbox = createElement("input", { type: "checkbox", checked: this.#drawnNames.has(name) });
    checkbox.onchange = () => this.#toggleLine(name, checkbox.checked);
    const row = createElement(
      "tr",
      { "data-name": name },
      createElement("th", { scope: "row" }, createElement("label", { title: name }, checkbox, label)),
      createElement("td", {}, valueMm.toFixed(1)),
      createElement("td", {}, `± ${errorMm.toFixed(1)}`),
    );
    row.onpointerenter = () => this.#highlightLine(name);
    row.onpointerleave = () => this.#highlightLine(null);
    return row;
  }

  #toggleLine(name, isDrawn) {
    this.#drawnNames[isDrawn ? "add" : "delete"](name);
    this.#highlightLine(isDrawn ? name : null);
    if (!isDrawn) return;
    const [start, end] = this.#getEndpoints(name);
    const isAlongDepth = Math.abs(end[2] - start[2]) > Math.hypot(end[0] - start[0], end[1] - start[1]);
    this.viewer.orbit.setView(isAlongDepth ? SIDE_VIEW : FRONTAL_VIEW);
  }

  #highlightLine(name) {
    this.#highlightedName = name;
    this.viewer.redraw();
  }

  #getEndpoints(name) {
    const { measurements, landmarks } = this.#result;
    const [start, end] = measurements[name].landmarks.map((landmark) => landmarks[landmark]);
    // A monocular PD is measured along the line through the pupils, and not to the bridge of the nose itself.
    return [start, name.startsWith("monocular_pd") ? [end[0], start[1], start[2]] : end];
  }

  #drawLines(context) {
    if (!this.#result) return;
    const { camera } = this.viewer;
    const lines = Object.entries(this.#result.measurements)
      .filter(([name]) => this.#drawnNames.has(name) || name === this.#highlightedName)
      .map(([name, { value_mm: valueMm }]) => ({ endpoints: this.#getEndpoints(name), text: `${valueMm.toFixed(1)} mm`, isHighlighted: name === this.#highlightedName }))
      .filter(({ endpoints, isHighlighted }) => isHighlighted || computeForeshortening(camera, ...endpoints) > MIN_FORESHORTENING);
    drawDimensionLines(context, camera, lines);
  }
}
