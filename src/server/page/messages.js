// The elements of one message.
import { showMarkdown } from "./markdown.js";

// The text is never read as markup.
export function add(parent, tag, className, text = "") {
  const element = parent.appendChild(document.createElement(tag));
  element.className = className;
  element.textContent = text;
  return element;
}

export function addButton(parent, className, text, onclick) {
  return Object.assign(add(parent, "button", className, text), { onclick });
}

// A page that came over plain HTTP from another machine has no navigator.clipboard.
function copy(button, text) {
  const fill = event => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill);
  button.textContent = document.execCommand("copy") ? "Copied" : "Not copied";
  document.removeEventListener("copy", fill);
  setTimeout(() => { button.textContent = "Copy"; }, 1500);
}

// `resend` gets the edited text.
export function addQuestion(log, message, resend) {
  const article = add(log, "article", "");
  const show = () => {
    article.replaceChildren();
    add(article, "div", "user", message.content);
    addButton(add(article, "div", "actions"), "changes", "Edit", edit);
  };
  const edit = () => {
    article.replaceChildren();
    const editor = Object.assign(add(article, "textarea", "editor"),
      { value: message.content, rows: 4, ariaLabel: "Edited text" });
    const actions = add(article, "div", "actions");
    addButton(actions, "", "Cancel", show);
    addButton(actions, "changes", "Resend", () => editor.value.trim() && resend(editor.value));
    editor.focus();
  };
  show();
}

// Returns a function that shows the message as it is by then.
export function addReply(log, message, retry) {
  const article = add(log, "article", "assistant");
  const thought = add(article, "details", "");
  add(thought, "summary", "", "Reasoning");
  const reasoning = add(thought, "div", "reasoning");
  const content = add(article, "div", "content");
  const error = add(article, "div", "error");
  const actions = add(article, "div", "actions");
  const rate = add(actions, "span", "rate");
  addButton(actions, "", "Copy", event => copy(event.target, message.content));
  addButton(actions, "changes", "Retry", retry);
  content.onclick = ({ target }) => {
    if (target.matches(".code button")) {
      copy(target, target.closest(".code").querySelector("code").textContent);
    }
  };
  let wasThinking = false;
  const update = () => {
    const isThinking = !message.content;
    if (isThinking !== wasThinking) thought.open = wasThinking = isThinking;
    thought.hidden = !message.reasoning;
    if (reasoning.textContent !== message.reasoning) reasoning.textContent = message.reasoning;
    showMarkdown(content, message.content);
    error.textContent = message.error;
    rate.textContent = [message.rate, message.ending].filter(Boolean).join(", ");
  };
  update();
  return update;
}
