// Draws lines between 3D points over a mesh, each with a label that avoids the other labels.

import { projectPoint } from "./geometry.js";

// Light on a dark outline is visible on every skin tone, in both colour schemes.
const [LINE_COLOUR, HIGHLIGHT_COLOUR, OUTLINE_COLOUR] = ["#ffffff", "#7ff5f0", "#1b1917"];
const LABEL_HEIGHT_PX = 20;
const LABEL_PADDING_PX = 7;
const DOT_RADIUS_PX = 3;

/** Each of `lines` is {endpoints: one or two points in mm, text, isHighlighted}. A line without `text` has no label. */
export function drawDimensionLines(context, camera, lines) {
  const projectedLines = lines
    .map((line) => ({ ...line, points: line.endpoints.map((point) => projectPoint(camera, point)), colour: line.isHighlighted ? HIGHLIGHT_COLOUR : LINE_COLOUR }))
    .sort((a, b) => Boolean(a.isHighlighted) - Boolean(b.isHighlighted));
  for (const { points, colour } of projectedLines) {
    const [line, dots] = [new Path2D(), new Path2D()];
    for (const [x, y] of points) {
      line.lineTo(x, y);
      dots.moveTo(x + DOT_RADIUS_PX, y);
      dots.arc(x, y, DOT_RADIUS_PX, 0, 2 * Math.PI);
    }
    line.addPath(dots);
    strokeWithOutline(context, line, colour);
    context.fillStyle = colour;
    context.fill(dots);
  }
  Object.assign(context, { font: `600 12px ${getComputedStyle(context.canvas).fontFamily}`, textAlign: "center", textBaseline: "middle" });
  const placedLabels = [];
  for (const line of projectedLines.filter(({ text }) => text).reverse()) drawLabel(context, line, placedLabels);
}

export function strokeWithOutline(context, path, colour = LINE_COLOUR) {
  for (const [strokeStyle, lineWidth] of [[`${OUTLINE_COLOUR}99`, 3.5], [colour, 1.5]]) {
    Object.assign(context, { strokeStyle, lineWidth, lineCap: "round" }).stroke(path);
  }
}

/** Draws the label at the first free position: on the line if that leaves its ends visible, or else beside it. */
function drawLabel(context, { points: [[x0, y0], [x1, y1]], text, colour }, placedLabels) {
  const width = context.measureText(text).width + 2 * LABEL_PADDING_PX;
  const getPosition = (fraction, offsetY = 0) => [x0 + fraction * (x1 - x0), y0 + fraction * (y1 - y0) + offsetY];
  const rowOffsets = [1, -1, 2, -2, 3, -3].map((row) => row * (LABEL_HEIGHT_PX + 2) - Math.sign(row) * 4);
  const candidates = [...[0.5, 0.7, 0.3].map((fraction) => getPosition(fraction)), ...rowOffsets.map((offset) => getPosition(0.5, offset))];
  const covers = ([x, y], other) => Math.abs(x - other.x) < (width + other.width) / 2 && Math.abs(y - other.y) < (LABEL_HEIGHT_PX + other.height) / 2;
  const obstacles = [...placedLabels, ...[[x0, y0], [x1, y1]].map(([x, y]) => ({ x, y, width: 8 * DOT_RADIUS_PX, height: 2 * DOT_RADIUS_PX }))];
  const [x, y] = candidates.find((candidate) => !obstacles.some((other) => covers(candidate, other))) ?? candidates[0];
  placedLabels.push({ x, y, width, height: LABEL_HEIGHT_PX });
  context.beginPath();
  context.roundRect(x - width / 2, y - LABEL_HEIGHT_PX / 2, width, LABEL_HEIGHT_PX, LABEL_HEIGHT_PX / 2);
  Object.assign(context, { fillStyle: OUTLINE_COLOUR }).fill();
  Object.assign(context, { fillStyle: colour }).fillText(text, x, y + 0.5);
}
