// node ai_sdk.mjs URL PROVIDER PICTURE: a streamed tool loop and a second turn, printed as JSON.
import { readFileSync } from "node:fs";
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [url, provider, picture] = process.argv.slice(2);
const settings = { baseURL: `${url}/v1`, apiKey: "unused" };
const model = {
  responses: createOpenAI(settings)("any"),
  chat: createOpenAI(settings).chat("any"),
  anthropic: createAnthropic(settings)("any"),
}[provider];
const animals = [];
const feeding_time = tool({
  description: "Look up when an animal is fed.",
  inputSchema: z.object({ animal: z.enum(["dog", "cat", "bird", "horse"]) }),
  execute: ({ animal }) => animals.push(animal) && `The ${animal} is fed at 7 o'clock.`,
});
const onError = ({ error }) => {
  console.error(error);
  process.exit(1);
};

const content = [{ type: "image", image: readFileSync(picture) }, { type: "text", text: "When is this animal fed?" }];
const messages = [{ role: "user", content }];
const first = streamText({ model, messages, tools: { feeding_time }, stopWhen: stepCountIs(2), onError });
const answer = await first.text;
messages.push(...(await first.response).messages, { role: "user", content: "Which animal was it? Answer in one word." });
const later = await streamText({ model, messages, onError }).text;
console.log(JSON.stringify({ animals, answer, later }));
