"""The trial run that decides how much the tuned text counts."""

import pytest
import torch
from tiny import picture, rows

from peft_empl import PromptClassifier, add, fit
from peft_empl.adapter.model import AdaptedModel
from peft_empl.heads.weights import ClassWeights
from peft_empl.training import trial


def share_of(classifier):
    return classifier._snapshot().recipes["label"].tuned_share


@pytest.mark.parametrize("is_helpful", [True, False])
def test_held_out_images_decide_the_tuned_texts_share(clip, monkeypatch, is_helpful):
    def texts(model, view, names, data, args):
        """Toward each class's mean image, or away from it."""
        x = torch.nn.functional.normalize(data.features[:, : model.backbone.feature_size])
        means = torch.stack([x[data.labels == label].mean(0) for label in range(len(names))])
        frozen = model.frozen_features(names, model.frozen_opening(view))
        return frozen + (3 if is_helpful else -3) * (means - means.mean(0))

    monkeypatch.setattr(trial, "trial_texts", texts)
    monkeypatch.setattr("peft_empl.heads.fitting.PRIOR_WEIGHTS", (0.3, 0.3, 1.0))  # else the images leave no error
    monkeypatch.setattr("peft_empl.heads.fitting.PRIOR_SPREADS", (0.001, 0.001, 0.001))
    share = share_of(fit(rows(count=6), model=clip.folder, max_steps=1))
    assert share > ClassWeights.tuned_share + 0.05 if is_helpful else share < 0.05


def test_the_trial_sees_no_held_out_image_and_leaves_the_run_as_it_was(clip, monkeypatch):
    seen, real = [], trial.trial_texts
    monkeypatch.setattr(trial, "trial_texts", lambda *given: seen.append(given[3].counts.tolist()) or real(*given))
    tried = fit(rows(count=6), model=clip.folder, max_steps=3)
    bare = fit(rows(count=6), model=clip.folder, max_steps=3, class_statistics=False)
    assert len(seen) == 1
    assert all(0 < count < 6 for count in seen[0])
    torch.testing.assert_close(tried.embed_text(["cat", "owl"]), bare.embed_text(["cat", "owl"]))


def test_with_one_image_a_class_the_tuned_text_stays_near_the_names(clip):
    assert share_of(fit(rows(count=1), model=clip.folder, max_steps=1)) == 0.1


def test_adding_the_same_images_keeps_the_share_and_the_scores(clip, monkeypatch):
    monkeypatch.setattr(trial, "fit_softmax", lambda *_: ((1.0, 0.7), None))
    trained = fit(rows(count=6), model=clip.folder, max_steps=2)
    again = PromptClassifier.from_pretrained(add(trained, rows(count=6)))
    assert share_of(again) == pytest.approx(0.7)
    torch.testing.assert_close(again.predict_proba(picture("cat", 9)), trained.predict_proba(picture("cat", 9)))


def test_more_images_lift_the_share_of_one_shot(clip):
    first = fit(rows(count=1), model=clip.folder, max_steps=1)
    assert share_of(fit(rows(count=6), start_from=first, max_steps=1)) == 0.25


def test_the_trial_holds_a_graph_of_only_a_few_names(clip, monkeypatch):
    whole, sizes, real = share_of(fit(rows(count=6), model=clip.folder, max_steps=2)), [], AdaptedModel.tuned_features

    def recording(model, names, context, differentiable=False):
        sizes.extend([len(names)] * differentiable)
        return real(model, names, context, differentiable)

    monkeypatch.setattr(AdaptedModel, "tuned_features", recording)
    monkeypatch.setattr(trial, "TEXTS_AT_ONCE", 2)
    assert share_of(fit(rows(count=6), model=clip.folder, max_steps=2)) == pytest.approx(whole, abs=1e-4)
    assert sizes == [2, 1]
