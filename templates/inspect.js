// The page of `mpkc inspect --html`. A model's names reach it as text nodes only, never as markup.
"use strict";

const NONE = 0xffffffff;
const PAGE_ROWS = 128;  // of a table, until more are asked for
const BOX = {width: 250, height: 34, across: 266, down: 48, margin: 44};
const QUEUE_MARGIN = 30, MAX_CANVAS_WIDTH = 8192;
const COLOURS = ["#bfe3c6", "#a9c9f5", "#ffd29b", "#dcc6f2", "#f7b8b8", "#a8e3e0", "#efe7a0", "#d5d9e0", "#f3c4e3"];

const byId = id => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const figure = number => number.toLocaleString("en");
let step, cell;

function make(tag, attributes, ...children) {
  const isDrawn = ["g", "rect", "text", "path", "title"].includes(tag);
  const element = isDrawn ? document.createElementNS(byId("graph").namespaceURI, tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else element.setAttribute(name, value);
  }
  element.append(...children);
  return element;
}

const row = (tag, cells) => make("tr", {}, ...cells.map(cell => make(tag, {}, cell)));
const link = (text, onclick) => make("button", {onclick}, text);
const nodeLink = node => link(step.nodes[node].name, () => showNode(node));
const eventLink = event => event === NONE ? "–" : link(`event ${event}`, () => showEvent(event));
const workerLink = worker => worker === NONE ? "just in time" : link(`worker ${worker}`, () => showWorker(worker));

async function inflate(columns) {
  const entries = Object.entries(columns).map(async ([name, text]) => {
    const bytes = Uint8Array.from(atob(text), character => character.charCodeAt(0));
    const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
    return [name, new Uint32Array(await new Response(stream).arrayBuffer())];
  });
  return Object.fromEntries(await Promise.all(entries));
}

function grouped(column, count) {
  const groups = Array.from({length: count}, () => []);
  column.forEach((value, task) => groups[value]?.push(task));
  return groups;
}

async function showStep(number) {
  const raw = data.steps[number], [tasks, events] = await Promise.all([raw.tasks, raw.events].map(inflate));
  if (number !== byId("step").selectedIndex) return;  // another was chosen meanwhile
  const kinds = [...new Set(raw.nodes.map(node => node.kind))];
  const colourOf = kind => COLOURS[kinds.indexOf(kind) % COLOURS.length];
  step = {
    nodes: raw.nodes.map(node => ({...node, colour: colourOf(node.kind)})),
    tasks,
    events,
    ofNode: grouped(tasks.operator_index, raw.nodes.length),
    queues: grouped(tasks.worker, data.workers),
    producers: grouped(tasks.trigger_event, events.trigger_count.length),
    consumers: grouped(tasks.wait_event, events.trigger_count.length),
  };
  const whole = {name: "all passes", tasks: tasks.worker.length, events: events.trigger_count.length};
  const passes = (raw.passes.length ? raw.passes : [whole]).map(at => [at.name, figure(at.tasks), figure(at.events)]);
  byId("passes").replaceChildren(row("th", ["after", "tasks", "events"]), ...passes.map(cells => row("td", cells)));
  byId("legend").replaceChildren(...kinds.map(kind => make("span", {style: `background: ${colourOf(kind)}`}, kind)));
  drawGraph();
  showNode(0);
  document.body.dataset.step = number;
}

