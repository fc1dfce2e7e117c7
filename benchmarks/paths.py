"""The ways to run the image tower: their speed beside the bare engines, start-up, and accuracy on the suite.

Each time is the best of several rounds, in which all the rows take turns. On a machine that is not idle, set
OMP_NUM_THREADS=1 and pass --cpu_seconds.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from runner import CODE, Runner, flags
from tables import print_by_set

from peft_empl import PromptClassifier
from peft_empl.adapter.opening import open_model
from peft_empl.backbones.engines import Engine, has_bfloat16_units, has_int8_units
from peft_empl.backbones.runtimes import INPUT, INT8_IMAGES_A_THREAD, import_extra, write_onnx
from peft_empl.data.features import MANY_FILES
from peft_empl.data.images import open_image
from peft_empl.export import script
from peft_empl.export.exporting import Export

BATCH = 8
EXPORT_IMAGES = 16  # half of them calibrate
EXACT = "float32"
PATHS = {
    EXACT: ("`--dtype float32`", {"dtype": "float32"}),
    "default": ("the default", {}),
    "openvino": ("`--backend openvino`", {"backend": "openvino"}),
    "int8": ("`--dtype int8`", {"dtype": "int8"}),
}
RUNTIMES = ("ONNX Runtime", "OpenVINO")
UNITS = ("avx2", "avx512_f", "avx_vnni", "avx512_vnni", "amx_int8", "avx512_bf16", "amx_bf16")
STOCK = "the stock float32 tower"
STOCK_TOWER = """
import sys, peft, torch, transformers, PIL.Image
config = transformers.AutoConfig.from_pretrained(sys.argv[1])
tower = transformers.AutoModel.from_pretrained(sys.argv[1], config=config.vision_config).requires_grad_(False)
processor = transformers.AutoProcessor.from_pretrained(sys.argv[1])
tower(**processor(images=PIL.Image.open(sys.argv[2]), return_tensors="pt"))
"""


@cache
def adapter_of(name):
    """With no gradient step."""
    return runner.with_statistics(None, suite[name][0].sample(args.shots, seed=0))


@cache
def encoder_of(path):
    return open_model(args.model, args.device, **PATHS[path][1])[1]


def exported(name, int8):
    """Kept in `--runs`."""
    if not (folder := args.runs / f"export-{CODE}-{name}{'-int8' * int8}").exists():
        images = list(suite[name][0].images)
        images = images[:: max(len(images) // EXPORT_IMAGES, 1)] if int8 else None
        Export(runner.model(adapter_of(name)), runner.encoder, int8_images=images).save(folder)
    return folder


@cache
def loaded(file, runtime, precision="f32"):
    """As the exported script loads a graph, but on as many threads as torch has."""
    threads = torch.get_num_threads()
    if runtime == "OpenVINO":
        options = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": precision}
        compiled = import_extra("openvino", "export").Core().compile_model(file, "CPU", options)
        return lambda pixels: compiled(np.asarray(pixels))[0]
    onnxruntime = import_extra("onnxruntime", "export")
    (options := onnxruntime.SessionOptions()).intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(file, options)
    return lambda pixels: session.run(None, {INPUT: np.asarray(pixels)})[0]


def run_export(folder, int8, runtime):
    run, config = loaded(folder / "model.onnx", runtime), json.loads((folder / "preprocessor_config.json").read_text())

    def on_files(files):
        script.INT8 = int8
        batches = script.read_batches(files, config)
        return np.concatenate([run(np.stack([reading.result() for _, reading in batch])) for batch in batches])

    return on_files


def write_jpegs(folder, images, size):
    """An enlarged image gets a camera's noise, or it would be too easy to decode."""
    folder.mkdir()
    for number, image in enumerate(images):
        image = open_image(image).resize(size, Image.Resampling.BICUBIC)
        noise = np.random.default_rng(number).normal(0, 3 if size[0] > 1000 else 0, (size[1], size[0], 1))
        Image.fromarray((image + noise).clip(0, 255).astype(np.uint8)).save(folder / f"{number}.jpg", quality=90)
    return sorted(map(str, folder.iterdir()))


