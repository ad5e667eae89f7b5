// Helpers for building DOM nodes, formatting values and encoding the page's state in its URL.
// `page.py` concatenates all scripts into one, so they share a global scope.
"use strict";

// Set `attributes` on `node`, append `children` and return `node`. String children become text nodes.
// Attributes that are false, null or undefined are skipped, and so are falsy children other than 0.
function populateNode(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child || child === 0) node.append(child);
  return node;
}

// Element constructors, named for their namespace.
const html = (tag, attributes = {}, ...children) =>
  populateNode(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  populateNode(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const getById = (id) => document.getElementById(id);

// Replace the children of `node` and return `node`. If an old child had the focus, move the focus to the new
// child with the same `data-key`, or else to the closest focusable ancestor.
function setChildren(node, ...children) {
  const hadFocus = node !== document.activeElement && node.contains(document.activeElement);
  const focusedKey = document.activeElement?.dataset?.key;
  node.replaceChildren();
  populateNode(node, {}, children);
  if (hadFocus) {
    const replacement =
      focusedKey && [...node.querySelectorAll("[data-key]")].find((child) => child.dataset.key === focusedKey);
    (replacement || node.closest("[tabindex]")).focus({ preventScroll: true });
  }
  return node;
}

const DEFINITIONS = JSON.parse(getById("definitions").textContent);

// Return `text` as a glossary term that shows the definition of `name` when it is clicked.
const createTerm = (name, text = name) =>
  html("span", { class: "term", role: "button", tabindex: 0, title: DEFINITIONS[name] }, text);
const createLinkButton = (text, onclick, attributes = {}) =>
  html("button", { type: "button", class: "link", onclick, ...attributes }, text);
const createButton = (text, onclick, attributes = {}) =>
  createLinkButton(text, onclick, { class: "button", ...attributes });
const createNote = (...children) => html("p", { class: "note" }, children);
const createField = (label, control) => html("label", { class: "field" }, html("span", {}, label), control);

function createLegend(entries) {
  const items = entries.filter(Boolean).map((entry) => html("span", {}, entry));
  return html("p", { class: "legend" }, items);
}

// Return a labelled <select>. `options` are [value, text] pairs, in which the value null means "no filter".
function createDropdown(label, options, selectedValue, onchange) {
  if (selectedValue != null && !options.some(([value]) => value === selectedValue))
    options = [...options, [selectedValue, selectedValue]];
  const select = html(
    "select",
    { "data-key": label, onchange: () => onchange(options[select.selectedIndex][0]) },
    options.map(([value, text]) =>
      html("option", { selected: value === (selectedValue ?? null) }, truncateText(text)),
    ),
  );
  return createField(label, select);
}

const formatNumber = (count) => count.toLocaleString("en");
const formatCount = (count, noun) =>
  `${formatNumber(count)} ${count === 1 ? noun : `${noun.replace(/y$/, "ie")}s`}`;

function formatUsd(usd) {
  const precision =
    usd && usd < 0.1 ? { maximumSignificantDigits: 2 } : { minimumFractionDigits: 2, maximumFractionDigits: 2 };
  return `$${usd.toLocaleString("en", precision)}`;
}

function formatDuration(seconds) {
  if (seconds < 100) return `${Math.round(seconds)} s`;
  return seconds < 6000 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

const formatScore = (score, digitCount = 7) => String(Number(score.toPrecision(digitCount))).replace(/^-/, "−");
const capitalizeText = (text) => text[0].toUpperCase() + text.slice(1);
const truncateText = (text) => (text.length > 40 ? `${text.slice(0, 39)}…` : text);
const removeDuplicates = (items) => [...new Set(items)];
const pickFields = (object, names) => Object.fromEntries(names.map((name) => [name, object[name]]));

// Return the truthy `children` with `separator` between them.
const joinChildren = (children, separator) =>
  children.filter(Boolean).map((child, index) => (index ? [separator, child] : child));

// Convert an object of equally long arrays to an array of objects.
function convertToRows(columns) {
  const rows = Object.values(columns)[0].map(() => ({}));
  for (const [name, values] of Object.entries(columns)) rows.forEach((row, index) => (row[name] = values[index]));
  return rows;
}

// The URL fragment, `#/screen?params`, records the open screen and its selection in these fields.
const EXPERIMENT_FIELDS = ["benchmark", "method", "variant", "model"];
const GROUP_FIELDS = [...EXPERIMENT_FIELDS, "problem"];
const POSITION_FIELDS = ["seed", "step", "slot"];
const ANSWER_FIELDS = [...GROUP_FIELDS, ...POSITION_FIELDS];

const buildQuery = (params) => new URLSearchParams(Object.entries(params).filter(([, value]) => value != null));
const buildScreenUrl = (screen, params = {}) => `#/${screen}?${buildQuery(params)}`;

// Record `params` in the URL if `screen` is open, without adding a history entry.
function replaceUrl(screen, params) {
  if (!getById(screen).hidden) history.replaceState(history.state, "", buildScreenUrl(screen, params));
}
