"""Inputs that a model would misread in silence are put right, or refused with a fix that works."""

import numpy as np
import pytest
import torch
import transformers as hf

import padcollate as pc
from padcollate.testing import assert_isolated
from tests.huggingface.test_transformers_collate import DOCUMENTS, LABELLED, PLAIN, TINY
from tests.huggingface.tiny_models import tiny_config, tiny_model, tiny_tokenizer
from tests.oracles import refusal

LEFT = tiny_tokenizer("left")
PACKED = [{"input_ids": [5, 6, 7, 8, 9], "position_ids": [0, 1, 2, 0, 1]}]
PADDED = {"input_ids": [5, 6, 0, 0], "attention_mask": [1, 1, 0, 0], "labels": [5, 6, 0, 0]}


def doors(model=None):
    """Both ways to a model's inputs."""
    return (
        pc.TransformersCollate(TINY, model=model),
        lambda samples: pc.to_transformers(pc.Collate()(samples), model=model),
    )


def test_a_layout_that_depends_on_the_model_asks_for_it():
    with pytest.raises(ValueError, match=r"pads on the left.*model="):
        pc.TransformersCollate(LEFT)
    for rule in (pc.Pad(side="left"), pc.PackRows(16)):
        assert "model=" in refusal(pc.to_transformers, rule(PLAIN))
    with pytest.raises(pc.CollateError, match="needs model="):
        pc.to_transformers(pc.Ragged()(PLAIN), attention="varlen")
    for collate in doors():
        assert "model=" in refusal(collate, PACKED)
        assert "model=" in refusal(collate, [{"input_ids": [1, 5], "attention_mask": [0, 1]}])


@pytest.mark.parametrize(
    "kind", [("gpt2",), ("bert", "ForMaskedLM"), ("bert", "ForSequenceClassification")]
)
def test_documents_in_a_padded_sample_are_refused_for_any_model(kind):
    for collate in doors(tiny_model(*kind)):
        assert "several documents" in refusal(collate, PACKED)
        sample = {"input_ids": [5, 6, 7], "seq_lengths": [2, 1]}
        assert "Turn it into position_ids" in refusal(collate, [sample])


def test_samples_that_came_padded_on_the_left_are_exact_or_refused():
    samples = [{"input_ids": [1, 1, 5, 6, 7], "attention_mask": [0, 0, 1, 1, 1]}]
    model = tiny_model("gpt2")
    for collate in doors(model):
        found = model(**collate(samples)).logits[:, 2:]
        torch.testing.assert_close(found, model(torch.tensor([[5, 6, 7]])).logits)
    for collate in doors(tiny_model("bert", "ForMaskedLM")):
        assert "Pad on the right" in refusal(collate, samples)


@pytest.mark.parametrize("kind", [None, ("llama",), ("bert", "ForTokenClassification")])
def test_labels_on_a_samples_own_padding_are_ignored(kind):
    for collate in doors(kind and tiny_model(*kind)):
        assert collate([PADDED])["labels"].tolist() == [[5, 6, -100, -100]]
    ruled = pc.TransformersCollate(TINY, fields={"labels": pc.Pad()})
    assert "Leave it out of fields" in refusal(ruled, [PADDED])


def test_a_decoders_targets_keep_their_tokens_and_lose_their_own_padding():
    sample = PADDED | {"labels": [7, 8, 9, 1]}
    for collate in doors():
        assert "Pass model=" in refusal(collate, [sample])
    model = tiny_model("t5", "ForSeq2SeqLM")
    for collate in doors(model):
        assert collate([sample])["labels"].tolist() == [[7, 8, 9, -100]]
        assert "padded on the left" in refusal(collate, [sample | {"labels": [1, 7]}])
    batch = pc.Collate({"labels": pc.Pad(side="left")}, default="pad")(LABELLED)
    assert "on the right" in refusal(lambda batch: pc.to_transformers(batch, model=model), batch)
    ending = pc.TransformersCollate(tiny_tokenizer(pad="3", eos_token="3"), model=model)
    samples = [sample | {"labels": labels} for labels in ([7, 3, 3, 3], [7, 3], [7, 8])]
    assert ending(samples)["labels"].tolist() == [[7, n, -100, -100] for n in (3, 3, 8)]


