"""The ways to run the image tower: their speed beside the bare engines, start-up, and accuracy on the suite.

Time on an idle machine. Each time is the best of several rounds, in which all the rows take turns.
"""

import io
import json
import resource
import subprocess
import sys
import tempfile
import time
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from runner import Runner, flags, print_by_set

from peft_empl import PromptClassifier
from peft_empl.backbones.engines import Engine, has_bfloat16_units, import_extra
from peft_empl.data.images import open_image
from peft_empl.export import script
from peft_empl.export.exporting import CALIBRATION_IMAGES, Export

FILES, BATCH, ROUNDS = 16, 8, 3
EXACT = "`--dtype float32`"
PATHS = {EXACT: {"dtype": "float32"}, "the default": {}, "`--backend openvino`": {"backend": "openvino"}}
STOCK_TOWER = """
import sys, peft, torch, transformers, PIL.Image
config = transformers.AutoConfig.from_pretrained(sys.argv[1])
tower = transformers.AutoModel.from_pretrained(sys.argv[1], config=config.vision_config).requires_grad_(False)
processor = transformers.AutoProcessor.from_pretrained(sys.argv[1])
tower(**processor(images=PIL.Image.open(sys.argv[2]), return_tensors="pt"))
"""


@cache
def adapter_of(name):
    """From 16 images a class, with no gradient step."""
    return runner.with_statistics(None, suite[name][0].sample(16, seed=0))


@cache
def opened(path):
    return PromptClassifier.from_pretrained(adapter_of(args.sets[0]), args.device, **PATHS[path])


