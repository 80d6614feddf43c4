"""Vision-language samples give the batch that their processor gives for all of them at once."""

import functools
import pickle
import re

import datasets
import pytest
import torch
import transformers as hf
from torch.utils.data import DataLoader

import padcollate as pc
from padcollate.testing import assert_isolated
from tests.huggingface.test_transformers_collate import TINY, assert_same
from tests.huggingface.tiny_vision import FAMILIES, IMAGE, START, Family
from tests.oracles import refusal
from tests.processes import ROOT

MANUAL = ROOT / "docs" / "transformers.md"
load = functools.cache(Family)
# How many images each sample has.
COUNTS = [(1, 1), (2, 2), (2, 0, 1), (0, 3, 1, 2), (0, 0), (2,)]


def collate_for(family, **options):
    return pc.TransformersCollate(family.processor, model=family.model, **options)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("name", FAMILIES)
def test_the_batch_is_the_processors_own_and_its_samples_stay_apart(name, side):
    family = load(name, side)
    collate = collate_for(family)
    for counts in COUNTS:
        wanted = family.whole_batch(counts)
        for tensors in (None, "pt", "np"):
            assert_same(collate(family.samples(counts, return_tensors=tensors)), wanted)
    assert_isolated(family.model, collate, family.samples((2, 0, 1, 3)))


@pytest.mark.parametrize("name", FAMILIES)
def test_the_isolation_check_would_notice_misplaced_pixels(name):
    family = load(name)

    def swapped(samples):
        batch = collate_for(family)(samples)
        return batch | {"pixel_values": batch["pixel_values"].roll(len(samples) - 1, 0)}

    with pytest.raises(AssertionError, match="differ"):
        assert_isolated(family.model, swapped, family.samples((1, 1)))


@pytest.mark.parametrize("name", FAMILIES)
def test_samples_as_people_store_them(name):
    family, counts = load(name), (0, 1, 2)
    collate, wanted = pickle.loads(pickle.dumps(collate_for(family))), family.whole_batch(counts)
    samples = family.samples(counts, return_tensors="pt")
    squeezed = [{key: value.squeeze(0) for key, value in sample.items()} for sample in samples]
    assert_same(collate(squeezed), wanted)
    rows = [{key: s[key].tolist() if key in s else None for key in samples[1]} for s in samples]
    table = datasets.Dataset.from_list(rows)
    for source in (table, table.with_format("torch"), pc.Columnar(table)):
        assert_same(next(iter(DataLoader(source, 3, collate_fn=collate))), wanted)
    assert_same(next(iter(DataLoader(samples, 3, collate_fn=collate, num_workers=1))), wanted)


@pytest.mark.parametrize("name", FAMILIES)
def test_placeholders_get_no_label_and_a_trainer_learns(name, tmp_path):
    family = Family(name)
    collate, samples = collate_for(family, labels="causal"), family.samples((2, 0, 1))
    batch = collate(samples)
    is_text = (batch["input_ids"] != IMAGE) & (batch["attention_mask"] == 1)
    assert torch.equal(batch["labels"][:, 1:], batch["input_ids"].where(is_text, -100)[:, 1:])
    assert name != "Gemma 3" or START in batch["labels"]
    options = {"max_steps": 3, "learning_rate": 0.01, "use_cpu": True, "save_strategy": "no"}
    trainer = hf.Trainer(family.model, hf.TrainingArguments(tmp_path, **options), collate, samples)
    before = family.model(**batch).loss
    trainer.train()
    assert family.model.eval()(**batch).loss < before


@pytest.mark.parametrize("name", FAMILIES)
def test_an_image_that_truncation_cut_off_names_its_sample(name):
    family = load(name)
    samples = family.samples((1, 2), return_tensors="pt")
    need = int((samples[1]["input_ids"] == IMAGE).sum())
    end = int((samples[1]["input_ids"][0] == IMAGE).nonzero()[-1])
    for key in [key for key in samples[1] if key.endswith(("_ids", "attention_mask"))]:
        if not key.startswith("pixel"):
            samples[1][key] = samples[1][key][:, :end]
    text = refusal(collate_for(family), samples)
    assert f"position 1 has {need - 1}, and its images need {need}" in text
    assert "truncation" in text