def test_with_no_model_targets_are_not_masked_by_their_sources_padding():
    sample = {"input_ids": [5, 6, 7, 1], "attention_mask": [1, 1, 1, 0], "labels": [8, 1, 1, 1]}
    for collate in doors():
        assert "Pass model=" in refusal(collate, [sample])


@pytest.mark.parametrize(
    ("source", "labels"),
    [
        ({"input_ids": [5, 6, 7, 1], "attention_mask": [1, 1, 1, 0]}, [8, 3, 1]),
        ({"input_ids": [5, 6]}, [8, 3, 1, 1, 1]),
    ],
)
def test_with_no_model_targets_that_came_padded_to_another_width_ask_for_it(source, labels):
    samples = [source | {"labels": labels}]
    for rule in (pc.Collate(), pc.Collate({"input_ids": pc.Pad()})):
        assert "Pass model=" in refusal(pc.to_transformers, rule(samples))
    found = doors(tiny_model("t5", "ForSeq2SeqLM"))[1](samples)["labels"]
    assert found.tolist() == [[8, 3] + [-100] * (len(labels) - 2)]
    assert doors()[1]([source | {"labels": [8, 9, 3]}])["labels"].tolist() == [[8, 9, 3]]


@pytest.mark.parametrize("padding_free", [False, True])
def test_a_decoder_with_no_head_predicts_no_label_from_padding_or_another_sample(padding_free):
    model, samples = tiny_model("llama", ""), [LABELLED[0], LABELLED[2]]
    collate = pc.TransformersCollate(LEFT, model=model, padding_free=padding_free)
    rule = pc.PackRows(4) if padding_free else pc.Pad(side="left")
    wanted = [[-100, 6, 7, -100]] if padding_free else [[5, 6, 7], [-100] * 3]
    assert collate(samples)["labels"].tolist() == wanted
    assert pc.to_transformers(rule(samples), model=model)["labels"].tolist() == wanted
    tagged = [sample | {"labels": [0] * len(sample["labels"])} for sample in samples]
    converted = pc.to_transformers(rule(tagged), model=model, language_model=False)
    for batch in (collate(tagged), converted):
        assert (batch["labels"] == 0).sum() == 4


def test_to_transformers_knows_which_labels_follow_the_tokens():
    vectors = [PADDED | {"labels": [1.0, 0.0, 1.0, 1.0]}]
    for model in (None, tiny_model("bert", "ForSequenceClassification", num_labels=4)):
        assert doors(model)[1](vectors)["labels"].tolist() == [[1, 0, 1, 1]]
    llama, stacked = tiny_model("llama"), pc.Collate({"input_ids": pc.Pad()})([PADDED])
    for options in ({"model": llama}, {"causal": False}):
        assert pc.to_transformers(stacked, **options)["labels"].tolist() == [[5, 6, -100, -100]]
    assert stacked["labels"].tolist() == [[5, 6, 0, 0]]
    short = pc.Pad(multiple_of=8)([{"input_ids": [5, 6, 7], "labels": [5, 6]}])
    assert "do not line up" in refusal(lambda b: pc.to_transformers(b, model=llama), short)
    masked = {"input_ids": [5, 6], "labels": [5, 6], "assistant_masks": [0, 1]}
    assert "train on the prompts" in refusal(doors(llama)[1], [masked])
    assert "learn to copy" in refusal(doors(tiny_model("bart"))[1], LABELLED)