def write_nncf_graph(file, pixels):
    """The usual way to int8: one fixed scale for each activation."""
    nncf, onnx = import_extra("nncf", ""), import_extra("onnx", "export")
    images = nncf.Dataset([{INPUT: image[None].numpy()} for image in pixels])
    with redirect_stdout(sys.stderr):  # its progress bars
        graph = nncf.quantize(onnx.load(file), images, subset_size=len(pixels), model_type=nncf.ModelType.TRANSFORMER)
    onnx.save(graph, static := file.with_name("static.onnx"))
    return static


def bare_engines(pixels, scratch):
    """With pixels that are ready."""
    tower, file = runner.base.vision_model, scratch / "stock.onnx"
    write_onnx(tower, pixels.to(device := tower.device), ["tokens", "pooled"], file)
    engines = {
        "torch, float32": lambda batch: tower(batch.to(device)).pooler_output.cpu(),
        **{f"{runtime}, float32": loaded(file, runtime) for runtime in RUNTIMES},
    }
    if has_bfloat16_units(device):
        half = type(tower).from_pretrained(args.model, dtype=torch.bfloat16).to(device)
        ours = Engine("torch", torch.bfloat16).runner(runner.encoder.backbone, (), runner.encoder.image_processor)
        engines["torch, bfloat16, the stock tower"] = lambda batch: half(batch.to(device, half.dtype))[1].cpu()
        engines["torch, bfloat16, our tower"] = lambda batch: ours(batch).cpu()
        engines["OpenVINO, bfloat16"] = loaded(file, "OpenVINO", "bf16")
    if find_spec("open_clip"):
        visual = import_extra("open_clip", "").create_model("ViT-B-16-SigLIP").visual.eval()
        engines["open_clip, float32, with random weights"] = visual
    graphs = {"our int8 graph": exported(args.sets[0], True) / "model.onnx"}
    graphs |= {"NNCF's int8 graph": write_nncf_graph(file, pixels[:2])} if find_spec("nncf") else {}
    engines |= {f"{runtime}, {name}": loaded(graph, runtime) for name, graph in graphs.items() for runtime in RUNTIMES}

    def work(name, run):
        batches = pixels.split(min(INT8_IMAGES_A_THREAD * torch.get_num_threads(), BATCH) if "int8" in name else BATCH)
        return lambda _: [run(batch) for batch in batches]

    return {f"bare {name}": work(name, run) for name, run in engines.items()}


@torch.no_grad()
def speed(scratch):
    images = list(suite[args.sets[0]][0].sample(2, seed=0).images)[: args.files]
    sizes = {"640 by 480": (640, 480), "12 megapixels": (4000, 3000)}
    files = [write_jpegs(scratch / name, images, size) for name, size in sizes.items()]

    def pixels_of(some):
        return runner.processor(images=[Image.open(file) for file in some], return_tensors="pt")["pixel_values"]

    def stock(some):
        batches = (pixels_of(some[start : start + BATCH]) for start in range(0, len(some), BATCH))
        return [runner.base.get_image_features(batch.to(runner.base.device)).pooler_output.cpu() for batch in batches]

    classifiers = {
        title: PromptClassifier.from_pretrained(adapter_of(args.sets[0]), args.device, **options)
        for title, options in map(PATHS.get, paths)
    }
    works = {STOCK: stock, **{title: classifier.predict_proba for title, classifier in classifiers.items()}}
    for int8, runtime in [(False, RUNTIMES[0]), (True, RUNTIMES[has_int8_units()])]:
        works[f"`export{' --int8' * int8}`, in {runtime}"] = run_export(exported(args.sets[0], int8), int8, runtime)
    features = {title: classifier.embed(files) for title, classifier in classifiers.items()}  # and each is converted
    bare, clock = (
        bare_engines(pixels_of(files[0]), scratch),
        time.process_time if args.cpu_seconds else time.perf_counter,
    )
    times = {(name, kind): [] for name in works for kind in (0, 1)} | {(name, 0): [] for name in bare}
    for _ in range(args.rounds):
        for name, kind in times:
            start = clock()
            (works | bare)[name](files[kind])
            times[name, kind].append(clock() - start)

    units = [name for name, is_there in torch.cpu.get_capabilities().items() if is_there and name in UNITS]
    print(f"{torch.cpu.get_capabilities().get('cpu_name')}: {', '.join(units)}; {torch.get_num_threads()} threads\n")
    print("| path | " + " | ".join(sizes) + " | lowest cosine with float32 |\n" + "| --- " * 4 + "|")
    rates = {row: len(images) / min(seconds) for row, seconds in times.items()}
    for name in works | bare:
        cells = [
            f"{rates[name, kind]:.1f}, {rates[name, kind] / rates[STOCK, kind]:.2f}×" if (name, kind) in rates else ""
            for kind in (0, 1)
        ]
        cosine = f"{(features[name] * features[PATHS[EXACT][0]]).sum(1).min():.4f}" if name in features else ""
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

    costs = np.min([[cost(words) for words in commands.values()] for _ in range(args.rounds + 1)], 0)  # one to warm
    print("| one image | seconds | CPU-seconds |\n| --- | --- | --- |")
    for name, (wall, cpu) in zip(commands, costs, strict=True):
        print(f"| {name} | {wall:.2f} | {cpu:.2f} |", flush=True)


