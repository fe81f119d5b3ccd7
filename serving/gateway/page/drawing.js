// The gateway's status, as elements.

const ORDER = ["running", "parked", "host", "store", "stopped"];
const $ = id => document.getElementById(id);

// Strings become text nodes, so nothing that a server or a file says is ever read as HTML.
function make(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), {className});
  element.append(...children.filter(Boolean));
  return element;
}

// Redraws only the items that have changed, so that a selection, the focus or an opened log stays.
function update(parent, items, draw) {
  const old = new Map([...parent.children].filter(one => one.source).map(one => [one.source, one]));
  const wanted = items.map(item => {
    const source = JSON.stringify(item), kept = old.get(source);
    old.delete(source);
    return kept ?? Object.assign(draw(item), {source});
  });
  old.forEach(one => one.remove());
  let next = [...parent.children].find(one => one.source) ?? null;
  for (const one of wanted) {
    if (one === next) next = next.nextElementSibling;
    else parent.insertBefore(one, next);
  }
}

function labelled(label, cell) {
  cell.dataset.label = label;
  return cell;
}
const cell = (...children) => make("td", "", ...children);
const number = (label, ...children) => labelled(label, make("td", "number", ...children));
const badge = state => make("span", `state ${state}`, state);
const size = n => n >= 2 ** 30 ? `${(n / 2 ** 30).toFixed(1)} GiB` : `${Math.round(n / 2 ** 20)} MiB`;
const time = s => s >= 1 ? `${s.toFixed(2)} s` : `${Math.round(s * 1000)} ms`;
const count = (n, noun) => `${n} ${noun}${n === 1 ? "" : "s"}`;
const sum = parts => parts.reduce((total, part) => total + part.bytes, 0);
const isFailing = model => Boolean(model.error) && model.state === "stopped";
const spare = server => Math.max(0, server.reserved_bytes - server.gpu_bytes);

function clock(seconds) {
  const then = new Date(seconds * 1000);
  return then.toDateString() === new Date().toDateString() ? then.toLocaleTimeString() : then.toLocaleString();
}

function meter({title, total, parts}) {
  if (!parts) return make("p", "faint", title);
  const reserved = sum(parts.filter(part => part.state === "reserved"));
  const spans = parts.map(({name, state, bytes}) => {
    const share = 100 * bytes / Math.max(total, sum(parts));
    const span = make("span", state, share > 4 && state !== "reserved" && name);
    span.style.width = `${share}%`;
    span.title = `${name}: ${size(bytes)}${state === "reserved" ? " set aside" : ""}`;
    return span;
  });
  const amount = make("span", "faint", ` ${size(sum(parts) - reserved)} of ${size(total)} in use`,
    reserved && `, and ${size(reserved)} set aside (hatched)`);
  return make("div", "meter", make("p", "", title, amount), make("div", "bar", ...spans));
}

function meters(node, named) {
  if (!node.gpus.length) return [{title: `${node.name} has no GPU, so nothing is being swapped there.`}];
  const prefix = named ? `${node.name}, ` : "";
  const servers = Object.entries(node.models).flatMap(([name, model]) => model.replicas.map(one => ({...one, name})));
  const of = (title, total, parts) => ({title: prefix + title, total, parts: parts.filter(part => part.bytes > 0)});
  const cards = node.gpus.map((gpu, index) => of(`GPU ${index}: ${gpu.name}`, gpu.total_bytes, [
    ...servers.filter(one => one.gpus.includes(index)).flatMap(one => [
      {name: one.name, state: one.state, bytes: one.gpu_bytes},
      {name: one.name, state: "reserved", bytes: spare(one)},
    ]),
    {name: "other programs", state: "stopped", bytes: gpu.total_bytes - gpu.usable_bytes},
  ]));
  const images = servers.map(({name, state, host_bytes}) => ({name, state, bytes: host_bytes}));
  return [...cards, of("Host RAM for images", node.host_ram_bytes, images)];
}

function where(server) {
  const gpus = server.gpus.length && `GPU ${server.gpus.join(", ")}`;
  const place = {
    running: gpus || "CPU",
    parked: `host RAM, with its context on ${gpus}`,
    host: "host RAM",
    store: "disk",
  }[server.state];
  return place && [server.node, place].filter(Boolean).join(", ");
}

function serverRow(server) {
  const going = server.moving_to ? [" → ", badge(server.moving_to)] : [];
  const leaving = !server.moving_to && (server.draining || server.retiring) ? [" ", badge("draining")] : [];
  return make("tr", server.replica === undefined ? "" : "replica",
    make("td", "name", server.name, server.pinned && make("span", "faint", " pinned")),
    cell(badge(server.failing ? "failing" : server.state), ...going, ...leaving),
    make("td", "where", where(server)),
    number("On each GPU", server.gpu_bytes && size(server.gpu_bytes),
      spare(server) && make("small", "", `${size(server.reserved_bytes)} set aside`)),
    number("Host RAM", server.host_bytes && size(server.host_bytes)),
    number("In flight", server.in_flight), number("Waiting", server.waiting));
}

