// @ts-check
// Users' text reaches the page only as text nodes, never as markup.

/** @typedef {{name: string, kind: string, unit?: string, labels?: string[], words?: number, dimensions?: number, example?: string}} Model */

const TYPING_PAUSE_MS = 120;
const MOST_BARS = 12;

/** @type {(id: string) => any} */
const byId = (id) => document.getElementById(id);

/** @type {Model} */
let model;
/** The request under way for each part of the page. @type {Map<string, AbortController>} */
const underWay = new Map();

/** @type {(tag: string, properties: object, ...children: (Node | string)[]) => HTMLElement} */
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** @type {(problem: string) => void} */
function showProblem(problem) {
  Object.assign(byId("problem"), { textContent: problem, hidden: !problem });
}

/**
 * Calls the API and hands the response to `show`. It ends the earlier call to the same route.
 * @type {(route: string, message: object, show: (response: Response) => Promise<void>) => Promise<void>}
 */
async function call(route, message, show) {
  const controller = new AbortController();
  underWay.get(route)?.abort();
  underWay.set(route, controller);
  try {
    const body = JSON.stringify({ model: model.name, ...message });
    const headers = { "Content-Type": "application/json" };
    const response = await fetch(`api/${route}`, { method: "POST", headers, body, signal: controller.signal });
    if (!response.ok) throw new Error((await response.json()).error);
    showProblem("");
    await show(response);
  } catch (error) {
    if (!controller.signal.aborted) showProblem(error instanceof TypeError ? "The server does not answer." : error.message);
  } finally {
    if (underWay.get(route) === controller) underWay.delete(route);
  }
}

/** @type {(share: number) => string} */
const percent = (share) => `${(100 * share).toFixed(1)}%`;

/** @type {(name: HTMLElement, share: number, figure: string) => HTMLElement} */
function bar(name, share, figure) {
  const fill = element("div", { className: "fill" });
  fill.style.width = percent(Math.max(share, 0));
  return element("li", {}, name, element("div", { className: "track" }, fill), element("small", {}, figure));
}

function suggest() {
  const prompt = byId("prompt");
  /** @type {(word: {text: string, probability: number}) => HTMLElement} */
  const chip = ({ text, probability }) => {
    const onclick = () => {
      prompt.value += text;
      suggest();
    };
    const endsWord = /^\p{L}/u.test(text) && /\p{L}$/u.test(prompt.value);
    const shown = `${endsWord ? "…" : ""}${text.trim() || "↵"}`;
    return element("button", { type: "button", onclick }, shown, element("small", {}, percent(probability)));
  };
  return call("next", { prompt: prompt.value, count: 5 }, async (response) => {
    byId("suggestions").replaceChildren(...(await response.json()).suggestions.map(chip));
  });
}

async function write() {
  if (underWay.has("generate")) return underWay.get("generate")?.abort();
  const prompt = byId("prompt").value;
  const [length, temperature] = ["length", "temperature"].map((id) => byId(id).valueAsNumber);
  const seed = Math.floor(Math.random() * 2 ** 32);
  byId("write").textContent = "Stop";
  await call("generate", { prompt, length, temperature, seed, stream: true }, async (response) => {
    byId("given").textContent = prompt;
    byId("written").textContent = "";
    byId("writing").hidden = false;
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let rest = "", read; !(read = await reader.read()).done; ) {
      const lines = (rest + read.value).split("\n");
      rest = lines.pop() ?? "";
      for (const { text, error } of lines.map((line) => JSON.parse(line))) {
        if (error) throw new Error(error);
        byId("written").append(text);
      }
    }
  });
  byId("write").textContent = "Write";
}

function predict() {
  return call("predict", { texts: [byId("text").value] }, async (response) => {
    const ranked = Object.entries((await response.json()).predictions[0].probabilities).sort((a, b) => b[1] - a[1]);
    const name = (/** @type {string} */ label) => element("span", { className: "name" }, label);
    const bars = ranked.slice(0, MOST_BARS).map(([label, share]) => bar(name(label), share, percent(share)));
    byId("probabilities").replaceChildren(...bars);
  });
}

function findNeighbours() {
  const word = byId("word").value.trim();
  /** @type {(neighbour: {word: string, similarity: number}) => HTMLElement} */
  const row = ({ word, similarity }) => {
    const onclick = () => {
      byId("word").value = word;
      findNeighbours();
    };
    return bar(element("button", { type: "button", className: "name", onclick }, word), similarity, similarity.toFixed(3));
  };
  byId("neighbours").replaceChildren();
  if (!word) {
    underWay.get("similar")?.abort();
    return showProblem("");
  }
  return call("similar", { word, count: MOST_BARS }, async (response) => {
    byId("neighbours").replaceChildren(...(await response.json()).neighbours.map(row));
  });
}

/** For each kind of model: its input, what follows typing there, and what the page says of it. */
const KINDS = {
  "language-model": { input: "prompt", update: suggest, about: () => `A language model of ${model.unit}.` },
  classifier: { input: "text", update: predict, about: () => `A classifier with ${model.labels?.length} labels.` },
  vectors: {
    input: "word",
    update: findNeighbours,
    about: () => `Vectors of ${model.dimensions} dimensions for ${model.words?.toLocaleString("en")} words.`,
  },
};

/** @type {(chosen: Model, tab: EventTarget) => void} */
function choose(chosen, tab) {
  model = chosen;
  underWay.forEach((controller) => controller.abort());
  for (const other of byId("models").children) other.setAttribute("aria-pressed", String(other === tab));
  for (const kind in KINDS) byId(kind).hidden = kind !== model.kind;
  byId("about").textContent = KINDS[model.kind].about();
  byId("writing").hidden = true;
  byId("length").value = model.unit === "words" ? 80 : 400;
  byId("word").value ||= model.example ?? "";
  KINDS[model.kind].update();
}

for (const [kind, { input, update }] of Object.entries(KINDS)) {
  let timer = 0;
  byId(input).oninput = () => {
    clearTimeout(timer);
    timer = setTimeout(() => model.kind === kind && update(), TYPING_PAUSE_MS);
  };
  byId(kind).onsubmit = (/** @type {Event} */ event) => {
    event.preventDefault();
    (kind === "language-model" ? write : update)();
  };
}
const showTemperature = () => (byId("temperature-shown").value = byId("temperature").valueAsNumber.toFixed(2));
byId("temperature").oninput = showTemperature;
showTemperature();

const { models, limits } = await (await fetch("api/models")).json();
byId("length").max = limits.length;
const tab = (/** @type {Model} */ each) => element("button", { onclick: ({ target }) => choose(each, target) }, each.name);
byId("models").append(...models.map(tab));
byId("models").firstChild?.click();