// Each operator lies one level below the lowest of its inputs.
function drawGraph() {
  const widths = [], drawing = new DocumentFragment(), depthOf = node => step.nodes[node].depth;
  for (const node of step.nodes) {
    node.depth = node.kind === "empty" ? widths.length : Math.max(-1, ...node.inputs.map(depthOf)) + 1;
    node.x = BOX.margin + (widths[node.depth] ??= 0) * BOX.across;
    node.y = 4 + node.depth * BOX.down;
    widths[node.depth]++;
    for (const from of node.inputs.map(input => step.nodes[input])) {
      const middle = BOX.width / 2, side = BOX.height / 2, bend = Math.min(14 * (node.depth - from.depth), 54);
      const d = node.depth === from.depth + 1
          ? `M${from.x + middle} ${from.y + BOX.height} L${node.x + middle} ${node.y}`
          : `M${from.x} ${from.y + side} C${from.x - bend} ${from.y + side} ${node.x - bend} ${node.y + side} ` +
            `${node.x} ${node.y + side}`;
      drawing.append(make("path", {d}));
    }
  }
  const cut = text => text.length > 38 ? `${text.slice(0, 37)}…` : text;
  step.nodes.forEach((node, number) => {
    const choose = () => showNode(number), onkeydown = event => event.key === "Enter" && choose();
    node.box = make("g", {transform: `translate(${node.x} ${node.y})`, tabindex: 0, onclick: choose, onkeydown},
        make("title", {}, node.name),
        make("rect", {width: BOX.width, height: BOX.height, rx: 6, fill: node.colour}),
        make("text", {x: 8, y: 14, "font-weight": "bold"}, `${node.kind} · ${counted(node.task_count, "task")}`),
        make("text", {x: 8, y: 28}, cut(node.name)));
    drawing.append(node.box);
  });
  byId("graph").setAttribute("width", BOX.margin + widths.reduce((a, b) => Math.max(a, b)) * BOX.across);
  byId("graph").setAttribute("height", widths.length * BOX.down);
  byId("graph").replaceChildren(drawing);
}

function drawQueues(marked) {
  const canvas = byId("workers"), room = canvas.parentElement, scale = window.devicePixelRatio;
  const longest = Math.max(1, ...step.queues.map(queue => queue.length));
  const fitting = Math.max(3, Math.min(24, Math.floor((room.clientWidth - QUEUE_MARGIN) / longest)));
  cell = {
    width: Math.min(fitting, MAX_CANVAS_WIDTH / longest),
    height: Math.max(3, Math.min(24, Math.floor(room.clientHeight / data.workers))),
  };
  const width = QUEUE_MARGIN + longest * cell.width, height = data.workers * cell.height;
  Object.assign(canvas, {width: width * scale, height: height * scale});
  Object.assign(canvas.style, {width: `${width}px`, height: `${height}px`});
  const context = canvas.getContext("2d"), gap = Math.min(cell.width, cell.height) > 5 ? 1 : 0;
  context.scale(scale, scale);
  context.textBaseline = "top";
  let leftmost = Infinity;
  step.queues.forEach((queue, worker) => {
    const colourAt = place =>
        marked.has(queue[place]) ? "#111" : step.nodes[step.tasks.operator_index[queue[place]]].colour;
    context.fillStyle = "#5a6678";
    if (cell.height > 12 || worker % 8 === 0) context.fillText(worker, 0, worker * cell.height + 1);
    for (let place = 0, end = 1; place < queue.length; place = end++) {
      while (!gap && end < queue.length && colourAt(end) === colourAt(place)) end++;
      const x = QUEUE_MARGIN + place * cell.width;
      if (marked.has(queue[place])) leftmost = Math.min(leftmost, x);
      context.fillStyle = colourAt(place);
      context.fillRect(x, worker * cell.height, (end - place) * cell.width - gap, cell.height - gap);
    }
  });
  const isHidden = leftmost < room.scrollLeft || leftmost + cell.width > room.scrollLeft + room.clientWidth;
  if (isHidden && leftmost < Infinity) room.scrollLeft = leftmost - room.clientWidth / 2;
}

const counted = (count, thing) => `${figure(count)} ${thing}${count === 1 ? "" : "s"}`;

