// The Gallery tab's 3D view: the capture's faces or the template, with the triangles that the gallery measures.

import { getElement, formatCount } from "./dom.js";
import { SceneLabels } from "./scene-labels.js";
import { fetchTemplateMesh, fetchTemplateTopology } from "./template.js";
import { Orbit, Viewer } from "./viewer.js";

const viewer = new Viewer(getElement("signature-view"), new Orbit({ yaw: -12 }));
const labels = new SceneLabels(viewer);
/** Identifies the latest call of `showSignature`. The results of earlier calls are ignored. */
let currentLoad = null;

/** `gallery` is a gallery's record, and `group` is from group.js; either may be null. A click on a face calls `onPick(index)`. */
export async function showSignature(gallery, group, decisions, onPick) {
  const load = (currentLoad = {});
  const isCustomTopology = gallery?.source === "external" && gallery.topology !== (await fetchTemplateTopology());
  const mesh = !gallery || isCustomTopology ? null : (group?.scene ?? (await fetchTemplateMesh()));
  if (load !== currentLoad) return;
  const highlighted = gallery?.features === "shape" && gallery.topology ? gallery.selection : null;
  const addHighlight = (member) => ({ ...member, highlighted });
  viewer.update({ mesh: mesh && highlighted ? { ...mesh, members: (mesh.members ?? [mesh]).map(addHighlight) } : mesh });
  labels.show(mesh && group?.faces.length > 1 ? group.faces : [], decisions, onPick);
  getElement("signature-note").textContent = gallery ? describeSignature(gallery, isCustomTopology) : "";
}

function describeSignature({ features, topology, selection }, isCustomTopology) {
  if (features === "appearance") return "Only an embedding of the face's pixels is stored.";
  if (!topology) return "What is stored shows here once someone is enrolled.";
  const description = isCustomTopology ? "of your own template, which this page cannot draw" : "are measured. Their proportions are all that is stored.";
  return `${formatCount(selection.length, "triangle")} ${description}`;
}
