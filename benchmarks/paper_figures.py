"""What the EMPL paper looks at inside a trained adapter: the modality gap and the virtual prompts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from sklearn.manifold import TSNE
from torch import Tensor

from peft_empl.adapter.model import AdaptedModel
from peft_empl.backbones import TokenIds
from peft_empl.losses.energy import UNSEEN_IN_PREDICTION, chain_over
from peft_empl.numerics import unit
from peft_empl.prompts.tokens import InputTokens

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


def gap_plot(gaps: Mapping[str, Mapping[str, Tensor]]) -> Figure:
    """Compares the `modality_gap` of several named models."""
    figure = Figure((9.6, 2.8), layout="constrained")
    mean, by_image, by_class = figure.subplots(1, 3)
    for position, gap in enumerate(gaps.values()):
        mean.bar(position, float(gap["mean"]))
        by_image.violinplot(gap["by_image"].numpy(), [position], showmeans=True)
        by_class.scatter([position] * len(gap["by_class"]), gap["by_class"])
    for axes, title in {
        mean: "length of the mean gap",
        by_image: "spread by image",
        by_class: "spread by class",
    }.items():
        axes.set_xticks(range(len(gaps)), list(gaps), rotation=20, ha="right", parse_math=False)
        axes.set(title=title, xlim=(-0.6, len(gaps) - 0.4))
    return figure


def prompts_plot(plain: Tensor, virtual: Tensor, labels: Tensor, classes: Sequence[str]) -> Figure:
    """A t-SNE of the results of `virtual_prompts`."""
    embeddings = torch.cat([plain, virtual]).numpy()
    points = TSNE(perplexity=min(10, (len(embeddings) - 1) / 3), random_state=0).fit_transform(embeddings)
    figure = Figure((6, 4.5), layout="constrained")
    axes = figure.subplots()
    for label, name in enumerate(classes):
        dots = points[len(plain) :][labels.numpy() == label]
        axes.scatter(dots[:, 0], dots[:, 1], color=f"C{label}", s=18)
        axes.scatter(points[label, 0], points[label, 1], color=f"C{label}", marker="*", s=200, edgecolors="black")
        axes.annotate(name, points[label], xytext=(0, 14), textcoords="offset points", ha="center", parse_math=False)
    axes.set(title="plain prompts (stars) and virtual ones (dots)", xticks=[], yticks=[])
    axes.margins(0.2)
    return figure
