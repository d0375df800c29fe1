// An agent on Vercel's AI SDK that appends each turn's messages to its history.
import { createInterface } from "node:readline";
import { anthropic } from "@ai-sdk/anthropic";
import { stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const inputSchema = z.object({ city: z.string() });
const tools = { get_forecast: tool({ description: "The weather in a city.", inputSchema, execute: async () => "Sunny." }) };
const messages = [];
for await (const line of createInterface({ input: process.stdin })) {
  messages.push({ role: "user", content: line });
  const result = streamText({ model: anthropic("claude-fable-5-1"), tools, stopWhen: stepCountIs(50), messages });
  messages.push(...(await result.response).messages);
}
