"""`fields=` collates a field by any rule, and takes waveforms to speech models."""

import pickle

import pytest
import torch
import transformers as hf

import padcollate as pc
from padcollate.audio import PadFeatures, WhisperLogMel
from tests.huggingface.test_transformers_collate import TINY
from tests.huggingface.tiny_models import tiny_model, tiny_tokenizer
from tests.oracles import refusal
from tests.processes import recipe

SAMPLES = [{"input_ids": [5], "extra": [1, 2]}, {"input_ids": [5, 6, 7], "extra": [3]}]


@pytest.mark.parametrize(
    ("rule", "wanted"),
    [
        (pc.Pad(value=-1), [[1, 2], [3, -1]]),
        ("ragged", [1, 2, 3]),
        (("pad", {"size": 3}), [[1, 2, 0], [3, 0, 0]]),
        (pc.PackRows(4), [[1, 2, 3, 0]]),
        (pc.Each(pc.Stack()), [1, 2, 3]),
        (pc.Maybe(pc.Pad()), [[1, 2], [3, 0]]),
        (lambda values: torch.tensor(list(map(len, values))), [2, 1]),
    ],
)
def test_any_rule_gives_a_plain_tensor(rule, wanted):
    batch = pc.TransformersCollate(TINY, fields={"extra": rule})(SAMPLES)
    assert type(batch["extra"]) is torch.Tensor
    assert batch["extra"].tolist() == wanted
    assert batch["attention_mask"].tolist() == [[1, 0, 0], [1, 1, 1]]


def test_labels_that_a_rule_pads_are_ignored_on_the_padding():
    collate = pc.TransformersCollate(TINY, fields={"labels": pc.Pad(size=3)})
    samples = [{"input_ids": s["input_ids"], "labels": s["extra"]} for s in SAMPLES]
    batch = pickle.loads(pickle.dumps(collate))(samples)
    assert batch["labels"].tolist() == [[1, 2, -100], [3, -100, -100]]
    assert repr(collate).endswith("fields={'labels': Pad(size=3)})")


@pytest.mark.parametrize("padding_free", [False, True])
@pytest.mark.parametrize("extras", [([1, 2], [3]), ([1], [2, 3])])
def test_errors_offer_a_rule_and_never_the_loss_of_a_field(extras, padding_free):
    options = {"model": tiny_model("llama"), "padding_free": padding_free}
    samples = [sample | {"extra": extra} for sample, extra in zip(SAMPLES, extras)]
    text = refusal(pc.TransformersCollate(TINY, **options), samples)
    assert "remove" not in text.lower()
    fields = eval(text.split("fields=")[1].split(", or ")[0], {"Pad": pc.Pad})
    assert pc.TransformersCollate(TINY, fields=fields, **options)(samples)["extra"].shape == (2, 2)


def test_what_a_rule_cannot_do_is_refused_by_name():
    absent = pc.TransformersCollate(TINY, fields={"weights": "pad"})
    assert "remove_unused_columns=False" in refusal(absent, SAMPLES)
    assert "position 1" in refusal(absent, [SAMPLES[0] | {"weights": [1]}, SAMPLES[1]])
    left = pc.TransformersCollate(
        tiny_tokenizer("left"), model=tiny_model("llama"), fields={"extra": "pad"}
    )
    joined = pc.TransformersCollate(
        TINY, model=tiny_model("llama"), padding_free=True, fields={"extra": "pad"}
    )
    for collate in (left, joined):
        per_token = [sample | {"extra": sample["input_ids"]} for sample in SAMPLES]
        assert "Leave it out of fields" in refusal(collate, per_token)
    for options in (
        {"fields": {"input_ids": "pad"}},
        {"fields": {"labels": "pad"}, "labels": "causal"},
        {"fields": {"label": "pad"}, "labels": "causal"},
    ):
        with pytest.raises(ValueError, match="fields cannot give"):
            pc.TransformersCollate(TINY, **options)
    with pytest.raises(TypeError, match="a dict from field names to rules"):
        pc.TransformersCollate(TINY, fields=pc.Pad())