@pytest.mark.parametrize("rule", [pc.Pad(), pc.PackRows(9), pc.Ragged()], ids=repr)
def test_unsigned_tokens_and_the_samples_own_positions_reach_the_model(rule):
    model = tiny_model("gpt2")
    rows = {"input_ids": [5, 6, 7], "attention_mask": [1, 1, 1], "position_ids": [10, 11, 12]}
    samples = [{key: np.array(row, np.uint16) for key, row in rows.items()}] * 2
    attention = "varlen" if isinstance(rule, pc.Ragged) else "mask"
    wanted = model(**{key: torch.tensor([row]) for key, row in rows.items()}).logits[0]
    for inputs in (
        pc.to_transformers(rule(samples), model=model, attention=attention),
        pc.TransformersCollate(TINY, model=model, padding_free=True)(samples),
    ):
        torch.testing.assert_close(model(**inputs).logits.flatten(0, 1)[3:6], wanted)


def test_a_prompt_that_came_padded_on_the_right_is_not_continued():
    collate = pc.TransformersCollate(LEFT, model=tiny_model("llama"))
    prompt = {key: PADDED[key] for key in ("input_ids", "attention_mask")}
    assert "generate from the padding" in refusal(collate, [prompt])


def test_a_rule_that_returns_no_lengths_still_ignores_its_padding():
    collate = pc.TransformersCollate(TINY, fields={"labels": pc.Pad(return_lengths=False)})
    assert collate(LABELLED[::2])["labels"].tolist() == [[5, 6, 7], [20, -100, -100]]


def test_a_reward_model_with_another_pad_id_asks_for_the_model_and_is_then_right():
    tokenizer = tiny_tokenizer(pad="3", eos_token="3")
    model = tiny_model("gpt2", "ForSequenceClassification", num_labels=1)
    for samples in (PLAIN, [sample | {"label": 0.5} for sample in PLAIN]):
        assert "model=model" in refusal(pc.TransformersCollate(tokenizer), samples)
    assert_isolated(model, pc.TransformersCollate(tokenizer, model=model), PLAIN)
    assert_isolated(model, doors(model)[1], PLAIN)
    assert pc.TransformersCollate(tokenizer)(LABELLED)["input_ids"][0, -1] == 3
    assert (
        pc.TransformersCollate(tokenizer, model=torch.nn.Identity())(PLAIN)["input_ids"].ndim == 2
    )


@pytest.mark.parametrize("name", ["label", "labels"])
def test_a_vector_that_is_as_long_as_the_tokens_is_not_padded(name):
    samples = [{"input_ids": [5, 6, 7], name: [1.0, 0.0, 1.0]}]
    assert "Stack()" in refusal(pc.TransformersCollate(TINY, multiple_of=8), samples)
    for fix in (
        {"model": tiny_model("bert", "ForSequenceClassification", num_labels=3)},
        {"fields": {"labels": pc.Stack()}},
    ):
        batch = pc.TransformersCollate(TINY, multiple_of=8, **fix)(samples)
        assert batch["labels"].tolist() == [[1, 0, 1]]


def git():
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = tiny_config("git", vision_config=vision | {"num_attention_heads": 2})
    return hf.GitForCausalLM(config).eval()


@pytest.mark.filterwarnings("ignore:Left padding may change")
@pytest.mark.parametrize(
    "make",
    [
        git,
        lambda: tiny_model("recurrent_gemma", lru_width=32),
        lambda: tiny_model("llama4_text", floor_scale=4, attention_chunk_size=4),
        lambda: tiny_model("rwkv"),
    ],
    ids=["git", "recurrent_gemma", "llama4_text", "rwkv"],
)
def test_a_tokenizer_that_pads_on_the_left_is_exact_or_refused(make):
    model = make()
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 10  # biases start as zeros
    collate = pc.TransformersCollate(LEFT, model=model)
    assert_isolated(model, collate, LABELLED)
    if collate(LABELLED)["attention_mask"][0, 0]:
        assert "one prompt at a time" in refusal(collate, PLAIN)
        assert collate(PLAIN[:1])["input_ids"].tolist() == DOCUMENTS[:1]


UNSHIFTED = [
    "bart",
    "blenderbot",
    "marian",
    "mbart",
    "pegasus",
    "plbart",
    "trocr",
    "whisper",
    "xlm",
]


