"""`TransformersCollate` gives the stock collators' tensors, and puts right what they get wrong."""

import pickle

import numpy as np
import pytest
import torch
import transformers as hf
from torch.utils.data import DataLoader

import padcollate as pc
from padcollate.testing import assert_isolated
from tests.huggingface.tiny_models import tiny_model, tiny_tokenizer
from tests.oracles import refusal

DOCUMENTS = [[5, 6, 7], [8, 9, 10, 11, 12, 13, 14, 15, 16], [20], [17, 18, 19, 21, 22, 23]]
PLAIN = [{"input_ids": ids} for ids in DOCUMENTS]
LABELLED = [{"input_ids": ids, "labels": ids} for ids in DOCUMENTS]
TEXTS = ["A short one.", "This sentence is rather longer than the first.", "Hi"]
TINY = tiny_tokenizer()


def assert_same(ours, theirs):
    assert type(ours) is dict
    torch.testing.assert_close(ours, dict(theirs), rtol=0, atol=0)


@pytest.fixture(scope="module")
def bert():
    return hf.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased", pad_token="[MASK]")


@pytest.mark.parametrize("multiple_of", [None, 8])
@pytest.mark.parametrize("label", [1, 0.5, [0.0, 1.0, 1.0], [0, 1]])
def test_sequence_classification(bert, multiple_of, label):
    samples = [dict(bert(t, "b", return_special_tokens_mask=True), label=label) for t in TEXTS]
    stock = hf.DataCollatorWithPadding(bert, pad_to_multiple_of=multiple_of)
    assert_same(pc.TransformersCollate(bert, multiple_of=multiple_of)(samples), stock(samples))


def test_token_classification_and_multiple_choice(bert):
    tagged = [dict(found, labels=[3] * len(found["input_ids"])) for found in map(bert, TEXTS)]
    choices = [dict(bert([text] * 3, TEXTS), label=2) for text in TEXTS[:2]]
    collate = pc.TransformersCollate(bert)
    assert_same(collate(tagged), hf.DataCollatorForTokenClassification(bert)(tagged))
    assert_same(collate(choices), hf.DataCollatorForMultipleChoice(bert)(choices))


@pytest.mark.parametrize("tensors", [None, "pt", "np"])
def test_a_tokenizers_own_output_with_text_and_offsets_beside_it(bert, tensors):
    samples = [bert(text, return_tensors=tensors, return_offsets_mapping=True) for text in TEXTS]
    for sample, text in zip(samples, TEXTS):
        sample["text"] = text
    (batch,) = DataLoader(samples, 3, num_workers=1, collate_fn=pc.TransformersCollate(bert))
    assert batch.pop("text") == TEXTS
    assert_same(batch, bert(TEXTS, padding=True, return_tensors="pt", return_offsets_mapping=True))


@pytest.mark.parametrize("family", ["t5", "bart", "mbart"])
def test_seq2seq_and_no_weights_are_kept(family):
    model = tiny_model(family, "ForSeq2SeqLM")
    samples = [{"input_ids": a, "labels": b} for a, b in zip(DOCUMENTS, DOCUMENTS[::-1])]
    pickled = pickle.dumps(pc.TransformersCollate(TINY, model=model, multiple_of=4))
    assert len(pickled) < len(pickle.dumps(TINY)) + 8000
    stock = hf.DataCollatorForSeq2Seq(TINY, model, pad_to_multiple_of=4)
    assert_same(pickle.loads(pickled)(samples), stock(samples))
    assert_isolated(model, pickle.loads(pickled), samples)


def test_padding_free_equals_flattening_and_is_small():
    collate = pc.TransformersCollate(TINY, model=tiny_model("llama"), padding_free=True)
    samples = [sample | {"attention_mask": [1] * len(sample["labels"])} for sample in LABELLED] * 9
    stock = hf.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    batches = [collate(samples)]
    for rule in (pc.Ragged(), pc.PackRows(12), pc.Pad(side="left")):
        batches.append(
            pc.to_transformers(rule(samples), model=tiny_model("llama"), attention="varlen")
        )
    for batch in batches:
        assert batch.pop("use_cache") is False
        assert_same(batch, stock(samples))
        assert sum(getattr(value, "nbytes", 0) for value in batch.values()) < 40 * 9 * 19
    assert "labels" not in collate(PLAIN)


