// What the browser keeps. Each conversation has a key of its own, so that tabs do not undo each
// other's work. A browser that forbids storage, or has it full, still holds a conversation.

const CHAT = "moerun.chat.";

// `area` is "localStorage", or "sessionStorage" for what goes when the tab closes.
export function read(area, name) {
  try {
    return JSON.parse(window[area].getItem(name));
  } catch {
    return null;
  }
}

// Returns whether it could.
export function write(area, name, value) {
  try {
    window[area].setItem(name, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

export function newChat() {
  return { id: `${Date.now()}-${Math.random().toString(36).slice(2)}`, messages: [] };
}

export function loadChat(id) {
  const chat = read("localStorage", CHAT + id);
  const isMessage = message => typeof message?.content === "string";
  const isWhole = Array.isArray(chat?.messages) && chat.messages.every(isMessage);
  return isWhole && chat.messages.length > 0 ? chat : null;
}

export function saveChat(chat) {
  return write("localStorage", CHAT + chat.id, { ...chat, time: Date.now() });
}

export function deleteChat(id) {
  if (loadChat(id)) localStorage.removeItem(CHAT + id);
}

// The latest first.
export function savedChats() {
  try {
    const names = Object.keys(localStorage).filter(name => name.startsWith(CHAT));
    const chats = names.map(name => loadChat(name.slice(CHAT.length)));
    return chats.filter(Boolean).sort((first, second) => second.time - first.time);
  } catch {
    return [];
  }
}
