"""transformers' `BatchEncoding` as a container."""

import functools

import pytest
import tokenizers
import transformers
from torch.utils.data import DataLoader

import padcollate as pc


@pytest.fixture
def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, unk_token="a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="a")


@pytest.mark.parametrize("workers", [0, 1])
def test_a_batch_encoding_keeps_every_samples_encoding(tokenizer, workers):
    samples = [tokenizer("a"), tokenizer("b b a")]
    (batch,) = DataLoader(samples, 2, num_workers=workers, collate_fn=pc.Collate())
    assert [batch.tokens(0), batch.tokens(1)] == [["a"], ["b", "b", "a"]]


@pytest.mark.filterwarnings("ignore:In field")
@pytest.mark.parametrize("by_function", [False, True])
def test_encodings_follow_their_samples_through_each_and_maybe(tokenizer, by_function):
    rule = functools.partial(tokenizer, padding=True, return_tensors="pt") if by_function else None
    one, two = ["a", "b b"] if by_function else [tokenizer("a"), tokenizer("b b")]
    items = pc.Each(rule)([[one], [two]]).unbind()
    assert [item.tokens()[0] for (item,) in items] == ["a", "b"]
    batch = pc.Collate({0: pc.Maybe(rule)})([(None,), (one,), (two,)])[0]
    assert [batch.data.tokens(row)[0] for row in (1, 2)] == ["a", "b"]
    assert [value.tokens()[0] for value in batch.unbind()[1:]] == ["a", "b"]
