"""What the EMPL paper looks at inside a trained adapter: the modality gap and the virtual prompts."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..adapter.model import AdaptedModel
from ..backbones import TokenIds
from ..losses.energy import UNSEEN_IN_PREDICTION, chain_over
from ..numerics import unit
from ..prompts.tokens import InputTokens

FITTING_STEPS = 15
FITTING_RATE = 0.01


def modality_gap(images: Tensor, texts: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """The mean of the gaps z − t_y, and how far each image's gap and each class's mean gap lie from it."""
    gaps = unit(images[:, : texts.shape[1]]) - unit(texts)[labels]
    mean = gaps.mean(0)
    class_gaps = torch.stack([gaps[labels == label].mean(0) for label in labels.unique()])
    return {"mean": mean.norm(), "by_image": (gaps - mean).norm(dim=-1), "by_class": (class_gaps - mean).norm(dim=-1)}


def virtual_prompts(
    model: AdaptedModel, names: Sequence[TokenIds], images: Tensor, labels: Tensor
) -> tuple[Tensor, Tensor]:
    """Input embeddings, averaged over tokens, of each class's plain prompt and of a virtual one for each image.

    A virtual prompt is the input whose hidden state comes closest to the chain's last sample for the image's class.
    """
    settings, context, text = replace(model.adapter.settings, chain_moves="all"), model.context(), model.text
    assert isinstance(context, InputTokens)
    unseen = [name for name in model.adapter.sampling_ids if name not in names][:UNSEEN_IN_PREDICTION]
    with torch.no_grad():
        state = context.before_last_layer(text, [*names, *unseen])
    chain, hidden, shared = chain_over(text, settings, context, state, context.num_prompts, len(unseen))
    start = hidden.expand(len(images), -1, -1)
    *_, (_, samples) = chain.sample(images[:, : model.backbone.feature_size].to(start), start, shared, torch.randn_like)

    def embedding(name: TokenIds, context: InputTokens) -> Tensor:
        words = model.backbone.token_table.weight[list(name)].float()
        return torch.cat([context.vectors(text)[0], words]).mean(0).detach().cpu()

    virtual = []
    for sample, label in zip(samples, labels.tolist(), strict=True):
        fitted = replace(context, tokens=context.tokens.detach().clone().requires_grad_())
        optimizer = torch.optim.Adam([fitted.tokens], FITTING_RATE)
        for _ in range(FITTING_STEPS):
            optimizer.zero_grad()
            reached = fitted.before_last_layer(text, [names[label]], [0]).hidden[0]
            F.mse_loss(reached, sample[label * context.num_prompts]).backward()
            optimizer.step()
        virtual.append(embedding(names[label], fitted))
    return torch.stack([embedding(name, context) for name in names]), torch.stack(virtual)