def test_padding_free_rounds_up_and_finds_documents_that_were_packed_before():
    model = tiny_model("llama")
    collate = pc.TransformersCollate(TINY, model=model, padding_free=True, multiple_of=8)
    sample = {"input_ids": [5, 6, 7], "labels": [5, 6, 7], "position_ids": [0, 1, 0]}
    batch = collate([sample, sample])
    assert batch["cu_seq_lens_q"].tolist() == [0, 2, 3, 5, 6, 8]
    assert batch["labels"].tolist() == [[-100, 6, -100] * 2 + [-100] * 2]
    assert_isolated(model, collate, LABELLED)


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_reward_model_reads_each_samples_last_token(side):
    model = tiny_model("llama", "ForSequenceClassification", pad_token_id=2, num_labels=1)
    collate = pc.TransformersCollate(tiny_tokenizer(side), model=model, multiple_of=4)
    assert_isolated(model, collate, PLAIN)
    with pytest.raises(AssertionError, match="sample 0 differ"):
        assert_isolated(model, hf.DataCollatorWithPadding(TINY), PLAIN)
    model.config.pad_token_id = None
    with pytest.raises(ValueError, match=r"model\.config\.pad_token_id ="):
        pc.TransformersCollate(TINY, model=model)


@pytest.mark.parametrize("padding_free", [False, True])
@pytest.mark.parametrize(("head", "first"), [("ForCausalLM", -100), ("ForTokenClassification", 20)])
def test_only_a_language_model_loses_its_first_labels(padding_free, head, first):
    options = {"model": tiny_model("llama", head), "padding_free": padding_free}
    samples = [sample | {"shift_labels": sample["labels"]} for sample in LABELLED[1:3]]
    batch = pc.TransformersCollate(tiny_tokenizer("left"), **options)(samples)
    rule = pc.PackRows(12) if padding_free else pc.Pad(side="left")
    converted = pc.to_transformers(rule(samples), model=options["model"])
    for found in (batch, converted):
        assert found["labels"][-1, 9 if padding_free else -1] == first
        shifted = found["shift_labels"]
        assert shifted[shifted != -100].tolist() == [*DOCUMENTS[1], 20]


def test_left_padding_generates_as_each_prompt_alone():
    model, options = tiny_model("gpt2"), {"max_new_tokens": 3, "min_new_tokens": 3}
    batch = pc.TransformersCollate(tiny_tokenizer("left"), model=model)(PLAIN)
    for row, ids in zip(model.generate(**batch, **options), DOCUMENTS):
        assert row[-3:].tolist() == model.generate(torch.tensor([ids]), **options)[0, -3:].tolist()


@pytest.mark.parametrize(("family", "head"), [("bert", "ForMaskedLM"), ("rwkv", "ForCausalLM")])
def test_a_model_that_left_padding_would_change_is_padded_on_the_right(family, head):
    model = tiny_model(family, head)
    with pytest.warns(UserWarning, match="padded on the right"):
        collate = pc.TransformersCollate(tiny_tokenizer("left"), model=model)
    assert_isolated(model, collate, LABELLED)


def test_pairs_and_the_users_own_fields():
    samples = [
        {"input_ids": a, "loss_mask": [1] * len(a), "rejected_input_ids": b, "margin": 0.5}
        for a, b in (([5], [6, 7, 8]), ([5, 6], [9]))
    ]
    assert {k: v.tolist() for k, v in pc.TransformersCollate(TINY)(samples).items()} == {
        "input_ids": [[5, 1], [5, 6]],
        "attention_mask": [[1, 0], [1, 1]],
        "loss_mask": [[1, 0], [1, 1]],
        "rejected_input_ids": [[6, 7, 8], [9, 1, 1]],
        "rejected_attention_mask": [[1, 1, 1], [1, 0, 0]],
        "margin": [0.5, 0.5],
    }


CLIPS = [np.random.default_rng(n).normal(size=n).astype("f4") for n in (4000, 2500, 900)]