function troubleRow({words, tail, open, past, columns}) {
  const log = tail && Object.assign(make("details", "", make("summary", "", "The end of its log"), make("pre", "", tail)), {open});
  const trouble = make("td", "trouble", make("p", past ? "faint" : "bad", words), log);
  return make("tr", "", Object.assign(trouble, {colSpan: columns}));
}

function troubles(model) {
  const tail = model.log_tail, last = model.last_error;
  if (model.error) {
    // The count has a row of its own, so that the next failure leaves a selection in the error.
    const again = model.failures > 1 ? [{words: `It has failed ${model.failures} times in a row.`}] : [];
    return [{words: model.error, tail, open: true}, ...again];
  }
  return last ? [{words: `Last failed at ${clock(model.last_error_time)}: ${last}`, tail, past: true}] : [];
}

function actions(name) {
  const buttons = ["Load", "Unload", "Log"].map(word => {
    const button = Object.assign(make("button", "", word), {ariaLabel: `${word} ${name}`});
    Object.assign(button.dataset, {model: name, action: word.toLowerCase()});
    return button;
  });
  return make("td", "actions", ...buttons);
}

// The model's own row keeps its buttons while its figures change, so that no click is lost.
function drawModel(body, name, model, replicas, complaint) {
  const figures = serverRow({...model, name, replica: undefined, failing: isFailing(model)});
  const [row] = body.rows;
  [...figures.cells].forEach((one, index) => one.isEqualNode(row.cells[index]) || row.cells[index].replaceWith(one));
  const said = [...troubles(model), ...complaint ? [{words: complaint}] : []];
  update(body, [...replicas.length > 1 ? replicas : [], ...said],
    item => item.words ? troubleRow({...item, columns: 8}) : serverRow(item));
}

function drawModels({nodes, models}, complaints) {
  const named = nodes.length > 1, names = Object.keys(models);
  const rank = name => isFailing(models[name]) ? -1 : ORDER.indexOf(models[name].state);
  if (names.length > 20) names.sort((a, b) => rank(a) - rank(b));
  update($("models"), names, name => make("tbody", "", make("tr", "", ...Array.from({length: 7}, () => cell()), actions(name))));
  names.forEach((name, index) => {
    const replicas = nodes.flatMap(node => (node.models[name]?.replicas ?? [])
      .filter(one => one.state !== "stopped" || one.moving_to)
      .map(one => ({...one, name: `replica ${one.replica}`, node: named && node.name})));
    const model = {...models[name], node: named && models[name].node};
    drawModel($("models").tBodies[index], name, model, replicas, complaints.get(name));
  });
}

function swapRows(swap) {
  const steps = Object.entries(swap.steps).filter(([, s]) => s >= 0.001).map(([step, s]) => `${step} ${time(s)}`);
  const bytes = Object.entries(swap.bytes ?? {}).filter(([, n]) => n).map(([what, n]) => `${what} ${size(n)}`);
  const row = make("tr", "",
    cell(clock(swap.time)), make("td", "name", swap.model),
    cell(badge(swap.from), " → ", badge(swap.error ? "failing" : swap.to)),
    number("Took", time(swap.seconds)), number("Request waited", swap.waited_s && time(swap.waited_s)),
    cell(swap.why), make("td", "faint", [steps, bytes].map(part => part.join(", ")).filter(Boolean).join("; ")));
  return make("tbody", "", row, swap.error && troubleRow({words: swap.error, columns: 7}));
}

// `complaints` has, by model, why the last press of one of its buttons failed.
function draw(status, complaints) {
  update($("memory"), status.nodes.flatMap(node => meters(node, status.nodes.length > 1)), meter);
  drawModels(status, complaints);
  update($("swaps"), status.swaps, swapRows);
  $("swaps").hidden = !($("no-swaps").hidden = status.swaps.length > 0);
}

function summary({nodes, models, problems}) {
  const rows = Object.values(models), failing = rows.filter(isFailing).length;
  const running = rows.filter(model => model.state === "running").length;
  const gpus = nodes.reduce((total, node) => total + node.gpus.length, 0);
  const text = `${running} of ${count(rows.length, "model")} running${failing ? ` and ${failing} failing` : ""}, ` +
    `on ${count(nodes.length, "machine")} with ${count(gpus, "GPU")}.`;
  return {text: problems.length ? `${text} Unhealthy: ${problems.join("; ")}` : text, bad: failing + problems.length > 0};
}
