"""Peak memory, time and file size as the work grows. Each case runs in a new process, on random weights.

python benchmarks/scale.py [--only classes ...] [--size L] [--device cuda]

`--only rate --rows N` alone runs real weights: it compares the rows of a parquet file with the same images as files.
"""

import argparse
import contextlib
import io
import multiprocessing
import os
import resource
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import transformers as tf
from peft import get_peft_model
from PIL import Image

from peft_empl import EMPLConfig, EMPLTrainer, EMPLTrainingArguments, PromptClassifier
from peft_empl.adapter.changing.learning import add_images, set_pool
from peft_empl.backbones.engines import bfloat16_pays
from peft_empl.backbones.loading import DEFAULT_MODEL, load_processor
from peft_empl.classifier.classifier import model_and_encoder
from peft_empl.cli import main
from peft_empl.data.features import FeatureSet
from peft_empl.data.images import content_key
from peft_empl.losses.step import bundled_nouns
from peft_empl.tuner.live import active_model


def tower(width, layers):
    return {
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": max(width // 64, 1),
    }


def full_size_model(family, size):
    vision = {**tower(768, 12), "patch_size": 16} if size == "B" else {**tower(1024, 24), "patch_size": 14}
    if family == "CLIP":
        width = 512 if size == "B" else 768
        return tf.CLIPModel(tf.CLIPConfig(text_config=tower(width, 12), vision_config=vision, projection_dim=width))
    return tf.SiglipModel(
        tf.SiglipConfig(text_config=tower(768, 12) if size == "B" else tower(1024, 24), vision_config=vision)
    )


def tiny_classifier(vision_width=32, vision_layers=1):
    """Tiny towers with features 768 wide, and a real tokenizer."""
    towers = {"text_config": tower(32, 2), "vision_config": {**tower(vision_width, vision_layers), "image_size": 32}}
    model = tf.CLIPModel(tf.CLIPConfig(**towers, projection_dim=768))
    processor = tf.AutoProcessor.from_pretrained(DEFAULT_MODEL)
    processor.image_processor.size = type(processor.image_processor.size)(height=32, width=32)
    return PromptClassifier(get_peft_model(model, EMPLConfig()), processor)


def numbered_image(number):
    buffer = io.BytesIO()
    Image.frombytes("L", (4, 1), number.to_bytes(4)).save(buffer, "PPM")
    return {"bytes": buffer.getvalue(), "path": None}


def one_step(family, size, device, classes, settings):
    model = get_peft_model(
        full_size_model(family, size).to(device),
        EMPLConfig.from_preset(**settings) if "name" in settings else EMPLConfig(**settings),
    )
    adapter = active_model(model)
    names = [(100 + index, 100 + index % 7) for index in range(classes)]
    ids = adapter.backbone.frame(names, adapter.text.special)[0]
    images, start = torch.randn(2048, adapter.backbone.feature_size, device=device), time.perf_counter()
    with torch.autocast(ids.device.type, torch.bfloat16, enabled=bfloat16_pays(adapter.backbone)):
        loss = model(input_ids=ids, image_embeds=images, labels=torch.arange(2048) % classes, loss_only=True)["loss"]
    loss.backward()
    adapter.parameters[0].grad.sum().item()  # waits for the device
    return f"{time.perf_counter() - start:.1f} s"


def stream(count, folder):
    classifier, files = tiny_classifier(), [folder / f"{index}.jpg" for index in range(count)]
    for index, file in enumerate(files):
        Image.fromarray(np.random.default_rng(index).integers(255, size=(8, 8, 3), dtype=np.uint8)).resize(
            (256, 256)
        ).save(file)
    model_and_encoder(classifier)[1].encode_cached(files, progress=False)
    classifier.predict(files, ["cat", "dog"])
    return ""


def photo(number, side):
    pixels = np.random.default_rng(number).integers(255, size=(8, 8, 3), dtype=np.uint8)
    Image.fromarray(pixels).resize((side, side)).save(buffer := io.BytesIO(), "JPEG")
    return buffer.getvalue()


def write_rows(file, count, side):
    """A thousand at a time, so that this does not set the peak of memory."""
    schema = datasets.Features({"id": datasets.Value("int64"), "image": datasets.Image()}).arrow_schema
    with pq.ParquetWriter(file, schema) as writer:
        for start in range(0, count, 1000):
            numbers = range(start, min(start + 1000, count))
            writer.write_table(
                pa.Table.from_pylist([{"id": n, "image": {"bytes": photo(n, side)}} for n in numbers], schema)
            )
    return file


def seconds_to_predict(model, output, *words):
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        if main(list(map(str, ["predict", model, *words, "--classes", "cat", "dog", "--output", output]))):
            raise RuntimeError("`predict` failed.")
    return time.perf_counter() - start


def predict_rows(count, folder):
    """The target: from 10,000 rows to 100,000, memory grows under 10% and the time for a row not at all."""
    classifier = tiny_classifier()
    classifier.model.unload().save_pretrained(folder / "model")
    classifier.processor.save_pretrained(folder / "model")
    rows = write_rows(folder / "rows.parquet", count, 64)
    seconds = seconds_to_predict(folder / "model", folder / "answers.parquet", "--dataset", rows)
    return f"{seconds:.0f} s, {1000 * seconds / count:.2f} ms a row"


