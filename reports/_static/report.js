// Additions to the theme: scrolling tables and formulas, figure zoom, notebook downloads and search
// highlighting. They must work from file://, where fetch() is unavailable.

const article = document.querySelector("article");
const parameters = new URLSearchParams(location.search);
const MIN_FORMULA_SCALE = 0.7; // A formula that does not fit at this scale scrolls.

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// Wraps `content` in a .frame, whose classes say in which directions it overflows.
function wrapInScrollFrame(content, onResize = () => {}) {
  const scroller = createElement("div", { className: "scroller" });
  const frame = createElement("div", { className: "frame" }, scroller);
  content.replaceWith(frame);
  scroller.append(content);
  const updateOverflowHint = () => {
    const hiddenWidth = scroller.scrollWidth - scroller.clientWidth - scroller.scrollLeft;
    frame.classList.toggle("overflows-right", frame.classList.contains("wide") && hiddenWidth > 1);
  };
  const updateLayout = () => {
    const isWide = content.getBoundingClientRect().width > frame.clientWidth + 1;
    frame.classList.toggle("wide", isWide);
    frame.classList.toggle("tall", scroller.scrollHeight > scroller.clientHeight + 10);
    if (isWide) scroller.tabIndex = 0;
    else scroller.removeAttribute("tabindex");
    onResize(frame.clientWidth);
    updateOverflowHint();
  };
  scroller.addEventListener("scroll", updateOverflowHint, { passive: true });
  new ResizeObserver(() => requestAnimationFrame(updateLayout)).observe(frame);
  updateLayout();
}

// Makes the first column sticky, and any further row-header columns within 60% of `width`.
function pinRowHeaders(table, width) {
  const cells = [...table.querySelectorAll("th, td")];
  cells.forEach((cell) => cell.classList.remove("pinned"));
  const origin = table.getBoundingClientRect().left;
  const boxes = new Map(cells.map((cell) => [cell, cell.getBoundingClientRect()]));
  const [first, ...others] = table.querySelectorAll("tbody > tr:first-child > :is(:first-child, th)");
  if (!first) return;
  const edges = others.map((cell) => boxes.get(cell).right).filter((x) => x - origin < 0.6 * width);
  const edge = Math.max(boxes.get(first).right, ...edges);
  for (const [cell, box] of boxes) {
    if (box.right > edge + 1) continue;
    cell.classList.add("pinned");
    cell.style.setProperty("--left", `${box.left - origin}px`);
  }
}

// Lets display formulas and overlong inline formulas shrink to MIN_FORMULA_SCALE, then scroll.
function fitFormulas() {
  const formulas = [...article.querySelectorAll("mjx-container")].map((formula) => {
    const svg = formula.querySelector("svg");
    const availableWidth = (formula.closest("p") ?? article).clientWidth;
    return { formula, svg, availableWidth, width: svg.getBoundingClientRect().width };
  });
  for (const { formula, svg, availableWidth, width } of formulas) {
    const inline = !formula.hasAttribute("display");
    if (inline && (width <= availableWidth || formula.closest("table"))) continue;
    // A numbered equation spans the page, and MathJax has already set its min-width.
    if (!svg.style.minWidth) svg.style.minWidth = `${MIN_FORMULA_SCALE * width}px`;
    wrapInScrollFrame(formula);
  }
}

function enlargeOnTap(image) {
  const button = createElement("button", { className: "enlarge", title: "Enlarge the figure" });
  image.replaceWith(button);
  button.append(image);
  button.addEventListener("click", () => {
    const enlargedImage = createElement("img", { src: image.src, alt: image.alt });
    const close = createElement("button", { className: "close", textContent: "Close" });
    const dialog = createElement("dialog", { className: "enlarged" }, close, enlargedImage);
    dialog.addEventListener("click", () => dialog.close());
    dialog.addEventListener("close", () => dialog.remove());
    document.body.append(dialog);
    dialog.showModal();
  });
}

