import pytest
from tiny import picture, rows

from peft_empl import PromptClassifier, add, fit
from peft_empl.prompts.names import texts_of_negations


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["dog", "not_dog"], "other"),
        (["Dogs", "Not a dog"], "other"),
        (["hot_dog", "NotHotDog"], "other"),
        (["hotdog", "nothotdog"], "other"),
        (["with_mask", "without_mask"], "other"),
        (["with_mask", "mask_worn_incorrectly", "without_mask"], "other"),
        (["mask", "no-mask"], "other"),
        (["defective", "non-defective"], "other"),
        (["face with mask", "face without mask"], "face"),
        (["person wearing a helmet", "person not wearing a helmet"], "person"),
    ],
)
def test_a_negation_gets_what_is_left_of_it(labels, expected):
    assert texts_of_negations(labels) == {labels[-1]: expected}


@pytest.mark.parametrize(
    "labels",
    [
        ["cat", "not dog"],
        ["parking", "stop", "no parking"],
        ["ebook", "pen", "notebook"],
        ["dog", "other", "not dog"],
        ["dog", "not dog", "cat", "not cat"],
        ["yes", "no"],
    ],
)
def test_other_names_stay_as_they_are(labels):
    assert texts_of_negations(labels) == {}


@pytest.fixture
def data():
    return rows(["cat", "owl"]).map(lambda row: {"name": ["cat", "not cat"][row["label"] not in (0, "cat")]})


def texts(classifier):
    return [one.text for name in classifier._snapshot().views["label"].names for one in name.wordings]


def test_training_says_so_and_stores_the_text(clip, data):
    with pytest.warns(UserWarning, match="reads 'not cat' as 'other'"):
        classifier = fit(data, model=clip.folder, label_column="name", max_steps=1)
    assert texts(classifier) == ["cat", "other"]
    assert classifier.predict(picture("owl", 99)) == "not cat"


def test_the_users_own_text_overrules_it_and_a_saved_class_keeps_its_text(clip, data):
    literal = add(clip.folder, data, label_column="name", descriptions={"not cat": "not cat"})
    assert texts(PromptClassifier.from_pretrained(add(literal, data, label_column="name"))) == ["cat", "not cat"]


def test_zero_shot_reads_it_too(clip):
    classifier = PromptClassifier.from_pretrained(clip.folder)
    with pytest.warns(UserWarning, match="negation"):
        found = classifier.predict_proba(picture("cat"), ["cat", "not cat"])
    assert found.tolist() == classifier.predict_proba(picture("cat"), ["cat", "other"]).tolist()
