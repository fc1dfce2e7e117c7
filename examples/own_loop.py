"""Put EMPL's energy into a plain loop, under your own weight: `python examples/own_loop.py [MODEL]`."""

import sys

import torch
from peft import get_peft_model
from PIL import Image
from sklearn.datasets import load_digits
from transformers import AutoModel, AutoProcessor

from peft_empl import EMPLConfig

name = sys.argv[1] if sys.argv[1:] else "google/siglip-base-patch16-224"
base, processor = AutoModel.from_pretrained(name), AutoProcessor.from_pretrained(name)
digits = load_digits(n_class=3)
images = [Image.fromarray((255 - pixels * 255 / 16).astype("uint8")).convert("RGB") for pixels in digits.images[:24]]
inputs = processor(
    text=["digit zero", "digit one", "digit two"], images=images, padding="max_length", return_tensors="pt"
)
with torch.no_grad():  # the image tower is frozen, so once is enough
    features = base.get_image_features(inputs["pixel_values"]).pooler_output

model = get_peft_model(base, EMPLConfig(deep_layers=4, num_unseen=4))
optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], lr=0.05)
for step in range(15):
    output = model(input_ids=inputs["input_ids"], image_embeds=features, labels=torch.tensor(digits.target[:24]))
    terms = output.loss_terms
    loss = terms["task"] + 2 * terms["pull"] - 0.01 * min(step / 5, 1) * terms["energy"]  # the energy fades in
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}: task {terms['task']:.3f}  energy {terms['energy']:.3f}")
