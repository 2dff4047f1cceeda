import { element, markdown } from "./markdown.js";

const $ = (id) => document.getElementById(id);
let messages = [];
let running = null;

async function request(path, options = {}) {
  const headers = { "Content-Type": "application/json", Authorization: `Bearer ${$("key").value}` };
  const response = await fetch(path, { headers, ...options });
  if (response.status === 401) $("settings").open = true;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function showModel() {
  try {
    $("model").textContent = (await (await request("v1/models")).json()).data[0].id;
    $("notice").textContent = "";
  } catch (error) {
    $("notice").textContent = error.message;
  }
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const events = (rest + read.value).split("\n\n");
    rest = events.pop();
    for (const event of events.filter((own) => own.startsWith("data: {"))) {
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

function body(asked) {
  const settings = [...new FormData($("sampling"))].filter(([, value]) => value !== "");
  const system = $("system").value.trim() ? [{ role: "system", content: $("system").value }] : [];
  return JSON.stringify({
    ...Object.fromEntries(settings.map(([name, value]) => [name, Number(value)])),
    messages: [...system, ...messages, asked],
    stream: true,
    stream_options: { include_usage: true },
  });
}

function figuresOf({ completion_tokens: tokens }, started, first, cut) {
  const rate = tokens > 1 ? `, ${((1000 * (tokens - 1)) / (performance.now() - first)).toFixed(1)} tokens/s` : "";
  const wait = ((first - started) / 1000).toFixed(2);
  return `${tokens} tokens${rate}, first after ${wait} s${cut ? ", cut off at the token limit" : ""}`;
}

function keepingToTheEnd(change) {
  const log = $("log");
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 60;
  change();
  if (atEnd) log.scrollTop = log.scrollHeight;
}

async function ask(content) {
  const [asked, reply, conversation] = [{ role: "user", content }, { role: "assistant", content: "" }, messages];
  const [user, thought, answer, figures] = ["user", "thought", "answer", "figures"].map((className) =>
    element("div", [], { className }),
  );
  const turn = element("section", [user, thought, answer, figures]);
  [user.textContent, figures.textContent] = [content, "Reading…"];
  $("log").append(turn);
  $("log").scrollTop = $("log").scrollHeight;
  const started = performance.now();
  let first, cut;
  try {
    const response = await request("v1/chat/completions", { method: "POST", body: body(asked), signal: running.signal });
    for await (const { choices: [choice], usage } of chunksOf(response)) {
      if (choice?.delta.role) continue;
      first ??= performance.now();
      cut ||= choice?.finish_reason === "length";
      reply.content += choice?.delta.content ?? "";
      keepingToTheEnd(() => {
        thought.append(choice?.delta.reasoning ?? "");
        answer.replaceChildren(...markdown(reply.content));
        figures.textContent = usage ? figuresOf(usage, started, first, cut) : "";
      });
    }
  } catch (error) {
    figures.textContent = "Stopped";
    if (error.name !== "AbortError") $("notice").textContent = error.message;
    if (!reply.content) {
      turn.remove();
      if (conversation === messages) $("message").value ||= content;
      return;
    }
  }
  conversation.push(asked, reply);
}

$("ask").onsubmit = async (event) => {
  event.preventDefault();
  const content = $("message").value;
  if (running || !content.trim()) return;
  running = new AbortController();
  [$("message").value, $("notice").textContent, $("send").hidden, $("stop").hidden] = ["", "", true, false];
  await ask(content);
  [running, $("send").hidden, $("stop").hidden] = [null, false, true];
  $("message").focus();
};
$("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("ask").requestSubmit();
};
$("stop").onclick = () => running?.abort();
$("clear").onclick = () => {
  messages = [];
  running?.abort();
  $("log").replaceChildren();
  $("notice").textContent = "";
};
$("key").onchange = showModel;
showModel();
