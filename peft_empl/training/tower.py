"""`--tune_images`: a LoRA on the image tower's last blocks, trained from the tokens that enter them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from accelerate import PartialState
from accelerate.utils import reduce
from peft import LoraConfig, inject_adapter_in_model
from peft.helpers import disable_input_dtype_casting
from peft.tuners.lora import LoraLayer
from torch import Tensor
from tqdm.auto import tqdm
from transformers import get_cosine_schedule_with_warmup

from ..adapter.changing.intake import Texts, choose_cropping
from ..adapter.changing.learning import add_images
from ..adapter.model import AdaptedModel
from ..backbones.engines import bfloat16_pays
from ..backbones.tuned import LAYERS, TunedTower, mark_tower
from ..data.features import FeatureSet, ImageEncoder
from ..data.images import ImageSource
from ..data.labelled import LabelledImages
from ..evaluation.estimate import left_out_scores
from ..evaluation.report import scaled_features, scores_of
from ..heads.folds import even_sample, held_out_rows, joined_groups
from ..heads.tasks import task_of
from ..messages import counted, some
from ..numerics import first_occurrences, unit
from .steps import encode_shared_out

MIN_SHOTS = 4
#: On a CPU. A GPU tunes every block, which gains more and costs twice the time.
BLOCKS = 4
RANK = 8
EPOCHS, MAX_STEPS, BATCH_SIZE, LEARNING_RATE = 6, 1000, 12, 1e-3
#: A step sees this share of an image's tokens, which is both its augmentation and most of its saving.
TOKEN_SHARE = 0.5
LOGIT_SCALE, ANCHOR_WEIGHT = 20.0, 2.0
#: One image in so many is set aside.
FOLDS = 6
MAX_TOKEN_BYTES = 2**30


def check_can_tune(rows: LabelledImages) -> None:
    if rows.holds_features or len(rows.classes) < task_of(rows.labels).fewest_classes:
        raise ValueError("`tune_images` needs the images themselves, of two classes or more.")
    if few := [name for name, count in zip(rows.classes, rows.counts.tolist(), strict=True) if count < MIN_SHOTS]:
        raise ValueError(
            f"`tune_images` needs {MIN_SHOTS} images a {rows.noun} or more; these have fewer: {some(few)}."
        )


def tune_tower(model: AdaptedModel, encoder: ImageEncoder, views: Sequence[LabelledImages], texts: Texts) -> str:
    """Under a new adapter, which gets the tuned tower only if that helps on images set aside. Says which."""
    for rows in views:
        check_can_tune(rows)
    choose_cropping(model, encoder, views[0])
    frozen = [encode_shared_out(rows, encoder, PartialState().is_main_process) for rows in views]
    places = [(rows.images, row) for rows in views for row in range(len(rows))]
    features, ids, groups = (
        torch.cat([getattr(one, name) for one in frozen]) for name in ("features", "ids", "groups")
    )
    every = FeatureSet(features, ids, known_groups=groups)
    targets = [_targets(data, every.ids) for data in frozen]
    tuned_on = _without_some(model, every, torch.cat(targets, 1))

    anchors = unit(every.features[tuned_on, : model.backbone.feature_size])
    targets = [own[tuned_on] for own in targets]
    names = [
        model.frozen_features(model.class_names(data.classes, texts), model.zero_shot_opening()) for data in frozen
    ]
    loss = _Loss(anchors, targets, names)
    factors = _train_lora(encoder, [places[row] for row in tuned_on.tolist()], loss)
    tower = TunedTower.of(factors, every.ids[tuned_on].sort().values)

    base, judge = model.backbone.model, model.holding(replace(model.snapshot(), tower=tower))
    before = _errors_aside(judge, frozen, texts)
    stock_weights = {f"{name}.weight": base.get_submodule(name).weight.clone() for name in factors}
    tower.merge_into(base)
    tuned = [encode_shared_out(rows, encoder, PartialState().is_main_process) for rows in views]
    after = _errors_aside(judge, tuned, texts)
    aside = counted(len(every.ids.unique()) - len(tuned_on), "image")
    found = (
        f"On {aside} set aside, tuning took the wrong answers from {before[0]:.0f} to {after[0]:.0f} "
        f"and the squared error from {before[1]:.3f} to {after[1]:.3f}"
    )
    if (after < before).any():
        model.store(replace(model.adapter, tower=tower))
        return f"{found}, so the tuned image tower is kept."
    base.load_state_dict(stock_weights, strict=False)
    mark_tower(base, None)
    return f"{found}, so the frozen image tower is kept."


def _targets(data: FeatureSet, ids: Tensor) -> Tensor:
    """(ids, classes + 1): each image's share in each class of this view, and in having no tag."""
    present = torch.zeros(len(data), len(data.classes) + 1).index_put(data.pairs, torch.ones(()))
    present[:, -1] = ~present.any(1)
    known, order = data.ids.sort()
    rows = order[torch.searchsorted(known, ids).clamp(max=len(data) - 1)]
    return F.normalize(present[rows], p=1) * torch.isin(ids, known)[:, None]


