"""Time the package and a plain baseline in turn, and print the ratio. Run it on an idle machine.

python benchmarks/speed.py DATA_FOLDER [--only clip_step ...]

DATA_FOLDER holds `eurosat`, `gtsrb` and `cifar100`. Both sides compute in float32 unless a row says otherwise.
"""

import argparse
import os
import statistics
import tempfile
import time
import warnings
from pathlib import Path
from unittest.mock import patch

import baselines
import datasets
import torch
import transformers as tf
from peft import get_peft_model

from peft_empl import EMPLConfig, EMPLTrainer, EMPLTrainingArguments, PromptClassifier
from peft_empl.adapter.opening import open_model
from peft_empl.backbones.engines import bfloat16_pays
from peft_empl.backbones.loading import DEFAULT_MODEL, load_base_model, tokenize
from peft_empl.classifier.classifier import model_and_encoder
from peft_empl.data.labelled import LabelledImages
from peft_empl.data.words import read_as_words
from peft_empl.losses.energy import sampled_energy
from peft_empl.losses.step import Step
from peft_empl.tuner.live import active_model


def seconds(work):
    start = time.perf_counter()
    work()
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter() - start


def in_turn(*works, rounds=3):
    """The median time of each, after a round to warm up."""
    times = [[seconds(work) for work in works] for _ in range(rounds + 1)]
    return [statistics.median(column[1:]) for column in zip(*times, strict=True)]


def show(work, baseline, ours, ratio=None):
    print(
        f"| {work} | {baseline:.2f} s | {ours:.2f} s | {ratio or f'{baseline / ours:.2f} times as fast'} |", flush=True
    )


def split(name, part):
    return datasets.load_dataset(str(args.data / name), split=part)


def clip_step():
    """B/16's text tower with random weights."""
    config = tf.CLIPConfig(vision_config={"num_hidden_layers": 1})
    stock = tf.CLIPModel(config).to(args.device).requires_grad_(False)
    with warnings.catch_warnings(action="ignore"):
        settings = EMPLConfig.from_preset("coop", num_virtual_tokens=16, classes_per_step=None)
        model = get_peft_model(tf.CLIPModel(config).to(args.device), settings)
    images, labels = torch.randn(100, 512, device=args.device), torch.arange(100, device=args.device)
    context = torch.randn(16, 512, device=args.device, requires_grad=True)
    start, end = config.text_config.bos_token_id, config.text_config.eos_token_id
    words = [read_as_words(name) for name in split("cifar100", "train").features["label"].names]
    real = tokenize(tf.AutoTokenizer.from_pretrained(args.model), words)

    def padded(names, slots, length):
        rows = [[start, *[0] * slots, *name, end] for name in names]
        return torch.tensor([row + [end] * (length - len(row)) for row in rows], device=args.device)

    def compare(title, names):
        longest = max(map(len, names)) + 2
        whole, cut, ours = in_turn(
            lambda: baselines.coop_step(stock, padded(names, 16, 77), slice(1, 17), context, images, labels),
            lambda: baselines.coop_step(stock, padded(names, 16, 16 + longest), slice(1, 17), context, images, labels),
            lambda: model(input_ids=padded(names, 0, longest), image_embeds=images, labels=labels).loss.backward(),
            rounds=2,
        )
        show(f"CLIP step, {title}, against all 77 tokens", whole, ours)
        show("the same, against padding cut", cut, ours)

    compare("100 names of two tokens", torch.randperm(40_000)[:200].view(100, 2).tolist())
    compare("CIFAR-100's names", real)


def recipe():
    """From an empty cache to a saved adapter, and again on the same images."""
    rows, encoded = LabelledImages.of(split("eurosat", "train")).sample(16, seed=0), []

    def train(folder, **options):
        base, _ = load_base_model(args.model, args.device)
        base.vision_model.register_forward_hook(lambda _, __, output: encoded.append(len(output[0])))
        tf.set_seed(0)
        arguments = EMPLTrainingArguments(folder, seed=0, disable_tqdm=True, **options)
        trainer = EMPLTrainer(get_peft_model(base, EMPLConfig.from_preset("deep")), arguments, train_dataset=rows)
        trainer.train()
        trainer.save_model()
        return trainer

    with tempfile.TemporaryDirectory() as folder:
        with patch.dict(os.environ, PEFT_EMPL_CACHE=folder):
            ours = seconds(lambda: train(folder))
            encoded.clear()
            train(f"{folder}/again", max_steps=1)
            again = sum(encoded) - 1  # one pass on a fixed pattern checks the tower
        model, encoder = model_and_encoder(PromptClassifier.from_pretrained(folder, args.device))
    test = LabelledImages.of(split("eurosat", "test"))
    logits = model.logits(encoder.encode_cached(test.images).features)
    accuracy = (logits.argmax(1) == test.labels).float().mean()

    stock, processor = load_base_model(args.model, args.device)
    texts = [f"a photo of a {read_as_words(name)}" for name in rows.classes]
    ids = processor(text=texts, padding="max_length", return_tensors="pt")["input_ids"].to(args.device)
    context = stock.text_model.embeddings.token_embedding(ids[0, :4]).clone().requires_grad_()
    optimizer, batches = torch.optim.SGD([context], 0.002, momentum=0.9), split("eurosat", "train").iter(32)

    def ten_steps():
        for batch in batches:
            pixels = processor(images=batch["image"], return_tensors="pt")["pixel_values"].to(args.device)
            images, labels = stock.get_image_features(pixels).pooler_output, ids.new_tensor(batch["label"])
            optimizer.zero_grad()
            baselines.coop_step(stock, ids, slice(0, 4), context, images, labels)
            optimizer.step()

    show(f"EuroSAT to a saved adapter that scores {accuracy:.1%}, against 1,000 steps", 100 * seconds(ten_steps), ours)
    print(f"| a second run on the same images | | | {again} images encoded |", flush=True)


