// Parsers for GLB and NPY files. They support only the subset that Rilievo writes.

const COMPONENT_ARRAY_TYPES = { 5123: Uint16Array, 5125: Uint32Array, 5126: Float32Array };
const MM_PER_METRE = 1000;
const FACE_TEXTURE_PX = 1024;
const MAX_SCENE_TEXELS = 8 * FACE_TEXTURE_PX ** 2; // A crowd's textures are reduced, to fit into a phone's GPU memory.
const decodeText = (buffer, start, length) => new TextDecoder().decode(new Uint8Array(buffer, start, length));
const toMillimetres = (values) => values.map((metres) => metres * MM_PER_METRE);

/**
 * Parses a GLB into one mesh in millimetres, at rest: flat arrays `positions` and `normals` (3 values per vertex) and
 * `indices` (3 per triangle), the bounding box's `centre` and `size`, and, if it has a texture, `uv` (2 per vertex) and
 * `image`. `parts`, `targetNames`, `weights` and `animation` are for rig.js.
 */
export async function readGlb(blob) {
  const file = await openGlb(blob);
  const { nodes, meshes, animations: [animation] = [] } = file.gltf;
  return {
    ...(await readMesh(file, [...nodes.keys()])),
    targetNames: meshes[0].extras?.targetNames ?? [],
    weights: meshes[0].weights ?? [],
    animation: animation && {
      times: file.readAccessor(animation.samplers[0].input),
      channels: animation.channels.map(({ sampler, target }) => ({ ...target, values: file.readAccessor(animation.samplers[sampler].output) })),
    },
  };
}

/** Parses the GLB of a group into the scene's `extras`, and `meshes`, a Map from each root node's name to its mesh. */
export async function readGlbScene(blob) {
  const file = await openGlb(blob);
  const { nodes, scenes: [{ nodes: roots, extras }] } = file.gltf;
  const resizeWidth = Math.round(Math.sqrt(MAX_SCENE_TEXELS / roots.length));
  const bitmapOptions = resizeWidth < FACE_TEXTURE_PX ? { resizeWidth, resizeQuality: "medium" } : {};
  const entries = await Promise.all(roots.map(async (root) => [nodes[root].name, await readMesh(file, [root], bitmapOptions)]));
  return { extras, meshes: new Map(entries) };
}

async function openGlb(blob) {
  const buffer = await blob.arrayBuffer();
  const jsonLength = new DataView(buffer).getUint32(12, true);
  const gltf = JSON.parse(decodeText(buffer, 20, jsonLength));
  const readBufferView = ({ bufferView }) => {
    const { byteOffset = 0, byteLength } = gltf.bufferViews[bufferView];
    const start = 28 + jsonLength + byteOffset;
    return buffer.slice(start, start + byteLength);
  };
  const readArray = (source) => new COMPONENT_ARRAY_TYPES[source.componentType](readBufferView(source));
  return { gltf, readBufferView, readArray, readAccessor: (index) => readArray(gltf.accessors[index]) };
}

/** Joins the meshes of the nodes `nodeIndices`, which share one texture. */
async function readMesh({ gltf, readBufferView, readArray, readAccessor }, nodeIndices, bitmapOptions = {}) {
  const readTarget = ({ POSITION }) => {
    const { indices, values } = gltf.accessors[POSITION].sparse;
    return { vertices: readArray(indices), offsets: toMillimetres(new Float32Array(readBufferView(values))) };
  };
  let vertexCount = 0;
  const parts = nodeIndices.flatMap((node) => {
    const { mesh, translation = [0, 0, 0] } = gltf.nodes[node];
    if (mesh === undefined) return [];
    const { attributes, indices, material, targets = [] } = gltf.meshes[mesh].primitives[0];
    const [pivot, start] = [toMillimetres(node ? translation : [0, 0, 0]), vertexCount];
    vertexCount += gltf.accessors[attributes.POSITION].count;
    return {
      ...{ node, material, pivot, start, end: vertexCount, targets: targets.map(readTarget) },
      positions: toMillimetres(readAccessor(attributes.POSITION)).map((value, index) => value + pivot[index % 3]),
      normals: readAccessor(attributes.NORMAL),
      uv: "TEXCOORD_0" in attributes ? readAccessor(attributes.TEXCOORD_0) : [],
      indices: Uint32Array.from(readAccessor(indices), (index) => index + start),
    };
  });
  const joinParts = (name, ArrayType) => {
    const joined = new ArrayType(parts.reduce((length, part) => length + part[name].length, 0));
    parts.reduce((offset, part) => (joined.set(part[name], offset), offset + part[name].length), 0);
    return joined;
  };
  const positions = joinParts("positions", Float32Array);
  const texture = gltf.materials[parts[0].material].pbrMetallicRoughness.baseColorTexture;
  const image = texture && gltf.images[gltf.textures[texture.index].source];
  return {
    ...{ positions, parts, ...computeBounds(positions) },
    normals: joinParts("normals", Float32Array),
    indices: joinParts("indices", Uint32Array),
    uv: image && joinParts("uv", Float32Array),
    image: image && (await createImageBitmap(new Blob([readBufferView(image)], { type: image.mimeType }), bitmapOptions)),
  };
}

/** Returns the `centre` and `size` of the bounding box of `positions`, which has 3 values per point. */
export function computeBounds(positions) {
  const [min, max] = [Array(3).fill(Infinity), Array(3).fill(-Infinity)];
  positions.forEach((value, index) => {
    min[index % 3] = Math.min(min[index % 3], value);
    max[index % 3] = Math.max(max[index % 3], value);
  });
  return { centre: min.map((minimum, axis) => (minimum + max[axis]) / 2), size: min.map((minimum, axis) => max[axis] - minimum) };
}

/** Parses a 2D float32 NPY file into `width`, `height` and row-major `values`. */
export async function readNpy(blob) {
  const buffer = await blob.arrayBuffer();
  const headerLength = new DataView(buffer).getUint16(8, true);
  const [, height, width] = decodeText(buffer, 10, headerLength).match(/'shape': \((\d+), (\d+)\)/).map(Number);
  return { width, height, values: new Float32Array(buffer, 10 + headerLength) };
}
