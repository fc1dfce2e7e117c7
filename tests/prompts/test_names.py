import pytest

from peft_empl.data.words import read_as_words
from peft_empl.tuner.live import active_model


@pytest.mark.parametrize(
    ("label", "text"),
    [
        ("golden_retriever", "golden retriever"),
        ("AnnualCrop", "annual crop"),
        ("  Sea   Lake ", "sea lake"),
        ("USBCable", "usb cable"),
        ("T-shirt", "t-shirt"),
        ("CAFÉ", "café"),
    ],
)
def test_a_label_is_read_as_words(label, text):
    assert read_as_words(label) == text


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["sea_lake", "SeaLake"], "'sea_lake' and 'SeaLake'"),
        (["word " * 99], "'word word"),
        (["_"], "'_' holds nothing"),
    ],
)
def test_a_name_that_cannot_work_is_quoted(base, labels, message):
    with pytest.raises(ValueError, match=message):
        active_model(base.adapted()).class_names(labels)


def test_a_name_that_the_tokenizer_cannot_spell_is_quoted(siglip):
    with pytest.warns(UserWarning, match="'猫'"):
        active_model(siglip.adapted()).class_names(["猫"])
