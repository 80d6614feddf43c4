"""What a collator must know of a transformers model, read once and without its weights."""

import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

from padcollate.structure.kinds import inherits, type_name

# The label that transformers' losses leave out.
IGNORED = -100
# Before this, some models let documents see each other, `generate` misreads left padding, and
# processors do not name their placeholders.
_OLDEST_TRANSFORMERS = (5, 6)

# In these families tokens interact only through attention, which respects `position_ids` or
# `cu_seq_lens`. A test runs each of them.
_PADDING_FREE_FAMILIES = """
    afmoe apertus arcee biogpt bitnet cohere cohere2 deepseek_v2 deepseek_v3 ernie4_5 ernie4_5_moe
    exaone4 gemma gemma2 gemma3_text glm glm4 glm4_moe gpt2 gpt_bigcode gpt_neox gpt_oss granite
    granitemoe helium hunyuan_v1_dense hunyuan_v1_moe llama minimax_m2 ministral ministral3 mistral
    mixtral nanochat olmo olmo2 olmo3 olmoe opt persimmon phi phi3 phimoe qwen2 qwen2_moe qwen3
    qwen3_moe seed_oss smollm3 starcoder2
"""
PADDING_FREE_FAMILIES = tuple(_PADDING_FREE_FAMILIES.split())
# These encoders look for documents in `position_ids` too. Others, such as ModernBERT, do not.
PADDING_FREE_ENCODERS = ("bert", "camembert", "electra", "roberta", "xlm-roberta")
# In an earlier transformers, these let one document attend to another.
_SAFE_FROM_5_27 = ("afmoe", "biogpt", "gpt_bigcode", "gpt_oss", "opt", *PADDING_FREE_ENCODERS)
_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}
_MASKING_KERNELS = ("eager", "sdpa", "flex_attention")
# Left padding is exact for these with no `position_ids`.
_RELATIVE_FAMILIES = ("bloom", "mpt", "mamba", "mamba2", "falcon_mamba", "xlnet")
# Their loss compares each label with the logits at its own place, as a decoder half's does.
_UNSHIFTED_FAMILIES = ("cpmant", "xlm", "xlnet")
_PER_SAMPLE_HEADS = (
    "ForSequenceClassification",
    "ForAudioClassification",
    "ForQuestionAnswering",
    "ForMultipleChoice",
)


class Task(Enum):
    # It predicts each label from the tokens before it.
    LANGUAGE_MODEL = auto()
    # A language model whose labels must come shifted.
    UNSHIFTED = auto()
    # It has a decoder, and labels of their own length.
    SEQ2SEQ = auto()
    PER_TOKEN = auto()
    PER_SAMPLE = auto()
    # It has no head, or one that is not known.
    UNKNOWN = auto()


# The tasks that have a label for each input token.
TOKEN_TASKS = (Task.LANGUAGE_MODEL, Task.UNSHIFTED, Task.PER_TOKEN)


@dataclass(frozen=True)
class ModelFacts:
    """The defaults stand for no model, and for one that is not from transformers."""

    name: str = ""
    config: Any = None
    task: Task = Task.UNKNOWN
    is_decoder: bool = False
    # Whether left padding needs `position_ids`, and whether it is exact with them or without.
    needs_positions: bool = False
    takes_left_padding: bool = False
    takes_mask: bool = False
    # Whether `Trainer`'s loss denominator counts each row's first label, which is never a target.
    counts_first_label: bool = False
    # Makes an encoder-decoder's `decoder_input_ids` from its labels.
    shift: Callable[[Tensor], Tensor] | None = None
    # Why its documents might not stay apart in one row, if there is any such reason.
    leak: str | None = None
    # Whether an adapter puts embeddings before each row, whose outputs the head then sees.
    has_soft_prompt: bool = False
    # The position of a document's first token.
    first_position: int = 0

    @property
    def is_known(self) -> bool:
        return self.config is not None

    @property
    def pools_by_pad_id(self) -> bool:
        """A decoder's classifier reads the last token that is not its config's pad id."""
        return self.is_decoder and "ForSequenceClassification" in self.name

    @property
    def generates(self) -> bool:
        """Whether it continues its input, which then must end at the row's end."""
        return self.task in (Task.LANGUAGE_MODEL, Task.UNSHIFTED)

    def pad_id(self) -> int:
        """For a model that `pools_by_pad_id`."""
        pad: int | None = getattr(self.config.get_text_config(), "pad_token_id", None)
        if pad is None or pad < 0:
            raise ValueError(
                f"{self.name} finds each sample's last token by its config's pad id, and has "
                "none. Set model.config.pad_token_id = tokenizer.pad_token_id, or "
                "tokenizer.eos_token_id if there is no pad token."
            )
        return pad


