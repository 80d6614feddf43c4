"""The `fields` option: collate a field by the user's rule, and give the model a plain tensor."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from padcollate.collate import ArrayRule, Pad, Rule
from padcollate.collate.field_tree import apply_rule, leaf
from padcollate.collate.ruleset import RuleSpec, is_optional, resolve
from padcollate.errors import CollateError
from padcollate.fields.column import Column
from padcollate.huggingface import sample_fields
from padcollate.huggingface.audio_fields import AUDIO_FIELDS, check_rate, mask_for_rule
from padcollate.huggingface.collate_setup import Setup
from padcollate.huggingface.model_inputs import ignoring
from padcollate.huggingface.sample_fields import IDS, Fields
from padcollate.huggingface.token_fields import Tokens
from padcollate.results import PaddedBatch
from padcollate.results.padded import real_entries

_LABELS = ("labels", "shift_labels")


def checked_rules(given: Mapping[str, RuleSpec] | None, setup: Setup) -> dict[str, Rule]:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise TypeError(f"fields must be a dict from field names to rules, not {given!r:.80}.")
    # The samples' "label" and "label_ids" are the model's "labels".
    names = ["labels" if name in sample_fields.LABEL_NAMES else name for name in given]
    # These must line up with each other, token for token.
    taken = {IDS}
    if setup.padding_free or setup.labels is not None:
        taken |= {*_LABELS, "attention_mask", "position_ids", setup.labels or IDS}
    if clashes := taken.intersection(names):
        raise ValueError(
            f"fields cannot give {min(clashes)!r} a rule, since TransformersCollate lays it out "
            "with the other per-token fields. To choose all their rules, pass a Collate's batch "
            "through to_transformers."
        )
    return {name: _with_lengths(resolve(rule)) for name, rule in zip(names, given.values())}


def _with_lengths(rule: Rule) -> Rule:
    """The model gets a plain tensor anyway, and the lengths tell where its padding is."""
    if isinstance(rule, Pad) and not rule.return_lengths:
        return dataclasses.replace(rule, return_lengths=True)
    return rule


def take_ruled(fields: Fields, rules: Mapping[str, Rule], setup: Setup) -> dict[str, Any]:
    batch: dict[str, Any] = {}
    if rules:  # a rule may look at a field beside its own, such as the sample rate
        for column in fields.values():
            column.context.values[column.path] = column.values
    for name, rule in rules.items():
        if name not in fields or fields[name].types == {type(None)}:
            fields.pop(name, None)
            _check_may_be_absent(name, rule, fields)
            continue
        column = fields.pop(name)
        if name in AUDIO_FIELDS:
            check_rate(column, fields, setup)
            column = sample_fields.without_batch_axis(column, 1)
        if isinstance(rule, ArrayRule):
            column = sample_fields.without_tensor_lists(column)
        result = apply_rule(leaf(column, rule))
        batch[name] = sample_fields.plain(result)
        if not isinstance(result, PaddedBatch):
            continue
        _check_follows_tokens(column, result, fields, setup)
        if name in AUDIO_FIELDS:
            batch |= mask_for_rule(column, result, fields, setup)
        elif name in _LABELS:
            batch[name] = ignoring(result.data, ~real_entries(result))
    return batch


def _check_may_be_absent(name: str, rule: Rule, fields: Fields) -> None:
    if not is_optional(rule) and getattr(rule, "none", None) != "empty":
        raise CollateError(
            f"fields has a rule for {name!r}, and no sample of this batch has a value for it. They "
            f"have: {', '.join(map(repr, fields)) or 'nothing else'}. Trainer removes any field "
            "that the model does not name, unless you pass remove_unused_columns=False. If it may "
            'be absent, give its rule none="empty".'
        )


def _check_follows_tokens(
    column: Column, result: PaddedBatch, fields: Fields, setup: Setup
) -> None:
    if IDS not in fields or setup.tokenizer is None:
        return
    lengths = Tokens(fields[IDS]).lengths
    if result.lengths.tolist() != lengths:
        return
    is_elsewhere = len(set(lengths)) > 1 and (setup.padding_free or result.side != setup.side)
    # Labels that came padded must be ignored where the mask is 0.
    mask = fields.get("attention_mask") if column.path[0] in _LABELS else None
    if is_elsewhere or (mask and not all(np.all(np.asarray(row)) for row in mask.values)):
        raise column.make_error(
            CollateError,
            "it has an entry for each token, and its rule lays it out otherwise than the tokens",
            advice="Leave it out of fields, and it is laid out with them.",
        )
