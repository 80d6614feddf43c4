"""`labels=` trains on the tokens that the stock collators and trl would, and on no others."""

import warnings

import datasets
import pytest
import torch
import transformers as hf
import trl
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import padcollate as pc
from tests.huggingface.test_transformers_collate import DOCUMENTS, PLAIN, TINY, assert_same
from tests.huggingface.tiny_models import tiny_model, tiny_tokenizer
from tests.oracles import refusal

LLAMA = tiny_model("llama")
MASKS = ["assistant_masks", "completion_mask"]
MASKING = tiny_tokenizer(mask_token="4", cls_token="2", sep_token="3", unk_token="<unk>")


def test_causal_equals_the_stock_collators():
    stock = hf.DataCollatorForLanguageModeling(TINY, mlm=False)
    assert_same(pc.TransformersCollate(TINY, labels="causal")(PLAIN), stock(PLAIN))
    batch = pc.TransformersCollate(TINY, model=LLAMA, labels="causal", padding_free=True)(PLAIN)
    assert torch.equal(batch["labels"], hf.DataCollatorWithFlattening()(PLAIN)["labels"])


def test_causal_keeps_given_labels_and_end_tokens_and_ignores_given_padding():
    collate = pc.TransformersCollate(TINY, labels="causal")
    padded = {"input_ids": [5, 1, 1, 1], "attention_mask": [1, 1, 0, 0]}
    assert collate([padded])["labels"].tolist() == [[5, 1, -100, -100]]
    assert collate([padded | {"labels": [-100, 9, 1, 1]}])["labels"].tolist() == [
        [-100, 9, -100, -100]
    ]


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.parametrize("layout", ["right", "left", "padding-free"])
@given(
    st.lists(st.lists(st.booleans(), min_size=1, max_size=6), min_size=1, max_size=4),
    st.sampled_from([lambda row: row, torch.tensor, lambda row: torch.tensor([row])]),
    st.booleans(),
    st.sampled_from([None, 4]),
)
def test_each_target_is_a_masked_in_token_with_its_own_context(
    name, layout, masks, form, has_labels, multiple_of
):
    assume(any(any(mask[1:]) for mask in masks))
    rows = [[10 * number + at + 4 for at in range(len(mask))] for number, mask in enumerate(masks)]
    samples = [{"input_ids": form(ids), name: form(mask)} for ids, mask in zip(rows, masks)]
    samples = [s | {"labels": s["input_ids"]} if has_labels else s for s in samples]
    options = {"padding_free": layout == "padding-free", "multiple_of": multiple_of}
    tokenizer = LEFT if layout == "left" else TINY
    batch = pc.TransformersCollate(tokenizer, model=LLAMA, labels=name, **options)(samples)
    assert name not in batch
    targets = batch["labels"][:, 1:] != -100
    found = zip(
        batch["input_ids"][:, :-1][targets].tolist(), batch["labels"][:, 1:][targets].tolist()
    )
    wanted = [(r[i - 1], r[i]) for r, m in zip(rows, masks) for i in range(1, len(r)) if m[i]]
    assert list(found) == wanted
    assert [torch.as_tensor(s["input_ids"]).flatten().tolist() for s in samples] == rows


LEFT = tiny_tokenizer("left")


@pytest.mark.parametrize("name", MASKS)
def test_labels_that_contradict_a_mask_are_refused_and_the_advice_cures_it(name):
    samples = [{"input_ids": [5, 6, 7], "labels": [5, 6, 7], name: [0, 0, 1]}]
    with pytest.raises(pc.CollateError, match=f"(?s)train on the prompts.*labels='{name}'"):
        pc.TransformersCollate(TINY)(samples)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        batch = pc.TransformersCollate(TINY, labels=name)(samples)
        assert batch["labels"].tolist() == [[-100, -100, 7]]
        pc.TransformersCollate(TINY)([samples[0] | {"labels": [-100, -100, 7]}])


def test_own_labels_with_nothing_to_learn_warn():
    with pytest.warns(UserWarning, match=r"no token of this batch has a label.*truncation"):
        pc.TransformersCollate(TINY, model=LLAMA)([{"input_ids": [5, 6], "labels": [-100, -100]}])


