"use strict";

const LISTED_MATCHES = 5;
const collator = new Intl.Collator("en", { numeric: true });
const count = (number) => number.toLocaleString("en");
const wanted = (input) => input.value.trim().toLowerCase();
const models = [...document.querySelectorAll(".model-details")];

function element(tag, textContent, className = "") {
  return Object.assign(document.createElement(tag), { textContent, className });
}

function modelItem(model, note = "") {
  const item = element("li", note);
  item.prepend(Object.assign(element("a", model.dataset.model), { href: `#${model.id}` }));
  return item;
}

// A table holds every row, and lays out only as many as have been asked for.
function enableTable(box) {
  const body = box.querySelector("tbody");
  const filter = box.querySelector("input");
  const more = box.querySelector(".more");
  const page = Number(box.dataset.page);
  let rows = [...body.rows, ...(box.querySelector("template")?.content.children ?? [])];
  let limit = page;
  const texts = new Map();

  // Remembered, since reading 90,000 rows on every keystroke would be felt.
  function textOf(row) {
    if (!texts.has(row)) {
      let text = "";
      for (let cell = row.firstChild; cell; cell = cell.nextSibling) text += `${cell.textContent}\n`;
      texts.set(row, text.toLowerCase());
    }
    return texts.get(row);
  }

  function show() {
    const query = wanted(filter);
    const kept = query ? rows.filter((row) => textOf(row).includes(query)) : rows;
    const shown = new DocumentFragment();
    kept.slice(0, limit).forEach((row) => shown.append(row));
    more.hidden = !query && rows.length <= page;
    more.firstChild.textContent = `${count(shown.childElementCount)} of ${count(kept.length)} rows.`;
    more.lastChild.hidden = kept.length <= limit;
    body.replaceChildren(shown);
  }

  function sort(header) {
    const figures = header.classList.contains("figure");
    const before = header.getAttribute("aria-sort");
    const descending = before ? before === "ascending" : figures;
    const keyed = rows.map((row) => {
      const text = row.cells[header.cellIndex].textContent;
      return { row, key: figures ? parseFloat(text.replaceAll(",", "")) : text };
    });
    const order = figures ? (a, b) => a - b : collator.compare;
    // Cells with no figure go last, whichever the direction.
    keyed.sort(
      (a, b) =>
        Number.isNaN(a.key) - Number.isNaN(b.key) || (descending ? -1 : 1) * order(a.key, b.key),
    );
    rows = keyed.map(({ row }) => row);
    box.querySelector("[aria-sort]")?.removeAttribute("aria-sort");
    header.setAttribute("aria-sort", descending ? "descending" : "ascending");
    show();
  }

  for (const header of box.querySelectorAll("th")) {
    header.addEventListener("click", () => sort(header));
  }
  filter.hidden = rows.length <= 2 * page;
  filter.addEventListener("input", () => {
    limit = page;
    show();
  });
  more.lastChild.addEventListener("click", () => {
    limit *= 4;
    show();
  });
  let onScreen;
  addEventListener("beforeprint", () => {
    [onScreen, limit] = [limit, Infinity];
    show();
  });
  addEventListener("afterprint", () => {
    limit = onScreen;
    show();
  });
  show();
}

// Paper cannot be unfolded.
function unfoldForPrint() {
  const folded = [...document.querySelectorAll("details:not([open])")];
  const setOpen = (open) => folded.forEach((details) => (details.open = open));
  setOpen(true);
  addEventListener("afterprint", () => setOpen(false), { once: true });
}

// Many systems hide scroll bars, so a frame that holds more than it shows says so.
function enableScrollCue(frame) {
  const cue = element("p", "", "note cue");
  frame.after(cue);
  const observer = new ResizeObserver(() => {
    const wide = frame.scrollWidth > frame.clientWidth + 8;
    const tall = frame.scrollHeight > frame.clientHeight + 8;
    cue.textContent = `${wide ? "↔ " : ""}${tall ? "↕ " : ""}Scroll for more`;
    cue.hidden = !wide && !tall;
  });
  [frame, frame.firstElementChild].forEach((each) => observer.observe(each));
}

function unfold(node) {
  for (let up = node; (up = up.parentElement.closest("details")); ) up.open = true;
}

