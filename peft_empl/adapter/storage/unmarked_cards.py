"""The first releases' cards have no checksums, so our lines in them are known by their wording."""

import json
import re

_MORE = r"(?: and \d+ more)?"
_CELL = r"(?:\\.|[^|\n\\])*"
_FIGURE = r"[\d.]+(?:% \(\d+ to \d+\))?"
_RULE = r"\n\|(?: --- \|)+"

#: Whole lines. Only the first match of each counts, and a heading only if our text is below it.
_PASSAGES = (
    r"A prompt adapter for .*, made with peft-empl\. It classifies images among its",
    r"own classes or any names that you give it\.",
    r"## Results(?=\n[^#]*^\| Dataset \| Split \|)",
    r"(?:In percent, o|O)n images that training did not see(?:, with 95% intervals)?\.",
    r"On images whose labels training did not see, with 95% intervals\. They may have been among the unlabelled ones\.",
    r"There was no test split\. This is an estimate, with its 95% interval: each training image .* if it and its",
    r"near copies had been left out, by the labelled images' statistics and the untuned text\.",
    rf"\| Dataset \| Split \|(?: Images \|)? Metric \| Zero-shot \| This adapter \|{_RULE}"
    rf"(?:\n\|(?:{_CELL}\|){{3,4}} {_FIGURE} \| {_FIGURE} \|$)*",
    r"## Use",
    r"Install peft-empl with `pip install \.` in a clone of it\. Then:",
    r"Install the package with `pip install peft-empl`, or .* Then:|With the peft-empl package installed:",
    r"```python\nimport peft_empl  # registers the method with PEFT\n\nclassifier = peft_empl\.PromptClassifier\..*\)\n"
    r'(?:print\(classifier\.predict\("image\.jpg"\)\)\n)?'
    r'print\(classifier\.predict_proba\("image\.jpg", classes=\["cat", "dog"\]\)\)\n```',
    r"The stock `zero-shot-image-classification` pipeline ranks classes alike, .* On SigLIP its",
    r"scores are far lower than these probabilities: .* not a softmax among them\.",
    r"## Parts(?=\n[^#]*^\| Part \| Weight \|)",
    r"This adapter was composed from others, without their images\.",
    rf"\| Part \| Weight \| View \| Classes \|{_RULE}(?:\n\|(?:{_CELL}\|){{3}} \d+ \|$)*",
    r"## What it reveals",
    r"The adapter holds class statistics of \d+ images: each class's mean feature, the spread around the means,",
    r"and (?:each image's hash and class|a hash of each image)\. The mean of a few images .* here(?: has)?",
    r"(?:has )?\d+\), and whoever has an image can tell .* Train with",
    r"`--no_class_statistics` to leave all this out\.",
    r"## Unlabelled images(?=\n[^#]*^It also holds class statistics)",
    r"It also holds class statistics of unlabelled images, under labels that the model itself gave them\.",
    r"<details>\n<summary>Recipe</summary>|## Recipe",
    rf"\| Setting \| Value \|{_RULE}(?:\n\| `?\w+`? \|.*\|$)*(?:\n\n</details>)?",
    # An export's
    r"An ONNX classifier for .*, made with peft-empl\. It classifies images without torch, among these",
    r"Int8 agrees with the float model on .*%\)\.",
    r"In this folder:",
    r"```sh\npip install numpy pillow onnxruntime\npython predict\.py image\.jpg\n```",
    r"It prints each image's path, a tab and its label\.",
    r"On a CPU with int8 units .*`onnxruntime`\.",
    r"## Files(?=\n[^#]*^\| File \| Holds \|)",
    rf"\| File \| Holds \|{_RULE}(?:\n\| `(?:model\.onnx|labels\.json|preprocessor_config\.json|predict\.py)` \|.*)*",
    r"The graph holds the base model's image weights, so that model's licence applies too\. If the adapter had class",
    r"statistics, the graph reveals each class's mean image feature\.",
)
_FOR_EACH_VIEW = r"## Classes(?: of .*)?|Of these, \d+ had no labelled image\."
_CLASS_LIST = rf"(?:Trained on: |classes: )?(.+?){_MORE}\."


def lines_of_ours(body: str, classes_json: str, new_title: str) -> list[str]:
    """In their order. `classes_json` is a file that was saved with the card, and has its classes."""
    found = [re.search(f"^(?:{passage})$", body, re.MULTILINE) for passage in _PASSAGES]
    found += re.finditer(f"^(?:{_FOR_EACH_VIEW})$", body, re.MULTILINE)

    labels = _letters(_unescaped(classes_json))
    for line in re.finditer(f"^{_CLASS_LIST}$", body, re.MULTILINE):
        in_its_place = line[0].startswith("classes: ") or re.search(r"## Classes[^#]*\Z", body[: line.start()])
        if in_its_place and all(_letters(name) in labels for name in line[1].split(", ")):
            found.append(line)

    # The title is ours if it is still the name that we gave.
    title, name = re.match(r"\s*(# (.*))", body), re.search(r'from_pretrained\((".*")\)', body)
    if title and (title[1] == new_title or (name and _letters(title[2]) == _letters(name[1]))):
        found.append(title)
    passages = {match.start(): match[0] for match in found if match}
    return [line for start in sorted(passages) for line in passages[start].split("\n") if line.strip()]


def _unescaped(text: str) -> str:
    try:
        return json.dumps(json.loads(text), ensure_ascii=False)
    except (ValueError, RecursionError):
        return text


def _letters(text: str) -> str:
    return re.sub(r"[\W_]", "", text)
