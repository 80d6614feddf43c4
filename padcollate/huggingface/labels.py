"""A batch's labels: make them for `labels=`, collate those of their own shape, and count them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from padcollate._util.checks import check_positive
from padcollate.errors import CollateError, ShapeMismatchError
from padcollate.fields.column import Column, shape_of
from padcollate.huggingface import sample_fields
from padcollate.huggingface.collate_setup import Setup
from padcollate.huggingface.model_facts import (
    IGNORED,
    TOKEN_TASKS,
    ModelFacts,
    Task,
    require_transformers,
)
from padcollate.huggingface.model_inputs import MASKS, UNSHIFTED, ModelInputs
from padcollate.huggingface.sample_fields import IDS, Fields, label_dtype, without_batch_axis
from padcollate.huggingface.token_fields import Tokens

# BERT hides 80% of the chosen tokens, swaps 10% for random ones, and leaves the rest as they are.
_HIDDEN, _HIDDEN_OR_SWAPPED = 0.8, 0.9
_WHISPER_TARGETS = 448

_CUT_OFF = "Leave out the samples whose answers truncation has cut off"
NO_LABELS = (
    f"{_CUT_OFF}. If that is not the cause, check that the chat template marks the answers with "
    "{% generation %}."
)
_FIXED_SIZE = (
    "A sample's label is a number, or a vector of a fixed size. To pad labels of their own length, "
    'such as a spectrogram, pass fields={"labels": Pad(dim=0)}.'
)


def check_label_choice(setup: Setup) -> None:
    """Refuse a `labels=` that does not suit the model."""
    choice, model = setup.labels, setup.model
    if choice is not None and setup.tokenizer is None:
        raise TypeError(f"labels={choice!r} needs a tokenizer, or the whole processor.")
    if choice is None or model.task is Task.UNKNOWN:
        return
    if choice == "mlm":
        if model.task is not Task.PER_TOKEN or "ForTokenClassification" in model.name:
            raise ValueError(f'labels="mlm" is for a masked model, and this is {model.name}.')
    elif model.task is Task.UNSHIFTED:
        raise ValueError(UNSHIFTED.format(model.name))
    elif model.task is not Task.LANGUAGE_MODEL:
        raise ValueError(
            f"labels={choice!r} is for a model that predicts its input's next token, and this is "
            f"{model.name}. Leave labels= out, and give the samples their labels."
        )


def start_labels(fields: Fields, setup: Setup) -> None:
    """Check that the samples suit `labels=`. If they have no labels, start from their ids."""
    if problem := _unsuited(fields, setup):
        raise CollateError(f"labels={setup.labels!r} {problem}")
    fields.setdefault("labels", fields[IDS])


def _unsuited(fields: Fields, setup: Setup) -> str | None:
    if IDS not in fields:
        return f"needs 'input_ids', and the samples have: {', '.join(map(repr, fields))}."
    if "shift_labels" in fields:
        return "does not change 'shift_labels', on which the model trains. Leave one of them out."
    if "labels" in fields and not any(fields["labels"].shapes()):
        return "would replace the one label for each sample that is there. Leave one of them out."
    if "pixel_values" in fields:
        require_transformers(f"labels={setup.labels!r} with images")
    if "pixel_values" in fields and not setup.placeholders and setup.processor is None:
        return "must know which tokens stand for images. Pass the processor, not its tokenizer."
    return _unsuited_mask(fields, setup.labels)


def _unsuited_mask(fields: Fields, choice: str | None) -> str | None:
    mask = fields.get(choice)
    if choice in MASKS and not (mask and any(mask.shapes()) and sample_fields.is_numeric(mask)):
        return (
            "needs a field of that name, with a 0 or 1 for each token. Trainer removes it unless "
            "you pass TrainingArguments(remove_unused_columns=False)."
        )
    if choice == "causal" and (masks := [name for name in MASKS if name in fields]):
        return (
            f"trains on every token, and the samples have {masks[0]!r}. To train only where that "
            f"is 1, pass labels={masks[0]!r}. To train on the prompts too, leave the mask out."
        )
    return None


def narrow_labels(batch: dict[str, Any], setup: Setup) -> None:
    """Ignore the tokens that `labels=` does not train on."""
    labels = batch["labels"]
    if setup.labels in MASKS:
        labels.masked_fill_(batch.pop(setup.labels) != 1, IGNORED)
    for placeholder in setup.placeholders:
        labels.masked_fill_(batch[IDS] == placeholder, IGNORED)


def check_has_label(batch: Mapping[str, Any], ids: Column, setup: Setup) -> None:
    """A language model's loss over no labels is NaN."""
    labels = batch.get("labels")
    if not isinstance(labels, Tensor) or labels.shape != batch[IDS].shape:
        return
    if setup.task is Task.LANGUAGE_MODEL:
        labels = labels[..., 1:]
    elif setup.labels is None:
        return
    # The last column settles most batches, at a fraction of the cost.
    if (labels[..., -1:] != IGNORED).any() or (labels != IGNORED).any() or not labels.numel():
        return
    fact = "no token of this batch has a label"
    if setup.labels in MASKS:
        lines = ids.describe_samples(range(len(ids.values)))
        reason = f"{fact}, since {setup.labels!r} marks none"
        raise ids.make_error(CollateError, reason, lines, advice=NO_LABELS)
    # The samples' own labels may say so on purpose, and `accumulate` weighs such a batch zero.
    ids.warn(f"{fact}, so the model learns nothing from it, and its loss is NaN. {_CUT_OFF}")


