"""The `labels` option: make a language model's labels, or narrow those that the samples have."""

from collections.abc import Mapping
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from padcollate._util.checks import check_choice, check_positive
from padcollate.errors import CollateError
from padcollate.fields.column import Column
from padcollate.huggingface.collate_setup import Setup
from padcollate.huggingface.images import check_images_arrived, placeholder_ids
from padcollate.huggingface.model_facts import IGNORED, ModelFacts, Task, require_transformers
from padcollate.huggingface.model_inputs import UNSHIFTED, check_labels, refusal_for
from padcollate.huggingface.sample_fields import IDS, MASKS, Fields, is_numeric

LabelChoice = Literal["causal", "assistant_masks", "completion_mask", "mlm"]

DEFAULT_MLM_PROBABILITY = 0.15
# BERT hides 80% of the chosen tokens, swaps 10% for random ones, and leaves the rest as they are.
_HIDDEN, _HIDDEN_OR_SWAPPED = 0.8, 0.9

_CUT_OFF = "Leave out the samples whose answers truncation has cut off"
NO_LABELS = (
    f"{_CUT_OFF}. If that is not the cause, check that the chat template marks the answers with "
    "{% generation %}."
)


class UnknownLossError(ValueError):
    """The model's head is not known, and its labels do not show what its loss is a mean over."""


def token_labels(batch: Mapping[str, Any], task: Task, model: ModelFacts | None) -> int | None:
    """The number of label tokens, or None if the loss is a mean over samples."""
    if "shift_labels" in batch:
        return _count(batch["shift_labels"])
    labels = batch.get("labels")
    if not isinstance(labels, Tensor) or labels.ndim < 2:
        return None
    if task in (Task.PER_SAMPLE, Task.MULTIPLE_CHOICE):
        return None
    if task is Task.LANGUAGE_MODEL:
        return _count(labels if model and model.has_soft_prompt else labels[..., 1:])
    if task in (Task.PER_TOKEN, Task.UNSHIFTED, Task.SEQ2SEQ):
        return _count(labels)
    if labels.is_floating_point() or labels.ndim > 2 or (model and model.is_ctc):
        return None
    # A head on an encoder has no reason to shift its labels.
    is_aligned = labels.shape == getattr(batch.get("input_ids"), "shape", None)
    if model and is_aligned and not model.is_decoder:
        return _count(labels)
    name = f"the head on {model.name}" if model else "this model"
    raise UnknownLossError(f"It is not known whether the loss of {name} shifts its labels.")


def labelled_share(batch: Mapping[str, Any]) -> float:
    """Of samples with one label each, the share that the loss counts."""
    labels = batch.get("labels")
    if not isinstance(labels, Tensor) or labels.ndim != 1 or labels.is_floating_point():
        return 1.0
    return _count(labels) / len(labels)


def _count(labels: Tensor) -> int:
    return int((labels != IGNORED).sum())


