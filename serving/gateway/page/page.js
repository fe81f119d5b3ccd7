"use strict";
const ORDER = ["running", "parked", "host", "store", "stopped"];
const $ = id => document.getElementById(id);
let key = "", shown = "";

// Strings become text nodes, so nothing that a server or a file says is ever read as HTML.
function make(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), {className});
  element.append(...children);
  return element;
}
const cell = (...children) => make("td", "", ...children);
const number = text => make("td", "number", text || "");
const badge = state => make("span", `state ${state}`, state);
const size = n => n >= 2 ** 30 ? `${(n / 2 ** 30).toFixed(1)} GiB` : `${Math.round(n / 2 ** 20)} MiB`;
const time = s => s >= 1 ? `${s.toFixed(2)} s` : `${Math.round(s * 1000)} ms`;
const count = (n, noun) => `${n} ${noun}${n === 1 ? "" : "s"}`;

function meter(title, total, parts) {
  parts = parts.filter(part => part.bytes > 0);
  const used = parts.reduce((sum, part) => sum + part.bytes, 0);
  const spans = parts.map(({name, state, bytes}) => {
    const share = 100 * bytes / Math.max(total, used);
    const span = make("span", state, share > 4 ? name : "");
    span.style.width = `${share}%`;
    span.title = `${name}: ${size(bytes)}`;
    return span;
  });
  const amount = make("span", "faint", ` ${size(used)} of ${size(total)}`);
  return make("div", "meter", make("p", "", title, amount), make("div", "bar", ...spans));
}

function meters(node, named) {
  const prefix = named ? `${node.name}, ` : "";
  if (!node.gpus.length) {
    return [make("p", "faint", `${node.name} has no GPU, so nothing is being swapped there.`)];
  }
  const parts = bytes => Object.entries(node.models).map(
    ([name, model]) => ({name, state: model.state, bytes: bytes(model)}));
  const cards = node.gpus.map((gpu, index) => meter(`${prefix}GPU ${index}: ${gpu.name}`, gpu.total_bytes, [
    ...parts(model => model.gpus.includes(index) ? model.gpu_bytes : 0),
    {name: "other programs", state: "stopped", bytes: gpu.total_bytes - gpu.usable_bytes},
  ]));
  return [...cards, meter(`${prefix}Host RAM for images`, node.host_ram_bytes, parts(m => m.host_bytes))];
}

function modelRows([name, model], named) {
  const going = model.moving_to ? [" → ", badge(model.moving_to)] : model.draining ? [" draining"] : [];
  const where = [named && model.pid && model.node, model.gpus.length && `GPU ${model.gpus.join(", ")}`];
  const row = make("tr", model.error ? "continued" : "",
    cell(name, make("span", "faint", model.pinned ? " pinned" : "")),
    cell(badge(model.state), ...going),
    cell(where.filter(Boolean).join(", ")),
    number(model.gpu_bytes && size(model.gpu_bytes)), number(model.host_bytes && size(model.host_bytes)),
    number(model.in_flight), number(model.waiting));
  const error = Object.assign(make("td", "words bad", model.error), {colSpan: 7});
  return model.error ? [row, make("tr", "", error)] : [row];
}

function swapRow(swap) {
  const steps = Object.entries(swap.steps).filter(([, s]) => s >= 0.001).map(([step, s]) => `${step} ${time(s)}`).join(", ");
  return make("tr", "",
    cell(new Date(swap.time * 1000).toLocaleTimeString()), cell(swap.model),
    cell(badge(swap.from), " → ", badge(swap.to)),
    number(time(swap.seconds)), number(swap.waited_s && time(swap.waited_s)), cell(swap.why),
    swap.error ? Object.assign(make("td", "bad", "failed"), {title: swap.error}) : make("td", "words faint", steps));
}

function draw({nodes, models, swaps}) {
  const named = nodes.length > 1, rows = Object.entries(models);
  const running = rows.filter(([, model]) => model.state === "running").length;
  const gpus = nodes.reduce((sum, node) => sum + node.gpus.length, 0);
  say(`${running} of ${count(rows.length, "model")} running, on ${count(nodes.length, "machine")} with ${count(gpus, "GPU")}.`);
  if (rows.length > 20) rows.sort(([, a], [, b]) => ORDER.indexOf(a.state) - ORDER.indexOf(b.state));
  $("memory").replaceChildren(...nodes.flatMap(node => meters(node, named)));
  $("models").replaceChildren(...rows.flatMap(row => modelRows(row, named)));
  $("swaps").replaceChildren(...swaps.map(swapRow));
  if (!swaps.length) $("swaps").append(make("tr", "", make("td", "faint", "None yet")));
}

function say(text, bad = false) {
  Object.assign($("summary"), {textContent: text, className: bad ? "bad" : "faint"});
  shown = "";
}

async function refresh() {
  try {
    const headers = key ? {Authorization: `Bearer ${key}`} : {};
    const response = await fetch("status", {headers, signal: AbortSignal.timeout(5000)});
    const locked = response.status === 401, text = await response.text();
    $("login").hidden = !locked;
    document.querySelector("main").hidden = locked;
    if (locked) return say(key ? "That is not the key." : "This gateway needs its API key.", Boolean(key));
    if (text !== shown) draw(JSON.parse(text));  // an unchanged page keeps what is selected in it
    shown = text;
  } catch {
    say("The gateway does not answer. This is what it last said.", true);
  }
  setTimeout(refresh, 500);
}

$("login").onsubmit = event => {
  event.preventDefault();
  key = $("key").value;
  refresh();
};
refresh();
