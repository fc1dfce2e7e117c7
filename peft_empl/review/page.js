// The page as a whole: the selection, the one undo stack, the keys, the search and the header.

const undoStack = [], shelf = byId("shelf"), searchBox = byId("search");
let savedAs = null;

/** With null, nothing is selected. */
function select(entry) {
  if (entry === selected) return;
  selected?.card.classList.remove("current");
  if (entry && entry.row !== selected?.row) byId("large").replaceChildren(largePicture(entry.row));
  selected = entry;
  entry?.card.classList.add("current");
  if (!entry) byId("panel").classList.remove("open");
  showPanel();
}

const isAboveView = card => card.getBoundingClientRect().bottom <= document.querySelector("header").offsetHeight;
const isInView = card => !isAboveView(card) && card.getBoundingClientRect().top < innerHeight;

/** The focus goes back to the card after every click, or Enter would press the same button again. */
function focusOn(entry) {
  document.activeElement.blur();
  select(entry);
  entry.card.focus({preventScroll: true});
  select(entry);  // the card's own entry may be of another column
  entry.card.scrollIntoView({block: "nearest"});
}

/** The entry so many cards on. Beyond the section's end, it is the next section's first only if `mayLeave`. */
function neighbour(entry, step, mayLeave) {
  const section = entry.card.closest("section"), more = section?.querySelector(".more");
  if (!section) return entry;  // the search has changed since
  const cardsIn = within => [...within.querySelectorAll(".card")];
  if (!more.hidden && cardsIn(section).indexOf(entry.card) + step >= cardsIn(section).length) more.onclick();
  const cards = cardsIn(mayLeave ? document : section);
  return cards[cards.indexOf(entry.card) + step]?.entry ?? entry;
}

function record(takeBack, entry) {
  undoStack.push({entry, takeBack});
  savedAs = null;
  show();
}

function act(entry, changes, movesOn) {
  record(choose(changes), entry);
  focusOn(movesOn && !hasLostEveryCopy(entry.row) ? neighbour(entry, 1, false) : entry);
}

function undo() {
  if (!undoStack.length) return;
  const {entry, takeBack} = undoStack.pop();
  takeBack();
  savedAs = null;
  show();
  if (entry) focusOn(entry);
  else document.activeElement.blur();
}

/** What the menu of "All images" offers: by key, its words, its view and its rows. */
function shelves() {
  const labelled = trainingRows.filter(row => !rows[row].isFromPile || chosen.has(row));
  const found = new Map([["all", {words: "all", view: 0, members: labelled}]]);
  for (const [view, {column, hasTags}] of views.entries()) {
    const add = (key, words, members) => found.set(
      JSON.stringify([view, key]), {words: views.length > 1 ? `${column}: ${words}` : words, view, members});
    for (const [name, members] of membersOf(view)) add(name, name, members);
    if (hasTags) add([], "(no tag)", labelled.filter(row => !isDropped(row) && namesOf(row, view)?.length === 0));
    add(null, "(not labelled yet)", trainingRows.filter(row => !isDropped(row) && !namesOf(row, view)));
    add(true, "(confirmed)", labelled.filter(row => !isDropped(row) && isConfirmed(row, view)));
  }
  return found.set("kept", {words: "(kept as duplicates)", view: 0, members: trainingRows.filter(isKept)})
    .set("dropped", {words: "(dropped)", view: 0, members: trainingRows.filter(isDropped)})
    .set("chosen", {words: "(changed on this page)", view: 0, members: [...chosen.keys()]});
}

function browse() {
  select(null);  // or the keys would decide on an image that is no longer looked at
  const typed = searchBox.value.trim().toLowerCase(), {view, members} = shelves().get(shelf.value);
  const among = typed && shelf.value === "all" ? trainingRows : members;  // a name finds the pile's images too
  const entries = among.filter(row => pathOf(row).toLowerCase().includes(typed)).map(row => ({row, view}));
  const doubt = entry => questionOf(entry).doubt ?? 0;
  fill(byId("all"), entries.sort((one, other) => doubt(other) - doubt(one)), card);
  byId("nothing").hidden = entries.length > 0;
}