def rate(model, device, count, folder):
    """The target: 0.9. The first, short run pays for what is done only once."""
    (folder / "files").mkdir()
    for number in range(count):
        (folder / f"files/{number}.jpg").write_bytes(photo(number, 512))
    sources = {
        "first": ["--dataset", write_rows(folder / "first.parquet", 8, 512)],
        "rows": ["--dataset", write_rows(folder / "rows.parquet", count, 512)],
        "files": [folder / "files"],
    }
    _, rows, files = (
        count / seconds_to_predict(model, folder / f"{name}.csv", *words, "--device", device)
        for name, words in sources.items()
    )
    return f"{rows:.2f} rows and {files:.2f} files a second: {rows / files:.2f}"


def train_from_cache(count, classes, folder):
    classifier = tiny_classifier()
    features = datasets.Features(
        {"image": datasets.Image(decode=False), "label": datasets.ClassLabel(names=bundled_nouns()[:classes])}
    )
    cache = model_and_encoder(classifier)[1].cache()

    def rows():
        for number in range(count):
            cache.put(content_key(image := numbered_image(number)), torch.randn(model_and_encoder(classifier)[1].size))
            yield {"image": image, "label": number % classes}

    data = datasets.Dataset.from_generator(rows, features, cache_dir=str(folder), fingerprint="rows")
    arguments = EMPLTrainingArguments(str(folder / "adapter"), disable_tqdm=True)
    trainer = EMPLTrainer(classifier.model, arguments, train_dataset=data, processing_class=classifier.processor)
    trainer.train()
    trainer.save_model()
    return f"adapter of {sum(path.stat().st_size for path in (folder / 'adapter').iterdir()) / 1e6:.2f} MB"


def train_deep(size, device, count, folder):
    """On SigLIP, with random features."""
    model = get_peft_model(
        full_size_model("SigLIP", size).to(device),
        EMPLConfig.from_preset("deep", tokenizer=(processor := load_processor(DEFAULT_MODEL)).tokenizer),
    )
    features, start = torch.randn(4 * count, active_model(model).backbone.feature_size), time.perf_counter()
    data = FeatureSet(features, torch.arange(4 * count), torch.arange(4 * count) % count, bundled_nouns()[:count])
    arguments = EMPLTrainingArguments(str(folder / "adapter"), disable_tqdm=True)
    EMPLTrainer(model, arguments, train_dataset=data, processing_class=processor).train()
    return f"{time.perf_counter() - start:.0f} s"


def pool(count, classes, folder):
    """On features as wide as SigLIP's with its earlier layers."""
    classifier = tiny_classifier(vision_width=768, vision_layers=4)
    model, labels = model_and_encoder(classifier)[0], torch.arange(count) % classes
    features = torch.randn(count, model_and_encoder(classifier)[1].size)
    features.index_put_((torch.arange(count), labels), torch.tensor(20.0))
    names, view, shots = model.class_names(bundled_nouns()[:classes]), "label", slice(2 * classes)
    add_images(
        model,
        view,
        names,
        FeatureSet(features[shots], torch.arange(count)[shots], labels[shots], bundled_nouns()[:classes]),
    )
    start = time.perf_counter()
    set_pool(model, view, FeatureSet(features, torch.arange(count)))
    return f"{time.perf_counter() - start:.0f} s"


def measured(work, inputs):
    warnings.simplefilter("ignore")
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PEFT_EMPL_CACHE"] = folder
        result = work(*inputs, *([] if work is one_step else [Path(folder)]))
    on_device = torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else 0
    return result, on_device or 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def cases(size, device, rows=512):
    def step(title, family, classes, **settings):
        return f"{family}, {title}", one_step, (family, size, device, classes, settings)

    families = ("CLIP", "SigLIP")
    return {
        "classes": [
            step(f"an EMPL step on all of {count:,} classes", family, count, classes_per_step=None)
            for family in families
            for count in (100, 1000)
        ],
        "subset": [step("a step of input tokens on 1,000 classes", family, 1000) for family in families],
        "deep": [("SigLIP, deep context on 1,000 classes", train_deep, (size, device, 1000))],
        "proda": [
            step("a ProDA step on all of 1,000 classes", family, 1000, name="proda", classes_per_step=None)
            for family in families
        ],
        "chain": [step(f"10 classes, a chain of {steps} steps", "SigLIP", 10, chain_steps=steps) for steps in (2, 25)],
        "images": [(f"encode and predict {count:,} images", stream, (count,)) for count in (1000, 10_000)],
        "rows": [(f"predict {count:,} rows of a parquet file", predict_rows, (count,)) for count in (10_000, 100_000)],
        "rate": [(f"SigLIP, {rows:,} rows against files", rate, (DEFAULT_MODEL, device, rows))],
        "files": [
            (f"train {count:,} classes, 16 shots", train_from_cache, (16 * count, count)) for count in (10, 1000)
        ],
        "pool": [(f"a pool of {count:,} images, 100 classes", pool, (count, 100)) for count in (25_000, 100_000)],
        "features": [("train from a million cached features", train_from_cache, (10**6, 10))],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=cases("B", "cpu"), default=list(cases("B", "cpu")))
    parser.add_argument("--size", choices=["B", "L"], default="B")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rows", type=int, default=512, help="for `rate`")
    args = parser.parse_args()
    print("| work | peak memory | |\n| --- | --- | --- |")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as processes:
        for name in args.only:
            for title, work, inputs in cases(args.size, args.device, args.rows)[name]:
                result, peak = processes.submit(measured, work, inputs).result()
                print(f"| {title} | {peak / 1e9:.2f} GB | {result} |", flush=True)
