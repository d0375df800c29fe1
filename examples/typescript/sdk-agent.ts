// An agent on the official SDK. With --edit it numbers the turns in its system prompt, which breaks its thinking.
import Anthropic from "@anthropic-ai/sdk";

const shouldEdit = process.argv.includes("--edit");
const client = new Anthropic();
const messages: Anthropic.MessageParam[] = [];
const forecast: Anthropic.Tool = {
  name: "forecast",
  description: "The weather at a latitude.",
  input_schema: { type: "object", properties: { latitude: { type: "number" } }, required: ["latitude"] },
};

for (const [turn, question] of ["Will it rain?", "And tomorrow?"].entries()) {
  const system = shouldEdit ? `You forecast the weather. This is turn ${turn}.` : "You forecast the weather.";
  messages.push({ role: "user", content: question });
  while (true) {
    const reply = await client.messages
      .stream({ model: "claude-fable-5-1", max_tokens: 2000, system, tools: [forecast], messages })
      .finalMessage();
    messages.push({ role: "assistant", content: reply.content });
    const calls = reply.content.filter((block) => block.type === "tool_use");
    if (calls.length === 0) break;
    messages.push({
      role: "user",
      content: calls.map((call) => ({ type: "tool_result", tool_use_id: call.id, content: "Sunny." })),
    });
  }
}