function changeInWords([row, field, value]) {
  if (field === DROPPED) return value ? "dropped" : "restored";
  if (field === KEPT) return value ? "kept" : "taken back";
  if (!isSameNames(value.names, given(row, field).names)) return "labelled";
  return value.isConfirmed ? "confirmed" : "taken back";
}

function tallyInWords(changes) {
  const byWord = grouped(changes, change => [changeInWords(change)]);
  return ["labelled", "confirmed", "dropped", "restored", "kept", "taken back"].filter(word => byWord.has(word))
    .map(word => `${byWord.get(word).length} ${word}`).join(", ");
}

const timeInWords = time => new Date(time).toLocaleString([], {dateStyle: "medium", timeStyle: "short"});

/** Where the choices that this browser keeps came from. */
function showOrigins() {
  byId("restored").hidden = !hasOpenedWithChoices || !chosen.size;
  byId("restored-from").textContent = `This browser has kept your choices on ${printable(origin.name)}, `
    + `the last from ${timeInWords(lastTimeOf(ownChoices()))}.`;
  const offer = nextOffer();
  byId("offer").hidden = !offer;
  if (!offer) return;
  const classes = offer.classes.length ? ` (${inWords(offer.classes)})` : "";
  const time = offer.time ? `, ${timeInWords(offer.time)}` : "";
  byId("offer-from").textContent = `Choices from ${printable(offer.name)}${classes}${time}: `
    + `${tallyInWords(offer.changes)}. They count here only if you take them.`;
  for (const [id, isTaken] of [["take", true], ["decline", false]]) {
    byId(id).onclick = () => {
      byId(id).blur();
      record(answerOffer(offer, isTaken));
      browse();
    };
  }
}

function show() {
  showAll(document);
  showPanel();
  const open = {
    suspects: data.suspects.filter(entry => !isSettled(entry)),
    duplicates: data.duplicates.filter(group => !isSettledGroup(group)),
    next: data.picks.filter(entry => !isSettled(entry)),
  };
  for (const count of document.querySelectorAll("nav .count")) count.textContent = open[count.dataset.of].length;
  const onShelf = shelf.value;
  shelf.replaceChildren(...[...shelves()].map(([key, {words, members}]) => new Option(
    `${printable(words)} \u00b7 ${members.length}`, key, false, key === onShelf)));
  if (!data.canBeSaved) return;

  const lost = data.duplicates.filter(group => !remaining(group).length).length;
  byId("tally").textContent = tallyInWords(listed(chosen));
  showOrigins();
  byId("warnings").textContent = [
    ...lost ? [`Every copy is dropped in ${lost} ${lost > 1 ? "groups" : "group"} of duplicates.`] : [],
    ...storage.isLasting ? [] : ["This browser will not keep your choices over a reload: save before you leave."],
  ].join(" ");
  byId("undo").disabled = !undoStack.length;
  const name = savedAs ?? nextTableName();
  byId("saved").textContent = savedAs ? `Saved as ${name}. Train on it:` : "Save the table, and then train on it:";
  for (const command of ["train", "check"]) byId(command).textContent = commandLine(command, name);
}

function move(key) {
  if (!selected?.card.isConnected) {
    const first = [...document.querySelectorAll(".card")].find(card => !isAboveView(card));
    return first && focusOn(first.entry);
  }
  const across = selected.group ? 1 : getComputedStyle(selected.card.parentNode).gridTemplateColumns.split(" ").length;
  const step = {ArrowLeft: -1, ArrowRight: 1, ArrowUp: -across, ArrowDown: across}[key];
  const below = neighbour(selected, step, false);
  focusOn(below === selected ? neighbour(selected, Math.sign(step), true) : below);
}

