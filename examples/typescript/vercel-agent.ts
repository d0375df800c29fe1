// An agent on Vercel's AI SDK. With --edit it gains a tool on the second turn, which breaks its thinking.
import { anthropic } from "@ai-sdk/anthropic";
import { type ModelMessage, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const shouldEdit = process.argv.includes("--edit");
const messages: ModelMessage[] = [];
const inputSchema = z.object({ latitude: z.number() });
const tools = {
  forecast: tool({ description: "The weather at a latitude.", inputSchema, execute: async () => "Sunny." }),
  tides: tool({ description: "The tides at a latitude.", inputSchema, execute: async () => "High at noon." }),
};

for (const [turn, question] of ["Will it rain?", "And tomorrow?"].entries()) {
  messages.push({ role: "user", content: question });
  const result = streamText({
    model: anthropic("claude-fable-5-1"),
    system: "You forecast the weather.",
    tools,
    activeTools: shouldEdit && turn === 0 ? ["forecast"] : ["forecast", "tides"],
    stopWhen: stepCountIs(10),
    messages,
  });
  messages.push(...(await result.response).messages);
}
