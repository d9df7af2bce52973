// Streams one answer. The proto is read at run time, so there is nothing to generate.

import { fileURLToPath } from "node:url";

import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const [address, prompt] = process.argv.slice(2);
if (process.argv.length !== 4) {
  console.error("Usage: node stream.js HOST:PORT PROMPT");
  process.exit(2);
}

const proto = fileURLToPath(new URL("../../protos/demask/v1/inference.proto", import.meta.url));
// `longs` keeps 64-bit seeds exact, and `defaults` fills in the zeros that protobuf does not send.
const definition = protoLoader.loadSync(proto, { longs: String, enums: String, defaults: true });
const { Inference } = grpc.loadPackageDefinition(definition).demask.v1;
const client = new Inference(address, grpc.credentials.createInsecure());

const metadata = new grpc.Metadata();
if (process.env.DEMASK_API_KEY) metadata.set("authorization", `Bearer ${process.env.DEMASK_API_KEY}`);

const request = { chat: { messages: [{ role: "user", content: prompt }] }, maxTokens: 128 };
try {
  for await (const { commit, ending } of client.generateStream(request, metadata, { deadline: Date.now() + 60_000 })) {
    if (commit) process.stdout.write(commit.text);
    if (ending) {
      process.stdout.write("\n");
      console.error(`${ending.usage.completionTokens} tokens in ${ending.stats.steps} steps`);
    }
  }
} catch (error) {
  console.error(`Error: ${error.message}`);
  process.exitCode = 1;
} finally {
  client.close();
}
