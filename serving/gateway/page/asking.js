// Talking to the gateway: the key, the one loop that polls, and the buttons.

const POLL_MS = 500, PATIENCE_MS = 5000;
const complaints = new Map();
let key = "", mayOperate = true, logged = null, wake = () => {};
try {
  key = sessionStorage.getItem("key") ?? "";
} catch {}  // storage may be turned off

function ask(path, options = {signal: AbortSignal.timeout(PATIENCE_MS)}) {
  // A header holds bytes, and the gateway compares those of UTF-8.
  const bytes = String.fromCharCode(...new TextEncoder().encode(key));
  return fetch(path, {...options, headers: key ? {Authorization: `Bearer ${bytes}`} : {}});
}

const about = (name, action) => `admin/models/${encodeURIComponent(name)}/${action}`;
const refusal = async response => (await response.json()).error.message;

function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

function say({text, bad}) {
  setText($("summary"), text);
  $("summary").className = bad ? "bad" : "faint";
}

function askForKey(wanted, wasRefused) {
  $("login").hidden = !wanted;
  setText($("wanted"), wanted ?? "");
  const odd = key.match(/[^ -~]|^["']/u);
  const hint = odd ? ` It has the character ${odd[0]}, which may have come from copying it.` : "";
  setText($("refusal"), wasRefused ? `That is not the key.${hint}` : "");
}

async function followLog() {
  const name = logged, response = await ask(about(name, "log")), box = $("log-text");
  const text = response.ok ? await response.text() : await refusal(response);
  const isSelecting = !getSelection().isCollapsed && box.contains(getSelection().anchorNode);
  if (name !== logged || isSelecting) return;
  const atEnd = box.scrollTop + box.clientHeight >= box.scrollHeight - 4;
  setText(box, text.replace(/\x1b\[[\d;]*[A-Za-z]/g, "") || "It has printed nothing.");
  if (atEnd) box.scrollTop = box.scrollHeight;
}

async function refresh() {
  const used = key;
  let response = mayOperate && await ask("admin/status");
  const isOperator = response && ![401, 403].includes(response.status);
  if (!isOperator) response = await ask("status");
  if (key !== used) return;  // this answer is about the key before
  const locked = response.status === 401, page = document.querySelector("main");
  mayOperate = isOperator || locked;
  page.hidden = locked;
  askForKey(locked ? "API key" : isOperator ? null : "Admin key, to load, unload and read logs", locked && key);
  if (locked) return say({text: "This gateway needs its API key."});
  if (!response.ok) return say({text: await refusal(response), bad: true});
  const status = await response.json();
  page.className = "";
  say(summary(status));
  draw(status, complaints);
  for (const button of $("models").querySelectorAll("button")) {
    const {model, action} = button.dataset, {state, moving_to} = status.models[model];
    const isDone = !moving_to && state === {load: "running", unload: "stopped"}[action];
    button.disabled = !isOperator || isDone || button.ariaBusy === "true";
  }
  if (logged !== null) await followLog();
}

async function poll() {
  for (;;) {
    const woken = new Promise(resolve => wake = resolve);
    await refresh().catch(() => {
      say({text: "The gateway does not answer. This is what it last said.", bad: true});
      document.querySelector("main").className = "stale";
    });
    await Promise.race([woken, new Promise(resolve => setTimeout(resolve, POLL_MS))]);
  }
}

async function operate(button, name, action) {
  complaints.delete(name);
  Object.assign(button, {ariaBusy: "true", disabled: true});
  try {
    const response = await ask(about(name, action), {method: "POST"});
    // A start that failed is told by the model's own status.
    const {error} = await response.json();
    if (error && error.code !== "unavailable") complaints.set(name, error.message);
  } catch {
    complaints.set(name, `The gateway did not answer the ${action}.`);
  }
  button.ariaBusy = null;
  wake();
}

$("models").onclick = ({target}) => {
  const {model, action} = target.dataset;
  if (action === "log") {
    logged = model;
    $("log-title").textContent = `The log of ${model}`;
    $("log-text").textContent = "";
    $("log").showModal();
    wake();
  } else if (action) {
    operate(target, model, action);
  }
};
$("close").onclick = () => $("log").close();
$("log").onclose = () => logged = $("log").open ? logged : null;

$("login").onsubmit = event => {
  event.preventDefault();
  key = $("key").value.trim();
  mayOperate = true;
  try {
    sessionStorage.setItem("key", key);
  } catch {}
  wake();
};
poll();