def require_transformers(feature: str) -> None:
    if reason := _too_old(_OLDEST_TRANSFORMERS):
        raise ValueError(f"{feature} cannot be used: {reason}. Run: pip install -U transformers")


def _too_old(oldest: tuple[int, int]) -> str | None:
    version = sys.modules["transformers"].__version__
    if tuple(map(int, version.split(".")[:2])) >= oldest:
        return None
    return f"it needs transformers {oldest[0]}.{oldest[1]} or later, and this is {version}"


def read_model(given: Any) -> ModelFacts:
    """`given` may be None, or wrapped, as by PEFT, DDP or `torch.compile`."""
    if given is None:
        return ModelFacts()
    if not isinstance(given, torch.nn.Module):
        raise TypeError(f"model must be a transformers model, not a {type_name(given)}.")
    model: Any = next(filter(_is_pretrained, given.modules()), None)
    if model is None:
        return ModelFacts()
    name = _stock_name(model)
    task = _task(model, name)
    is_decoder = _is_decoder(model, task)
    has_soft_prompt = bool(_prompt_kinds(given) - {"PREFIX_TUNING", "CARTRIDGE"})
    skips_first_label = task is Task.LANGUAGE_MODEL and not has_soft_prompt
    needs_positions, takes_left_padding = _positions(given, model) if is_decoder else (False, False)
    return ModelFacts(
        name=name,
        config=model.config,
        task=task,
        is_decoder=is_decoder,
        needs_positions=needs_positions,
        # An answer's positions count from the start of its sample.
        takes_left_padding=takes_left_padding and "ForQuestionAnswering" not in name,
        takes_mask=_takes(model, "attention_mask") and _passes_keywords(given, "attention_mask"),
        counts_first_label=skips_first_label and getattr(model, "loss_type", None) != "ForCausalLM",
        shift=_shift(model) if task is Task.SEQ2SEQ else None,
        leak=_wrapper_leak(given, model, task) or _attention_leak(model.config, task),
        has_soft_prompt=has_soft_prompt,
        first_position=_first_position(model),
    )


def _is_pretrained(module: torch.nn.Module) -> bool:
    return inherits(type(module), "transformers", "PreTrainedModel")


def _stock_name(model: Any) -> str:
    """A subclass of a stock model has its task."""
    stock = next(cls for cls in type(model).__mro__ if cls.__module__.startswith("transformers."))
    if stock.__name__.endswith("PreTrainedModel"):
        return type(model).__name__
    return stock.__name__


def _task(model: Any, name: str) -> Task:
    config = model.config
    if any(head in name for head in _PER_SAMPLE_HEADS):
        return Task.PER_SAMPLE
    if "ForTokenClassification" in name or "ForMaskedLM" in name:
        return Task.PER_TOKEN
    if not model.can_generate() and not name.endswith("ForCausalLM"):
        return Task.UNKNOWN
    if config.is_encoder_decoder:
        return Task.SEQ2SEQ
    is_decoder_half = hasattr(config, "decoder_layers") or hasattr(config, "num_decoder_layers")
    if is_decoder_half or config.model_type in _UNSHIFTED_FAMILIES:
        return Task.UNSHIFTED
    return Task.LANGUAGE_MODEL


def _is_decoder(model: Any, task: Task) -> bool:
    from transformers.models.auto import modeling_auto

    if model.config.is_encoder_decoder:
        return False
    if task in (Task.LANGUAGE_MODEL, Task.UNSHIFTED):
        return True
    family = model.config.model_type
    if family in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return bool(getattr(model.config, "is_decoder", False))
    is_causal = any(getattr(module, "is_causal", False) is True for module in model.modules())
    return is_causal or family in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def _positions(given: Any, model: Any) -> tuple[bool, bool]:
    """Whether a decoder needs `position_ids` after left padding, and whether it is then exact."""
    if _prompt_kinds(given):  # padding would come between the virtual tokens and the sample
        return False, False
    text = model.config.get_text_config()
    # Chunks of attention count from the row's start, and a recurrent block reads the padding.
    is_chunked = "chunked_attention" in (getattr(text, "layer_types", None) or ())
    if is_chunked or "recurrent" in (getattr(text, "block_types", None) or ()):
        return False, False
    # Models that see images work out positions for themselves, but only some allow for padding.
    is_relative = getattr(text, "rope_parameters", None) or text.model_type == "opt"
    sees_images = hasattr(model.config, "vision_config")
    if text.model_type in _RELATIVE_FAMILIES or (sees_images and is_relative):
        return False, True
    if _counts_from_pad(given) or not _takes(model, "position_ids"):
        return False, False
    return True, _passes_keywords(given, "position_ids")