const hasCommandKey = event => (event.ctrlKey || event.metaKey) && !event.getModifierState("AltGraph");
const isUndo = event => hasCommandKey(event) && !event.shiftKey && event.key.toLowerCase() === "z";

// No letter or digit is a command, so that any class can be typed.
document.onkeydown = event => {
  const {key, target} = event;
  if (enlarged.open) {
    if (!["Escape", "Enter", " "].includes(key)) return;
    if (!event.repeat) closeEnlarged();
    return event.preventDefault();
  }
  if (target.matches("input, select") || (target.matches("button, a") && (key === "Enter" || key === " "))) return;
  const decision = {Enter: "accept", " ": "right", Delete: "drop", Backspace: "drop"}[key];
  if (isUndo(event)) undo();
  else if (hasCommandKey(event) || (event.altKey && key.length > 1)) return;
  else if (key.startsWith("Arrow") && (selected || key === "ArrowRight")) move(key);
  else if (!selected) return;
  else if (decision && !isInView(selected.card)) focusOn(selected);  // nothing is decided unseen
  else if (decision) event.repeat || isSecondEnter(key) || decide(decision, selected);
  else if (key === "Escape") byId("panel").classList.remove("open");
  else {
    if ([...key].length === 1 || key === "Dead" || key === "Process") {
      byId("panel").classList.add("open");
      nameBox.focus();  // the letter lands there
    }
    return;
  }
  event.preventDefault();
};

// A first click may bring another image or button under the pointer, so the second of a double click does nothing.
let isOnceOnly = null;
function ignoreSecondClick(event) {
  if (event.detail < 2) isOnceOnly = event.target.closest("button:not(#previous, #following), a, li, .card, dialog");
  else if (isOnceOnly) {
    event.preventDefault();
    event.stopPropagation();
  }
}
for (const type of ["mousedown", "click"]) document.addEventListener(type, ignoreSecondClick, {capture: true});

function readOtherTabs() {
  const before = JSON.stringify([...chosen]);
  readChoices();
  if (JSON.stringify([...chosen]) !== before) savedAs = null;
  show();
}
window.addEventListener("storage", readOtherTabs);
document.addEventListener("visibilitychange", readOtherTabs);

shelf.onchange = searchBox.oninput = browse;
for (const link of document.querySelectorAll("[data-class]")) {
  link.onclick = () => {
    const view = +link.dataset.view;
    shelf.value = JSON.stringify([view, views[view].classes[link.dataset.class]]);
    searchBox.value = "";
    browse();
  };
}
for (const link of document.querySelectorAll("nav a")) {
  // The keys go on from where the eye is.
  link.onclick = () => {
    const first = document.querySelector(`${link.hash} .card`);
    select(first?.entry ?? null);
    byId("panel").classList.remove("open");
  };
}
byId("close").onclick = () => {
  byId("panel").classList.remove("open");
  focusOn(selected);
};
byId("previous").onclick = () => move("ArrowLeft");
byId("following").onclick = () => move("ArrowRight");
if (data.canBeSaved) {
  byId("undo").onclick = undo;
  byId("discard").onclick = () => {
    byId("discard").blur();
    record(discardChoices());
    browse();
  };
  byId("save").onclick = () => {
    savedAs = saveTable();
    show();
    byId("save").blur();
    byId("panel").classList.remove("open");
    byId("then").scrollIntoView();
  };
}
new ResizeObserver(([{target}]) => document.documentElement.style.setProperty("--header", `${target.offsetHeight}px`))
  .observe(document.querySelector("header"));

readChoices();
const hasOpenedWithChoices = chosen.size > 0;
fill(byId("suspects"), data.suspects, card);
fill(byId("duplicates"), data.duplicates, duplicateGroup);
if (data.picks.length) fill(byId("next"), data.picks, card);
show();
browse();
