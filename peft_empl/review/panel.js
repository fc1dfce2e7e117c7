// The selected image, large, beside examples; and the box in which a class is chosen by its name.

const nameBox = byId("name"), nameList = byId("names");
const enlarged = byId("enlarged");
let selected = null, options = [], highlighted = 0;

/** A name that was thought to be new gets a second Enter, which must not decide on the next image. */
const SECOND_ENTER_MS = 700;
let knownNameTakenAt = -Infinity;
const isSecondEnter = key => key === "Enter" && performance.now() - knownNameTakenAt < SECOND_ENTER_MS;

function largePicture(row) {
  const image = Object.assign(picture(row), {loading: "eager"}), address = addressOf(row);
  if (!address || !data.pictures[row]) return image;
  // The file itself is sharper, if it is still there and the browser reads its format.
  const sharp = Object.assign(new Image(), {src: address, alt: image.alt});
  sharp.onload = () => sharp.naturalWidth > image.naturalWidth && image.replaceWith(sharp);
  return image;
}

/** An example, beside the selected image. */
function enlarge(example) {
  const half = row => element("div", {},
    largePicture(row),
    element("b", {}, inWords(namesOf(row, selected.view))),
    element("span", {className: "file", title: pathOf(row)}, printable(fileNameOf(row))));
  byId("pair").replaceChildren(half(selected.row), half(example));
  enlarged.showModal();
}

function closeEnlarged() {
  enlarged.close();
  byId("pair").replaceChildren();
  focusOn(selected);
}
enlarged.onclick = closeEnlarged;

function exampleRow(title, examples) {
  const shown = examples.slice(0, 4).map(row => element(
    "button", {onclick: () => enlarge(row)}, Object.assign(picture(row), {title: pathOf(row)})));
  const none = element("span", {className: "state"}, "No other image");
  return element("figure", {}, element("figcaption", {}, printable(title)), ...shown.length ? shown : [none]);
}

function examplesOf(entry) {
  const {row, view, group} = entry, members = membersOf(view), names = namesOf(row, view) ?? [];
  const suggested = questionOf(entry).suggested ?? names, before = rows[row].labels[view] ?? [];
  const inQuestion = [...without(suggested, before), ...without(before, suggested)];
  const ofClass = name => {
    const all = members.get(name) ?? [], index = views[view].classes.indexOf(name);
    const nearest = (views[view].examples[row]?.[index] ?? []).filter(other => all.includes(other));
    return nearest.length ? exampleRow(`Nearest in ${name}`, nearest)
      : exampleRow(`In ${name}`, all.filter(other => other !== row));
  };
  if (group) return [exampleRow("Its copies", group.filter(other => other !== row)), ...names.map(ofClass)];
  return [...new Set(views[view].hasTags ? [...inQuestion, ...names] : [...names, ...inQuestion])].map(ofClass);
}

function labelsOf(entry) {
  const {row, view} = entry, names = namesOf(row, view);
  if (!views[view].hasTags || !names?.length || !canEdit(row)) return [element("b", {}, inWords(names))];
  return names.map(tag => element(
    "button", {className: "tag", ariaLabel: `Remove ${printable(tag)}`, onclick: () => takeName(tag)},
    `${printable(tag)} \u00d7`));
}

/** With several columns, any of them can be labelled from any card. */
function columnsOf(entry) {
  return views.length < 2 ? [] : views.map(({column}, view) => element(
    "button", {ariaPressed: view === entry.view, onclick: () => focusOn({...entry, view})},
    `${printable(column)}: ${inWords(namesOf(entry.row, view))}`));
}