@pytest.mark.parametrize("has_mask", [False, True])
def test_wav2vec2_as_its_processor_pads(has_mask):
    processor = hf.AutoProcessor.from_pretrained("facebook/wav2vec2-base-960h")
    extractor = processor.feature_extractor
    extractor.return_attention_mask = has_mask
    clips = [extractor(clip, sampling_rate=16_000) for clip in CLIPS]
    samples = [{**clip, "labels": ids} for clip, ids in zip(clips, DOCUMENTS)]
    wanted = extractor.pad([{k: v[0] for k, v in c.items()} for c in clips], return_tensors="pt")
    labels = torch.tensor([ids + [-100] * (9 - len(ids)) for ids in DOCUMENTS[:3]])
    assert_same(pc.TransformersCollate(processor)(samples), {**wanted, "labels": labels})


def test_whisper_gets_its_start_token_once():
    processor = hf.AutoProcessor.from_pretrained("openai/whisper-tiny")
    config = hf.AutoConfig.from_pretrained(
        "openai/whisper-tiny", encoder_layers=1, decoder_layers=1
    )
    model = hf.WhisperForConditionalGeneration(config).eval()
    ids = [processor.tokenizer(text).input_ids for text in TEXTS[:2]]
    features = [processor(clip, sampling_rate=16_000).input_features for clip in CLIPS]
    samples = [{"input_features": f, "labels": i} for f, i in zip(features, ids)]
    collate = pc.TransformersCollate(processor, model=model)
    batch = collate(samples)
    assert batch["input_features"].shape == (2, 80, 3000)
    assert (batch["labels"][1].tolist(), batch["decoder_input_ids"][1].tolist()) == (
        ids[1][1:],
        ids[1][:-1],
    )
    assert_isolated(model, collate, samples)
    rows = [{"input_features": f[0], "labels": i} for f, i in zip(features, ids)]
    converted = pc.to_transformers(pc.Collate()(rows))
    assert (converted["input_features"].shape, converted["labels"][0, -1]) == ((2, 80, 3000), -100)


@pytest.mark.parametrize(("choices", "shape"), [(4, (2, 4, 5)), (1, (2, 5))])
def test_to_transformers_masks_each_choice(choices, shape):
    samples = [{"input_ids": torch.full((choices, n), 7)} for n in (5, 3)]
    for rows in (samples, [s | {"attention_mask": s["input_ids"] // 7} for s in samples]):
        inputs = pc.to_transformers(pc.Pad(dim=-1)(rows), causal=False)
        assert inputs["input_ids"].shape == shape
        assert torch.equal(inputs["attention_mask"], inputs["input_ids"] // 7)


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ({"labels": [1, 2]}, {"labels": [1, 2]}, "position 1 has 2 entries for 3 tokens"),
        ({"token_type_ids": [0, 0]}, {"token_type_ids": [0]}, "position 1 has 1 entries"),
        ({"loss_mask": [0, 0]}, {"loss_mask": [0]}, "position 1 has 1 entries"),
        ({"label": 1}, {}, "keys differ"),
        ({"label": 1}, {"label": None}, "position 1"),
        ({"label": 1, "labels": 1}, {"label": 1, "labels": 1}, "both"),
        ({}, {"input_ids": [[1], [2]]}, "number of choices"),
    ],
)
def test_fields_that_do_not_fit_name_their_sample(first, second, words):
    samples = [{"input_ids": [5, 6]} | first, {"input_ids": [5, 6, 7]} | second]
    assert words in refusal(pc.TransformersCollate(TINY), samples)


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ({"label": 1}, "padding_free=False"),
        ({"pixel_values": torch.ones(3, 2, 2)}, "padding_free=False"),
        ({"attention_mask": [1, 0]}, "position 0"),
        ({"position_ids": [0, 5]}, "position 0"),
    ],
)
def test_what_cannot_be_flattened_is_refused(extra, words):
    collate = pc.TransformersCollate(TINY, model=tiny_model("llama"), padding_free=True)
    assert words in refusal(collate, [{"input_ids": [5, 6]} | extra])


def test_settings_that_cannot_work_are_named():
    with pytest.raises(ValueError, match=r"tokenizer\.pad_token ="):
        pc.TransformersCollate(tiny_tokenizer(pad=None))
    with pytest.raises(ValueError, match="needs model="):
        pc.TransformersCollate(TINY, padding_free=True)
    with pytest.raises(TypeError, match="tokenizer or a processor"):
        pc.TransformersCollate("gpt2")