@pytest.mark.parametrize(
    ("labels", "extra", "words"),
    [
        ("assistant_masks", {"assistant_masks": [0, 0, 0]}, "{% generation %}"),
        ("completion_mask", {"completion_mask": [1, 0, 0]}, "marks none.\n  batch position 0"),
        ("completion_mask", {}, "remove_unused_columns=False"),
        ("completion_mask", {"completion_mask": [0, 1]}, "position 0 has 2 entries for 3 tokens"),
        (None, {"completion_mask": [0, 1]}, "position 0 has 2 entries for 3 tokens"),
        ("completion_mask", {"completion_mask": 1}, "a 0 or 1 for each token"),
        ("completion_mask", {"completion_mask": ["a", "b", "c"]}, "a 0 or 1 for each token"),
        ("causal", {"assistant_masks": [0, 1, 1]}, "pass labels='assistant_masks'"),
        ("causal", {"label": 1}, "one label for each sample"),
        ("causal", {"labels": [5, 6]}, "position 0 has 2 entries for 3 tokens"),
        ("causal", {"shift_labels": [6, 7, -100]}, "'shift_labels'"),
    ],
)
def test_samples_that_do_not_suit_the_option_are_refused(labels, extra, words):
    collate = pc.TransformersCollate(TINY, model=LLAMA, labels=labels)
    assert words in refusal(collate, [{"input_ids": [5, 6, 7]} | extra])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"labels": "assistant"}, "labels must be one of"),
        ({"labels": "mlm", "tokenizer": TINY}, "needs a mask token"),
        ({"labels": "mlm", "mlm_probability": 15}, "mlm_probability must be at most 1"),
        ({"labels": "mlm", "mlm_probability": 0}, "mlm_probability must be"),
        ({"mlm_probability": 0.3}, 'an option of labels="mlm"'),
        ({"labels": "mlm", "model": LLAMA}, "this is LlamaForCausalLM"),
        ({"labels": "causal", "model": tiny_model("bert", "ForMaskedLM")}, "this is BertForMasked"),
        ({"labels": "causal", "model": tiny_model("t5", "ForSeq2SeqLM")}, "this is T5For"),
    ],
)
def test_settings_that_cannot_work_are_named(options, words):
    with pytest.raises(ValueError, match=words):
        pc.TransformersCollate(**{"tokenizer": MASKING} | options)


def shares(batch, original):
    """Of the tokens, those chosen; of those, the hidden and the swapped."""
    chosen, ids = batch["labels"] != -100, batch["input_ids"]
    assert torch.equal(batch["labels"][chosen], original[chosen])
    assert torch.equal(ids[~chosen], original[~chosen])
    assert not chosen[original < 5].any()
    hidden = ids[chosen] == 4
    swapped = ~hidden & (ids[chosen] != original[chosen])
    return [float(part.float().mean()) for part in (chosen[original >= 5], hidden, swapped)]


@pytest.mark.parametrize("padding_free", [False, True])
@pytest.mark.parametrize("probability", [0.15, 0.4])
def test_mlm_masks_in_the_stock_collators_proportions(probability, padding_free):
    samples = [{"input_ids": [2, *torch.randint(5, 64, (n,)).tolist(), 3]} for n in range(500)]
    options = {"model": tiny_model("bert", "ForMaskedLM"), "padding_free": padding_free}
    original = pc.TransformersCollate(MASKING, **options)(samples)["input_ids"]
    collate = pc.TransformersCollate(MASKING, labels="mlm", mlm_probability=probability, **options)
    batch = collate(samples)
    stock = hf.DataCollatorForLanguageModeling(MASKING, mlm_probability=probability)(samples)
    wanted = shares(stock, hf.DataCollatorWithPadding(MASKING)(samples)["input_ids"])
    assert shares(batch, original) == pytest.approx(wanted, abs=0.015)
    assert set(batch["input_ids"][original >= 5].tolist()) == set(range(4, 64))


def test_mlm_always_hides_a_token_and_never_a_special_one():
    collate, hidden = pc.TransformersCollate(MASKING, labels="mlm"), set()
    for _ in range(100):
        labels = collate([{"input_ids": [2, *range(10, 18), 3]}])["labels"]
        assert (labels != -100).any()
        hidden.update(labels.flatten().tolist())
    assert hidden == {-100, *range(10, 18)}