@pytest.fixture
def speech(data):
    lines = (data / "speech" / "transcripts.tsv").read_text().splitlines()[1:]
    rows = [line.split("\t") for line in lines[1:3]]
    return [(pc.audio.load(data / "speech" / row[0])[0][0], row[-1]) for row in rows]


def first_loss(model, collate, samples, folder):
    arguments = hf.TrainingArguments(folder, use_cpu=True)
    return hf.Trainer(model, arguments, collate, eval_dataset=samples).evaluate()["eval_loss"]


def test_the_manuals_route_from_waveforms_gives_whisper_its_processors_loss(speech, tmp_path):
    names = {"pc": pc, "transformers": hf}
    exec(recipe("transformers.md", "WhisperLogMel").split("\nclip = ")[0], names)
    processor, model, collate = (names[name] for name in ("processor", "whisper", "collate_clips"))
    texts = [text.capitalize() for _, text in speech]
    samples = [
        {"input_features": clip, "labels": processor.tokenizer(text).input_ids}
        for (clip, _), text in zip(speech, texts)
    ]
    options = {"sampling_rate": 16_000, "return_tensors": "pt", "return_attention_mask": True}
    wanted = processor.feature_extractor([clip.numpy() for clip, _ in speech], **options)
    ids = processor.tokenizer(texts, padding=True, return_tensors="pt")
    labels = ids.input_ids.masked_fill(ids.attention_mask == 0, -100)[:, 1:]
    batch = collate(samples)
    torch.testing.assert_close(batch["attention_mask"], wanted.attention_mask)
    assert torch.equal(batch["labels"], labels)
    with torch.no_grad():
        loss = model(**wanted, labels=labels).loss.item()
    assert first_loss(model, collate, samples, tmp_path) == pytest.approx(loss, rel=1e-3)
    assert "WhisperLogMel" in refusal(pc.TransformersCollate(processor), samples)
    bare = pc.TransformersCollate(processor.feature_extractor, model=model, fields=names["fields"])
    assert torch.equal(bare(samples)["labels"], labels)
    assert "mono" in refusal(collate, [samples[0] | {"input_features": torch.ones(2, 800)}])
    large = pc.TransformersCollate(hf.WhisperFeatureExtractor(128), fields=names["fields"])
    assert "WhisperLogMel(n_mels=128)" in refusal(large, samples)
    assert "is at 8000 Hz" in refusal(collate, [samples[0] | {"sample_rate": 8000}])


@pytest.mark.parametrize("has_mask", [False, True])
def test_waveforms_reach_wav2vec2_as_its_processor_gives_them(speech, has_mask, tmp_path):
    processor = hf.AutoProcessor.from_pretrained("facebook/wav2vec2-base-960h")
    processor.feature_extractor.return_attention_mask = has_mask
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    config = hf.Wav2Vec2Config(num_attention_heads=2, conv_dim=[8] * 7, **sizes)
    model = hf.Wav2Vec2ForCTC(config).eval()
    rule = PadFeatures(torch.nn.Identity(), normalize=True)
    collate = pc.TransformersCollate(processor, model=model, fields={"input_values": rule})
    samples = [
        {"input_values": clip[None], "labels": processor.tokenizer(text).input_ids}
        for clip, text in speech
    ]
    alone = [processor(clip, sampling_rate=16_000).input_values[0] for clip, _ in speech]
    wanted = processor.feature_extractor.pad({"input_values": alone}, return_tensors="pt")
    assert "is at 44100 Hz" in refusal(collate, [samples[0] | {"sampling_rate": 44_100}])
    batch = collate(samples)
    labels = batch.pop("labels")
    torch.testing.assert_close(batch, dict(wanted), rtol=0, atol=1e-4)
    loss = model(**wanted, labels=labels).loss.item()
    assert first_loss(model, collate, samples, tmp_path) == pytest.approx(loss, rel=1e-3)


def test_features_with_no_ids_need_no_other_field():
    extractor = hf.WhisperFeatureExtractor()
    fields = {"input_features": PadFeatures(WhisperLogMel())}
    batch = pc.TransformersCollate(extractor, fields=fields)([{"input_features": torch.ones(800)}])
    assert (batch["input_features"].shape, batch["attention_mask"].sum()) == ((1, 80, 3000), 5)
