// Renders model text. `explorer/markup.py` produces the HTML, and only allowlisted parts of it are copied.

const ALLOWED_TAGS = new Set(
  "p em strong code pre ul ol li blockquote hr br table thead tbody tr th td".split(" "),
);
// The classes of highlighted tokens, from `explorer/programs.py`.
const ALLOWED_TOKEN_CLASSES = new Set("keyword string numeral comment symbol added removed".split(" "));
const ALLOWED_MATH_TAGS = new Set(
  `math mrow mi mn mo mtext mspace mfrac msqrt mroot msub msup msubsup munder mover munderover mmultiscripts
   mprescripts mtable mtr mtd mpadded mphantom`.split(/\s+/),
);
const ALLOWED_MATH_ATTRIBUTES = new Set(
  `display displaystyle scriptlevel mathvariant stretchy symmetric largeop movablelimits accent accentunder form
   lspace rspace minsize maxsize linethickness width height depth notation columnspan`.split(/\s+/),
);
const ALLOWED_MATH_STYLES = /^(text-align|justify-items|padding|border|width)/;
// Browsers can be very slow to lay out deeper nesting.
const MAX_DEPTH = 24;
// An inline formula may wrap only after this many characters.
const MIN_WRAP_LENGTH = 10;

// Return a copy of `node` that has only allowed elements, with each placeholder replaced by its formula.
function sanitizeNode(node, formulas, depth = 0) {
  if (node.nodeType === Node.TEXT_NODE) {
    const parts = node.data
      .split(/\ufdd0(\d+)\ufdd1/)
      .map((part, index) => (index % 2 ? renderFormula(formulas[part]) : part));
    // A block formula already ends its line, so drop the white space after it.
    return parts.map((part, index) => (parts[index - 1]?.matches?.(".block") ? part.trimStart() : part));
  }
  if (node.nodeType !== Node.ELEMENT_NODE) return [];
  if (depth > MAX_DEPTH) return sanitizeNode(new Text(node.textContent), formulas);
  const tag = node.localName;
  const children = [...node.childNodes].map((child) => sanitizeNode(child, formulas, depth + 1));
  // A reply's headings must not become part of the page's outline.
  if (/^h\d$/.test(tag)) return html("p", { class: "heading" }, children);
  if (tag === "span" && ALLOWED_TOKEN_CLASSES.has(node.className))
    return html(tag, { class: node.className }, children);
  return ALLOWED_TAGS.has(tag) ? html(tag, { start: node.getAttribute("start") }, children) : children;
}

// Return a copy of the MathML `node` that has only allowed elements, attributes and styles.
function sanitizeMath(node, depth = 0) {
  // \emph produces HTML, which is not drawn inside an <mrow>, so keep only its text.
  if (!(node instanceof MathMLElement)) return node.textContent;
  if (depth > MAX_DEPTH) throw new RangeError();
  const children = [...node.childNodes].map((child) => sanitizeMath(child, depth + 1));
  const tag = ALLOWED_MATH_TAGS.has(node.localName) ? node.localName : "mrow";
  const copy = document.createElementNS("http://www.w3.org/1998/Math/MathML", tag);
  for (const { name, value } of node.attributes)
    if (ALLOWED_MATH_ATTRIBUTES.has(name)) copy.setAttribute(name, value);
  for (const declaration of (node.getAttribute("data-style") ?? "").split(";")) {
    const [property, value] = declaration.split(":").map((part) => part.trim());
    if (ALLOWED_MATH_STYLES.test(property)) copy.style.setProperty(property, value);
  }
  return populateNode(copy, {}, children);
}

// Parse `markup` inside a <template>, where nothing loads or runs, and return the fragment.
// `style` attributes become `data-style`, because they would violate the Content-Security-Policy.
function parseHtml(markup) {
  const template = document.createElement("template");
  template.innerHTML = markup.replace(/<[a-z][^<>]*>/g, (tag) => tag.replace(' style="', ' data-style="'));
  return template.content;
}

// Split `math` before its relation operators, so that it can wrap. Browsers do not wrap a single formula.
function splitAtRelations(math) {
  const isBlock = math.getAttribute("display") === "block";
  const parts = [];
  for (const child of [...math.children]) {
    const isRelation = child.localName === "mo" && /^[=<>≤≥≈≡⇒⟹⇔⟺]$/.test(child.textContent);
    const shouldSplit =
      isRelation && parts.length && (isBlock || parts.at(-1).textContent.length > MIN_WRAP_LENGTH);
    if (shouldSplit) child.setAttribute("form", "infix");
    if (shouldSplit || !parts.length)
      parts.push(populateNode(math.cloneNode(), { display: "inline", displaystyle: String(isBlock) }, []));
    parts.at(-1).append(child);
  }
  return html("span", { class: isBlock ? "formula block" : "formula" }, joinChildren(parts, "\u200b"));
}

// Return the rendered formula, or its LaTeX source if `mathml` is null or nested too deeply.
function renderFormula([latex, mathml]) {
  try {
    return splitAtRelations(sanitizeMath(parseHtml(mathml).firstChild));
  } catch {
    return html("code", { class: "latex" }, latex);
  }
}

// Return the nodes for text number `index` of `textTable`, a document with `texts` and `formulas`.
function renderText(textTable, index) {
  const [text, markup] = textTable.texts[index];
  if (markup === null) return html("span", { class: "plain" }, text);
  return [...parseHtml(markup).childNodes].map((child) => sanitizeNode(child, textTable.formulas));
}

const getRawText = (textTable, index) => textTable.texts[index][0];

// Return a case-insensitive pattern that matches and captures `searchText` literally.
const buildSearchPattern = (searchText) =>
  new RegExp(`(${searchText.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&")})`, "iu");

// Return `text` with every occurrence of `searchText` wrapped in a <mark>.
function highlightMatches(text, searchText) {
  if (!searchText) return text;
  const parts = text.split(buildSearchPattern(searchText));
  return parts.map((part, index) => (index % 2 ? html("mark", {}, part) : part));
}
