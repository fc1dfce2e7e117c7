"""Add a term of your own to the Trainer's loss: `python examples/own_loss.py [MODEL]`."""

import sys

from peft import get_peft_model
from PIL import Image
from sklearn.datasets import load_digits
from transformers import AutoModel

from peft_empl import EMPLConfig, EMPLTrainer, EMPLTrainingArguments


def with_confidence_penalty(output, labels, num_items_in_batch):
    """Pereyra et al. 2017: reward the entropy of the answers."""
    log_probabilities = output.logits_per_image.log_softmax(1)
    entropy = -(log_probabilities.exp() * log_probabilities).sum(1).mean()
    return output.loss - 0.1 * entropy


digits = load_digits(n_class=3)
rows = [
    {"image": Image.fromarray((255 - pixels * 255 / 16).astype("uint8")), "label": f"digit {digit}"}
    for pixels, digit in zip(digits.images[:24], digits.target, strict=False)
]
base = AutoModel.from_pretrained(sys.argv[1] if sys.argv[1:] else "google/siglip-base-patch16-224")
model = get_peft_model(base, EMPLConfig.from_preset("deep"))
arguments = EMPLTrainingArguments("empl-adapter", max_steps=20, logging_steps=5, logging_first_step=True)
trainer = EMPLTrainer(model, arguments, train_dataset=rows, compute_loss_func=with_confidence_penalty)
trainer.train()
for entry in trainer.state.log_history[:-1]:
    print(f"step {entry['step']}: task {entry['task']:.3f}  whole loss {entry['loss']:.3f}")
