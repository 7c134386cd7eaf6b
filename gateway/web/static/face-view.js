// The Face tab's 3D view, and the tool panels that decide what it shows.
//
// A panel has `load(callApi, face, region)`, which resolves to a function that shows the result, and `clear()`.

import { runAction } from "./activity.js";
import { getElement, getCheckedValue } from "./dom.js";
import { ExpressionPanel } from "./expression-panel.js";
import { GroupPanel } from "./group-panel.js";
import { MeasurementPanel } from "./measurement-panel.js";
import { Ruler } from "./ruler.js";
import { fetchTemplateMesh } from "./template.js";
import { FRONTAL_VIEW, Viewer } from "./viewer.js";

const TOOL_ACTIONS = { fit: "Show the mesh", measure: "Measure the face", animate: "Rig the mesh", group: "Show the group" };
const TOOL_VIEWS = { measure: FRONTAL_VIEW, group: { yaw: -9, pitch: 5, zoom: 1 } };

const viewer = new Viewer(getElement("mesh-view"));
const ruler = new Ruler(viewer, getElement("distance"));
export const groupPanel = new GroupPanel(viewer);
const panels = {
  fit: {
    async load(callApi, face, region) {
      const mesh = await face.fetchMesh(callApi, { region });
      return () => viewer.update({ mesh });
    },
    clear() {},
  },
  measure: new MeasurementPanel(viewer),
  animate: new ExpressionPanel(viewer, () => ruler.reset()),
  group: groupPanel,
};

let currentFace = null;
/** Identifies the latest call of `loadView`. The results of earlier calls are ignored. */
let currentLoad = null;
/** The tool and the subject for which the orbit was last reset. A new fit of the same face keeps the user's view. */
let framing = {};
let isRegionChosen = false;

export const getTool = () => getCheckedValue(getElement("tool"));

/** Shows the panel of `tool`. The 3D view follows at the next call of `loadView`. */
export function selectTool(tool) {
  const input = Object.assign(getElement("tool").querySelector(`[value=${tool}]`), { checked: true });
  if (document.activeElement.closest(".panel")) input.focus({ preventScroll: true }); // The focused control is about to be hidden.
  getElement("face").dataset.tool = tool;
  for (const name of Object.keys(panels)) getElement(`${name}-panel`).hidden = name !== tool;
  if (tool === "animate" && !isRegionChosen) getElement("region").querySelector("[value=head]").checked = true;
}

/** Shows `face` with the selected tool and region. Without a face, it shows the group or else the template. */
export async function loadView(callApi, face) {
  const [load, tool] = [(currentLoad = {}), getTool()];
  currentFace = face;
  if (!face && tool !== "group") return showTemplate(load);
  const isStale = () => load !== currentLoad || face?.isStale;
  try {
    const showResult = await panels[tool].load(callApi, face, getCheckedValue(getElement("region")));
    const record = tool === "group" ? null : await face.record;
    if (isStale()) return;
    clearPanels();
    showResult();
    ruler.reset(record?.scale.relative_error ?? null);
    if (!record) getElement("distance").textContent = "Drag to rotate · Click a face to open it";
  } catch (error) {
    if (isStale()) return;
    clearPanels(); // The previous result must not be mistaken for this one.
    viewer.update({ mesh: null });
    throw error;
  }
  resetOrbit({ tool, files: face?.upload.files, faceIndex: face?.query.face });
}

function clearPanels() {
  for (const panel of Object.values(panels)) panel.clear();
}

async function showTemplate(load) {
  clearPanels();
  ruler.reset(null);
  viewer.update({ mesh: null });
  getElement("distance").textContent = "The average face, until you add a photo";
  const mesh = await fetchTemplateMesh();
  if (load !== currentLoad) return;
  viewer.update({ mesh });
  resetOrbit({ tool: "fit", files: null });
}

function resetOrbit(nextFraming) {
  const hasChanged = (key) => framing[key] !== nextFraming[key];
  if (nextFraming.tool === "fit" && hasChanged("files")) viewer.orbit.resetView();
  else if (["tool", "files", "faceIndex"].some(hasChanged)) viewer.orbit.setView(TOOL_VIEWS[nextFraming.tool] ?? viewer.orbit.defaultView);
  framing = nextFraming;
}

function reloadView() {
  if (currentFace) runAction(TOOL_ACTIONS[getTool()], (callApi) => loadView(callApi, currentFace));
  else loadView(null, null);
}

getElement("tool").onchange = () => {
  selectTool(getTool());
  reloadView();
};
getElement("region").onchange = () => {
  isRegionChosen = true;
  reloadView();
};
getElement("shading").onchange = () => viewer.update({ shading: getCheckedValue(getElement("shading")) });
getElement("auto-rotate").onclick = () => (viewer.orbit.isAnimating ? viewer.orbit.setView() : viewer.orbit.startAnimation());
viewer.orbit.addEventListener("change", () => (getElement("auto-rotate").ariaPressed = viewer.orbit.isAnimating));
selectTool("fit");
