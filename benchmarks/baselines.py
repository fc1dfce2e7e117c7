"""The plain way to do each job, on stock transformers. Nothing here imports the package."""

import torch
import torch.nn.functional as F


def prompted_features(model, ids, slots, context):
    """CoOp's text pass: the context takes the place of the embeddings at `slots`."""

    def insert(_, __, embeddings):
        return torch.cat(
            [embeddings[:, : slots.start], context.expand(len(ids), -1, -1), embeddings[:, slots.stop :]], 1
        )

    with model.text_model.embeddings.token_embedding.register_forward_hook(insert):
        return F.normalize(model.get_text_features(ids).pooler_output, dim=-1)


def coop_step(model, ids, slots, context, images, labels):
    logits = model.logit_scale.exp() * F.normalize(images, dim=-1) @ prompted_features(model, ids, slots, context).T
    F.cross_entropy(logits, labels).backward()


def unrolled_chain(model, hidden, images, num_unseen, steps, step_size=2.0, noise=1e-3):
    """Algorithm 1 on SigLIP by autograd. `hidden` is (names, 64, width), before the last layer; unseen names move."""
    tower = model.text_model

    def features(states):
        return tower.head(tower.final_layer_norm(tower.encoder.layers[-1](states, None))[:, -1])

    seen, others = features(hidden[:-num_unseen].detach()), hidden[-num_unseen:, :-1].repeat(len(images), 1, 1)

    def energy(x, unseen):
        texts = torch.cat([seen.expand(len(x), -1, -1), unseen.unflatten(0, (len(x), -1))], 1)
        logits = model.logit_scale.exp() * F.cosine_similarity(x[:, None], texts, dim=-1)
        return (logits[:, -num_unseen:].logsumexp(1) - logits.logsumexp(1)).sum()

    x, h, total = images, hidden[-num_unseen:, -1:].repeat(len(images), 1, 1), 0
    unseen = features(torch.cat([others, h], 1))
    for _ in range(steps):
        x = x.detach().requires_grad_()
        x = x - step_size / 2 * torch.autograd.grad(energy(x, unseen.detach()), x)[0] + noise * torch.randn_like(x)
        (slope,) = torch.autograd.grad(energy(x.detach(), unseen), h, create_graph=True)
        h = h - step_size / 2 * slope + noise * torch.randn_like(h)
        unseen = features(torch.cat([others, h], 1))
        total = total + energy(x.detach(), unseen)
    return total / (steps * len(images))
