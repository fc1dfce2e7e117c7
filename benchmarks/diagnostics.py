"""Pictures of what EMPL does on the base classes: its curves, the modality gap and the virtual prompts."""

import json
from pathlib import Path

from paper_figures import gap_plot, modality_gap, prompts_plot, virtual_prompts
from runner import Runner, flags, halves, load

from peft_empl.evaluation import plots

parser = flags(__doc__)
parser.add_argument("--output_dir", type=Path, default=Path("runs"))
args = parser.parse_args()
args.output_dir.mkdir(parents=True, exist_ok=True)
runner, seed, train = Runner(args), args.seeds[0], load(args.dataset, "train")
train = train.keep(halves(train.classes)[0]).sample(16, seed)
test = load(args.dataset, "test").keep(train.classes)

gaps = {}
for method in ("CoOp", "EMPLConfig()"):
    model = runner.model(runner.train_method(method, train, seed))
    names = model.adapter.views["label"].names
    plain = model.frozen_features(names, model.context().opening)
    for title, texts in {"zero-shot": plain, method: model.tuned_features(names, model.context())}.items():
        gaps[title] = modality_gap(runner.encode(test).features, texts.cpu(), test.labels)
gap_plot(gaps).savefig(args.output_dir / "gap.png")

history = json.loads((runner.last_folder / "trainer_state.json").read_text())["log_history"]
plots.curves_plot(history).savefig(args.output_dir / "curves.png")

few = train.sample(4, seed)
embeddings = virtual_prompts(model, [name.token_ids for name in names], runner.encode(few).features, few.labels)
prompts_plot(*embeddings, few.labels, few.classes).savefig(args.output_dir / "prompts.png")
