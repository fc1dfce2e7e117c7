"""What the EMPL paper looks at inside a trained adapter: the modality gap and the virtual prompts."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..adapter.model import Adapter
from ..adapter.sampling import chain_over, sampling_state
from ..backbones import TokenIds
from ..numerics import unit

FITTING_STEPS = 15
FITTING_RATE = 0.01


def modality_gap(images: Tensor, texts: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """The mean of the gaps z − t_y, and how far each image's gap and each class's mean gap lie from it."""
    gaps = unit(images[:, : texts.shape[1]]) - unit(texts)[labels]
    mean = gaps.mean(0)
    class_gaps = torch.stack([gaps[labels == label].mean(0) for label in labels.unique()])
    return {"mean": mean.norm(), "by_image": (gaps - mean).norm(dim=-1), "by_class": (class_gaps - mean).norm(dim=-1)}


def virtual_prompts(
    adapter: Adapter, names: Sequence[TokenIds], images: Tensor, labels: Tensor
) -> tuple[Tensor, Tensor]:
    """Input embeddings, averaged over tokens, of each class's plain prompt and of a virtual one for each image.

    A virtual prompt is the input whose hidden state comes closest to the chain's last sample for the image's class.
    """
    settings, context = adapter.settings, adapter.context().detach()
    state, num_unseen = sampling_state(adapter, names, context)
    chain, moving = chain_over(adapter, state, settings.num_prompts, num_unseen, settings.chain_steps, moves="all")
    start = moving.hidden.expand(len(images), -1, -1)
    *_, (_, samples) = chain.sample(
        images[:, : adapter.backbone.feature_size].to(start), start, [moving.keys, moving.values], torch.randn_like
    )

    def embedding(name: TokenIds, context: Tensor) -> Tensor:
        return torch.cat([context[0], adapter.backbone.token_table.weight[list(name)].float()]).mean(0).detach().cpu()

    virtual = []
    for sample, label in zip(samples, labels.tolist(), strict=True):
        fitted = context.clone().requires_grad_()
        optimizer = torch.optim.Adam([fitted], FITTING_RATE)
        for _ in range(FITTING_STEPS):
            optimizer.zero_grad()
            F.mse_loss(
                adapter.text_state([names[label]], fitted, [0]).hidden[0], sample[label * settings.num_prompts]
            ).backward()
            optimizer.step()
        virtual.append(embedding(names[label], fitted))
    return torch.stack([embedding(name, context) for name in names]), torch.stack(virtual)
