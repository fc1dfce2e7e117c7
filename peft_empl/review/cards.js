// An image's card, and what can be decided on it. An entry is a card's `row` and `view`, and its `group` of duplicates.

const byId = id => document.getElementById(id);
const groupsByRow = grouped(data.duplicates, group => group);
const EVERY_COPY_DROPPED = "Every copy is dropped, so none will be trained on.";

/** Strings become text, never markup. */
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** As `messages.printable`: control characters, and the marks that reverse what follows, are spelled out. */
const printable = text => text.replace(
  /[\p{Cc}\p{Cs}\u202a-\u202e\u2066-\u2069]/gu, mark => `\\u${mark.charCodeAt(0).toString(16).padStart(4, "0")}`);
const pathOf = row => printable(rows[row].path ?? rows[row].name);
const fileNameOf = row => (rows[row].path ?? rows[row].name).split(/[\\/]/).pop();
const inWords = names => names ? printable(names.join(", ")) || "no tag" : "not labelled yet";

/** Of the image's own file, which the page can show while it is opened on the same computer. */
function addressOf(row) {
  const path = rows[row].path ?? "", address = new URL("file:///");
  if (path.startsWith("file://")) return path;
  address.pathname = path.replaceAll("%", "%25");
  return /^(\/|[a-z]:\\)/i.test(path) ? address.href : null;
}

function picture(row) {
  const source = data.pictures[row] ?? addressOf(row);
  return element("img", {loading: "lazy", alt: printable(fileNameOf(row)), ...source && {src: source}});
}

const questionOf = ({row, view}) => views[view].questions[row] ?? {};
const remaining = group => group.filter(row => !isDropped(row));
const hasLostEveryCopy = row => (groupsByRow.get(row) ?? []).some(group => !remaining(group).length);
const isSettledGroup = group => remaining(group).length < 2 || remaining(group).every(isKept);
const isSettled = ({row, view}) => isDropped(row) || isConfirmed(row, view) || isRelabelled(row, view);

const without = (names, others) => names.filter(name => !others.includes(name));

/** Only where the label is likelier wrong than right, or there is none; and only until it is taken. */
function suggestionOf(entry) {
  const {row, view} = entry, {suggested, doubt} = questionOf(entry);
  if (entry.group || !suggested || doubt <= 0.5) return null;
  const before = rows[row].labels[view] ?? [], now = namesOf(row, view);
  // Tags that were changed by hand stay as they are.
  const names = !views[view].hasTags || !now ? suggested
    : [...without(now, without(before, suggested)), ...without(without(suggested, before), now)];
  return isSame(names, now) ? null : names;
}

function suggestionInWords(entry) {
  const suggested = suggestionOf(entry), now = namesOf(entry.row, entry.view);
  if (!views[entry.view].hasTags || !now) return inWords(suggested);
  return inWords([
    ...without(suggested, now).map(tag => `add ${tag}`), ...without(now, suggested).map(tag => `remove ${tag}`),
  ]);
}

function stateInWords(entry) {
  const {row, view} = entry, {doubt} = questionOf(entry);
  if (isDropped(row)) return "dropped";
  if (isRelabelled(row, view)) return rows[row].labels[view] ? `was ${inWords(rows[row].labels[view])}` : "labelled";
  if (entry.group && isKept(row)) return "kept";
  if (isConfirmed(row, view)) return "confirmed";
  return doubt >= 0.005 ? `${Math.round(100 * doubt)}% doubt` : "";
}

const labelChanges = ({row, view}, names) => [
  [row, labelField(view), {names, isConfirmed: Boolean(names)}],
  ...isDropped(row) ? [[row, DROPPED, false]] : [],
];

/** Unlike undo, this needs no history, so it works after a reload and on what the table has recorded. */
function takingBack({row, view, group}) {
  const kept = (group ?? [row]).filter(isKept).map(copy => [copy, KEPT, false]), field = labelField(view);
  if (group && kept.length) return kept;
  if (isRelabelled(row, view)) return [[row, field, given(row, field)]];
  return isConfirmed(row, view) ? [[row, field, {...given(row, field), isConfirmed: false}]] : kept;
}