@pytest.mark.parametrize(
    ("family", "head"),
    [
        ("bert", "ForSequenceClassification"),
        ("bert", "ForTokenClassification"),
        ("bert", "ForMultipleChoice"),
        ("t5", "ForSeq2SeqLM"),
        ("llama", "ForCausalLM"),
    ],
)
def test_it_is_one_argument_to_trainer(family, head, tmp_path):
    fields = {
        "ForSequenceClassification": lambda ids: {"label": 1},
        "ForTokenClassification": lambda ids: {"labels": [1] * len(ids)},
        "ForMultipleChoice": lambda ids: {"input_ids": [ids, [4]], "label": 1},
        "ForSeq2SeqLM": lambda ids: {"labels": [*ids, 3]},
        "ForCausalLM": lambda ids: {"labels": ids},
    }[head]
    rows, model = [{"input_ids": ids} | fields(ids) for ids in DOCUMENTS], tiny_model(family, head)
    options = {"num_train_epochs": 9, "learning_rate": 0.003, "use_cpu": True, "report_to": []}
    collate = pc.TransformersCollate(TINY, model=model)
    trainer = hf.Trainer(model, hf.TrainingArguments(tmp_path, **options), collate, rows, rows)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before


def test_a_real_model_has_one_loss_padded_packed_and_padding_free(tmp_path):
    name, losses = "distilbert/distilgpt2", []
    tokenizer = hf.AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>")
    dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0)
    model = hf.AutoModelForCausalLM.from_pretrained(name, n_layer=1, **dropout)
    rows = [dict(found, labels=found["input_ids"]) for found in map(tokenizer, TEXTS * 2)]
    options = {"max_steps": 1, "learning_rate": 0, "save_strategy": "no", "use_cpu": True}
    for collate in (
        pc.TransformersCollate(tokenizer, model=model),
        lambda samples: pc.to_transformers(pc.PackRows(16)(samples), model=model),
        pc.TransformersCollate(tokenizer, model=model, padding_free=True),
    ):
        arguments = hf.TrainingArguments(tmp_path, optim="sgd", report_to=[], **options)
        losses.append(hf.Trainer(model, arguments, collate, rows).train().training_loss)
    ids = [torch.tensor([row["labels"]]) for row in rows if row["labels"][1:]]
    total = sum(model(row, labels=row).loss.item() * (row.shape[1] - 1) for row in ids)
    assert losses == pytest.approx([total / sum(row.shape[1] - 1 for row in ids)] * 3, rel=1e-4)


def test_answer_positions_keep_pointing_at_their_tokens():
    with pytest.warns(UserWarning, match="padded on the right"):
        model = tiny_model("llama", "ForQuestionAnswering")
        collate = pc.TransformersCollate(tiny_tokenizer("left"), model=model)
    batch = collate([sample | {"start_positions": 0} for sample in PLAIN])
    assert batch["input_ids"][range(4), batch["start_positions"]].tolist() == [5, 8, 20, 17]


def test_a_model_gets_its_mask_whatever_the_tokenizer_lists():
    model, tokenizer = (
        tiny_model("bert", "ForMaskedLM"),
        tiny_tokenizer(model_input_names=["input_ids"]),
    )
    assert_isolated(model, pc.TransformersCollate(tokenizer, model=model), PLAIN)


def test_samples_that_were_packed_before_are_not_padded():
    collate = pc.TransformersCollate(tiny_tokenizer("left"), model=tiny_model("llama"))
    samples = [{"input_ids": [5] * len(p), "position_ids": p} for p in ([0], [0, 1, 2], [0, 1, 0])]
    assert collate(samples[:2])["position_ids"].tolist() == [[0, 0, 0], [0, 1, 2]]
    assert "position 2\nUse padding_free=True" in refusal(collate, samples)


def test_companion_fields_follow_their_own_tokens():
    samples = [
        {"input_ids": [5], "input_ids_length": 1, "labels": ids, "chosen_input_ids": ids}
        | {key: [1] * len(ids) for key in ("decoder_attention_mask", "chosen_loss_mask")}
        for ids in ([5], [6, 7])
    ]
    batch = pc.TransformersCollate(TINY, model=tiny_model("t5", "ForSeq2SeqLM"))(samples)
    assert batch["input_ids_length"].tolist() == [1, 1]
    for key in ("decoder_attention_mask", "chosen_loss_mask"):
        assert batch[key].tolist() == [[1, 0], [1, 1]]
