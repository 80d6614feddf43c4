"""`assert_isolated`: a sample's logits do not depend on its batch."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from padcollate._util.checks import check_positive
from padcollate.device.prefetcher import prefetch
from padcollate.huggingface.model_facts import IGNORED
from padcollate.structure.kinds import Batch, Kind, Sample, kind_of, type_name

_OUTPUTS = ("logits", "start_logits", "last_hidden_state")
# What a collator adds to describe the layout. A sample alone needs none of it.
_LAYOUT = ["attention_mask", "position_ids", "seq_idx"]
_LAYOUT += [f"{name}_{side}" for name in ("cu_seq_lens", "max_length") for side in "qk"]
_ADVICE = (
    "The sample is affected by padding or by another sample. Pad on the right, with "
    "TransformersCollate(tokenizer, model=model), and check that too."
)


class _Span(NamedTuple):
    row: int
    start: int
    end: int

    def of(self, tensor: Tensor) -> Tensor:
        return tensor[self.row : self.row + 1, self.start : self.end]


def assert_isolated(
    model: torch.nn.Module,
    collate: Callable[[list[Any]], Mapping[str, Any]],
    samples: Iterable[Sample],
    *,
    tolerance: float | None = None,
) -> None:
    """Assert that each sample's logits are the same in a batch as when the model runs on it alone.

    A token sequence is run alone with no padding at all. The model runs in evaluation mode, and its
    mode is restored afterwards. A difference raises `AssertionError`.

    Args:
        model: The model to run.
        collate: A function that returns the model's keyword arguments for a list of samples. Its
            batches may be padded, packed or padding-free.
        samples: At least two samples. Use several different lengths, including one that is longer
            than any sliding attention window.
        tolerance: The difference allowed, as a fraction of the sample's largest logit. The default
            allows for float rounding, which in half precision can hide a small leak.
    """
    samples = list(samples)
    if len(samples) < 2:
        raise ValueError("assert_isolated needs at least two samples, best of different lengths.")
    if tolerance is not None:
        check_positive("tolerance", tolerance, or_zero=True)
    batch = _collated(collate, samples)
    singles = [_collated(collate, [sample]) for sample in samples]
    target = _decoder_field(model, batch)
    spans = output_spans = None
    if _is_rows(batch.get("input_ids")):
        is_fixed = len({single["input_ids"].shape for single in singles}) == 1
        singles = [_unpadded(single, sample, is_fixed) for single, sample in zip(singles, samples)]
        spans = _locate(singles, batch, "input_ids")
    if target is not None:
        singles = [_without_decoder_padding(single, target) for single in singles]
        output_spans = _locate(singles, batch, target)
    run = functools.partial(_logits, model, keeps_labels=target is not None)
    with _evaluating(model):
        together = run(batch)
        alone = list(map(run, singles))
    if target is None and _is_per_token(batch, together, alone, spans):
        output_spans = spans
    for number, found in enumerate(_shares(together, alone, spans, output_spans)):
        _compare(number, found, alone[number], tolerance, _precision(model, together))


def _decoder_field(model: torch.nn.Module, batch: Mapping[str, Any]) -> str | None:
    """The field that an encoder-decoder model's logits follow."""
    if not getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        return None
    return next((key for key in ("labels", "decoder_input_ids") if _is_rows(batch.get(key))), None)


def _is_per_token(
    batch: Mapping[str, Any], together: Tensor, alone: list[Tensor], spans: list[_Span] | None
) -> bool:
    if spans is None or together.shape[:2] != batch["input_ids"].shape:
        return False
    return all(logits.shape[1:2] == (span.end - span.start,) for logits, span in zip(alone, spans))


