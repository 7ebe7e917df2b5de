"use strict";

const collator = new Intl.Collator("en", { numeric: true });
const count = (number) => number.toLocaleString("en");
const wanted = (input) => input.value.trim().toLowerCase();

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
  show();
}

// Scrolls a graph within its own frame, and leaves the page where it is.
function centre(node) {
  const frame = node.closest(".scroll");
  const [inner, outer] = [node, frame].map((element) => element.getBoundingClientRect());
  frame.scrollLeft += inner.left + inner.width / 2 - outer.left - outer.width / 2;
  frame.scrollTop += inner.top + inner.height / 2 - outer.top - outer.height / 2;
}

function enableSearch(input) {
  const nodes = [...document.querySelectorAll(".node")];
  const found = document.querySelector("#found");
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
    const hint = matches.length > 1 ? " Enter steps through them." : "";
    found.textContent = query && `${count(matches.length)} of ${count(nodes.length)} models.${hint}`;
    for (const filter of document.querySelectorAll(".table input")) {
      filter.value = input.value;
      filter.dispatchEvent(new Event("input"));
    }
    for (const graph of document.querySelectorAll(".graph")) {
      const node = graph.querySelector(query ? ".match" : ".first");
      if (node) centre(node);
    }
  });
  input.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || !matches.length) return;
    matches[place]?.classList.remove("current");
    place = (place + 1) % matches.length;
    matches[place].classList.add("current");
    matches[place].scrollIntoView({ block: "center", inline: "center" });
  });
  document.querySelectorAll(".first").forEach(centre);
}

document.querySelectorAll(".table").forEach(enableTable);
document.querySelectorAll("#search").forEach(enableSearch);
