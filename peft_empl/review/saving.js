// The corrected table, and the commands that take it. `data/decisions.py` reads its last column.

const NOT_LABELLED = "?";
/** As `messages.as_cell`: what a spreadsheet would run as a formula. */
const FORMULA = /^(?![+-][\d.]+$)'*[=+\-@\t\r]/;

const quoted = text => `"${(FORMULA.test(text) ? `'${text}` : text).replaceAll('"', '""')}"`;

function labelCell(row, view) {
  const names = namesOf(row, view);
  if (!names) return NOT_LABELLED;
  // A list needs no flag to be read back, whatever a tag's name holds.
  return views[view].hasTags || names.length !== 1 ? JSON.stringify(names) : names[0];
}

function reviewCell(row) {
  const unchecked = (rows[row].confirmed ?? []).filter(column => !views.some(view => view.column === column));
  const confirmed = [...views.filter((_, view) => isConfirmed(row, view)).map(view => view.column), ...unchecked];
  return [
    ...isDropped(row) ? [rows[row].id ? `dropped:${rows[row].id}` : "dropped"] : [],
    ...confirmed.map(column => `confirmed:${column.replace(/[%;]/g, encodeURIComponent)}`),
    ...isKept(row) ? ["duplicate"] : [],
  ].join("; ");
}

function tableText() {
  const {image, others, split, review} = data.columns;
  const lines = [[image, ...views.map(view => view.column), ...others, split, review]];
  for (const [row, {path, cells, split, isFromPile}] of rows.entries()) {
    if (isFromPile && !chosen.has(row)) continue;
    const labels = views.map((_, view) => labelCell(row, view));
    lines.push([path, ...labels, ...cells ?? others.map(() => ""), split ?? "train", reviewCell(row)]);
  }
  return "\ufeff" + lines.map(line => `${line.map(quoted).join(",")}\r\n`).join("");
}

/** A browser renames a second download of one name, and the command on the page would then train on the first. */
function nextTableName() {
  const saved = storage.get("saved") ?? 0;
  return saved ? `corrected-${saved + 1}.csv` : "corrected.csv";
}

function saveTable() {
  readChoices();
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([tableText()], {type: "text/csv"}));
  link.download = nextTableName();
  link.click();
  storage.set("saved", (storage.get("saved") ?? 0) + 1);
  storage.set(settledKey(ownId), Date.now());
  return link.download;
}

/** For `--classes`: with those that were made on the page, and without those that it has emptied. */
function classesNow() {
  return views.flatMap(({classes}, view) => {
    const isLeftOut = name => !classes.includes(name) && givenMembers[view].get(name)?.some(row => !rows[row].dropped);
    return [...membersOf(view)].filter(([name, members]) => members.length && !isLeftOut(name)).map(([name]) => name);
  });
}

function shellWord(word) {
  if (/^[\w./:-]+$/.test(word)) return word;
  if (data.commands.isWindows) return `"${word.replace(/(\\*)"/g, '$1$1\\"').replace(/\\+$/, "$&$&")}"`;
  return `'${word.replaceAll("'", `'"'"'`)}'`;
}

function commandLine(command, tableName) {
  const flags = {...data.commands.flags[command]};
  // The reader ignores a space before a name, and with it the name is not taken for a flag.
  flags.classes &&= [...new Set(classesNow())].map(name => name.replace(/^-/, " -"));
  const words = Object.entries(flags).flatMap(([name, value]) => value ? [`--${name}`, value].flat() : []);
  return `peft-empl ${command} --dataset ~/Downloads/${tableName} ${words.map(shellWord).join(" ")}`;
}