/** For a card, the panel and the keys alike. `words` is empty where a decision does not apply. */
const DECISIONS = {
  accept: {
    words: entry => suggestionOf(entry) && `${suggestionInWords(entry)}?`,
    changes: entry => labelChanges(entry, suggestionOf(entry)),
  },
  right: {
    words: ({row, view, group}) => group ? remaining(group).length > 1 && "Keep all"
      : namesOf(row, view) ? "This is right" : views[view].hasTags && "No tag",
    changes: entry => entry.group ? remaining(entry.group).map(row => [row, KEPT, true])
      : labelChanges(entry, namesOf(entry.row, entry.view) ?? []),
  },
  back: {
    words: entry => takingBack(entry).length > 0 && "Take back",
    changes: takingBack,
  },
  drop: {
    words: ({row}) => isDropped(row) ? "Restore" : "Drop",
    changes: ({row}) => [[row, DROPPED, !isDropped(row)]],
  },
};
const wordsFor = (name, entry) => canEdit(entry.row) && DECISIONS[name].words(entry) || "";

function decide(name, entry, movesOn = true) {
  if (wordsFor(name, entry)) act(entry, DECISIONS[name].changes(entry), movesOn && name !== "back");
}

/** Its `show` brings it up to date, as does that of every element of the class "live". */
function decisionButton(name, entryOf, movesOn) {
  const button = element("button", {className: `${name} live`});
  button.onclick = () => decide(name, entryOf(), movesOn);
  button.show = () => {
    button.textContent = entryOf() ? wordsFor(name, entryOf()) : "";
    button.hidden = !button.textContent;
  };
  return button;
}

function card(entry) {
  const {row, view} = entry, label = element("b", {className: "label"}), state = element("span", {className: "state"});
  // Moving on would scroll the page under the pointer.
  const button = name => Object.assign(decisionButton(name, () => entry, false), {tabIndex: -1});
  const made = element("div", {className: "card live", tabIndex: 0, entry},
    picture(row),
    element("span", {className: "file", title: pathOf(row)}, printable(fileNameOf(row))),
    label, state,
    element("div", {className: "actions"}, ...(entry.group ? ["back", "drop"] : Object.keys(DECISIONS)).map(button)));
  made.onfocus = () => select(entry);
  made.onclick = event => {
    if (event.target.closest("button")) return;
    select(entry);  // it may have had the focus already
    byId("panel").classList.add("open");
  };
  made.show = () => {
    const column = views.length > 1 ? `${printable(views[view].column)}: ` : "";
    label.textContent = column + inWords(namesOf(row, view));
    state.textContent = stateInWords(entry);
    made.classList.toggle("dropped", isDropped(row));
    made.classList.toggle("settled", entry.group ? isKept(row) || isRelabelled(row, view) : isSettled(entry));
  };
  return entry.card = made;
}

function duplicateGroup(group) {
  const entries = group.map(row => ({row, view: 0, group})), note = element("span", {className: "warning"});
  const made = element("div", {className: "group live"},
    element("div", {className: "copies"}, ...entries.map(card)),
    element("div", {className: "actions"}, decisionButton("right", () => entries.at(-1), false), note));
  made.show = () => note.textContent = remaining(group).length ? "" : EVERY_COPY_DROPPED;
  return made;
}

const showAll = within => within.querySelectorAll(".live").forEach(one => one.show());

/** A section's cards, some at a time: a class may have thousands. */
function fill(section, items, make) {
  const grid = section.querySelector(".grid"), more = section.querySelector(".more");
  grid.replaceChildren();
  more.onclick = () => {
    grid.append(...items.slice(grid.children.length, grid.children.length + 120).map(make));
    more.textContent = `Show more (${items.length - grid.children.length} left)`;
    more.hidden = grid.children.length === items.length;
    showAll(grid);
  };
  more.onclick();
}
