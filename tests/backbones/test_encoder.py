"""The fast text pass against the stock model, whose token table gets the context as extra rows."""

import random

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, inject_adapter_in_model
from tiny import CLASSES, context_of
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from peft_empl.tuner.live import active_model


def stock_features(base, stock, names, context, position):
    """(names, prompts, size), with each text written out by hand."""
    tokenizer, table = base.processor.tokenizer, stock.text_model.embeddings.token_embedding
    prompts, length = context.shape[:2]
    texts = []
    for name in names:
        for prompt in range(prompts):
            slots = [len(tokenizer) + prompt * length + token for token in range(length)]
            cut = {"front": 0, "middle": length // 2, "end": length}[position]
            text = [*slots[:cut], *name, *slots[cut:], tokenizer.eos_token_id]
            text = [tokenizer.bos_token_id, *text] if base.is_clip else text
            texts.append(text + [tokenizer.pad_token_id] * ((77 if base.is_clip else 64) - len(text)))
    ids, rows = torch.tensor(texts), torch.cat([table.weight, context.flatten(0, 1)])
    with table.register_forward_hook(lambda *_: rows[ids]):
        features = stock.get_text_features(ids.where(ids < len(tokenizer), 5)).pooler_output
    return F.normalize(features, dim=-1).unflatten(0, (len(names), prompts))


def assert_same_features_and_gradient(base, model, stock, names, position):
    context = torch.randn_like(context_of(model)[0]).mul(0.3).requires_grad_()
    live = active_model(model)
    ours = live.context().layout.context(context).encode(live.text, names)
    theirs = stock_features(base, stock, names, context, position)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    weights = torch.randn_like(ours)
    gradients = [torch.autograd.grad((features * weights).sum(), context)[0] for features in (ours, theirs)]
    assert gradients[1].abs().max() > 0.01
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("seed", range(12))
def test_features_and_gradients_are_the_stock_models(base, seed):
    draw = random.Random(seed)
    position = ["front", "middle", "end"][seed % 3]
    model = base.adapted(
        num_virtual_tokens=draw.randint(1, 16), num_prompts=draw.randint(1, 4), class_position=position
    )
    # Few different tokens, so that some names begin alike or repeat.
    names = [tuple(draw.choices(range(5, 8), k=draw.randint(1, 9))) for _ in range(draw.randint(1, 7))]
    assert_same_features_and_gradient(base, model, base.model(), names, position)


def test_many_names_go_in_chunks_with_the_same_gradient(base):
    names = [(5 + index // 30, 5 + index % 30, *[9] * (index % 20)) for index in range(150)]
    assert_same_features_and_gradient(base, base.adapted(), base.model(), names, "end")


def test_a_lora_on_the_text_tower_counts(base):
    model, stock = base.adapted(), base.model()
    for tower in (model.get_base_model().text_model, stock.text_model):
        torch.manual_seed(1)
        config = LoraConfig(target_modules=["q_proj", "v_proj", "fc1"], init_lora_weights=False)
        inject_adapter_in_model(config, tower.encoder, adapter_name="lora")
    assert_same_features_and_gradient(base, model, stock, [(5, 6), (7,)], "end")


def test_an_unknown_attention_runs_the_stock_tower(base):
    def sharper(module, query, *args, **kwargs):
        return sdpa_attention_forward(module, 3 * query, *args, **kwargs)

    AttentionInterface.register("sharper", sharper)
    AttentionMaskInterface.register("sharper", sdpa_mask)
    model, stock = base.adapted(), base.model(attn_implementation="sharper")
    plain = model(**base.inputs()).logits_per_image
    model.get_base_model().set_attn_implementation("sharper")
    assert_same_features_and_gradient(base, model, stock, [(5, 6), (7,)], "end")

    output = model(**base.inputs(), labels=torch.arange(len(CLASSES)))
    output.loss.backward()
    assert context_of(model).grad.abs().sum() > 0
    assert not torch.allclose(output.logits_per_image, plain, atol=1e-2)
    torch.testing.assert_close(output.logits_per_image, model(**base.inputs()).logits_per_image)
