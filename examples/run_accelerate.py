"""Train in a plain Accelerate loop, on one process or several; evaluate, save, compose and push.

accelerate launch examples/run_accelerate.py --dataset FOLDER_OR_HUB_ID [--compose_with ADAPTER] [--hub_model_id ID]
"""

import argparse
from itertools import cycle

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from datasets import load_dataset
from peft import get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModel, AutoProcessor

from peft_empl import EMPLConfig, PromptClassifier, add, compose

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--dataset", required=True, help="with the columns `image` and `label`, a `ClassLabel`")
parser.add_argument("--model", default="google/siglip-base-patch16-224")
parser.add_argument("--max_steps", type=int, default=60)
parser.add_argument("--output_dir", default="empl-adapter")
parser.add_argument("--compose_with", nargs="+", default=[], help="adapters of other classes, on the same model")
parser.add_argument("--hub_model_id", help="push the result to this repository")
args = parser.parse_args()

accelerator = Accelerator()
set_seed(0)
with accelerator.main_process_first():
    dataset = load_dataset(args.dataset)
    if len(dataset) == 1:
        dataset = dataset["train"].train_test_split(0.2, seed=0)
train, test = dataset["train"], dataset.get("test") or dataset["validation"]
classes = train.features["label"].names

processor = AutoProcessor.from_pretrained(args.model)
base = AutoModel.from_pretrained(args.model)
model = get_peft_model(base, EMPLConfig.from_preset("deep", classes=classes, empl_weight=0.01))
# A prompt needs a far higher rate than a LoRA.
optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], lr=0.1)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.max_steps)


def collate(rows):
    pixels = processor.image_processor([row["image"].convert("RGB") for row in rows], return_tensors="pt")
    return pixels["pixel_values"], torch.tensor([row["label"] for row in rows])


loader = DataLoader(train, batch_size=32, shuffle=True, collate_fn=collate)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

# The model takes `pixel_values` too. But its image tower is frozen, so each process encodes its share just once.
with torch.no_grad():
    batches = [(base.get_image_features(pixels).pooler_output, labels) for pixels, labels in loader]

model.train()
for step, (features, labels) in zip(range(args.max_steps), cycle(batches)):
    output = model(image_embeds=features, labels=labels)
    # `output.loss` is the whole loss. Here its terms are weighted by hand, so that EMPL's energy fades in.
    terms = output.loss_terms
    loss = terms["task"] + 2 * terms["pull"] - 0.01 * step / args.max_steps * terms["energy"]
    accelerator.backward(loss)
    optimizer.step()
    schedule.step()
    optimizer.zero_grad()
    if step % 10 == 0:
        accelerator.print(f"step {step}: task {terms['task']:.3f}  energy {terms['energy']:.3f}")
model, is_main_process = accelerator.unwrap_model(model), accelerator.is_main_process
accelerator.end_training()

if is_main_process:
    adapter = add(model, train)  # the prompt with the class statistics, which give most of the accuracy
    answers = PromptClassifier.from_pretrained(adapter).predict(test["image"])
    right = sum(answer == classes[label] for answer, label in zip(answers, test["label"], strict=True))
    print(f"test accuracy: {right / len(test):.1%}")

    if args.compose_with:
        adapter = compose([adapter, *args.compose_with])
    adapter.save_pretrained(args.output_dir)
    if args.hub_model_id:
        adapter.push_to_hub(args.hub_model_id)
