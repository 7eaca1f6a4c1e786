// Run by tests/client/test_javascript.py, in a project that has installed the package, against a real server.

import assert from "node:assert/strict";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { createServer, connect as dial } from "node:net";
import { test } from "node:test";
import { Client, ConnectionError, NdArray, ServiceError } from "worldsvc-client";

const { PORT, START_IMAGE, WS_PACKAGE } = process.env;
const WebSocket = WS_PACKAGE ? (await import(WS_PACKAGE)).WebSocket : undefined;
const image = readFileSync(START_IMAGE);
const right = { actions: Array(4).fill([1, 0]) };

async function connect(context, options = {}, port = PORT) {
  const client = await Client.connect(`127.0.0.1:${port}`, { key: "sécret", WebSocket, ...options });
  context.after(() => client.close());
  return client;
}

/** A link to the server that can be cut, and that can lose the server's answers. */
async function relay(context) {
  const sockets = [];
  const link = {
    isDeaf: false,
    cut() {
      link.isDeaf = false;
      for (const socket of sockets) socket.destroy();
    },
  };
  link.server = createServer((near) => {
    const far = dial(PORT, "127.0.0.1");
    sockets.push(near, far);
    near.pipe(far);
    far.on("data", (data) => (link.isDeaf ? link.cut() : near.write(data)));
    for (const socket of [near, far]) socket.on("error", () => {});
  }).listen(0, "127.0.0.1");
  await once(link.server, "listening");
  link.port = link.server.address().port;
  context.after(() => link.server.close() && link.cut());
  return link;
}

test("it opens, steps, forks and rewinds", async (context) => {
  const session = await (await connect(context)).open({ seed: 1, inputs: { image: new Blob([image]) } });
  const mark = await session.mark();
  const fork = await session.fork();
  const [first, second] = await Promise.all([session.step(right), session.step(right, { format: "jpeg" })]);
  assert.deepEqual([first.index, second.index, first.frames[3].shape], [0, 1, [64, 64, 3]]);
  assert.deepEqual([...second.frames[0].subarray(0, 2)], [0xff, 0xd8]);
  assert.notDeepEqual(first.frames[0], first.frames[3]);
  const asArray = { actions: new NdArray(Float32Array.from(right.actions.flat()), [4, 2]) };
  assert.deepEqual((await fork.step(asArray)).frames, first.frames);
  await session.rewind(mark);
  assert.deepEqual((await session.step(right)).frames, first.frames);
  const { latents } = (await session.step(right, { outputs: ["latents"] })).outputs;
  assert.ok(latents.data instanceof Float32Array && latents.data.every(Number.isFinite));
});

test("a refusal names its cause, and loses nothing", async (context) => {
  const client = await connect(context);
  const session = await client.open({ inputs: { image } });
  await assert.rejects(session.step({ actions: [1] }), { name: "ServiceError", code: "bad_input", field: "actions" });
  await assert.rejects(session.reset({ inputs: { image: new Uint8Array(65 << 20) } }), { code: "too_large" });
  await assert.rejects(client.fetch("v1/videos/none"), { code: "unknown_video" });
  await assert.rejects(connect(context, { key: "wrong" }), ServiceError);
  assert.equal((await session.step(right)).index, 0);
  await session.close();
  await session.close();
  await assert.rejects(client.attach(session.id), { code: "unknown_session" });
});

test("another client attaches, watches and takes turns", async (context) => {
  const mine = await (await connect(context)).open({ model: "puppet" });
  const theirs = await (await connect(context)).attach(mine.id);
  const watched = (await theirs.watch())[Symbol.asyncIterator]();
  await mine.step();
  assert.equal((await watched.next()).value.index, 0);
  assert.equal((await theirs.step()).index, 1);
  assert.equal((await mine.step()).index, 2);
});

test("a request whose answer is lost is carried out once", async (context) => {
  const link = await relay(context);
  const client = await connect(context, {}, link.port);
  const states = [];
  client.addEventListener("statechange", () => states.push(client.state));
  const session = await client.open({ model: "puppet" });
  link.isDeaf = true;
  assert.deepEqual([...(await session.step()).outputs.actions.data], [1]);
  assert.deepEqual([...(await session.step()).outputs.actions.data], [2]);
  assert.deepEqual(states, ["reconnecting", "connected"]);
});

test("a stream keeps its controls across a lost socket, and stops with its loop", async (context) => {
  const link = await relay(context);
  const session = await (await connect(context, {}, link.port)).open({ inputs: { image } });
  const stream = await session.stream({ fps: 0 });
  const input = stream.push(right);
  let count = 0;
  for await (const chunk of stream) {
    assert.equal(chunk.input, input);
    if (++count === 3) link.cut();
    if (count === 30) break;
  }
  assert.ok((await session.step(right)).index >= 30);
});

test("a slow reader gets fresh chunks, and a refused input ends the stream", async (context) => {
  const session = await (await connect(context)).open({ inputs: { image } });
  const stream = await session.stream({ fps: 0 });
  stream.push(right);
  const read = async () => {
    for await (const chunk of stream) {
      if (chunk.skipped_chunks) stream.push({ actions: [1] });
      else await new Promise((resolve) => setTimeout(resolve, 500));
    }
  };
  await assert.rejects(read(), { code: "bad_input" });
  await session.step(right);
});

test("a token is renewed when it expires", async (context) => {
  const site = await connect(context);
  const body = JSON.stringify({ model: "puppet", user: "ann", expires_in: 2 });
  const key = async () => (await (await site.fetch("/v1/tokens", { method: "POST", body })).json()).token;
  const visitor = await connect(context, { key });
  const session = await visitor.open();
  await once(visitor, "statechange");
  assert.equal((await session.step()).index, 0);
});

test("it gives up after reconnectFor", async (context) => {
  const link = await relay(context);
  const client = await connect(context, { reconnectFor: 0.2 }, link.port);
  const session = await client.open({ model: "puppet" });
  link.server.close();
  link.cut();
  await assert.rejects(session.step(), ConnectionError);
  assert.equal(client.state, "closed");
});
