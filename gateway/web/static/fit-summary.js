// The facts of a fit, and its warnings.

import { getElement, formatCount, formatPercent, createElement } from "./dom.js";
import { getWarningMessage } from "./messages.js";

const FOCAL_SOURCE_LABELS = { exif: "from EXIF", estimated: "estimated", given: "given" };
const formatInteger = (value) => `${Math.round(value)}`.replace("-", "−");

export function showFitSummary({ views: [{ pose, camera }], scale }, mesh) {
  const summary = {
    Size: `${mesh.size.map(formatInteger).join(" × ")} mm`,
    Scale: `± ${formatPercent(scale.relative_error)}, ${scale.source === "ipd" ? "by the pupils" : "estimated"}`,
    "Yaw, pitch, roll": [pose.yaw, pose.pitch, pose.roll].map((angle) => `${formatInteger(angle)}°`).join(", "),
    "Focal length": `${formatInteger(camera.fx)} px, ${FOCAL_SOURCE_LABELS[camera.source]}`,
    Mesh: formatCount(mesh.indices.length / 3, "triangle"),
  };
  const rows = Object.entries(summary).flatMap(([name, value]) => [createElement("dt", {}, name), createElement("dd", {}, value)]);
  getElement("fit-summary").replaceChildren(...rows);
}

/** Lists one warning for each code but `omittedCode`. It expands to the API's texts, which name the photo and the threshold. */
export function showWarnings({ warnings, warning_codes: codes }, omittedCode = null) {
  const textsByCode = new Map();
  warnings.forEach((text, index) => textsByCode.set(codes[index], [...(textsByCode.get(codes[index]) ?? []), text]));
  textsByCode.delete(omittedCode);
  const items = [...textsByCode].map(([code, texts]) => {
    const [message, text] = [getWarningMessage(code), texts.join(" ")];
    const content = message ? createElement("details", {}, createElement("summary", {}, message), createElement("p", {}, text)) : text;
    return createElement("li", { "data-code": code }, content);
  });
  getElement("warnings").replaceChildren(...items);
}