function showPanel() {
  byId("help").hidden = Boolean(selected);
  byId("selected").hidden = !selected;
  if (!selected) return;
  const {row, view} = selected;
  byId("path").textContent = byId("path").title = pathOf(row);
  byId("columns").replaceChildren(...columnsOf(selected));
  byId("labels").replaceChildren(...labelsOf(selected), element("span", {className: "state"}, stateInWords(selected)));
  byId("lost").textContent = hasLostEveryCopy(row) ? EVERY_COPY_DROPPED : "";
  byId("examples").replaceChildren(...examplesOf(selected));
  nameBox.hidden = !canEdit(row);
  nameBox.placeholder = views[view].hasTags ? "Type a tag to add or remove" : "Type a class, old or new";
  showAll(byId("decisions"));
}

/** As the reader of tables: these spellings would be one class. */
const spelling = name => name.normalize("NFKC").toLowerCase().replace(/[\s_]+/g, " ").trim().replace(/(?<=\w)\.$/, "");

/** The classes that fit what is typed, best first, and then the text itself as a new one. */
function optionsFor(text, {row, view}) {
  const typed = spelling(text), {hasTags} = views[view], own = namesOf(row, view) ?? [];
  if (typed === NOT_LABELLED || typed === "-1") return [{name: null, words: "not labelled yet", isExact: true}];
  const rank = name => [
    name === text, spelling(name) === typed, spelling(name).startsWith(typed), spelling(name).includes(typed),
  ].indexOf(true);
  const fitting = [...membersOf(view).keys()].filter(name => rank(name) >= 0)
    .sort((one, other) => rank(one) - rank(other));
  const verb = name => !hasTags ? "" : own.includes(name) ? "remove " : "add ";
  const known = fitting.map(name => ({name, words: verb(name) + name, isExact: rank(name) < 2}));
  if (!typed || known[0]?.isExact) return known;
  const words = hasTags ? `New tag "${text}", which the other images lack` : `New class "${text}"`;
  return [...known, {name: text, words, isNew: true}];
}

function showNames() {
  nameList.replaceChildren(...options.map(({name, words}, index) => element(
    "li", {role: "option", ariaSelected: index === highlighted, onclick: () => takeName(name)}, printable(words))));
  nameList.hidden = !options.length;
  nameList.children[highlighted]?.scrollIntoView({block: "nearest"});
}

function takeName(name) {
  const {row, view} = selected, own = namesOf(row, view) ?? [], {hasTags} = views[view];
  const tags = own.includes(name) ? own.filter(tag => tag !== name) : [...own, name];
  // An image may need a second tag, so it stays selected.
  act(selected, labelChanges(selected, name === null ? null : hasTags ? tags : [name]), !hasTags);
}

nameBox.onfocus = nameBox.oninput = () => {
  options = optionsFor(nameBox.value.trim(), selected);
  // One Enter must neither make a class of a slip of the finger, nor take "caterpillar" for "cat".
  highlighted = options[0]?.isExact ? 0 : -1;
  showNames();
};
nameBox.onblur = () => {
  nameBox.value = "";
  options = [];
  showNames();
};

function enterName() {
  if (highlighted < 0) {
    highlighted = options.findIndex(option => option.isNew);
    return showNames();
  }
  const {name, isNew} = options[highlighted];
  takeName(name);
  if (!isNew) knownNameTakenAt = performance.now();
}

nameBox.onkeydown = event => {
  if (event.isComposing) return;
  const {key} = event, canComplete = nameBox.value && highlighted < 0 && !options[0]?.isNew && !event.shiftKey;
  const step = {ArrowDown: 1, ArrowUp: -1, Tab: canComplete && 1}[key];
  if (key === "Escape") focusOn(selected);
  else if (isUndo(event) && !nameBox.value) undo();
  else if (key === "Enter") event.repeat || enterName();
  else if (step) {
    highlighted = Math.min(Math.max(highlighted + step, 0), options.length - 1);
    showNames();
  } else return;
  event.preventDefault();
};
nameList.onmousedown = event => event.preventDefault();  // or the box would close before the click
byId("decisions").append(...Object.keys(DECISIONS).map(name => decisionButton(name, () => selected, true)));