function taskTable(tasks) {
  const table = make("table", {}, row("th", ["", "on", "waits for", "triggers", "of"]));
  const allTasks = step.tasks, more = link("more", addRows);
  function addRows() {
    for (const task of tasks.slice(table.rows.length - 1, table.rows.length - 1 + PAGE_ROWS)) {
      table.append(row("td", [link(`task ${task}`, () => showTask(task)), workerLink(allTasks.worker[task]),
          eventLink(allTasks.wait_event[task]), eventLink(allTasks.trigger_event[task]),
          link(step.nodes[allTasks.operator_index[task]].kind, () => showNode(allTasks.operator_index[task]))]));
    }
    more.hidden = table.rows.length > tasks.length;
  }
  addRows();
  return tasks.length ? make("div", {}, table, more) : "";
}

// `tasks` are marked in the queues, and their operators in the graph.
function show(title, tasks, ...parts) {
  byId("details").replaceChildren(make("h2", {}, title), ...parts);
  byId("details").scrollTop = 0;
  const nodes = new Set(tasks.map(task => step.tasks.operator_index[task]));
  step.nodes.forEach((node, number) => node.box.classList.toggle("chosen", nodes.has(number)));
  step.marked = new Set(tasks);
  drawQueues(step.marked);
  if (!tasks.length) return;
  const {y} = step.nodes[step.tasks.operator_index[tasks[0]]], room = byId("graph").parentElement;
  if (y < room.scrollTop || y + BOX.height > room.scrollTop + room.clientHeight) room.scrollTop = y - BOX.down * 3;
}

function showNode(number) {
  const node = step.nodes[number], tasks = step.ofNode[number];
  show(node.name, tasks,
      make("p", {}, [node.kind, node.traits].filter(Boolean).join(": ")),
      node.not_fused && make("p", {}, `Not fused: ${node.not_fused}.`),
      ...node.inputs.map(input => make("p", {}, "Reads ", nodeLink(input))),
      node.ir && make("pre", {}, node.ir),
      make("h3", {}, counted(tasks.length, "task")), taskTable(tasks));
}

function showTask(task) {
  const tasks = step.tasks, range = (first, count) => count ? `${first} to ${first + count - 1}` : "–";
  const facts = {
    operator: nodeLink(tasks.operator_index[task]),
    rows: range(tasks.row[task], tasks.rows[task]),
    columns: range(tasks.column[task], tasks.columns[task]),
    on: workerLink(tasks.worker[task]),
    "waits for": tasks.wait_event[task] === NONE ? "no event" : eventLink(tasks.wait_event[task]),
    triggers: tasks.trigger_event[task] === NONE ? "no event" : eventLink(tasks.trigger_event[task]),
  };
  const rows = Object.entries(facts).map(([name, fact]) => make("tr", {}, make("th", {}, name), make("td", {}, fact)));
  show(`Task ${task}`, [task], make("table", {}, ...rows));
}

function showEvent(event) {
  const before = step.producers[event], after = step.consumers[event];
  show(`Event ${event}`, [...before, ...after],
      make("h3", {}, `Fires after ${counted(step.events.trigger_count[event], "task")}`), taskTable(before),
      make("h3", {}, after.length ? `Releases ${counted(after.length, "task")}` : "Ends the step"), taskTable(after));
}

function showWorker(worker) {
  const queue = step.queues[worker];
  show(`Worker ${worker}`, queue, make("h3", {}, `${counted(queue.length, "task")}, in order`), taskTable(queue));
}

byId("workers").onclick = ({offsetX, offsetY}) => {
  const worker = Math.min(Math.floor(offsetY / cell.height), data.workers - 1);
  const task = step.queues[worker][Math.floor((offsetX - QUEUE_MARGIN) / cell.width)];
  if (task === undefined) showWorker(worker);
  else showTask(task);
};
byId("find").oninput = ({target}) => {
  const wanted = target.value.toLowerCase();
  const found = step.nodes.findIndex(node => `${node.name} ${node.kind}`.toLowerCase().includes(wanted));
  if (found >= 0) showNode(found);
};
byId("step").append(...data.steps.map(entry => make("option", {}, entry.title)));
byId("step").onchange = ({target}) => showStep(target.selectedIndex);
window.onresize = () => step && drawQueues(step.marked);
showStep(0);
