// The tabletop simulator, as in adapters/tabletop/world.py. A test holds the two equal.

export const SIZE = 64;
export const COLOURS = ["red", "green", "blue"];
export const SPEED = 0.03;
const RADII = [0.075, 0.09, 0.09, 0.09];
const LIGHTNESS = [1, 2, 2, 2];
const BACKGROUND = [24, 26, 32];
const PAINTS = [
  [245, 245, 245],
  [230, 50, 50],
  [50, 200, 70],
  [60, 90, 240],
];
const TOLERANCE = 1e-4;

export const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const distance = (a, b) => Math.hypot(a[0] - b[0], a[1] - b[1]);
const overlap = (scene, i, j) => (i === j ? -1 : RADII[i] + RADII[j] - distance(scene[i], scene[j]));
const deepest = (scene) => Math.max(...scene.flatMap((_, i) => scene.map((_, j) => overlap(scene, i, j))));
const inside = (scene) => scene.map((centre, i) => centre.map((value) => clamp(value, RADII[i], 1 - RADII[i])));

export function scatter(clearance = 0.04) {
  for (;;) {
    const place = (margin) => margin + Math.random() * (1 - 2 * margin);
    const scene = RADII.map((radius) => [place(radius + clearance), place(radius + clearance)]);
    if (deepest(scene) <= -clearance) return scene;
  }
}

export function advance(before, action) {
  let scene = inside(
    before.with(
      0,
      before[0].map((value, axis) => value + SPEED * clamp(action[axis], -1, 1)),
    ),
  );
  for (let round = 0; round < 200 && deepest(scene) > TOLERANCE; round++) {
    const push = (i, j, axis) => {
      const share = (Math.max(overlap(scene, i, j), 0) * LIGHTNESS[i]) / (LIGHTNESS[i] + LIGHTNESS[j]);
      return ((scene[i][axis] - scene[j][axis]) * share) / Math.max(distance(scene[i], scene[j]), 1e-6);
    };
    const moved = (i, axis) => scene.reduce((value, _, j) => value + push(i, j, axis), scene[i][axis]);
    scene = inside(scene.map((_, i) => [moved(i, 0), moved(i, 1)]));
  }
  return scene;
}

export const touches = (scene, colour) => overlap(scene, 0, 1 + colour) >= -TOLERANCE;

/** RGB bytes, row by row. */
export function render(scene) {
  const pixels = new Uint8ClampedArray(SIZE * SIZE * 3);
  for (let index = 0; index < SIZE * SIZE; index++) {
    const point = [((index % SIZE) + 0.5) / SIZE, (Math.floor(index / SIZE) + 0.5) / SIZE];
    const cover = scene.map((centre, i) => clamp((RADII[i] - distance(point, centre)) * SIZE + 0.5, 0, 1));
    const mix = (ground, channel) =>
      PAINTS.reduce((sum, paint, i) => sum + cover[i] * (paint[channel] - ground), ground);
    pixels.set(BACKGROUND.map(mix), 3 * index);
  }
  return new Uint8Array(pixels.buffer);
}

/** Where the white pusher is in a picture, or null if it is not there. */
export function findPusher(pixels) {
  let [x, y, count] = [0, 0, 0];
  for (let index = 0; index < SIZE * SIZE; index++) {
    if (Math.min(pixels[3 * index], pixels[3 * index + 1], pixels[3 * index + 2]) < 160) continue;
    [x, y, count] = [x + (index % SIZE) + 0.5, y + Math.floor(index / SIZE) + 0.5, count + 1];
  }
  return count ? [x / count / SIZE, y / count / SIZE] : null;
}