@pytest.mark.parametrize("family", [*UNSHIFTED, "bloom", "gpt2", "llama", "mamba", "opt", "xglm"])
def test_causal_labels_are_refused_exactly_where_the_loss_does_not_shift(family):
    model, ids = tiny_model(family), torch.tensor(DOCUMENTS[1:2])
    output = model(input_ids=ids, labels=ids, use_cache=False)
    wanted = torch.nn.functional.cross_entropy(output.logits[0, :-1], ids[0, 1:])
    if torch.isclose(output.loss, wanted):
        batch = pc.TransformersCollate(TINY, model=model, labels="causal")(PLAIN[1:2])
    else:
        with pytest.raises(ValueError, match=r"does not shift.*input_ids\[1:\] \+ \[-100\]"):
            pc.TransformersCollate(TINY, model=model, labels="causal")
        collate = pc.TransformersCollate(TINY, model=model)
        assert "learn to copy" in refusal(collate, LABELLED)
        batch = collate([{"input_ids": DOCUMENTS[1], "labels": [*DOCUMENTS[1][1:], -100]}])
        assert collate.count_labels(batch) == 8
    torch.testing.assert_close(model(**batch, use_cache=False).loss, wanted)


@pytest.mark.parametrize("model", [None, tiny_model("bert", "ForTokenClassification")])
def test_tags_for_words_get_a_line_that_aligns_them(model):
    tokenizer = hf.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    names = {"encoding": tokenizer(["hello", "unafraid"], is_split_into_words=True), "tags": [0, 1]}
    collate = pc.TransformersCollate(tokenizer, model=model)
    text = refusal(collate, [{**names["encoding"], "labels": names["tags"]}])
    exec(text.splitlines()[-1].strip(), names)
    labels = collate([{**names["encoding"], "labels": names["labels"]}])["labels"][0].tolist()
    assert labels[:3] == [-100, 0, 1] and set(labels[2:-1]) == {1}


def test_a_classifier_is_only_told_to_pad():
    model = tiny_model("llama", "ForSequenceClassification")
    with pytest.raises(ValueError, match=r"one result for each row\.\nPad the samples instead\.$"):
        pc.TransformersCollate(TINY, model=model, padding_free=True)


def test_a_spectrogram_as_labels_gets_a_rule_that_works():
    samples = [{"input_ids": [5, 6], "labels": torch.ones(frames, 4)} for frames in (3, 5)]
    model = tiny_model("t5", "ForSeq2SeqLM")
    for options in ({}, {"model": model}):
        text = refusal(pc.TransformersCollate(TINY, **options), samples)
        assert 'fields={"labels": Pad(dim=0)}' in text
    labels = pc.TransformersCollate(TINY, fields={"labels": pc.Pad(dim=0)})(samples)["labels"]
    assert labels[0, :, 0].tolist() == [1, 1, 1, -100, -100]


@pytest.mark.parametrize("has_model", [False, True])
def test_whisper_labels_that_its_decoder_cannot_take_name_their_sample(has_model):
    processor = hf.AutoProcessor.from_pretrained("openai/whisper-tiny")
    model = tiny_model("whisper", "ForSpeechSeq2Seq") if has_model else None
    collate = pc.TransformersCollate(processor, model=model)
    samples = [{"input_features": torch.zeros(80, 3000), "labels": [9] * n} for n in (448, 495)]
    assert "at most 448 tokens.\n  batch position 1 has 495" in refusal(collate, samples)
    assert collate(samples[:1])["labels"].shape == (1, 448)


def test_rounding_a_padding_free_row_needs_no_positions_that_the_model_lacks():
    model = tiny_model("gpt2")
    collate = pc.TransformersCollate(TINY, model=model, padding_free=True, boundaries=[200])
    assert_isolated(model, collate, LABELLED)
    assert_isolated(model, lambda s: pc.to_transformers(pc.PackRows(200)(s), model=model), LABELLED)