class Labeller:
    """`prepare` runs before the tokens are laid out, and `finish` changes the result in place."""

    # True where a batch with no label is weighed zero.
    allows_unlabelled = False

    def __init__(self, choice: LabelChoice | None, mlm_probability: float, setup: Setup) -> None:
        check_choice("labels", choice, (None, *get_args(LabelChoice)))
        if choice != "mlm" and mlm_probability != DEFAULT_MLM_PROBABILITY:
            raise ValueError('mlm_probability is an option of labels="mlm". Pass that too.')
        if choice is not None:
            _check_model(choice, setup)
        self.choice = choice
        self.mlm_probability = mlm_probability
        self.predicts_next = setup.task is Task.LANGUAGE_MODEL or choice not in (None, "mlm")
        self._model = setup.model
        self._masker = _Masker(setup.tokenizer, mlm_probability) if choice == "mlm" else None
        self._placeholders = placeholder_ids(setup)
        self._knows_placeholders = bool(self._placeholders) or setup.processor is not None

    def prepare(self, fields: Fields, *, has_images: bool) -> None:
        """Check that the samples suit the option. If they have no labels, start from their ids."""
        if self.choice is None:
            return
        self._check_fields(fields)
        if has_images:
            require_transformers(f"labels={self.choice!r} with images")
        if has_images and not self._knows_placeholders:
            raise CollateError(
                f"labels={self.choice!r} must know which tokens stand for images. Give "
                "TransformersCollate the processor, and not its tokenizer alone."
            )
        labels = fields.setdefault("labels", fields[IDS])
        if not any(labels.shapes()):
            raise labels.make_error(
                CollateError,
                f"it has one label for each sample, and labels={self.choice!r} makes one for each "
                "token",
                advice="To train on it, leave labels= out. Otherwise leave it out of the samples.",
            )

    def finish(self, batch: dict[str, Any], ids: Column) -> None:
        """`ids` is the samples' field, for warnings and errors."""
        check_images_arrived(batch, ids, self._placeholders)
        if self.choice is not None:
            self._ignore_what_is_not_trained_on(batch)
        if self._masker is not None:
            self._masker.mask(batch, ids)
        labels = batch.get("labels")
        if not isinstance(labels, Tensor) or labels.shape != batch[IDS].shape:
            return
        check_labels(batch, self._model, refusal_for(ids))
        if (self.choice is not None or self.predicts_next) and not self.allows_unlabelled:
            self._check_has_label(labels, ids)

    def _check_fields(self, fields: Fields) -> None:
        option = f"labels={self.choice!r}"
        have = ", ".join(map(repr, fields))
        if IDS not in fields:
            raise CollateError(f"{option} needs 'input_ids', and the samples have: {have}.")
        if "shift_labels" in fields:
            raise CollateError(
                f"The model would train on 'shift_labels', which {option} does not change. Leave "
                "out one or the other."
            )
        if self.choice in MASKS and self.choice not in fields:
            raise CollateError(
                f"{option} needs that field, and the samples have: {have}. Trainer removes it "
                "unless you pass TrainingArguments(remove_unused_columns=False)."
            )
        if self.choice in MASKS and not _holds_numbers(fields[self.choice]):
            raise CollateError(
                f"{option} needs a 0 or 1 for each token, and the field has other values."
            )
        if self.choice == "causal" and (masks := [name for name in MASKS if name in fields]):
            raise CollateError(
                f"{option} trains on every token, and the samples have {masks[0]!r}. To train only "
                f"where that is 1, pass labels={masks[0]!r}. To train on the prompts too, leave "
                "the mask out of the samples."
            )

    def _ignore_what_is_not_trained_on(self, batch: dict[str, Any]) -> None:
        labels = batch["labels"]
        if self.choice in MASKS:
            labels.masked_fill_(batch.pop(self.choice) != 1, IGNORED)
        for placeholder in self._placeholders:
            labels.masked_fill_(batch[IDS] == placeholder, IGNORED)

    def _check_has_label(self, labels: Tensor, ids: Column) -> None:
        targets = labels[..., 1:] if self.predicts_next else labels
        # The last column settles most batches, at a fraction of the cost.
        if _has_label(targets[..., -1:]) or _has_label(targets) or not targets.numel():
            return
        fact = "no token of this batch has a label"
        if self.choice in MASKS:
            lines = ids.describe_samples(range(len(ids.values)))
            reason = f"{fact}, since {self.choice!r} marks none"
            raise ids.make_error(CollateError, reason, lines, advice=NO_LABELS)
        # The samples' own labels may say so on purpose, and `accumulate` weighs such a batch zero.
        ids.warn(f"{fact}, so the model learns nothing from it, and its loss is NaN. {_CUT_OFF}")


class _Masker:
    """Masks tokens at random, as BERT does."""

    def __init__(self, tokenizer: Any, probability: float) -> None:
        self._probability = check_positive("mlm_probability", probability)
        if self._probability > 1:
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
        ids, labels = batch[IDS].view(-1), batch["labels"].view(-1)
        candidates = (labels != IGNORED).nonzero()[:, 0]
        marked = batch.pop("special_tokens_mask", None)

        def ordinary(places: Tensor) -> Tensor:
            is_special = torch.isin(ids[places], self._special.to(ids.device))
            if marked is not None:
                is_special |= marked.view(-1)[places] != 0
            return ~is_special

        draws = torch.rand(len(candidates), device=ids.device) / self._probability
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


def _holds_numbers(column: Column) -> bool:
    return any(column.shapes()) and is_numeric(column)


def _has_label(labels: Tensor) -> bool:
    return bool((labels != IGNORED).any())


def _check_model(choice: LabelChoice, setup: Setup) -> None:
    if setup.tokenizer is None:
        raise TypeError(f"labels={choice!r} needs a tokenizer, or the whole processor.")
    model = setup.model
    if model is None or model.task in (Task.UNKNOWN, Task.BASE):
        return
    if choice != "mlm" and model.task is Task.UNSHIFTED:
        raise ValueError(UNSHIFTED.format(model.name))
    is_masked_lm = model.task is Task.PER_TOKEN and "ForTokenClassification" not in model.name
    if choice == "mlm" and not is_masked_lm:
        raise ValueError(f'labels="mlm" is for a masked language model, and this is {model.name}.')
    if choice != "mlm" and model.task is not Task.LANGUAGE_MODEL:
        raise ValueError(
            f"labels={choice!r} is for a model that predicts its input's next token, and this is "
            f"{model.name}. Leave labels= out, and give the samples their labels."
        )
