// Lists the faces of a group, each with its crop of the photo and its name.

import { createBidiText, createElement } from "./dom.js";
import { describeFace, formatFaceNumber } from "./group.js";

const CROP_PX = 96;
const CROP_MARGIN_FACTOR = 1.25;

/** Fills the element `list` with a button for each face, which calls `onPick(index)`. */
export function renderFaceList(list, group, decisions, onPick) {
  const rows = group.faces.map((face) => {
    const { name, note, tooltip = "" } = describeFace(face, decisions[face.face]);
    const number = formatFaceNumber(face.face);
    const text = createElement("span", {}, createBidiText(name ?? number), createElement("small", {}, name ? number : note));
    const button = createElement("button", { value: face.face, title: tooltip, onclick: () => onPick(face.face) }, createCrop(group, face.box), text);
    button.classList.toggle("named", Boolean(name));
    return createElement("li", {}, button);
  });
  list.replaceChildren(...rows);
}

function createCrop({ image, width }, [left, top, right, bottom]) {
  const canvas = createElement("canvas", { width: CROP_PX, height: CROP_PX });
  if (!image) return canvas;
  const side = CROP_MARGIN_FACTOR * Math.max(right - left, bottom - top);
  const source = [(left + right - side) / 2, (top + bottom - side) / 2, side, side].map((value) => (value * image.width) / width);
  canvas.getContext("2d").drawImage(image, ...source, 0, 0, CROP_PX, CROP_PX);
  return canvas;
}
