// Bundles the client with its msgpack library, for npm and for the server's page.
// Both copies are committed: npm links a folder without installing its dependencies, and the server needs no Node.

import { readFileSync } from "node:fs";
import { buildSync } from "esbuild";

const licence = readFileSync("node_modules/@msgpack/msgpack/LICENSE", "utf8");
const banner = `/*! Built from clients/javascript/src by \`make javascript\`. It includes @msgpack/msgpack:\n\n${licence}*/`;

for (const outfile of ["dist/worldsvc.js", "../../worldsvc/server/static/worldsvc.js"]) {
  buildSync({
    entryPoints: ["src/index.ts"],
    outfile,
    banner: { js: banner },
    bundle: true,
    format: "esm",
    minifyWhitespace: true,
    target: "es2022",
  });
}
