// The page: its conversations, its settings, and the reply under way.
import { complete, modelName } from "./api.js";
import { add, addButton, addQuestion, addReply } from "./messages.js";
import { deleteChat, loadChat, newChat, read, saveChat, savedChats, write } from "./storage.js";

const { menu, model, key, configure, clear, chats, log, form, notice, prompt, send, dialog,
        settings } = Object.fromEntries([...document.querySelectorAll("[id]")].map(e => [e.id, e]));

// A tab returns to its own conversation, and a new tab to the latest.
const lastId = read("sessionStorage", "moerun.open");
let chat = (lastId ? loadChat(lastId) : savedChats()[0]) ?? newChat();
let running = null;  // The reply under way: its `chat`, its `reply` and the `controller` that stops it.

function askForKey(error) {
  if (error.status !== 401) return;
  key.hidden = false;
  key.focus();
}

async function showModel() {
  try {
    model.textContent = await modelName(key.value);
  } catch (error) {
    model.textContent = error.message;
    askForKey(error);
    if (error.status === 503) setTimeout(showModel, 1000);
  }
}

function showChats() {
  chats.replaceChildren();
  for (const { id, messages } of savedChats()) {
    const title = messages[0].content.slice(0, 80);
    const row = add(chats, "div", "");
    const choose = () => open(id === chat.id ? chat : loadChat(id) ?? newChat());
    const button = addButton(row, "title", title, choose);
    if (id === chat.id) button.ariaCurrent = "true";
    addButton(row, "", "×", () => forget(id, title)).ariaLabel = `Delete ${title}`;
  }
}

// Returns the function that updates the last reply.
function showMessages() {
  log.replaceChildren();
  let update = null;
  chat.messages.forEach((message, index) => {
    const redo = (...edited) => {
      const dropsNone = index >= chat.messages.length - 2;
      if (dropsNone || confirm("This deletes the later messages. Go on?")) {
        answer([...chat.messages.slice(0, index), ...edited]);
      }
    };
    if (message.role === "user") {
      addQuestion(log, message, content => redo({ role: "user", content }));
    } else {
      update = addReply(log, message, () => redo());
    }
  });
  log.scrollTop = log.scrollHeight;
  return update;
}

function open(other) {
  menu.ariaExpanded = "false";
  if (running?.chat === other) return;
  running?.controller.abort();
  chat = other;
  write("sessionStorage", "moerun.open", chat.id);
  notice.textContent = "";
  showChats();
  showMessages();
  prompt.focus();
}

function forget(id, title) {
  if (!confirm(`Delete "${title}"?`)) return;
  if (id === chat.id) {
    chat.messages = [];  // So that a reply under way does not save it again.
    open(newChat());
  }
  deleteChat(id);
  showChats();
}

function save(which) {
  if (which.messages.length === 0) {
    deleteChat(which.id);
  } else if (!saveChat(which)) {
    notice.textContent = "This chat is not saved: the browser's storage is full or turned off.";
  }
  showChats();
}

function requestFor(messages) {
  const { system, ...fields } = Object.fromEntries(new FormData(settings));
  const request = { messages: system.trim() ? [{ role: "system", content: system }] : [] };
  for (const { role, content, reasoning } of messages) {
    request.messages.push({ role, content, reasoning_content: reasoning || undefined });
  }
  for (const [name, value] of Object.entries(fields).filter(([, text]) => text !== "")) {
    request[name] = name === "enable_thinking" ? value === "true" : Number(value);
  }
  return request;
}

// Each drawing parses the whole reply, so a long one is drawn less often.
function drawing(update) {
  let isDue = false;
  let pause = 0;
  return () => {
    if (isDue) return;
    isDue = true;
    setTimeout(() => {
      const start = performance.now();
      const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
      update();
      if (isAtEnd) log.scrollTop = log.scrollHeight;
      pause = Math.max(30, 4 * (performance.now() - start));
      isDue = false;
    }, pause);
  };
}

async function stream(messages, reply, draw) {
  let start = null;
  let tokens = 0;  // Nearly every piece is one token, and the usage at the end is exact.
  const chunks = complete(requestFor(messages), key.value, running.controller.signal);
  for await (const { choices: [choice], usage } of chunks) {
    const { content, reasoning_content: reasoning } = choice?.delta ?? {};
    reply.content += content ?? "";
    reply.reasoning += reasoning ?? "";
    if (content || reasoning) {
      start ??= performance.now();
      ++tokens;
    }
    tokens = usage?.completion_tokens ?? tokens;
    if (choice?.finish_reason === "length") reply.ending = "cut off at the limit";
    if (tokens > 1 && start !== null) {
      const seconds = Math.max(performance.now() - start, 1) / 1000;
      reply.rate = `${tokens} tokens, ${((tokens - 1) / seconds).toFixed(1)} tok/s`;
    }
    draw();
  }
}

function setRunning(reply) {
  running = reply;
  send.textContent = running ? "Stop" : "Send";
  log.classList.toggle("running", Boolean(running));
}

// Makes the conversation these messages and their reply. If none comes, it stays as it was.
async function answer(messages) {
  if (running) return;
  const own = chat;  // The user may open another meanwhile.
  const before = own.messages;
  const reply = { role: "assistant", content: "", reasoning: "", error: "" };
  own.messages = [...messages, reply];
  notice.textContent = "";
  setRunning({ chat: own, reply, controller: new AbortController() });
  const draw = drawing(showMessages());
  let hasFailed = false;
  try {
    await stream(messages, reply, draw);
  } catch (error) {
    hasFailed = !reply.content && !reply.reasoning;
    reply.ending = "stopped";
    reply.error = error.name === "AbortError" ? "" : error.message;
    askForKey(error);
  }
  setRunning(null);
  if (hasFailed) {
    own.messages = before;
    if (own === chat) giveBack(messages.at(-1), reply.error);
  } else {
    draw();
    save(own);
  }
}

function giveBack(question, why) {
  if (!chat.messages.includes(question)) prompt.value ||= question.content;
  notice.textContent = why;
  showMessages();
}

form.onsubmit = event => {
  event.preventDefault();
  const content = prompt.value;
  if (running) {
    running.controller.abort();
  } else if (content.trim()) {
    prompt.value = "";
    answer([...chat.messages, { role: "user", content }]);
  }
};
prompt.onkeydown = event => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) form.requestSubmit();
};
clear.onclick = () => open(newChat());
menu.onclick = () => { menu.ariaExpanded = String(menu.ariaExpanded !== "true"); };
configure.onclick = () => dialog.showModal();
settings.onsubmit = dialog.onclose = () => {
  write("localStorage", "moerun.settings", Object.fromEntries(new FormData(settings)));
};
key.onchange = () => {
  write("sessionStorage", "moerun.key", key.value);
  showModel();
};
window.onpagehide = () => {
  if (!running) return;
  running.reply.ending = "stopped";
  save(running.chat);
};
// Another tab has changed a conversation.
window.onstorage = () => {
  const saved = loadChat(chat.id);
  if (saved && !running && JSON.stringify(saved.messages) !== JSON.stringify(chat.messages)) {
    chat = saved;
    showMessages();
  }
  showChats();
};

for (const [name, value] of Object.entries(read("localStorage", "moerun.settings") ?? {})) {
  if (settings.elements[name]) settings.elements[name].value = value;
}
key.value = read("sessionStorage", "moerun.key") ?? "";
open(chat);
showModel();
