// Selects one face of a capture: by its box on the photo, or by its number.

import { createBidiText, createElement, createScaledCanvas, formatCount } from "./dom.js";
import { describeFace, formatFaceNumber } from "./group.js";

const PHOTO_PX = 1200;
const BOX_MARGIN_FACTOR = 1.25;
const BACKGROUND_SHADE = "#0008";

export class FacePicker {
  faceCount = 0;
  selectedIndex = null;
  #faces = [];
  #photo = createElement("div", { className: "group-photo" });
  #caption = createElement("span", { role: "status" });
  #menu = createElement("select", { ariaLabel: "Which face" });

  /** `onPick(index)` is called when the user chooses a face, and must call `select`. */
  constructor(root, onPick) {
    Object.assign(this, { root, onPick });
    root.className = "face-picker";
    root.append(this.#photo, createElement("div", { className: "face-menu" }, this.#caption, this.#menu));
    this.#menu.onchange = () => onPick(Number(this.#menu.value));
    this.clear();
  }

  clear() {
    this.showCount(0, null);
  }

  /** Offers `faceCount` faces by number alone. `caption` replaces the count if that is not known. */
  showCount(faceCount, selectedIndex, caption = formatCount(faceCount, "face")) {
    [this.faceCount, this.#faces, this.#caption.textContent] = [faceCount, [], caption];
    this.root.hidden = faceCount < 2;
    this.#photo.replaceChildren();
    const options = Array.from({ length: faceCount }, (_, index) => new Option(formatFaceNumber(index), index));
    this.#menu.replaceChildren(Object.assign(new Option("Choose…", ""), { disabled: true }), ...options);
    this.select(faceCount ? selectedIndex : null);
  }

  /** Shows the photo of a group from group.js, with a button on each face. */
  showGroup({ image, width, height, faces }, selectedIndex) {
    this.showCount(faces.length, selectedIndex, `${formatCount(faces.length, "face")}. Click one.`);
    if (!image) return;
    const canvas = createScaledCanvas(image, PHOTO_PX);
    const [context, boxes] = [canvas.getContext("2d"), new Path2D()];
    this.#faces = faces.map((face) => {
      const [left, top, right, bottom] = face.box.map((value, side) => value / (side % 2 ? height : width));
      const [boxWidth, boxHeight] = [right - left, bottom - top].map((side) => BOX_MARGIN_FACTOR * side);
      const rectangle = { left: (left + right - boxWidth) / 2, top: (top + bottom - boxHeight) / 2, width: boxWidth, height: boxHeight };
      // The menu is the keyboard's control: a crowd would otherwise add a tab stop for each face.
      const button = createElement("button", { tabIndex: -1, onclick: () => this.onPick(face.face) });
      for (const [property, fraction] of Object.entries(rectangle)) button.style[property] = `${100 * fraction}%`;
      boxes.rect(...Object.values(rectangle).map((fraction, index) => fraction * (index % 2 ? canvas.height : canvas.width)));
      return { face, button };
    });
    // Darkens everything but the faces, so that they stand out on any background.
    Object.assign(context, { fillStyle: BACKGROUND_SHADE }).fillRect(0, 0, canvas.width, canvas.height);
    context.clip(boxes);
    context.drawImage(image, 0, 0, canvas.width, canvas.height);
    this.#photo.style.setProperty("--aspect", width / height);
    this.#photo.append(canvas, ...this.#faces.map(({ button }) => button));
    this.showNames([]);
    this.select(selectedIndex);
  }

  /** Labels each face with its number, and with its name in `decisions`. */
  showNames(decisions) {
    for (const { face, button } of this.#faces) {
      const { name } = describeFace(face, decisions[face.face]);
      const label = [formatFaceNumber(face.face), ...(name ? [name] : [])].join(": ");
      Object.assign(button, { ariaLabel: label, title: label });
      button.replaceChildren(createElement("span", {}, face.face), ...(name ? [createBidiText(name)] : []));
      this.#menu.options[face.face + 1].text = label;
    }
  }

  select(index) {
    this.selectedIndex = index;
    this.#menu.value = index ?? "";
    for (const { face, button } of this.#faces) button.ariaPressed = face.face === index;
  }
}