def _counts_from_pad(model: Any) -> bool:
    """RoBERTa-style models count positions from their pad id."""
    return any(hasattr(module, "create_position_ids_from_input_ids") for module in model.modules())


def _first_position(model: Any) -> int:
    is_offset = model.config.model_type in PADDING_FREE_ENCODERS and _counts_from_pad(model)
    if is_offset:
        return int(model.config.pad_token_id) + 1
    return 0


def _prompt_kinds(given: Any) -> set[str]:
    """The kinds of its adapters that put virtual tokens before each row."""
    return {config.peft_type for config in _adapters(given) if config.is_prompt_learning}


def _adapters(given: Any) -> list[Any]:
    """The configs of PEFT, whether it wraps the model or was added to it."""
    found = (getattr(module, "peft_config", None) for module in given.modules())
    return [config for configs in found if isinstance(configs, dict) for config in configs.values()]


def _takes(model: Any, name: str) -> bool:
    return name in inspect.signature(model.forward).parameters


def _passes_keywords(given: Any, name: str | None = None) -> bool:
    parameters = inspect.signature(given.forward).parameters.values()
    return any(p.kind is p.VAR_KEYWORD or p.name == name for p in parameters)


def _shift(model: Any) -> Callable[[Tensor], Tensor] | None:
    """None if the shift is not recognised. The model then makes the decoder's input itself."""
    pad = getattr(model.config, "pad_token_id", None)
    start = getattr(model.config, "decoder_start_token_id", None)
    if pad is None:
        return None
    if not hasattr(model, "prepare_decoder_input_ids_from_labels"):
        if start is None:
            return None
        return functools.partial(_shifted, pad, start)
    probe = torch.tensor([[pad + 1, pad + 2, pad + 3], [pad + 4, pad + 5, IGNORED]])
    try:
        wanted = model.prepare_decoder_input_ids_from_labels(labels=probe.clone())
    except (ValueError, AttributeError):  # it has no start token, and will report that itself
        return None
    shifts = [functools.partial(_shifted, pad, first) for first in (int(wanted[0, 0]), None)]
    return next((shift for shift in shifts if torch.equal(shift(probe), wanted)), None)


def _shifted(pad: int, start: int | None, labels: Tensor) -> Tensor:
    """With no `start`, a row starts with its last label, as mBART's do with the language code."""
    ids = labels.masked_fill(labels == IGNORED, pad)
    shifted = ids.roll(1, 1)
    if start is not None:
        shifted[:, :1] = start
    elif ids.shape[1]:
        ends = ((ids != pad).sum(1, keepdim=True) - 1).clamp(min=0)
        shifted[:, :1] = ids.gather(1, ends)
    return shifted


def _wrapper_leak(given: Any, model: Any, task: Task) -> str | None:
    """Why an adapter, a head or the user's code might mix the documents of a row."""
    for config in _adapters(given):
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            return "its PEFT adapter acts once in each row, and not in each document"
    if task is Task.PER_SAMPLE:
        return "it gives one result for each row"
    has_unknown_head = task is Task.UNKNOWN and model.base_model is not model
    if has_unknown_head or not type(model.base_model).__module__.startswith("transformers."):
        return "it has a head or code of its own, which cannot be checked from its config"
    if not _passes_keywords(given) or not _passes_keywords(model):
        return "its forward() takes no **kwargs, so the document boundaries would not reach it"
    return None


def _attention_leak(config: Any, task: Task) -> str | None:
    """Why the model's own layers might mix them."""
    if others := sorted(set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS):
        return f"its {' and '.join(others)} layers may carry one document into the next"
    family = config.model_type
    is_known_encoder = family in PADDING_FREE_ENCODERS and task in (Task.PER_TOKEN, Task.UNKNOWN)
    if family not in PADDING_FREE_FAMILIES and not is_known_encoder:
        return f"{family!r} is not among the families that are known to be safe"
    is_bidirectional = getattr(config, "use_bidirectional_attention", False)
    if not is_known_encoder and (is_bidirectional or not getattr(config, "is_causal", True)):
        return "its attention is not causal"
    kernel = str(getattr(config, "_attn_implementation", None))
    if kernel not in _MASKING_KERNELS and "flash" not in kernel:
        return f"its attention, {kernel!r}, is not one of transformers' own"
    if family in _SAFE_FROM_5_27:
        return _too_old((5, 27))
    return None
