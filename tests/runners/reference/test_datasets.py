import torch
from sklearn.datasets import load_digits

from tracker.runners.reference.datasets import batches, digits, manual
from tracker.runners.reference.recipe import Recipe


def test_the_digits_are_those_of_scikit_learn():
    (patches, labels), known = digits().tensors, load_digits()
    assert labels.tolist() == known.target.tolist()
    top_right = (patches[:, 1] + 1) * 8
    assert top_right.tolist() == known.images[:, :4, 4:].reshape(-1, 16).tolist()


def test_the_gpt_is_asked_for_the_next_character_of_real_text():
    inputs, labels = manual().tensors
    assert b"assignment statement" in bytes(inputs.flatten().tolist())
    assert torch.equal(inputs.flatten()[1:], labels.flatten()[:-1])


def test_the_parts_of_a_batch_make_up_the_whole_beyond_the_first_epoch():
    recipe = Recipe(steps=5, batch=600)
    parts = zip(*(batches(recipe, part, 3) for part in range(3)), strict=True)
    for (whole, _), pieces in zip(batches(recipe, 0, 1), parts, strict=True):
        assert torch.equal(whole, torch.cat([inputs for inputs, _ in pieces]))