// Browsers ignore `download` on a link to a local file, so this loads a script that calls saveNotebook.
function downloadOnClick(link) {
  link.addEventListener("click", (event) => {
    event.preventDefault();
    document.head.append(createElement("script", { src: `${link.href}.js` }));
  });
}

function saveNotebook(name, text) {
  const file = new Blob([text], { type: "application/x-ipynb+json" });
  createElement("a", { href: URL.createObjectURL(file), download: name }).click();
}

// Adds the query to each result's URL as `mark`. Sphinx's own highlighting works on one page load only,
// does not scroll, and corrupts TeX that MathJax has not yet typeset.
function addQueryToResultLinks(results) {
  new MutationObserver(() => {
    localStorage.removeItem("sphinx_highlight_terms");
    for (const link of results.querySelectorAll("li a")) {
      link.search = new URLSearchParams({ mark: parameters.get("q") });
    }
  }).observe(results, { childList: true, subtree: true });
}

function highlightQuery(query) {
  const text = article.textContent.toLowerCase();
  const words = splitQuery(query.toLowerCase());
  for (let word of words) {
    // The search matches stems, so shorten the word until the page contains it.
    while (word.length > 3 && !text.includes(word)) word = word.slice(0, -1);
    _highlightText(article, word, "highlighted");
  }
}

function splitQuery(query) {
  const words = query.split(/[^\p{Letter}\p{Number}_]+/u).filter(Boolean);
  const longWords = words.filter((word) => word.length > 3);
  return longWords.length ? longWords : words;
}

// Returns the first highlight in `section` whose passage has the most query words, preferring prose to code.
function findBestHighlight(section) {
  const marks = [...section.querySelectorAll(".highlighted:not(mjx-container *)")];
  const getScore = (mark) => {
    const passage = mark.closest("p, li, td, th, dt, pre, h1, h2, h3") ?? mark;
    const words = [...passage.querySelectorAll(".highlighted")].map((m) => m.textContent.toLowerCase());
    return new Set(words).size + (mark.closest("pre, details") ? 0 : 0.5);
  };
  return marks.reduce((best, mark) => (getScore(mark) > getScore(best) ? mark : best), marks[0]);
}

// Opens each <details> that hides `element` or its table, and scrolls to `element`.
function revealElement(element, block) {
  for (let details = element; (details = details.parentElement?.closest("details")); ) details.open = true;
  element.closest(".numbered")?.querySelector("details")?.setAttribute("open", "");
  element.scrollIntoView({ block, behavior: "instant" });
}

const getHashTarget = () => document.getElementById(decodeURIComponent(location.hash.slice(1)));

async function initializePage() {
  const header = document.querySelector(".bd-header-article");
  new ResizeObserver(() => article.style.setProperty("--header-height", `${header.offsetHeight}px`)).observe(header);
  for (const table of article.querySelectorAll("table:not(.field-list)")) {
    wrapInScrollFrame(table, (width) => pinRowHeaders(table, width));
  }
  article.querySelectorAll(".cell_output img").forEach(enlargeOnTap);
  addEventListener("hashchange", () => getHashTarget() && revealElement(getHashTarget(), "start"));

  await new Promise((resolve) => addEventListener("load", resolve));
  await window.MathJax?.startup?.promise;
  fitFormulas();
  // Scroll only now that the layout is final.
  const hashTarget = getHashTarget();
  if (parameters.has("mark")) highlightQuery(parameters.get("mark"));
  const mark = findBestHighlight(hashTarget ?? article);
  if (mark) revealElement(mark, "center");
  else if (hashTarget) revealElement(hashTarget, "start");
  document.documentElement.dataset.ready = "";
}

document.querySelectorAll("a.btn-download-source-button[href$='.ipynb']").forEach(downloadOnClick);
const results = document.getElementById("search-results");
if (results) addQueryToResultLinks(results);
else if (article) initializePage();
