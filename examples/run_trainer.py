"""Train on the stock `Trainer`, evaluate, save, compose and push.

python examples/run_trainer.py --dataset FOLDER_OR_HUB_ID [--compose_with ADAPTER] [--hub_model_id USER/NAME]
"""

import argparse

import torch
from datasets import Dataset, load_dataset
from peft import get_peft_model
from transformers import AutoModel, AutoProcessor, Trainer, TrainingArguments

from peft_empl import EMPLConfig, PromptClassifier, add, compose

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--dataset", required=True, help="with the columns `image` and `label`, a `ClassLabel`")
parser.add_argument("--model", default="google/siglip-base-patch16-224")
parser.add_argument("--max_steps", type=int, default=60)
parser.add_argument("--output_dir", default="empl-adapter")
parser.add_argument("--compose_with", nargs="+", default=[], help="adapters of other classes, on the same model")
parser.add_argument("--hub_model_id", help="push the result to this repository")
args = parser.parse_args()

dataset = load_dataset(args.dataset)
if len(dataset) == 1:
    dataset = dataset["train"].train_test_split(0.2, seed=0)
train, test = dataset["train"], dataset.get("test") or dataset["validation"]
classes = train.features["label"].names

training_args = TrainingArguments(
    args.output_dir,
    learning_rate=0.1,  # a prompt needs a far higher rate than a LoRA
    lr_scheduler_type="cosine",
    max_steps=args.max_steps,
    per_device_train_batch_size=256,
    eval_strategy="steps",
    eval_steps=0.25,
    save_steps=0.25,
    save_total_limit=1,
    load_best_model_at_end=True,
)
processor = AutoProcessor.from_pretrained(args.model)
base = AutoModel.from_pretrained(args.model).to(training_args.device)
model = get_peft_model(base, EMPLConfig.from_preset("deep", classes=classes))

# The model takes `pixel_values` too. But its image tower is frozen, so encoding each image once is enough.
rows = []
for batch in train.iter(32):
    pixels = processor.image_processor([image.convert("RGB") for image in batch["image"]], return_tensors="pt")
    with torch.no_grad():
        features = model.get_image_features(**pixels.to(model.device)).pooler_output.tolist()
    rows += [{"image_embeds": one, "labels": label} for one, label in zip(features, batch["label"], strict=True)]
splits = Dataset.from_list(rows).train_test_split(0.1, seed=0)


def compute_metrics(prediction):
    return {"accuracy": (prediction.predictions.argmax(1) == prediction.label_ids).mean()}


trainer = Trainer(
    model, training_args, train_dataset=splits["train"], eval_dataset=splits["test"], compute_metrics=compute_metrics
)
trainer.train()

if trainer.is_world_process_zero():
    adapter = add(model, train)  # the prompt with the class statistics, which give most of the accuracy
    answers = PromptClassifier.from_pretrained(adapter).predict(test["image"])
    right = sum(answer == classes[label] for answer, label in zip(answers, test["label"], strict=True))
    print(f"test accuracy: {right / len(test):.1%}")

    if args.compose_with:
        adapter = compose([adapter, *args.compose_with])
    adapter.save_pretrained(args.output_dir)
    if args.hub_model_id:
        adapter.push_to_hub(args.hub_model_id)
