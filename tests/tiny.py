"""Tiny random models and images. The weights come from NumPy's frozen generator, so they never change."""

import os
import socket
import string
import subprocess
import sys
from pathlib import Path

import numpy as np
import sentencepiece
import torch
import transformers as tf
from datasets import ClassLabel, Dataset, Features, Image
from peft import get_peft_model
from PIL.Image import fromarray

from peft_empl import EMPLConfig, EMPLTrainer, EMPLTrainingArguments, PromptClassifier
from peft_empl.backbones.loading import load_processor
from peft_empl.losses.step import bundled_nouns
from peft_empl.tuner.live import active_model

ROOT = Path(__file__).parents[1]
COLORS = {
    "cat": (220, 40, 40),
    "golden_retriever": (40, 200, 60),
    "AnnualCrop": (50, 60, 220),
    "boat": (230, 220, 50),
    "lamp": (20, 20, 20),
    "owl": (200, 60, 220),
}
CLASSES = list(COLORS)[:3]
TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 4}
VISION = {**TOWER, "num_hidden_layers": 2, "image_size": 16, "patch_size": 8}


def save_clip(folder, seed=0):
    letters = string.ascii_lowercase + string.digits + string.punctuation
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    tokenizer = tf.CLIPTokenizer(vocab={token: index for index, token in enumerate(tokens)}, merges=[])
    special = {"bos_token_id": len(tokens) - 2, "eos_token_id": len(tokens) - 1, "pad_token_id": len(tokens) - 1}
    text = {**TOWER, **special, "vocab_size": len(tokens), "projection_dim": 24}
    model = tf.CLIPModel(tf.CLIPConfig(text_config=text, vision_config=VISION, projection_dim=24))
    images = tf.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    return _save(folder, model, tf.CLIPProcessor(images, tokenizer), seed)


def save_siglip(folder, seed=0):
    folder.mkdir(parents=True, exist_ok=True)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*bundled_nouns(), *["a photo of a 0123456789"] * 50]),
        model_prefix=str(folder / "pieces"),
        **{"vocab_size": 400, "pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1, "minloglevel": 2},
        character_coverage=1.0,
    )
    tokenizer = tf.SiglipTokenizer(str(folder / "pieces.model"), model_input_names=["input_ids"])
    text = {**TOWER, "vocab_size": 400, "bos_token_id": None, "eos_token_id": None}
    model = tf.SiglipModel(tf.SiglipConfig(text_config=text, vision_config=VISION))
    images = tf.SiglipImageProcessorPil(size={"height": 16, "width": 16})
    return _save(folder, model, tf.SiglipProcessor(images, tokenizer), seed)


def save_siglip2(folder):
    """As SigLIP 2's, this tokenizer keeps capitals and the space before a word."""
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "▁", *string.ascii_letters, *string.punctuation]
    vocab = {token: index for index, token in enumerate(tokens)}
    options = {
        "add_bos_token": False,
        "add_eos_token": True,
        "padding_side": "right",
        "model_input_names": ["input_ids"],
    }
    tokenizer = tf.GemmaTokenizer(vocab=vocab, merges=[], **options)
    text = {**TOWER, "vocab_size": len(tokens), "bos_token_id": None, "eos_token_id": None}
    model = tf.SiglipModel(tf.SiglipConfig(text_config=text, vision_config=VISION))
    images = tf.SiglipImageProcessorPil(size={"height": 16, "width": 16})
    return _save(folder, model, tf.SiglipProcessor(images, tokenizer), 0)


def _save(folder, model, processor, seed):
    random = np.random.RandomState(seed)
    for name, weight in sorted(model.state_dict().items()):
        values = torch.tensor(random.standard_normal(weight.shape))
        if name == "logit_scale":
            weight.fill_(2.5)
        elif weight.ndim < 2:
            weight.copy_(0.1 * values + ("norm" in name and "weight" in name))
        else:
            weight.copy_(values / weight[0].numel() ** 0.5)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def picture(name, seed=0):
    noise = np.random.RandomState([seed, *COLORS[name]]).normal(0, 30, (16, 16, 3))
    return fromarray((noise + COLORS[name]).clip(0, 255).astype(np.uint8))


def rows(classes=CLASSES, count=4, start=0):
    seeds = range(start, start + count)
    columns = {
        "image": [picture(name, seed) for name in classes for seed in seeds],
        "label": [label for label in range(len(classes)) for _ in seeds],
    }
    return Dataset.from_dict(columns, Features({"image": Image(), "label": ClassLabel(names=list(classes))}))


def write_folder(folder, classes=CLASSES, count=4, start=0):
    for name in classes:
        (folder / name).mkdir(parents=True)
        for seed in range(start, start + count):
            picture(name, seed).save(folder / name / f"{seed}.png")
    return folder


class Base:
    """A saved model. Each call builds a new copy."""

    def __init__(self, folder):
        self.folder = folder
        self.processor = load_processor(folder)
        self.is_clip = isinstance(self.processor, tf.CLIPProcessor)

    def model(self, **options):
        return tf.AutoModel.from_pretrained(self.folder, **options)

    def adapted(self, dtype=None, **settings):
        torch.manual_seed(0)
        return get_peft_model(self.model(dtype=dtype), EMPLConfig(**settings))

    def attentive(self, **settings):
        """Adapted, and as selective as a trained model. A random tower attends evenly, so a short context is lost."""
        model = self.adapted(**settings)
        bare = model.get_base_model()
        bare.logit_scale.data.fill_(4.0)
        for layer in bare.text_model.encoder.layers:
            layer.self_attn.q_proj.weight.data *= 3
        return model

    def text(self, texts):
        padding = {"padding": True} if self.is_clip else {"padding": "max_length", "max_length": 64}
        return self.processor.tokenizer(texts, return_tensors="pt", **padding)

    def inputs(self, texts=CLASSES, images=CLASSES):
        pixels = self.processor.image_processor([picture(name, 99) for name in images], return_tensors="pt")
        return {**self.text(texts), **pixels}

    def trainer(self, folder, data=None, model=None, **options):
        settings = {name: options.pop(name) for name in list(options) if name in EMPLConfig.__dataclass_fields__}
        arguments = EMPLTrainingArguments(str(folder), **{"max_steps": 3, "disable_tqdm": True, **options})
        model = model or self.adapted(**settings)
        data = rows() if data is None else data
        return EMPLTrainer(model, arguments, train_dataset=data, processing_class=self.processor)

    def train(self, folder, data=None, **options):
        trainer = self.trainer(folder, data, **options)
        trainer.train()
        trainer.save_model()
        return trainer


def classifier_of(trainer):
    return PromptClassifier(trainer.model, load_processor(trainer.model.name_or_path))


def context_of(model, name="default"):
    return next(tensor for key, tensor in model.named_parameters() if key.endswith(f"_context.{name}"))


def launch(*words, **environment):
    """`accelerate launch`, from the repository's root."""
    command = [sys.executable, "-m", "accelerate.commands.launch", *map(str, words)]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def launch_two(*words, **environment):
    """On two CPU processes."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    return launch(
        *("--multi_gpu", "--num_processes", 2, "--num_machines", 1),
        *("--main_process_ip", "127.0.0.1", "--main_process_port", port, *words),
        ACCELERATE_USE_CPU="true",
        CUDA_VISIBLE_DEVICES="",
        GLOO_SOCKET_IFNAME=socket.if_indextoname(1),
        **environment,
    )


def projector_of(model):
    layout = (live := active_model(model)).context().layout
    return live.text.projector(layout.vocab_size, layout.projector_rank)