def _shares(
    together: Tensor,
    alone: list[Tensor],
    spans: list[_Span] | None,
    output_spans: list[_Span] | None,
) -> list[Tensor]:
    """Each sample's part of the batch's logits."""
    if output_spans is not None:
        return [span.of(together) for span in output_spans]
    rows = [span.row for span in spans] if spans else range(len(alone))
    if len(set(rows)) < len(alone) or max(rows) >= len(together):
        raise AssertionError(
            f"The model gives {len(together)} results for {len(alone)} samples, since it reads "
            f"each row as one sample. {_ADVICE}"
        )
    # A shorter clip gives fewer frames.
    return [together[row][None][tuple(map(slice, own.shape))] for row, own in zip(rows, alone)]


def _collated(collate: Callable[[list[Sample]], Batch], samples: list[Sample]) -> dict[str, Any]:
    batch = collate(copy.deepcopy(samples))
    if not isinstance(batch, Mapping) or any(
        isinstance(value, tuple) and hasattr(value, "lengths") for value in batch.values()
    ):
        raise TypeError(
            "collate must return the model's keyword arguments as a dict of plain tensors, and "
            f"this {type_name(batch)} is not one. Pass a rule's batch through to_transformers."
        )
    return dict(batch)


def _is_rows(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 2


def _real(batch: Mapping[str, Any], key: str) -> Tensor:
    """True where a cell may hold a token."""
    mask = batch.get(key.replace("input_ids", "attention_mask"))
    ids: Tensor = batch[key]
    if key != "labels" and isinstance(mask, Tensor) and mask.shape == ids.shape:
        return mask != 0
    return ids != IGNORED


def _extent(real: Tensor) -> _Span:
    """From the first real cell to the last, in the first row."""
    places = real[0].nonzero()[:, 0].tolist() or [0, -1]
    return _Span(0, places[0], places[-1] + 1)


def _own_span(single: dict[str, Any], sample: Sample, is_fixed: bool) -> _Span:
    """Where the sample's tokens are. The collator's mask is under test, and may be wrong."""
    ids, real = single["input_ids"], _real(single, "input_ids")
    span = _extent(real)
    own = sample.get("input_ids") if isinstance(sample, Mapping) else sample
    if own is not None and kind_of(own, root=True) is Kind.NUMERIC:
        found = next(_matches(torch.as_tensor(own).flatten(), ids, real), span)
        rest = [*ids[0, span.start : found.start].tolist(), *ids[0, found.end : span.end].tolist()]
        # With a mask, extra tokens that are not a run of one id were added on purpose, such as an
        # end token.
        is_padding = len(rest) > 1 and len(set(rest)) == 1
        if is_padding or not _is_rows(single.get("attention_mask")):
            return found
        return span
    if len(bounds := single.get("cu_seq_lens_q", ())) > 1:
        return _Span(0, 0, int(bounds[1]))
    runs = span.of(ids)[0].unique_consecutive(return_counts=True)[1].tolist()
    if not is_fixed or len(runs) < 2:
        return span
    before, after = (run if run > 1 else 0 for run in (runs[0], runs[-1]))
    return _Span(0, span.start + before * (not after), span.end - after)


def _unpadded(single: dict[str, Any], sample: Sample, is_fixed: bool) -> dict[str, Any]:
    """A batch of one sample, cut to its tokens. `is_fixed` says that all had one width."""
    ids, own = single["input_ids"], sample if isinstance(sample, Mapping) else {}
    span = _own_span(single, sample, is_fixed)
    if span.start == span.end:
        raise ValueError("assert_isolated cannot check a sample that has no tokens.")
    # The sample's own positions, and holes in its mask, are part of it.
    dropped = set(_LAYOUT).difference(own)
    kept = {key: value for key, value in single.items() if key not in dropped}
    if not _is_rows(kept.get("attention_mask")):
        kept.pop("attention_mask", None)
    for key, value in kept.items():
        is_decoders = key == "labels" or key.startswith("decoder_")
        if isinstance(value, Tensor) and value.shape[:2] == ids.shape and not is_decoders:
            kept[key] = span.of(value)
    return kept


def _without_decoder_padding(single: dict[str, Any], target: str) -> dict[str, Any]:
    span = _extent(_real(single, target))
    keys = [key for key in ("labels", "decoder_input_ids") if _is_rows(single.get(key))]
    kept = {key: value for key, value in single.items() if key != "decoder_attention_mask"}
    if target == "labels" and span.start:
        kept.pop("decoder_input_ids", None)  # they were made from padding
    return kept | {key: span.of(single[key]) for key in keys if key in kept}


def _matches(tokens: Tensor, ids: Tensor, real: Tensor) -> Iterator[_Span]:
    count = len(tokens)
    if 0 < count <= ids.shape[1]:
        equal = (ids.unfold(1, count, 1) == tokens.to(ids.device)).all(2)
        equal &= real[:, : equal.shape[1]] & real[:, count - 1 :]
        yield from (_Span(row, start, start + count) for row, start in equal.nonzero().tolist())


def _locate(singles: list[dict[str, Any]], batch: Mapping[str, Any], key: str) -> list[_Span]:
    """Find each sample's tokens. Most collators keep the order, which resolves duplicates."""
    real = _real(batch, key)
    sequences = [single[key][0] for single in singles]
    spans: list[_Span] = []
    for tokens in sequences:
        after = (spans[-1].row, spans[-1].end) if spans else (0, 0)
        spans += [span for span in _matches(tokens, batch[key], real) if span[:2] >= after][:1]
    if len(spans) == len(sequences):
        return spans
    # In any other order the longest choose first, since a short sample may occur inside a long one.
    free = real.clone()
    taken: dict[int, _Span] = {}
    for number in sorted(range(len(sequences)), key=lambda i: -len(sequences[i])):
        span = next(_matches(sequences[number], batch[key], free), None)
        if span is None:
            raise AssertionError(
                f"The {key} that sample {number} has alone are not in the batch. The collate "
                "function drops or changes them: turn off any random masking."
            )
        span.of(free).fill_(False)
        taken[number] = span
    return [taken[number] for number in range(len(sequences))]


@contextlib.contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes:
            module.training = mode


def _logits(model: torch.nn.Module, inputs: dict[str, Any], *, keeps_labels: bool) -> Tensor:
    unused = ("offset_mapping", "special_tokens_mask", *([] if keeps_labels else ["labels"]))
    inputs = {k: v for k, v in inputs.items() if k not in unused and not isinstance(v, list)}
    weight = next(model.parameters(), None)
    (moved,) = prefetch([inputs], "cpu" if weight is None else weight.device)
    return _main_output(model(**moved))


def _main_output(output: Any) -> Tensor:
    if isinstance(output, Mapping):
        output = next((output[key] for key in _OUTPUTS if key in output), output)
    elif isinstance(output, tuple | list):  # a loss may come first
        output = next((part for part in output if getattr(part, "ndim", 0)), output)
    if not isinstance(output, Tensor):
        raise TypeError(
            f"The model gave a {type_name(output)}, with none of {', '.join(_OUTPUTS)}."
        )
    return output


def _precision(model: torch.nn.Module, logits: Tensor) -> float:
    tensors = [tensor for tensor in (logits, *model.parameters()) if tensor.is_floating_point()]
    return max(torch.finfo(dtype).eps for dtype in {torch.float32, *(t.dtype for t in tensors)})


def _compare(number: int, found: Tensor, wanted: Tensor, share: float | None, eps: float) -> None:
    if found.shape != wanted.shape:
        shapes = f"{list(found.shape[1:])} in the batch, and {list(wanted.shape[1:])} alone"
        raise AssertionError(f"The logits of sample {number} have shape {shapes}.")
    found, wanted = found.cpu().double(), wanted.cpu().double()
    scale = float(wanted.nan_to_num(0, 0, 0).abs().max())
    # Equal infinities agree, and NaN agrees with nothing.
    gap = float(torch.where(found == wanted, 0, found - wanted).abs().max())
    allowed = scale * (min(256 * eps, 0.05) if share is None else share)
    if not gap <= allowed:
        raise AssertionError(
            f"The logits of sample {number} differ by {gap:.3g} between the batch and the sample "
            f"alone, and the tolerance is {allowed:.3g}. {_ADVICE}"
        )
