// Requests to the server. Each throws an Error with the server's message and its `status`.

async function call(path, key, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = "Bearer " + key;
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);  // A proxy's answer may not be JSON.
  const message = body?.error?.message ?? `the server answered ${response.status}`;
  throw Object.assign(new Error(message), { status: response.status });
}

export async function modelName(key) {
  return (await (await call("v1/models", key)).json()).data[0].id;
}

// Yields the chunks of a chat completion.
export async function* complete(request, key, signal) {
  const body = JSON.stringify({ ...request, stream: true, stream_options: { include_usage: true } });
  const response = await call("v1/chat/completions", key, { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("the connection was lost");
    const events = (rest + value).split("\n\n");
    rest = events.pop();
    for (const event of events.filter(text => text.startsWith("data: "))) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