class Masker:
    """Masks tokens at random, as BERT does."""

    def __init__(self, tokenizer: Any, probability: float) -> None:
        self.probability = check_positive("mlm_probability", probability)
        if self.probability > 1:
            raise ValueError(f"mlm_probability must be at most 1, not {probability!r}.")
        if tokenizer.mask_token_id is None:
            raise ValueError(
                'labels="mlm" needs a mask token, and the tokenizer has none. For a model that '
                'predicts the next token, pass labels="causal". Or set tokenizer.mask_token.'
            )
        self._mask_id = tokenizer.mask_token_id
        added = [n for n, token in tokenizer.added_tokens_decoder.items() if token.special]
        self._special = torch.tensor(sorted({*tokenizer.all_special_ids, *added}), device="cpu")
        vocabulary = torch.arange(len(tokenizer), device="cpu")
        self._ordinary = vocabulary[~torch.isin(vocabulary, self._special)]

    def mask(self, batch: dict[str, Any], source: Column) -> None:
        """Change the batch in place. `source` is the samples' field of ids, for errors."""
        ids, labels = batch[IDS].view(-1), batch["labels"].view(-1)
        candidates = (labels != IGNORED).nonzero()[:, 0]
        marked = batch.pop("special_tokens_mask", None)

        def ordinary(places: Tensor) -> Tensor:
            is_special = torch.isin(ids[places], self._special.to(ids.device))
            if marked is not None:
                is_special |= marked.view(-1)[places] != 0
            return ~is_special

        draws = torch.rand(len(candidates), device=ids.device) / self.probability
        drawn = (draws < 1).nonzero()[:, 0]
        drawn = drawn[ordinary(candidates[drawn])]
        if not len(drawn):
            # With no label the loss would be NaN, so the token with the lowest draw is hidden.
            drawn = ordinary(candidates).nonzero()[:, 0]
            drawn = drawn[draws[drawn].argsort()[:1]]
            draws[drawn] = 0
        places, draws = candidates[drawn], draws[drawn]
        originals = ids[places]
        if not torch.equal(originals, labels[places]):
            raise source.make_error(
                CollateError,
                'the samples have other labels than their ids, which labels="mlm" would replace',
                advice="To train on those labels, leave labels= out.",
            )
        picks = torch.randint(len(self._ordinary), (len(places),), device="cpu")
        shown = torch.where(draws < _HIDDEN, self._mask_id, self._ordinary[picks].to(ids.device))
        ids[places] = torch.where(draws < _HIDDEN_OR_SWAPPED, shown, originals)
        labels.fill_(IGNORED)
        labels[places] = originals


def take_targets(fields: Fields, setup: Setup) -> dict[str, Any]:
    """Take labels that are not one for each token: classes, scores, or a decoder's sequence."""
    ids = fields.get(sample_fields.owner_of_labels(fields))
    if "labels" not in fields or _are_per_token(fields["labels"], ids, setup):
        return {}
    labels = fields.pop("labels")
    if setup.padding_free:
        raise sample_fields.not_flattened(labels)
    dtype = label_dtype(labels)
    is_sequence = any(labels.shapes()) and not dtype.is_floating_point
    if setup.task is Task.PER_SAMPLE or not is_sequence or (ids and not setup.has_decoder):
        found = sample_fields.stacked(labels, _FIXED_SIZE)
        return {"labels": found.to(torch.float32 if found.is_floating_point() else dtype)}

    # Pad on the right whatever the tokenizer says, because no mask hides a decoder's padding.
    options: dict[str, Any] = {"boundaries": setup.boundaries, "multiple_of": setup.multiple_of}
    options["dtype"] = dtype
    data = sample_fields.padded(_for_decoder(labels, setup), value=IGNORED, **options).data
    batch = {"labels": ModelInputs(setup.model, labels).targets(data, setup.tokenizer)}
    if setup.model.shift is not None:
        batch["decoder_input_ids"] = setup.model.shift(batch["labels"])
        if "decoder_attention_mask" in fields:
            rows = without_batch_axis(fields.pop("decoder_attention_mask"), 1)
            batch["decoder_attention_mask"] = sample_fields.padded(rows, value=0, **options).data
    return batch


