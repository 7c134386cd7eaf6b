// Draws a mesh through a pinhole camera. One WebGL context serves every canvas, since browsers allow only a few.
//
// A camera is {rotation (3 rows), translation, focal, cx, cy} in OpenCV's frame, in mm and CSS pixels.

const SHADING_MODES = { textured: 0, clay: 1, wireframe: 2 };
const MIN_DEPTH_RANGE_MM = 400;

const VERTEX_SHADER = `#version 300 es
layout(location = 0) in vec3 position;
layout(location = 1) in vec3 normal;
layout(location = 2) in vec2 uv;
layout(location = 3) in float highlight;
layout(location = 4) in float tint;
uniform mat3 rotation;
uniform vec3 translation;
uniform vec4 intrinsics;
uniform vec2 clipRange;
centroid out vec3 viewNormal;
out vec3 barycentric;
out vec2 texCoord;
out float signedTint;
flat out float isHighlighted;
void main() {
  vec3 cameraPoint = rotation * position + translation;
  vec2 clipXy = intrinsics.xy * cameraPoint.xy + intrinsics.zw * cameraPoint.z;
  float depth = ((clipRange.x + clipRange.y) * cameraPoint.z - 2. * clipRange.x * clipRange.y) / (clipRange.y - clipRange.x);
  gl_Position = vec4(clipXy.x, -clipXy.y, depth, cameraPoint.z);
  viewNormal = rotation * normal * vec3(1, -1, -1);
  barycentric = vec3(equal(ivec3(gl_VertexID % 3), ivec3(0, 1, 2)));
  texCoord = uv;
  isHighlighted = highlight;
  signedTint = tint;
}`;

const FRAGMENT_SHADER = `#version 300 es
precision highp float;
uniform int shading;
uniform sampler2D colourMap;
uniform vec3 lineColour;
centroid in vec3 viewNormal;
in vec3 barycentric;
in vec2 texCoord;
in float signedTint;
flat in float isHighlighted;
out vec4 colour;
void main() {
  vec3 unitNormal = normalize(gl_FrontFacing ? viewNormal : -viewNormal);
  vec3 lightDirection = normalize(vec3(-.5, .55, .7));
  float keyLight = max(dot(unitNormal, lightDirection), 0.), fillLight = max(dot(unitNormal, normalize(vec3(.8, -.1, .45))), 0.);
  float specular = pow(max(dot(unitNormal, normalize(lightDirection + vec3(0, 0, 1))), 0.), 28.);
  vec3 light = (.07 + .04 * unitNormal.y) * vec3(.8, 1, 1.2) + keyLight * (.5 + .45 * keyLight) * vec3(1.1, 1, .9) + fillLight * .16;
  vec3 albedo = mix(vec3(.6, .63, .64), signedTint > 0. ? vec3(.85, .05, .02) : vec3(.02, .17, .75), min(abs(signedTint), 1.));
  vec3 surface = pow(albedo * light + .06 * specular, vec3(1. / 2.2));
  if (shading == 0) surface = texture(colourMap, texCoord).rgb * (.84 + .2 * keyLight);
  if (!gl_FrontFacing) surface *= .6;
  vec3 edgeDistance = barycentric / max(fwidth(barycentric), 1e-6);
  float edgeCoverage = 1. - smoothstep(0., 1., min(edgeDistance.x, min(edgeDistance.y, edgeDistance.z)));
  vec3 highlightColour = shading == 0 ? vec3(.3, 1., .95) : vec3(0., .5, .62); // Lighter on a texture than on clay.
  if (isHighlighted > 0.) surface = highlightColour * (.8 + .25 * keyLight) * (1. - .3 * edgeCoverage);
  colour = shading == 2 ? vec4(lineColour, 1) * (.06 - .05 * keyLight + edgeCoverage * (.85 - .3 * keyLight)) : vec4(surface, 1);
}`;

let glState;

/** Returns the shared WebGL state, recreated after a context loss; null if WebGL 2 is unavailable. */
function getGlState() {
  if (glState === null || (glState && !glState.gl.isContextLost())) return glState;
  const gl = document.createElement("canvas").getContext("webgl2");
  if (!gl) return (glState = null);
  const program = gl.createProgram();
  for (const [shaderType, source] of [[gl.VERTEX_SHADER, VERTEX_SHADER], [gl.FRAGMENT_SHADER, FRAGMENT_SHADER]]) {
    const shader = gl.createShader(shaderType);
    gl.shaderSource(shader, source);
    gl.compileShader(shader);
    gl.attachShader(program, shader);
  }
  gl.linkProgram(program);
  gl.useProgram(program);
  gl.enable(gl.DEPTH_TEST);
  return (glState = { gl, getUniform: (name) => gl.getUniformLocation(program, name), meshCache: new WeakMap() });
}

/** Copies `size` values per vertex to each triangle corner, so that the shader can find a triangle's edges and highlight it. */
function deindex(values, indices, size) {
  const corners = new Float32Array(indices.length * size);
  for (let corner = 0; corner < indices.length; corner++) {
    for (let axis = 0; axis < size; axis++) corners[corner * size + axis] = values[indices[corner] * size + axis];
  }
  return corners;
}

