// It must compile against the installed package, and so each expected error must be one.

import { type Chunk, Client, Controls, Screen } from "worldsvc-client";

const client = await Client.connect("127.0.0.1:8000", { key: async () => "token" });
const session = await client.open({ model: "tabletop", inputs: { image: new Blob() } });
const chunk: Chunk = await session.step({ actions: [[0, 0]] }, { format: "jpeg" });
const canvas = document.createElement("canvas");
const stream = await session.stream({ partial: true });
new Controls(stream, canvas).pressedAt(chunk);
for await (const each of stream) new Screen(canvas, session.model.fps).show(each);

// @ts-expect-error
await session.step({}, { format: "png" });
// @ts-expect-error
session.update({});
