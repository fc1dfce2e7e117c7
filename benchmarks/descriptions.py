"""Classes named by codes, with and without descriptions, beside their words. No gradient step is taken."""

from dataclasses import replace

from runner import Runner, flags
from tables import print_by_set

from peft_empl.adapter.changing.editing import with_descriptions

parser = flags(__doc__, seeds=(0, 1, 2), suite=True)
parser.add_argument("--shots", type=int, nargs="+", default=[1, 4])
args = parser.parse_args()
runner = Runner(args)


def scores(train, test, seed):
    words = {f"SKU-{1000 + index}": name for index, name in enumerate(train.classes)}
    texts, coded_test = {code: [name] for code, name in words.items()}, replace(test, classes=list(words))
    found = {"words": [], "codes": [], "codes with descriptions": [], "codes, described afterwards": []}
    for rows in (train.sample(shots, seed) for shots in args.shots):
        coded = replace(rows, classes=list(words))
        bare = runner.with_statistics(None, coded)
        later = with_descriptions(bare, "label", runner.model(bare).class_names(words))
        adapters = [(runner.with_statistics(None, rows), test), (bare, coded_test)]
        adapters += [(runner.with_statistics(None, coded, texts), coded_test), (later, coded_test)]
        for row, (adapter, asked) in zip(found.values(), adapters, strict=True):
            row.append(runner.accuracy(adapter, asked))
    return found


runs = {name: [scores(*rows, seed) for seed in args.seeds] for name, rows in runner.suite().items()}
print_by_set("images a class", list(map(str, args.shots)), runs)