def _without_some(model: AdaptedModel, data: FeatureSet, targets: Tensor) -> Tensor:
    """The rows to tune on. The others are whole groups, and alike in number for every image's rarest label."""
    rows = first_occurrences(data.ids)
    rarest = F.normalize(targets[rows], p=1, dim=0).argmax(1)
    groups = joined_groups(scaled_features(model, data.select(rows)), rarest, data.groups[rows])
    if not (folds := held_out_rows(rarest, groups, FOLDS)):
        raise ValueError("`tune_images` needs a class with two images that are neither near copies nor of one group.")
    is_left = ~torch.isin(rows, rows[folds[0]])
    return rows[is_left][even_sample(rarest[is_left], MAX_STEPS * BATCH_SIZE)]


class _Loss:
    """Cross-entropy under a fixed classifier for each view, and an anchor loss that holds the frozen feature."""

    def __init__(self, anchors: Tensor, targets: Sequence[Tensor], names: Sequence[Tensor]) -> None:
        self.anchors, self.centre, self.classifiers = anchors, anchors.mean(0), []
        for own, texts in zip(targets, names, strict=True):
            prototypes = F.normalize(own, p=1, dim=0).T @ anchors - self.centre
            centred_texts = F.pad(texts - texts.mean(0), (0, 0, 0, 1)).cpu()  # having no tag has no name
            vectors, is_used = unit(unit(prototypes) + unit(centred_texts)), own.any(0)
            self.classifiers.append((vectors[is_used], own[:, is_used]))

    def __call__(self, rows: Tensor, features: Tensor) -> Tensor:
        features = unit(features).cpu()
        loss = ANCHOR_WEIGHT * (1 - (features * self.anchors[rows]).sum(1).mean())
        for vectors, targets in self.classifiers:
            loss = loss + F.cross_entropy(LOGIT_SCALE * (features - self.centre) @ vectors.T, targets[rows])
        return loss


