// What has been decided about each row: what the table says, and over it the choices that this browser keeps.

const {rows, views} = data;
const DROPPED = "dropped", KEPT = "kept", STORE = "peft-empl/";
const labelField = view => `label:${views[view].column}`;
const isSame = (one, other) => JSON.stringify(one) === JSON.stringify(other);
const trainingRows = [...rows.keys()].filter(row => !rows[row].split);
const isSameNames = (one, other) => isSame(one?.toSorted(), other?.toSorted());
const contentOf = row => rows[row].id ?? rows[row].path;
const canEdit = row => data.canBeSaved && Boolean(rows[row].path);

function grouped(items, keysOf) {
  const groups = new Map();
  for (const item of items) {
    for (const key of keysOf(item)) (groups.get(key) ?? groups.set(key, []).get(key)).push(item);
  }
  return groups;
}
const rowsByContent = grouped(trainingRows, row => [contentOf(row)]);

/** `localStorage`, which a browser may refuse or fill up. The choices then last as long as the tab. */
const storage = {
  entries: new Map(),
  isLasting: true,
  read() {
    try {
      const keys = Object.keys(localStorage).filter(key => key.startsWith(STORE));
      if (this.isLasting) this.entries = new Map(keys.map(key => [key, JSON.parse(localStorage.getItem(key))]));
    } catch { this.isLasting = false; }
  },
  get(key) { return this.entries.get(STORE + key); },
  set(key, value) {
    if (value === undefined) this.entries.delete(STORE + key);
    else this.entries.set(STORE + key, value);
    try {
      if (value === undefined) localStorage.removeItem(STORE + key);
      else localStorage.setItem(STORE + key, JSON.stringify(value));
    } catch { this.isLasting = false; }
  },
};

/** Sets entries of the storage, each `[key, value]`, and returns the function that takes that back. */
function store(entries) {
  storage.read();
  const before = entries.map(([key]) => [key, storage.get(key)]);
  for (const [key, value] of entries) storage.set(key, value);
  readChoices();
  return () => store(before);
}

/** For each column, by name, the rows that have a class in the table. */
const givenMembers = views.map((_, view) => grouped(trainingRows, row => rows[row].labels[view] ?? []));

/** The same images, in whatever order the rows come. */
const sampleOf = members => members.map(contentOf).sort().slice(0, 5);

/** What another page says of the choices made here. A few images of each class let it see that one was renamed. */
const origin = {
  name: data.commands.dataset,
  classes: views.flatMap(view => view.classes).slice(0, 6),
  samples: Object.fromEntries(givenMembers.map((members, view) => [
    labelField(view), [...members].map(([name, own]) => [name, sampleOf(own)]),
  ])),
};

/** A folder in which a class has lost all the images that were sampled of it holds another dataset now. */
function findOwnId(generation = 0) {
  const id = `${data.datasetId}_${generation}`;
  const samples = Object.values(storage.get(`origin/${id}`)?.samples ?? {}).flat();
  const isPresent = ([, contents]) => contents.some(content => rowsByContent.has(content));
  return samples.every(isPresent) ? id : findOwnId(generation + 1);
}
storage.read();
const ownId = findOwnId();

/** What the table says. */
function given(row, field) {
  if (field === DROPPED || field === KEPT) return rows[row][field] ?? false;
  const view = views.findIndex((_, index) => labelField(index) === field);
  return view < 0 ? undefined
    : {names: rows[row].labels[view], isConfirmed: rows[row].confirmed?.includes(views[view].column) ?? false};
}

/** A choice has a key of its own, so no tab overwrites another's. Only exact copies are told apart by their paths. */
function keyOf(row, field) {
  const key = path => `${ownId}/${JSON.stringify([contentOf(row), path, field])}`, own = key(rows[row].path);
  return rowsByContent.get(contentOf(row)).length > 1 || storage.get(own) ? own : key("");
}

/** All local pages share one storage, and one pile may be labelled for two purposes. So this is by dataset. */
function storedChoices() {
  const choices = [...storage.entries].flatMap(([key, choice]) => {
    const [, datasetId, subject] = key.slice(STORE.length).match(/^(\w+)\/(\[.*)$/s) ?? [];
    if (!subject) return [];
    const [content, path, field] = JSON.parse(subject);
    return [{datasetId, content, path, field, ...choice}];
  });
  // A choice about one copy comes after one about the content, and so wins.
  return grouped(choices.sort((one, other) => one.path.length - other.path.length), choice => [choice.datasetId]);
}

/** A choice about one of several copies follows it when the dataset moves. */
function rowsOf({content, path}) {
  const copies = rowsByContent.get(content) ?? [];
  if (!path) return copies;
  const same = copies.filter(row => rows[row].path === path);
  if (same.length || copies.length < 2) return same;
  const ending = whole => whole.split(/[\\/]/).slice(-2);
  const moved = copies.filter(row => isSame(ending(rows[row].path), ending(path)));
  return moved.length === 1 ? moved : [];
}

const isSameValue = (one, other) => isSameNames(one?.names, other?.names)
  && (one?.isConfirmed ?? one) === (other?.isConfirmed ?? other);

/** By row, the fields in which these choices differ from the table. */
function changesOf(choices) {
  const changes = new Map();
  for (const choice of choices) {
    const {field, value, was} = choice;
    // Where the table has changed since, it is the later word.
    for (const row of rowsOf(choice).filter(row => isSameValue(was, given(row, field)))) {
      const fields = {...changes.get(row), [field]: value};
      if (isSameValue(value, was)) delete fields[field];
      if (Object.keys(fields).length) changes.set(row, fields);
      else changes.delete(row);
    }
  }
  return changes;
}

let chosen = new Map();
const ownChoices = () => data.canBeSaved && storedChoices().get(ownId) || [];

function readChoices() {
  storage.read();
  chosen = changesOf(ownChoices());
}

const valueOf = (row, field) => chosen.get(row)?.[field] ?? given(row, field);
const isDropped = row => valueOf(row, DROPPED);
const isKept = row => valueOf(row, KEPT);
/** The row's class or tags, or null if it is not labelled yet. */
const namesOf = (row, view) => (chosen.get(row)?.[labelField(view)] ?? {names: rows[row].labels[view]}).names;
const isConfirmed = (row, view) => valueOf(row, labelField(view)).isConfirmed;
const isRelabelled = (row, view) => !isSameNames(namesOf(row, view), rows[row].labels[view]);

/** Makes changes, each `[row, field, value]`, stores `more` with them, and returns the function that takes all back. */
function choose(changes, more = []) {
  storage.read();
  storage.set(`origin/${ownId}`, origin);
  const entryOf = ([row, field, value]) => [keyOf(row, field), {value, was: given(row, field), time: Date.now()}];
  return store([...changes.map(entryOf), ...more]);
}

const listed = changes => [...changes].flatMap(([row, fields]) => Object.entries(fields).map(one => [row, ...one]));
const discardChoices = () => choose(listed(chosen).map(([row, field]) => [row, field, given(row, field)]));

/** By name, the rows that have a class now. Classes that were typed on the page are among them. */
function membersOf(view) {
  const members = grouped(trainingRows.filter(row => !isDropped(row)), row => namesOf(row, view) ?? []);
  return new Map([...views[view].classes.map(name => [name, []]), ...members]);
}