def _are_per_token(labels: Column, ids: Column | None, setup: Setup) -> bool:
    if ids is None or not any(labels.shapes()):
        return False
    if ids.path != (IDS,) or setup.task in TOKEN_TASKS:
        return True
    if setup.task is not Task.UNKNOWN or setup.has_decoder:
        return False
    return _look_per_token(labels, Tokens(ids), setup)


def _look_per_token(labels: Column, tokens: Tokens, setup: Setup) -> bool:
    """For a head that is not known, the labels' shapes and dtype must tell."""
    misfits = len(tokens.misfits(tokens.rows(labels)))
    is_float = label_dtype(labels).is_floating_point
    if not sample_fields.have_one_shape(labels):
        return not (is_float and misfits == len(tokens.lengths))
    # Vectors of one size, as for multi-label classification, are floats or are named "label".
    if misfits:
        return not is_float and not (labels.path == ("label",) and misfits == len(tokens.lengths))
    if is_float and (setup.multiple_of or setup.boundaries) and not setup.padding_free:
        raise labels.make_error(
            CollateError,
            "it may be one vector for each sample, or one number for each token, to be padded",
            advice="Pass a model with its head as model=. Or give it a rule: "
            'fields={"labels": Stack()} for a vector, or a Pad that rounds as the tokens are.',
        )
    return True


def _for_decoder(labels: Column, setup: Setup) -> Column:
    """The targets, if they fit the decoder. Whisper's lose the start token, which it adds again."""
    labels = without_batch_axis(labels, 1)
    config = setup.model.config
    start = None
    if type(setup.tokenizer).__name__.startswith("Whisper"):
        start = setup.tokenizer.convert_tokens_to_ids("<|startoftranscript|>")
    elif getattr(config, "model_type", None) == "whisper":
        start = config.decoder_start_token_id
    limit = getattr(config, "max_target_positions", None)
    if start is not None:
        rows = [v[1:] if shape_of(v) and len(v) and v[0] == start else v for v in labels.values]
        labels = Column(labels.path, rows, labels.context)
        limit = limit or _WHISPER_TARGETS
    if limit:
        _check_length(labels, limit)
    return labels


def _check_length(labels: Column, limit: int) -> None:
    lengths = [shape[0] if shape else 0 for shape in labels.shapes()]
    if long := [position for position, n in enumerate(lengths) if n > limit]:
        raise labels.make_error(
            ShapeMismatchError,
            f"the model's decoder takes at most {limit} tokens",
            labels.describe_samples(long, lambda position: f"has {lengths[position]}"),
            advice="Leave that sample out, or cut it into shorter ones.",
        )


def token_labels(
    batch: Mapping[str, Any], task: Task, model: ModelFacts, advice: str
) -> int | None:
    """The number of label tokens, or None if the loss is a mean over samples.

    It raises `ValueError`, with `advice`, if neither the task nor the labels show which.
    """
    if "shift_labels" in batch:
        return _count(batch["shift_labels"])
    labels = batch.get("labels")
    if not isinstance(labels, Tensor) or labels.ndim < 2 or task is Task.PER_SAMPLE:
        return None
    if task is Task.LANGUAGE_MODEL and not model.has_soft_prompt:
        return _count(labels[..., 1:])
    if task is not Task.UNKNOWN:
        return _count(labels)
    if labels.is_floating_point() or labels.ndim > 2 or "ForCTC" in model.name:
        return None
    # A head on an encoder has no reason to shift its labels.
    is_aligned = labels.shape == getattr(batch.get("input_ids"), "shape", None)
    if model.is_known and is_aligned and not model.is_decoder:
        return _count(labels)
    raise ValueError(f"It is not known whether this model's loss shifts its labels. {advice}")


def labelled_share(batch: Mapping[str, Any]) -> float:
    """Of samples with one label each, the share that the loss counts."""
    labels = batch.get("labels")
    if not isinstance(labels, Tensor) or labels.ndim != 1 or labels.is_floating_point():
        return 1.0
    return _count(labels) / len(labels)


def _count(labels: Tensor) -> int:
    return int((labels != IGNORED).sum())