def test_mlm_follows_torchs_seed_and_leaves_the_samples_alone():
    collate = pc.TransformersCollate(MASKING, labels="mlm")
    samples = [{"input_ids": torch.full((300,), 9)}]
    batches = [(torch.manual_seed(seed), collate(samples)["labels"])[1] for seed in (1, 1, 2)]
    assert torch.equal(batches[0], batches[1])
    assert not torch.equal(batches[0], batches[2])
    assert samples[0]["input_ids"].unique().tolist() == [9]
    first, second = DataLoader(samples * 2, collate_fn=collate, num_workers=2)
    assert not torch.equal(first["labels"], second["labels"])


def test_mlm_respects_the_samples_own_masks_and_labels():
    collate = pc.TransformersCollate(MASKING, labels="mlm", mlm_probability=1)
    sample = {"input_ids": [5, 6, 7, 8], "special_tokens_mask": [1, 0, 0, 0]}
    sample |= {"attention_mask": [1, 1, 1, 0], "labels": [5, -100, 7, 8]}
    batch = collate([sample])
    assert batch["labels"].tolist() == [[-100, -100, 7, -100]]
    assert "special_tokens_mask" not in batch
    assert "other labels than their ids" in refusal(collate, [sample | {"labels": [0, 1, 1, -100]}])


@pytest.mark.parametrize("padding_free", [False, True])
def test_trls_packed_lengths_are_refused_with_a_recipe_that_works(padding_free):
    row = {"input_ids": [5, 6, 7, 8, 9], "labels": [5, 6, 7, 8, 9], "seq_lengths": [3, 2]}
    text = refusal(pc.TransformersCollate(TINY, model=LLAMA, padding_free=padding_free), [row])
    names = {"table": datasets.Dataset.from_list([row])}
    exec("if True:\n" + text.split("padding_free=True:\n")[1], names)
    batch = pc.TransformersCollate(TINY, model=LLAMA, padding_free=True)(list(names["table"]))
    assert batch["position_ids"].tolist() == [[0, 1, 2, 0, 1]]
    assert batch["labels"].tolist() == [[-100, 6, 7, -100, 9]]


TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'user' %}60 {{ m.content }} 3 {% else %}61 "
    "{% generation %}{{ m.content }} 3{% endgeneration %} {% endif %}{% endfor %}"
)
TEXTS = [" ".join(map(str, ids)) for ids in DOCUMENTS]
CHATS = [
    [
        {"role": ("user", "assistant")[n % 2], "content": TEXTS[(n + first) % 4]}
        for n in range(turns)
    ]
    for first, turns in enumerate((2, 4, 2, 6))
]


def losses(kind, arguments, folder, rows, **parts):
    """Of three steps, with two batches in each, so that the count of labels matters."""
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 3}
    options |= {"learning_rate": 0.01, "logging_steps": 1, "save_strategy": "no", "bf16": False}
    trainer = kind(args=arguments(folder, use_cpu=True, **options), train_dataset=rows, **parts)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history[:3]]


def test_the_assistant_only_loss_equals_trls(tmp_path):
    tokenizer = tiny_tokenizer(eos_token="3", chat_template=TEMPLATE)
    chats = datasets.Dataset.from_dict({"messages": CHATS})

    def sft(**parts):
        def config(*arguments, **options):
            return trl.SFTConfig(*arguments, assistant_only_loss=True, **options)

        return losses(trl.SFTTrainer, config, tmp_path, chats, processing_class=tokenizer, **parts)

    def arguments(*arguments, **options):
        return hf.TrainingArguments(*arguments, remove_unused_columns=False, **options)

    wanted = sft(model=tiny_model("llama"))
    assert wanted[2] < wanted[0]
    options = {"return_dict": True, "return_assistant_tokens_mask": True}
    rows = [dict(tokenizer.apply_chat_template(chat, **options)) for chat in CHATS]
    assert all(0 < sum(row["assistant_masks"]) < len(row["input_ids"]) for row in rows)
    for padding_free in (False, True):
        model = tiny_model("llama")
        collate = pc.TransformersCollate(
            tokenizer, model=model, labels="assistant_masks", padding_free=padding_free
        )
        found = losses(hf.Trainer, arguments, tmp_path, rows, model=model, data_collator=collate)
        assert found == pytest.approx(wanted, rel=1e-4)
        model = tiny_model("llama")
        collate = pc.TransformersCollate(tokenizer, model=model, padding_free=padding_free)
        assert sft(model=model, data_collator=collate) == pytest.approx(wanted, rel=1e-4)
