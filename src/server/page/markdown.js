// Shows a reply. A model may write anything, so its HTML stays text, an image becomes a link, and a
// link must lead to the web or to mail. The Content-Security-Policy is a second fence.

function makeRenderer() {
  const renderer = window.markdownit({ html: false, breaks: true });
  const { rules } = renderer.renderer;
  const { escapeHtml } = renderer.utils;
  const linkTo = url => `<a href="${escapeHtml(url)}" target="_blank" rel="noopener noreferrer">`;
  renderer.validateLink = url => /^(https?:\/\/|mailto:)/i.test(url);
  rules.link_open = (tokens, index) => linkTo(tokens[index].attrGet("href"));
  rules.image = (tokens, index) => {
    const image = tokens[index];
    return `${linkTo(image.attrGet("src"))}${escapeHtml(image.content || "image")}</a>`;
  };
  rules.fence = rules.code_block = (tokens, index) => {
    const { info, content } = tokens[index];
    return `<div class="code"><div><span>${escapeHtml(info.trim().split(/\s/)[0])}</span>` +
      `<button aria-label="Copy the code">Copy</button></div>` +
      `<pre><code>${escapeHtml(content)}</code></pre></div>`;
  };
  // The policy forbids the style attribute that aligns a cell.
  rules.th_open = rules.td_open = (tokens, index) => {
    const side = tokens[index].attrGet("style")?.match(/right|center/)?.[0] ?? "";
    return `<${tokens[index].tag} class="${side}">`;
  };
  return renderer;
}

// A build that did not find the library shows plain text.
const renderer = window.markdownit ? makeRenderer() : null;

// Blocks that have not changed stay, so that one can select and scroll them while a reply grows.
export function showMarkdown(element, text) {
  if (!renderer) {
    element.classList.add("plain");
    element.textContent = text;
    return;
  }
  const template = document.createElement("template");
  template.innerHTML = renderer.render(text);
  const blocks = [...template.content.children];
  const shown = [...element.children];
  let same = 0;
  while (blocks[same]?.isEqualNode(shown[same] ?? null)) ++same;
  shown.slice(same).forEach(block => block.remove());
  element.append(...blocks.slice(same));
}