def test_samples_that_smolvlms_processor_padded_together_are_accepted():
    family = load("SmolVLM")
    whole = family.whole_batch((2, 0, 1))
    samples = [{key: rows[number] for key, rows in whole.items()} for number in range(3)]
    assert_same(collate_for(family)(samples), whole)


def test_qwens_patches_are_joined_with_a_tokenizer_alone():
    image = {"pixel_values": torch.ones(8, 24), "image_grid_thw": torch.tensor([[1, 2, 2]] * 2)}
    samples = [{"input_ids": [5, 6]}, {"input_ids": [5]} | image, {"input_ids": [7]} | image]
    batch = pc.TransformersCollate(TINY)(samples)
    assert (batch["pixel_values"].shape, batch["image_grid_thw"].shape) == ((16, 24), (4, 3))
    assert "the processor" in refusal(pc.TransformersCollate(TINY, labels="causal"), samples)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda s: s.update(image_grid_thw=None), "position 1 describes 0, and has"),
        (lambda s: s.update(pixel_values=s["pixel_values"][:-4]), "position 1 describes"),
        (lambda s: s.update(pixel_values=s["pixel_values"][None, None]), "position 1 has shape"),
        (lambda s: s.update(pixel_values=None, image_grid_thw=None), "its images need 0"),
        (lambda s: s.pop("mm_token_type_ids"), "keys differ"),
    ],
)
def test_fields_that_disagree_name_their_sample(change, words):
    family = load("Qwen2-VL")
    samples = family.samples((1, 1))
    change(samples[1])
    assert words in refusal(collate_for(family), samples)


def test_the_manuals_table_keeps_its_images_and_one_that_lost_them_is_noticed():
    family, counts = load("Qwen2-VL"), (0, 2, 1)
    texts, images = family.chats(counts)
    features = {"text": datasets.Value("string"), "images": datasets.List(datasets.Image())}
    chats = datasets.Dataset.from_dict(
        {"text": texts, "images": images}, datasets.Features(features)
    )
    (code,) = re.findall(r"(?s)```py\n(def prepare.*?)```", MANUAL.read_text("utf-8"))
    names = {"pc": pc, "chats": chats, "processor": family.processor, "model": family.model}
    exec(code, names)
    batch = names["collate"](list(names["table"]))
    del batch["labels"]
    assert_same(batch, family.whole_batch(counts))
    lost = list(names["table"].remove_columns(["pixel_values", "image_grid_thw"]))
    assert "no sample has a tensor of them" in refusal(names["collate"], lost)
    assert "no sample has a tensor of them" in refusal(collate_for(family), lost)


def test_a_missing_field_is_named():
    family = load("LLaVA-NeXT")
    samples = [{k: v for k, v in s.items() if k != "image_sizes"} for s in family.samples((1, 1))]
    assert "no 'image_sizes'" in refusal(collate_for(family), samples)


@pytest.mark.parametrize("tensors", [None, "pt"])
@pytest.mark.parametrize("counts", [(2, 1), (0, 1, 1)])
def test_an_unknown_family_is_offered_a_rule_that_works(counts, tensors):
    family = load("LLaVA")
    unknown = hf.CLIPProcessor(family.processor.image_processor, family.processor.tokenizer)
    samples = family.samples(counts, return_tensors=tensors)
    text = refusal(pc.TransformersCollate(unknown), samples)
    fields = eval(text.split("fields=")[-1].rstrip(".\n"), {"Ragged": pc.Ragged})
    collate = pc.TransformersCollate(unknown, fields=fields)
    assert_same(collate(samples), family.whole_batch(counts))
    assert_same(collate(family.samples((0, 0))), family.whole_batch((0, 0)))


def test_one_image_for_each_sample_is_still_stacked():
    samples = [{"input_ids": [5] * n, "pixel_values": torch.full((3, 4, 4), n)} for n in (3, 2)]
    assert pc.TransformersCollate(TINY)(samples)["pixel_values"][:, 0, 0, 0].tolist() == [3, 2]