def exported(name, int8):
    """Kept in `--runs`."""
    if not (folder := args.runs / f"export-{name}{'-int8' * int8}").exists():
        images = list(suite[name][0].images)
        images = images[:: len(images) // (2 * CALIBRATION_IMAGES)] if int8 else None  # half of them calibrate
        Export(runner.classifier(adapter_of(name)), int8_images=images).save(folder)
    return folder


def int8_runtimes(name):
    """The script takes OpenVINO only for a graph that it is told is int8."""
    file = exported(name, True) / "model.onnx"
    return {"OpenVINO": script.load(file, True), "ONNX Runtime": script.load(file, False)}


def run_export(folder, int8):
    run, config = (
        script.load(folder / "model.onnx", int8),
        json.loads((folder / "preprocessor_config.json").read_text()),
    )

    def on_files(files):
        script.INT8 = int8
        batches = script.read_batches(files, config)
        return np.concatenate([run(np.stack([reading.result() for _, reading in batch]))[0] for batch in batches])

    return on_files


def write_jpegs(folder, images, size):
    """An enlarged image gets a camera's noise, or it would be too easy to decode."""
    folder.mkdir()
    for number, image in enumerate(images):
        image = open_image(image).resize(size, Image.Resampling.BICUBIC)
        noise = np.random.default_rng(number).normal(0, 3 if size[0] > 1000 else 0, (size[1], size[0], 1))
        Image.fromarray((image + noise).clip(0, 255).astype(np.uint8)).save(folder / f"{number}.jpg", quality=90)
    return sorted(map(str, folder.iterdir()))


def bare_engines(pixels):
    """Each on the stock tower, with pixels that are ready."""
    tower, batches, file = runner.base.vision_model, pixels.split(BATCH), io.BytesIO()
    openvino, runtime = import_extra("openvino", "export"), import_extra("onnxruntime", "export")
    program = torch.onnx.export(tower, (batches[0].to(tower.device),), verbose=False)
    file.write(program.model_proto.SerializeToString())
    session, graph = runtime.InferenceSession(file.getvalue()), openvino.Core().read_model(file)
    compiled = openvino.Core().compile_model(graph, "CPU")
    engines = {
        "torch, float32": lambda batch: tower(batch.to(tower.device)).pooler_output.cpu(),
        "ONNX Runtime, float32": lambda batch: session.run(None, {"pixel_values": batch.numpy()}),
        "OpenVINO, its default precision": lambda batch: compiled(batch.numpy()),
    }
    for name, run in int8_runtimes(args.sets[0]).items():
        engines[f"{name}, our int8 graph"] = lambda batch, run=run: run(batch.numpy())
    if has_bfloat16_units(device := tower.device):
        half = type(tower).from_pretrained(args.model, dtype=torch.bfloat16).to(device)
        ours = Engine("torch", torch.bfloat16).runner(runner.classifier(None).adapter.backbone, ())
        engines["torch, stock, bfloat16"] = lambda batch: half(batch.to(device, torch.bfloat16)).pooler_output.cpu()
        engines["torch, our tower, bfloat16"] = lambda batch: ours(batch).cpu()
    if find_spec("open_clip"):
        visual = import_extra("open_clip", "").create_model("ViT-B-16-SigLIP").visual.eval()
        engines["open_clip, float32, random weights"] = visual
    return {f"bare: {name}": lambda _, run=run: [run(batch) for batch in batches] for name, run in engines.items()}


@torch.no_grad()
def speed(scratch):
    images = list(suite[args.sets[0]][0].sample(2, seed=0).images)[:FILES]
    sizes = {"640 by 480": (640, 480), "12 megapixels": (4000, 3000)}
    files = [write_jpegs(scratch / name, images, size) for name, size in sizes.items()]

    def pixels_of(some):
        return runner.processor(images=[Image.open(file) for file in some], return_tensors="pt")["pixel_values"]

    def stock(some):
        batches = (pixels_of(some[start : start + BATCH]) for start in range(0, len(some), BATCH))
        return [runner.base.get_image_features(batch.to(runner.base.device)).pooler_output.cpu() for batch in batches]

    works = {"the stock float32 tower": stock, **{path: opened(path).predict_proba for path in PATHS}}
    works |= {f"`export{' --int8' * int8}`": run_export(exported(args.sets[0], int8), int8) for int8 in (False, True)}
    bare = bare_engines(pixels_of(files[0]))
    times = {(name, kind): [] for name in works for kind in (0, 1)} | {(name, 0): [] for name in bare}
    for _ in range(ROUNDS):
        for name, kind in times:
            start = time.perf_counter()
            (works | bare)[name](files[kind])
            times[name, kind].append(time.perf_counter() - start)

    print("| path | " + " | ".join(sizes) + " | lowest cosine |\n" + "| --- " * 4 + "|")
    exact = opened(EXACT).embed(files)
    for name in works | bare:
        rates = {kind: len(images) / min(times[name, kind]) for kind in (0, 1) if (name, kind) in times}
        if name == "the stock float32 tower":
            stock_rates = rates
        cells = [
            f"{rates[kind]:.1f} a second, {rates[kind] / stock_rates[kind]:.2f}×" if kind in rates else ""
            for kind in (0, 1)
        ]
        cosine = f"{(opened(name).embed(files) * exact).sum(1).min():.4f}" if name in PATHS else ""
        print("| " + " | ".join([name, *cells, cosine]) + " |", flush=True)


def start_up(scratch):
    adapter_of(args.sets[0]).save_pretrained(scratch / "adapter")
    (image,) = write_jpegs(scratch / "one", [suite[args.sets[0]][0].images[0]], (640, 480))
    commands = {
        "a script that imports peft and runs the stock vision tower": ["-c", STOCK_TOWER, args.model, image],
        "`peft-empl predict`": [Path(sys.executable).with_name("peft-empl"), "predict", scratch / "adapter", image],
        "`import torch, transformers`": ["-c", "import torch, transformers"],
        "the exported `predict.py`": [exported(args.sets[0], False) / "predict.py", image],
        "the same in int8": [exported(args.sets[0], True) / "predict.py", image],
    }

    def cost(words):
        before, start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.perf_counter()
        subprocess.run([sys.executable, *words], check=True, capture_output=True)
        return time.perf_counter() - start, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before

    costs = np.min([[cost(words) for words in commands.values()] for _ in range(ROUNDS + 1)], 0)  # one fills caches
    print("| one image | seconds | CPU-seconds |\n| --- | --- | --- |")
    for name, (wall, cpu) in zip(commands, costs, strict=True):
        print(f"| {name} | {wall:.2f} | {cpu:.2f} |", flush=True)


def logits_by_path(name, test, paths):
    features = {path: opened(path).encoder.encode_cached(test.images, False).features for path in paths}
    return {path: runner.classifier(adapter_of(name)).logits(one, test.classes) for path, one in features.items()}


def print_accuracy(logits_of):
    """Of an adapter that was made in float32."""

    def of_set(name, test):
        logits = logits_by_path(name, test, [EXACT]) | logits_of(name, test)
        answers = {path: one.argmax(1) for path, one in logits.items()}
        return {
            path: [(one == other).double().mean().item() for other in (test.labels, answers[EXACT])]
            for path, one in answers.items()
        }

    print_by_set("path", ["accuracy", "as float32"], {name: [of_set(name, test)] for name, (_, test) in suite.items()})


def accuracy(_):
    print_accuracy(lambda name, test: logits_by_path(name, test, PATHS))


def int8_accuracy(_):
    def by_runtime(name, test):
        exact, columns = opened(EXACT).encoder, list(map(adapter_of(name).classes.index, test.classes))
        logits = {}
        for runtime, run in int8_runtimes(name).items():
            rows = [run(torch.stack(batch).numpy())[0] for batch in exact.batches_of(exact.pixels, test.images)]
            logits[f"`export --int8` in {runtime}"] = torch.tensor(np.concatenate(rows))[:, columns]
        return logits

    print_accuracy(by_runtime)


BENCHMARKS = {work.__name__: work for work in (speed, start_up, accuracy, int8_accuracy)}

parser = flags(__doc__, suite=True)
parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
args = parser.parse_args()
runner = Runner(args)
suite = runner.suite()
for benchmark in args.only:
    with tempfile.TemporaryDirectory() as temporary:
        BENCHMARKS[benchmark](Path(temporary))
    print()
