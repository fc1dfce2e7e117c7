"""No constant assumes SigLIP's width, logit scale, bias or length of a feature: the same data is given CLIP's."""

import pytest
import torch
import torch.nn.functional as F

from peft_empl.backbones.layers import POOLED
from peft_empl.heads.classes import ClassHead, ClassModel, FilterHead
from peft_empl.heads.fitting import fit_class_weights
from peft_empl.heads.head import NameFeatures
from peft_empl.heads.pool import Clusters, pseudo_labels
from peft_empl.heads.statistics import measure, truncate
from peft_empl.heads.tags import TagModel, TagStatistics, TrainedTagHead, fit_tag_weights

CLASSES, TRAINED, SHOTS = 12, 8, 8


def figures(width, scale, bias, length, text_cosine):
    """Images and texts lie in two cones, whose axes have the cosine that the model's logits are centred on."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape):
        return F.normalize(torch.randn(*shape, 96, generator=generator), dim=-1)

    centres, labels = draw(CLASSES), torch.arange(CLASSES).repeat(SHOTS + 50)
    images = F.normalize(F.pad(0.25 * centres[labels] + 0.6 * draw(len(labels)), (2, 0)) + 0.75 * torch.eye(98)[0])
    texts = F.pad(0.25 * centres + 0.3 * draw(CLASSES), (2, 0)) + torch.eye(98)[1] + text_cosine * torch.eye(98)[0]
    basis = torch.linalg.qr(torch.randn(width, 98, generator=generator))[0].T
    images, texts = length * images @ basis, F.normalize(texts) @ basis
    names = NameFeatures(texts, texts, scale, bias, texts.mean(0))

    is_drawn = torch.arange(len(labels)) < SHOTS * CLASSES
    x, y = images[is_drawn & (labels < TRAINED)], labels[is_drawn & (labels < TRAINED)]
    queries, truth = images[~is_drawn], labels[~is_drawn]
    weights = fit_class_weights(x, y, names, POOLED, ())
    model = ClassModel(truncate(measure([(F.normalize(x), y)], CLASSES), [width]), POOLED, weights)

    def among(count):
        return ClassHead([""] * count, NameFeatures(texts[:count], texts[:count], scale, bias), model, range(count))

    logits, none = among(CLASSES)(queries), among(TRAINED).fits_none(queries, among(TRAINED)(queries))
    kept = FilterHead(among(1))(queries)[:, 0] > 0
    pooled = pseudo_labels(Clusters(queries, torch.arange(len(queries)), model, 0.133), logits).probabilities

    present = F.one_hot(labels[is_drawn]).bool()
    tag_weights, _ = fit_tag_weights(images[is_drawn], present, names, POOLED, (), torch.arange(len(present)))
    tags = TagStatistics.measure(lambda: [(F.normalize(images[is_drawn]), present)])
    tags = TagModel.of_parts([tags], [torch.arange(CLASSES)], CLASSES, POOLED, tag_weights)
    tagged = TrainedTagHead([""] * CLASSES, names, tags, range(CLASSES), 0.0)(queries) > 0
    shares = {
        "trained beside new names": logits.argmax(1) == truth,
        "confidence": logits.softmax(1).amax(1),
        "caught": none[truth >= TRAINED],
        "false alarms": none[truth < TRAINED],
        "kept by a filter": kept[truth == 0],
        "refused by a filter": ~kept[truth > 0],
        "with a pool": pooled.argmax(1) == truth,
        "tags found": tagged[F.one_hot(truth).bool()],
    }
    return {name: share.float().mean().item() for name, share in shares.items()}


def test_features_shaped_as_clips_give_the_figures_of_siglips():
    as_siglip, as_clip = figures(768, 117.0, -12.9, 20.0, 0.0), figures(512, 100.0, 0.0, 10.0, 0.3)
    assert 0.6 < as_siglip["trained beside new names"] < 0.97  # so that a loss and a gain would both show
    assert as_clip == pytest.approx(as_siglip, abs=0.04)