def print_accuracy(logits_of):
    """`logits_of` gives a set's logits by row."""

    def of_set(name, test):
        exact = runner.logits(adapter_of(name), test).argmax(1)
        answers = {PATHS[EXACT][0]: exact} | {row: one.argmax(1) for row, one in logits_of(name, test).items()}
        return {
            row: [runner.share(one == other, test) for other in (test.labels, exact)] for row, one in answers.items()
        }

    print_by_set("path", ["accuracy", "as float32"], {name: [of_set(name, test)] for name, (_, test) in suite.items()})


def accuracy(_):
    """Each path reads the test images, the training images, or both. Float32 reads the others."""

    def by_path(name, test):
        logits = {}
        for path in paths[1:]:
            title, encoder = PATHS[path][0], encoder_of(path)
            own = runner.with_statistics(
                None, suite[name][0].sample(args.shots, seed=0).encode(encoder, progress=False)
            )
            features = test.encode(encoder, progress=False).features
            logits[f"{title}, to predict"] = runner.model(adapter_of(name)).logits(features, test.classes)
            logits[f"{title}, to train"] = runner.logits(own, test)
            logits[f"{title}, for both"] = runner.model(own).logits(features, test.classes)
        return logits

    print_accuracy(by_path)


def export_accuracy(_):
    def by_runtime(name, test):
        exact, columns = runner.encoder, list(map(adapter_of(name).classes.index, test.classes))
        logits = {}
        for runtime in RUNTIMES:
            run = loaded(exported(name, True) / "model.onnx", runtime)
            rows = [run(torch.stack(batch)) for batch in exact.batches_of(exact.pixels, test.images)]
            logits[f"`export --int8` in {runtime}"] = torch.tensor(np.concatenate(rows))[:, columns]
        return logits

    print_accuracy(by_runtime)


BENCHMARKS = {work.__name__: work for work in (speed, start_up, accuracy, export_accuracy)}

parser = flags(__doc__, suite=True)
parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
parser.add_argument("--paths", nargs="+", choices=PATHS, default=list(PATHS), help="float32 is always among them")
parser.add_argument("--files", type=int, default=16, choices=range(1, MANY_FILES), metavar="N")  # more are cached
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--shots", type=int, default=16)
parser.add_argument("--cpu_seconds", action="store_true", help="time by the process's CPU clock")
args = parser.parse_args()
args.dtype = EXACT
runner, paths = Runner(args), list(dict.fromkeys([EXACT, *args.paths]))
suite = runner.suite()
for benchmark in args.only:
    with tempfile.TemporaryDirectory() as temporary:
        BENCHMARKS[benchmark](Path(temporary))
    print()