def deep_context():
    """From cached features to a saved adapter, with the model loaded and no text feature cached."""
    rows = LabelledImages.of(split("gtsrb", "train"))
    data = rows.encode(open_model(args.model, args.device)[1])

    def train(preset):
        base, processor = load_base_model(args.model, args.device)
        with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, PEFT_EMPL_CACHE=folder):
            start, model = time.perf_counter(), get_peft_model(base, EMPLConfig.from_preset(preset))
            arguments = EMPLTrainingArguments(f"{folder}/adapter", disable_tqdm=True)
            trainer = EMPLTrainer(model, arguments, train_dataset=data, processing_class=processor)
            trainer.train()
            trainer.save_model()
            return time.perf_counter() - start

    ours = train("deep")
    show("24 classes in deep context, against `--preset empl`", train("empl"), ours)


def empl_step():
    """Ten classes and four unseen names, in the precision that the Trainer would choose."""
    base, processor = load_base_model(args.model, args.device)
    model = get_peft_model(base, EMPLConfig())
    model.add_adapter("coop", EMPLConfig(empl_weight=0))
    texts = split("eurosat", "train").features["label"].names
    ids = processor(text=list(map(read_as_words, texts)), padding="max_length", return_tensors="pt")["input_ids"]
    images, labels = torch.randn(160, base.config.vision_config.hidden_size, device=args.device), torch.arange(160) % 10
    fast = bfloat16_pays(active_model(model).backbone)

    def step(name):
        model.set_adapter(name)
        with torch.autocast(args.device.type, torch.bfloat16, enabled=fast):
            loss = model(input_ids=ids, image_embeds=images, labels=labels, loss_only=True)["loss"]
        loss.backward()

    coop, empl = in_turn(lambda: step("coop"), lambda: step("default"), rounds=7)
    show(f"a default EMPL step{' (bfloat16)' * fast}", coop, empl, f"{empl / coop:.2f} times the cost")


def chain():
    """The paper's 25 steps, with their gradient, on 8 images."""
    stock = tf.AutoModel.from_pretrained(args.model, attn_implementation="eager").to(args.device).requires_grad_(False)
    adapter = active_model(
        get_peft_model(load_base_model(args.model, args.device)[0], EMPLConfig.from_preset("empl-paper"))
    )
    names = [(1000 + index,) for index in range(14)]
    images = torch.randn(8, adapter.backbone.feature_size, device=args.device)
    context = adapter.context()
    step = Step(adapter.text, adapter.adapter.settings, context, images, images, names[:10], names[10:], [0], names)
    with torch.no_grad():
        step.state = state = context.before_last_layer(adapter.text, names)
        hidden = stock.text_model(context.frame(adapter.text, names)[0].abs(), output_hidden_states=True).hidden_states[
            -2
        ]
    for tensor in (hidden, *state[:3]):
        tensor.requires_grad_()
    (ours,) = in_turn(lambda: sampled_energy(step).backward())
    show(
        "the paper's 25-step chain",
        seconds(lambda: baselines.unrolled_chain(stock, hidden, images, 4, 25).backward()),
        ours,
    )


def predict():
    """Among 100 classes, with class statistics."""
    rows = LabelledImages.of(split("cifar100", "train"))
    base, processor = load_base_model(args.model, args.device)
    with tempfile.TemporaryDirectory() as folder:
        arguments = EMPLTrainingArguments(folder, max_steps=1, disable_tqdm=True)
        trainer = EMPLTrainer(
            get_peft_model(base, EMPLConfig.from_preset("deep")), arguments, train_dataset=rows.sample(1, seed=0)
        )
        trainer.train()
        split("cifar100", "test")[0]["image"].save(file := f"{folder}/image.png")
        pipeline = tf.pipeline("zero-shot-image-classification", args.model, device=args.device)
        classifier = PromptClassifier(trainer.model, processor)
        one_image = (
            lambda: pipeline(file, candidate_labels=rows.classes),
            lambda: classifier.predict(file),
        )
        show("one image a call, against the stock pipeline", *in_turn(*one_image, rounds=2))


BENCHMARKS = {work.__name__: work for work in (clip_step, recipe, deep_context, empl_step, chain, predict)}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("data", type=Path)
parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
parser.add_argument("--model", default=DEFAULT_MODEL, help="a SigLIP model")
parser.add_argument("--device", type=torch.device, default="cpu")
args = parser.parse_args()
tf.logging.disable_progress_bar()
print("| work | baseline | peft-empl | ratio |\n| --- | --- | --- | --- |")
for name in args.only:
    BENCHMARKS[name]()
