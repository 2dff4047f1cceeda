// The Markdown that models write, as DOM nodes. Text only ever becomes text nodes, and images are never fetched.

const INLINE = /`([^`\n]+)`|\*\*([^\n]+?)\*\*|(?<![\w*])\*(?=\S)([^*\n]+)(?<=\S)\*|!?\[([^[\]\n]+)\]\((https?:\/\/[^\s)]+)\)/g;
const FENCE = /^(\s*)(`{3,})/;
const HEADING = /^(#{1,6})\s+(.*)/;
const ITEM = /^(\s*)(?:[-*+]|(\d{1,9})[.)])\s+/;
const RULE = /^\s*([-*_])(\s*\1){2,}\s*$/;
const QUOTE = /^> ?/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[\s|:-]+$/;
const DEEPEST = 8;

export function element(tag, children = [], properties = {}) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function inline(text) {
  const nodes = [];
  let done = 0;
  for (const found of text.matchAll(INLINE)) {
    const [whole, code, strong, emphasis, label, href] = found;
    nodes.push(text.slice(done, found.index));
    if (code) nodes.push(element("code", [code]));
    else if (href) nodes.push(element("a", [label], { href, title: href, target: "_blank", rel: "noopener noreferrer" }));
    else nodes.push(element(strong ? "strong" : "em", inline(strong ?? emphasis)));
    done = found.index + whole.length;
  }
  return [...nodes, text.slice(done)];
}

function takeWhile(lines, belongs) {
  const end = lines.findIndex((line) => !belongs(line));
  return lines.splice(0, end < 0 ? lines.length : end);
}

const indentOf = (line) => line.length - line.trimStart().length;
const outdented = (line, width) => line.slice(Math.min(width, indentOf(line)));

function list(lines, depth) {
  const [, indent, start] = lines[0].match(ITEM);
  const node = start ? element("ol", [], { start }) : element("ul");
  for (let item; (item = lines[0]?.match(ITEM)) && item[1].length <= indent.length && !item[2] === !start; ) {
    const first = lines.shift().slice(item[0].length);
    const rest = takeWhile(lines, (line) => !line.trim() || indentOf(line) > indent.length);
    node.append(element("li", blocks([first, ...rest.map((line) => outdented(line, item[0].length))], depth + 1)));
  }
  return node;
}

function table(lines) {
  const [head] = lines.splice(0, 2);
  const cells = (line) => line.trim().replace(/^\||\|$/g, "").split("|");
  const row = (line, tag) => element("tr", cells(line).map((cell) => element(tag, inline(cell.trim()))));
  return element("table", [row(head, "th"), ...takeWhile(lines, (line) => line.includes("|")).map((line) => row(line, "td"))]);
}

function block(lines, depth) {
  const [fence, heading] = [lines[0].match(FENCE), lines[0].match(HEADING)];
  if (fence) {
    lines.shift();
    const code = takeWhile(lines, (line) => !line.trim().startsWith(fence[2]));
    lines.shift();
    return element("pre", [element("code", [code.map((line) => outdented(line, fence[1].length)).join("\n")])]);
  }
  if (heading || RULE.test(lines[0])) {
    lines.shift();
    return heading ? element(`h${Math.min(heading[1].length + 1, 6)}`, inline(heading[2])) : element("hr");
  }
  if (depth < DEEPEST && ITEM.test(lines[0])) return list(lines, depth);
  if (depth < DEEPEST && QUOTE.test(lines[0])) {
    const quoted = takeWhile(lines, (line) => QUOTE.test(line)).map((line) => line.replace(QUOTE, ""));
    return element("blockquote", blocks(quoted, depth + 1));
  }
  if (lines[0].includes("|") && TABLE_RULE.test(lines[1] ?? "")) return table(lines);
  const continues = (line) => line.trim() && ![FENCE, HEADING, ITEM, RULE, QUOTE, /^\|/].some((kind) => kind.test(line));
  return element("p", inline([lines.shift(), ...takeWhile(lines, continues)].join("\n")));
}

function blocks(lines, depth) {
  const nodes = [];
  while (takeWhile(lines, (line) => !line.trim()) && lines.length) nodes.push(block(lines, depth));
  return nodes;
}

export const markdown = (text) => blocks(text.split("\n"), 0);