function uploadAttribute(gl, { buffers }, location, values, size) {
  gl.bindBuffer(gl.ARRAY_BUFFER, (buffers[location] ??= gl.createBuffer()));
  gl.bufferData(gl.ARRAY_BUFFER, values, gl.DYNAMIC_DRAW);
  gl.enableVertexAttribArray(location);
  gl.vertexAttribPointer(location, size, gl.FLOAT, false, 0, 0);
}

/** Uploads the attributes that a pose changes. */
function uploadShape(gl, uploaded, { positions, normals, indices }) {
  [positions, normals].forEach((values, location) => uploadAttribute(gl, uploaded, location, deindex(values, indices, 3), 3));
  uploaded.positions = positions;
}

/** Uploads the other attributes and the texture. `tint` is from -1 (blue) to 1 (red) for each vertex. */
function uploadMesh(gl, { positions, uv, indices, image, highlighted = [], tint = new Float32Array(positions.length / 3) }) {
  const uploaded = { vertexArray: gl.createVertexArray(), buffers: [] };
  gl.bindVertexArray(uploaded.vertexArray);
  const highlightFlags = new Float32Array(indices.length);
  for (const triangle of highlighted) highlightFlags.fill(1, 3 * triangle, 3 * triangle + 3);
  uploadAttribute(gl, uploaded, 2, deindex(uv ?? positions, indices, 2), 2);
  uploadAttribute(gl, uploaded, 3, highlightFlags, 1);
  uploadAttribute(gl, uploaded, 4, deindex(tint, indices, 1), 1);
  const texture = gl.createTexture();
  gl.bindTexture(gl.TEXTURE_2D, texture);
  gl.texImage2D(gl.TEXTURE_2D, 0, gl.RGBA, gl.RGBA, gl.UNSIGNED_BYTE, image ?? new ImageData(1, 1));
  gl.generateMipmap(gl.TEXTURE_2D);
  gl.texParameteri(gl.TEXTURE_2D, gl.TEXTURE_MIN_FILTER, gl.LINEAR_MIPMAP_LINEAR);
  for (const wrap of [gl.TEXTURE_WRAP_S, gl.TEXTURE_WRAP_T]) gl.texParameteri(gl.TEXTURE_2D, wrap, gl.CLAMP_TO_EDGE);
  return { ...uploaded, texture };
}

/**
 * Draws `mesh`, or the `members` of a scene, onto the 2D context `target`.
 * `shading` is a key of SHADING_MODES; `lineColour` (#rrggbb) is the wireframe's.
 */
export function drawMesh(target, mesh, camera, shading, lineColour) {
  const { width, height, clientWidth, clientHeight } = target.canvas;
  if (!getGlState()) {
    Object.assign(target, { font: "14px sans-serif", textAlign: "center", fillStyle: lineColour });
    return target.fillText("The 3D view needs WebGL 2. Downloads still work.", clientWidth / 2, clientHeight / 2, clientWidth);
  }
  const { gl, getUniform, meshCache } = glState;
  // The WebGL canvas never shrinks, because canvases of several sizes share it.
  if (gl.canvas.width < width) gl.canvas.width = width;
  if (gl.canvas.height < height) gl.canvas.height = height;
  gl.viewport(0, gl.canvas.height - height, width, height);
  gl.clear(gl.COLOR_BUFFER_BIT | gl.DEPTH_BUFFER_BIT);

  const { rotation, translation, focal, cx, cy } = camera;
  const [clipPerPxX, clipPerPxY] = [2 / clientWidth, 2 / clientHeight];
  gl.uniformMatrix3fv(getUniform("rotation"), true, rotation.flat());
  gl.uniform3fv(getUniform("translation"), translation);
  gl.uniform4f(getUniform("intrinsics"), focal * clipPerPxX, focal * clipPerPxY, cx * clipPerPxX - 1, cy * clipPerPxY - 1);
  const [pivotDepthMm, rangeMm] = [mesh.orbitRadius ?? translation[2], Math.max(Math.hypot(...mesh.size), MIN_DEPTH_RANGE_MM)];
  gl.uniform2f(getUniform("clipRange"), Math.max(pivotDepthMm - rangeMm, pivotDepthMm / 50), pivotDepthMm + rangeMm);
  gl.uniform3fv(getUniform("lineColour"), lineColour.match(/\w\w/g).map((hexByte) => parseInt(hexByte, 16) / 255));
  for (const member of mesh.members ?? [mesh]) {
    if (!meshCache.has(member)) meshCache.set(member, uploadMesh(gl, member));
    const uploaded = meshCache.get(member);
    gl.bindVertexArray(uploaded.vertexArray);
    gl.bindTexture(gl.TEXTURE_2D, uploaded.texture);
    if (uploaded.positions !== member.positions) uploadShape(gl, uploaded, member);
    gl.uniform1i(getUniform("shading"), SHADING_MODES[shading === "textured" && !member.image ? "clay" : shading]);
    gl.drawArrays(gl.TRIANGLES, 0, member.indices.length);
  }
  target.drawImage(gl.canvas, 0, 0, width, height, 0, 0, clientWidth, clientHeight);
}
