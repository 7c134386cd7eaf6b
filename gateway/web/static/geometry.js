// The pinhole camera of renderer.js on the CPU, for positioning markers and for picking.

const ORBIT_RADIUS_MM = 700;
const MAX_PIVOT_OFFSET_MM = 25;
const dot = (a, b) => a[0] * b[0] + a[1] * b[1] + a[2] * b[2];

/**
 * Returns a camera that orbits the mesh and frames all of it at zoom 1. Angles are in degrees, the viewport in pixels,
 * and `pan` in fractions of the viewport.
 */
export function createOrbitCamera({ centre, size, orbitRadius = ORBIT_RADIUS_MM }, { yaw, pitch, zoom, pan }, width, height) {
  const [[cosYaw, sinYaw], [cosPitch, sinPitch]] = [yaw, pitch].map((angle) =>
    [Math.cos, Math.sin].map((trig) => trig((angle * Math.PI) / 180)),
  );
  const rotation = [
    [cosYaw, 0, sinYaw],
    [-sinPitch * sinYaw, -cosPitch, sinPitch * cosYaw],
    [cosPitch * sinYaw, -sinPitch, -cosPitch * cosYaw],
  ];
  const pivot = [centre[0], centre[1], centre[2] - Math.min(0.22 * size[2], MAX_PIVOT_OFFSET_MM)]; // Approximately the neck's axis.
  const translation = rotation.map((row, axis) => (axis === 2 ? orbitRadius : 0) - dot(row, pivot));
  const focal = zoom * orbitRadius * 0.75 * Math.min(width / size[0], height / size[1]);
  return { rotation, translation, focal, cx: width * (0.5 + pan[0]), cy: height * (0.5 + pan[1]) };
}

/** Projects a 3D point in mm to [x, y] in pixels and its depth in mm along the optical axis. */
export function projectPoint({ rotation, translation, focal, cx, cy }, point) {
  const [x, y, z] = rotation.map((row, axis) => dot(row, point) + translation[axis]);
  return [(focal * x) / z + cx, (focal * y) / z + cy, z];
}

/** Returns the fraction of a segment's length that lies across the optical axis: 0 if it is seen end-on. */
export function computeForeshortening({ rotation }, start, end) {
  const [x, y, z] = rotation.map((row) => dot(row, end) - dot(row, start));
  return Math.hypot(x, y) / Math.hypot(x, y, z);
}

/** Returns the nearest surface point [x, y, z] in mm under pixel (x, y), or undefined if the ray misses the mesh. */
export function pickSurfacePoint({ positions, indices }, camera, x, y) {
  const getVertex = (index) => positions.subarray(3 * index, 3 * index + 3);
  const projected = Array.from({ length: positions.length / 3 }, (_, index) => projectPoint(camera, getVertex(index)));
  let nearest = { depth: Infinity };
  for (let offset = 0; offset < indices.length; offset += 3) {
    const triangle = [indices[offset], indices[offset + 1], indices[offset + 2]];
    const [a, b, c] = triangle.map((index) => projected[index]);
    const areas = [[b, c], [c, a], [a, b]].map(([p, q]) => (p[0] - x) * (q[1] - y) - (p[1] - y) * (q[0] - x));
    const totalArea = areas[0] + areas[1] + areas[2];
    if (!totalArea || areas.some((area) => area / totalArea < 0)) continue;
    // Perspective-correct interpolation: divide the screen-space barycentric weights by depth.
    const weights = [a, b, c].map((corner, cornerIndex) => areas[cornerIndex] / totalArea / corner[2]);
    const depth = 1 / (weights[0] + weights[1] + weights[2]);
    if (depth >= nearest.depth) continue;
    const interpolateAxis = (axis) => depth * dot(weights, triangle.map((index) => getVertex(index)[axis]));
    nearest = { depth, point: [interpolateAxis(0), interpolateAxis(1), interpolateAxis(2)] };
  }
  return nearest.point;
}
