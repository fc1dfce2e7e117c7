#!/bin/sh
# Install the given wheel or address in a new environment outside the checkout, and run the main job there.
set -eu
constraints=$(cd "$(dirname "$0")/.." && pwd)/constraints.txt
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"

"${PYTHON:-python3}" -m venv venv
venv/bin/pip install --quiet --constraint "$constraints" "$1"
venv/bin/peft-empl train --classes "digit zero" "digit one" --shots 2 --max_steps 2 --output_dir adapter
venv/bin/python -c "from PIL import Image; Image.new('RGB', (64, 64)).save('image.png')"
venv/bin/peft-empl predict adapter image.png

# An export runs where there is no torch.
venv/bin/pip install --quiet --constraint "$constraints" onnx onnxscript
venv/bin/peft-empl export adapter --output_dir export
"${PYTHON:-python3}" -m venv runtime
runtime/bin/pip install --quiet --constraint "$constraints" numpy pillow onnxruntime
exported=$(runtime/bin/python export/predict.py image.png)
venv/bin/peft-empl predict adapter image.png --dtype float32 | grep -F "$exported ("