def _train_lora(
    encoder: ImageEncoder, places: Sequence[tuple[Sequence[ImageSource], int]], loss: Callable[[Tensor, Tensor], Tensor]
) -> dict[str, tuple[Tensor, Tensor]]:
    """On a copy of the tower."""
    backbone, state = encoder.backbone, PartialState()
    dtype = torch.bfloat16 if bfloat16_pays(backbone) else backbone.model.dtype
    tower = backbone.tower(()).converted(dtype)
    tower.vision.config._attn_implementation = "eager"  # on so few tokens, its backward pass is the faster
    blocks = tower.vision.encoder.layers
    first = max(len(blocks) - BLOCKS, 0) if backbone.device.type == "cpu" else 0
    numbers = "|".join(map(str, range(first, len(blocks))))
    inject_adapter_in_model(LoraConfig(r=RANK, lora_alpha=RANK, target_modules=rf".*\.({numbers})\.{LAYERS}"), tower)
    loras = {name: layer for name, layer in tower.vision.named_modules() if isinstance(layer, LoraLayer)}
    weights = [weight for weight in tower.parameters() if weight.requires_grad]
    for weight in weights:
        weight.data = reduce(weight.data.float())  # the same start in every process
    kept: dict[int, Tensor] = {}

    @torch.no_grad()
    def tokens_of(rows: list[int]) -> Tensor:
        fresh = {}
        if missing := [row for row in rows if row not in kept]:
            pixels = [encoder.pixels(images[index]) for images, index in (places[row] for row in missing)]
            tokens = tower.embed(torch.stack(pixels).to(backbone.device, dtype))
            for block in blocks[:first]:
                tokens = block(tokens, None)
            fresh = dict(zip(missing, tokens, strict=True))
            if (len(kept) + len(fresh)) * tokens[0].nbytes <= MAX_TOKEN_BYTES:
                kept.update(fresh)
        return torch.stack([fresh[row] if row in fresh else kept[row] for row in rows])

    steps = min(math.ceil(EPOCHS * len(places) / BATCH_SIZE), MAX_STEPS)
    optimizer = torch.optim.AdamW(weights, LEARNING_RATE)
    schedule = get_cosine_schedule_with_warmup(optimizer, min(5, steps // 2), steps)
    for rows in tqdm(_batches(len(places), steps), "Tuning images", unit="step", disable=not state.is_main_process):
        tokens = _some_tokens(tokens_of(rows.tolist()))
        precision = torch.autocast(backbone.device.type, dtype, enabled=dtype != torch.float32)
        with precision, disable_input_dtype_casting(tower):
            for block in blocks[first:-1]:
                tokens = block(tokens, None)
            features = tower.pool(tower.last_block(tokens))
        for weight, gradient in zip(weights, torch.autograd.grad(loss(rows, features), weights), strict=True):
            weight.grad = reduce(gradient)
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        schedule.step()
    return {
        f"vision_model.{name}": (one.lora_A.default.weight.detach().cpu(), one.lora_B.default.weight.detach().cpu())
        for name, one in loras.items()
    }


def _batches(count: int, steps: int) -> Sequence[Tensor]:
    """This process's rows for each step. It draws from a share of its own, so that it keeps only those tokens."""
    state = PartialState()
    own = torch.arange(count).roll(-state.process_index)[:: state.num_processes]
    size = math.ceil(BATCH_SIZE / state.num_processes)
    epochs = [own[torch.randperm(len(own))] for _ in range(math.ceil(steps * size / len(own)))]
    return torch.cat(epochs).split(size)[:steps]


def _some_tokens(tokens: Tensor) -> Tensor:
    """A random share of each image's. The first stays, as CLIP pools it."""
    count = math.ceil(TOKEN_SHARE * tokens.shape[1])
    drawn = F.pad(1 + torch.rand(len(tokens), tokens.shape[1] - 1).argsort(1)[:, :count], (1, 0))
    return tokens.take_along_dim(drawn[..., None].to(tokens.device), 1)


def _errors_aside(model: AdaptedModel, views: Sequence[FeatureSet], texts: Texts) -> Tensor:
    """The usual head's wrong answers and its Brier score, on the images that the adapter's tower was not tuned on.

    Among so few, the cross-entropy would hang on one or two confident mistakes.
    """
    view, errors = model.adapter.settings.view, torch.zeros(2)
    for data in views:
        trial = model.holding(replace(model.adapter, multi_label=data.multi_label))
        add_images(trial, view, trial.class_names(data.classes, texts), data)
        left_out = left_out_scores(trial, view, data)
        judged, logits = left_out.data.select(left_out.judged), left_out.logits[left_out.judged]
        if len(judged):
            truth = torch.zeros_like(logits).index_put(judged.pairs, torch.ones(()))
            errors[0] += (~scores_of(trial, judged, logits, logits >= 0, view).right()).sum()
            errors[1] += (trial.head_for(data.classes).probabilities(logits) - truth).square().sum(1).mean()
    return reduce(errors.to(PartialState().device))  # so that all processes decide alike
