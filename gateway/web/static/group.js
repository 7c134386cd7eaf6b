// Fetches every face of a photo as one scene, and describes a gallery's decision on each.
//
// A group is {file, image, width, height, faces, scene}. Each of `faces` is {face: its index, box, mesh}, and has the
// API's `code` and `detail` instead of `mesh` if it was rejected. `decisions` are the items of `identify?face=all`.

import { computeBounds, readGlbScene } from "./formats.js";
import { describeProblem } from "./messages.js";
import { loadBitmap } from "./photos.js";

const GROUP_ZOOM = 1.15; // The gaps between faces already leave room for the controls.
const groups = new WeakMap();

export const createGroupRequest = (file) => ({ method: "POST", path: "v1/mesh", query: { face: "all" }, field: "image", files: [file], saveAs: "group.glb" });

/** Resolves to the group in the photo `file`. Unlike `/v1/faces`, the route caches none of its faces. */
export async function fetchGroup(callApi, file) {
  if (groups.has(file)) return groups.get(file);
  const [{ extras, meshes }, image] = await Promise.all([callApi(createGroupRequest(file)).then(readGlbScene), loadBitmap(file)]);
  for (const mesh of meshes.values()) convertToViewerFrame(mesh);
  const faces = extras.faces.map((face) => ({ ...face, mesh: meshes.get(`face_${face.face}`) }));
  return groups.set(file, { ...extras, file, image, faces, scene: createScene([...meshes.values()]) }).get(file);
}

/** Rotates a mesh from the camera frame (y down, z forward) to the viewer's (y up, z backward). The camera stays at the origin. */
function convertToViewerFrame({ positions, normals, centre }) {
  for (const values of [positions, normals, centre]) for (let index = 0; index < values.length; index++) if (index % 3) values[index] *= -1;
}

/** Returns what a Viewer needs to orbit `members` at the distance of the photo's camera. */
function createScene(members) {
  const corners = members.flatMap(({ centre, size }) => [-0.5, 0.5].map((side) => centre.map((value, axis) => value + side * size[axis])));
  const { centre, size } = computeBounds(corners.flat());
  const orbitRadius = Math.max(Math.hypot(...centre), 1.5 * size[2]);
  // A near face covers more of the view than its size at the centre's depth.
  const getApparentSize = (axis) =>
    2 * Math.max(...corners.map((corner) => (Math.abs(corner[axis] - centre[axis]) * orbitRadius) / (orbitRadius + centre[2] - corner[2])));
  const zoom = members.length > 1 ? GROUP_ZOOM : 1;
  return { members, centre, orbitRadius, size: [getApparentSize(0) / zoom, getApparentSize(1), size[2]] };
}

export const formatFaceNumber = (index) => `Face ${index}`;

/** Returns the `name` of a face, if the gallery's `decision` has one, a short `note`, and a rejection's cause as `tooltip`. */
export function describeFace(face, decision) {
  const item = decision ?? face;
  if (item.code) return { note: "Too unclear to use", tooltip: describeProblem(item).message };
  if (!decision) return { note: "" };
  if (decision.decision === "uncalibrated") return { note: "The gallery has too few people to decide" };
  if (decision.decision === "distractor") return { note: "Not in the gallery" };
  if (decision.duplicate_of !== null) return { note: `Resembles ${formatFaceNumber(decision.duplicate_of)}, who matches the same name better` };
  return { name: decision.identity, note: "" };
}