// Scrolls a family within its own frame, and leaves the page where it is.
function centre(node) {
  unfold(node);
  const frame = node.closest(".scroll");
  const [inner, outer] = [node, frame].map((each) => each.getBoundingClientRect());
  frame.scrollLeft += inner.left + inner.width / 2 - outer.left - outer.width / 2;
  frame.scrollTop += inner.top + inner.height / 2 - outer.top - outer.height / 2;
}

function enableSearch(input) {
  const nodes = [...document.querySelectorAll(".node")];
  const found = document.querySelector("#found");
  const results = document.querySelector("#results");
  let matches = [];
  let place = -1;

  input.addEventListener("input", () => {
    const query = wanted(input);
    matches[place]?.classList.remove("current");
    matches = nodes.filter((node) =>
      node.classList.toggle("match", !!query && node.dataset.name.toLowerCase().includes(query)),
    );
    place = -1;
    document.body.classList.toggle("searching", !!query);
    const named = query ? models.filter((m) => m.dataset.model.toLowerCase().includes(query)) : [];
    const hint = matches.length > 1 ? " Enter steps through them." : "";
    found.textContent = query && `${count(named.length)} of ${count(models.length)} models.${hint}`;
    results.replaceChildren(...named.slice(0, LISTED_MATCHES).map((model) => modelItem(model)));
    for (const filter of document.querySelectorAll(".table input")) {
      filter.value = input.value;
      filter.dispatchEvent(new Event("input"));
    }
    for (const graph of document.querySelectorAll(".family")) {
      const node = graph.querySelector(query ? ".match" : ".node.first");
      if (node) centre(node);
    }
  });
  input.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || !matches.length) return;
    matches[place]?.classList.remove("current");
    place = (place + 1) % matches.length;
    matches[place].classList.add("current");
    unfold(matches[place]);
    matches[place].scrollIntoView({ block: "center", inline: "center" });
  });
  document.querySelectorAll(".node.first").forEach(centre);
}

// The models that the given kinds of link lead to, nearest first. Copies share their descendants.
function below(start, kinds) {
  const linked = (model, kind) =>
    model.dataset[kind].split(" ").flatMap((id) => document.getElementById(id) ?? []);
  const seen = new Set([start]);
  for (const model of seen) linked(model, "copies").forEach((copy) => seen.add(copy));
  const own = seen.size;
  for (const model of seen) {
    for (const kind of [...kinds, "copies"]) linked(model, kind).forEach((next) => seen.add(next));
  }
  return [...seen].slice(own);
}

function listDescendants(box) {
  const model = document.getElementById(box.dataset.of);
  const all = model ? below(model, ["measured", "declared"]) : [];
  if (!all.length) return box.append(element("p", "None known."));
  const measured = new Set(below(model, ["measured"]));
  const list = element("ul", "", "chips scroll");
  list.append(...all.map((each) => modelItem(each, measured.has(each) ? "" : " (declared)")));
  if (all.length > 1) box.append(element("p", `${count(all.length)}, nearest first:`));
  box.append(list);
}

// The address names what is on show, so that Back works and a link to it can be shared.
function enableDetails(dialog) {
  const shown = dialog.querySelector("#shown");
  const back = dialog.querySelector("#back");
  let opener = null;
  let start = null;

  function route() {
    const template = document.getElementById(location.hash.slice(1));
    if (!(template instanceof HTMLTemplateElement)) return dialog.close();
    shown.replaceChildren(template.content.cloneNode(true));
    shown.querySelectorAll(".descendants").forEach(listDescendants);
    if (!dialog.open) {
      start = template;
      dialog.showModal();
    }
    back.disabled = template === start;
    shown.focus({ preventScroll: true });
    dialog.scrollTop = 0;
  }

  document.querySelector("main").addEventListener("click", (event) => {
    opener = event.target.closest("a");
  });
  dialog.addEventListener("close", () => {
    if (dialog.open) return;
    if (location.hash) history.pushState(null, "", location.href.split("#")[0]);
    opener?.focus({ preventScroll: true });
  });
  dialog.addEventListener("click", (event) => {
    if (event.target === dialog || event.target.id === "close") dialog.close();
  });
  back.addEventListener("click", () => history.back());
  addEventListener("hashchange", route);
  route();
}

document.querySelectorAll(".table").forEach(enableTable);
document.querySelectorAll(".scroll").forEach(enableScrollCue);
document.querySelectorAll(".descendants").forEach(listDescendants);
document.querySelectorAll("#search").forEach(enableSearch);
document.querySelectorAll("dialog").forEach(enableDetails);
addEventListener("beforeprint", unfoldForPrint);
