// The Face tab's download buttons. Each file has the region or the depth view that is displayed.

import { runAction } from "./activity.js";
import { getElement, getCheckedValue, createElement, saveBlob } from "./dom.js";

// Each button's label, route, format, file name and tooltip.
const DOWNLOADS = {
  "mesh-downloads": [
    ["GLB", "mesh", "glb", "face.glb", "With texture and morph targets, in metres"],
    ["OBJ", "mesh", "obj", "face.zip", "A zip with MTL and texture, in mm"],
    ["PLY", "mesh", "ply", "face.ply", "With vertex colours, in mm"],
    ["STL", "mesh", "stl", "face.stl", "The surface alone, in mm"],
    ["NPZ", "mesh", "npz", "face.npz", "NumPy arrays, in mm"],
  ],
  "map-downloads": [
    ["PNG", "depth", "png", "depth.png", "Depth in 16 bits, in steps of 0.1 mm"],
    ["NPY", "depth", "npy", "depth.npy", "Depth as float32 mm"],
    ["TIFF", "depth", "tiff", "depth.tiff", "Depth as float32 mm"],
    ["Colour", "depth", "preview", "depth-preview.png", "Depth as a colour preview"],
    ["Normals", "normals", null, "normals.png", "A normal map"],
  ],
  "measurement-downloads": [["Download CSV", "measurements", "csv", "measurements.csv", "Every value and its error, for a spreadsheet"]],
};

/** Creates the buttons. `getFace()` returns the FittedFace that is displayed or being fitted. */
export function createDownloadButtons(getFace) {
  for (const [id, buttons] of Object.entries(DOWNLOADS)) {
    for (const [label, route, format, name, title] of buttons) {
      const downloadFile = async (callApi) => {
        const [face, region] = [getFace(), getCheckedValue(getElement("region"))];
        const query = { format };
        if (route === "mesh") Object.assign(query, { region, blendshapes: format === "glb" ? await face.getBlendshapesOption() : null });
        if (route === "depth" || route === "normals") query.view = getCheckedValue(getElement("depth-frame"));
        const fileName = name.replace("face", region);
        saveBlob(await face.fetchFile(callApi, route, query, fileName), fileName);
      };
      getElement(id).append(createElement("button", { title, onclick: () => runAction(`Download ${name}`, downloadFile) }, label));
    }
  }
}
