"""What a collator must know of a transformers model, read once and without its weights."""

import inspect
import sys
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

from padcollate.structure.kinds import inherits, type_name

# The label that transformers' losses leave out.
IGNORED = -100
# The oldest transformers that is tested. Before it, some models let documents see each other,
# `generate` misreads left padding, and processors do not name their placeholders.
OLDEST_TRANSFORMERS = (5, 6)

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
# These need a later transformers than the oldest, in which one document attends to another.
_SAFE_FROM = dict.fromkeys(["afmoe", "biogpt", "gpt_bigcode", "gpt_oss", "opt"], (5, 27))
_SAFE_FROM |= dict.fromkeys(PADDING_FREE_ENCODERS, (5, 27))
_BASE = "PreTrainedModel"
_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}
_MASKING_KERNELS = ("eager", "sdpa", "flex_attention")
# Left padding is exact for these with no `position_ids`.
_RELATIVE_FAMILIES = ("bloom", "mpt", "mamba", "mamba2", "falcon_mamba", "xlnet")
# Their loss compares each label with the logits at its own place, as a decoder half's does.
_UNSHIFTED_FAMILIES = ("cpmant", "xlm", "xlnet")
_PER_SAMPLE_HEADS = ("ForSequenceClassification", "ForAudioClassification", "ForQuestionAnswering")


class Task(Enum):
    # It predicts each label from the tokens before it.
    LANGUAGE_MODEL = auto()
    # A language model whose labels must come shifted.
    UNSHIFTED = auto()
    # It has a decoder, and labels of their own length.
    SEQ2SEQ = auto()
    PER_TOKEN = auto()
    PER_SAMPLE = auto()
    MULTIPLE_CHOICE = auto()
    # No head at all.
    BASE = auto()
    UNKNOWN = auto()


_PER_TOKEN_OUTPUT = (Task.PER_TOKEN, Task.BASE)


@dataclass(frozen=True)
class Shift:
    """How an encoder-decoder model makes its decoder's input from the labels."""

    pad: int
    # None starts with the last label, as mBART does with its language code.
    start: int | None

    def __call__(self, labels: Tensor) -> Tensor:
        ids = labels.masked_fill(labels == IGNORED, self.pad)
        shifted = ids.roll(1, 1)
        if ids.shape[1] and self.start is None:
            ends = ((ids != self.pad).sum(1, keepdim=True) - 1).clamp(min=0)
            shifted[:, :1] = ids.gather(1, ends)
        elif self.start is not None:
            shifted[:, :1] = self.start
        return shifted


@dataclass(frozen=True)
class ModelFacts:
    name: str
    config: Any
    task: Task
    is_decoder: bool
    # Whether left padding needs `position_ids`, and whether it is exact with them or without.
    needs_positions: bool
    takes_left_padding: bool
    takes_mask: bool
    # Whether `Trainer`'s loss denominator counts each row's first label, which is never a target.
    counts_first_label: bool
    shift: Shift | None
    # Why its documents might not stay apart in one row, if there is any such reason.
    leak: str | None
    # Whether an adapter puts embeddings before each row, whose outputs the head then sees.
    has_soft_prompt: bool
    # The position of a document's first token.
    first_position: int = 0

    @property
    def pools_by_pad_id(self) -> bool:
        """A decoder's classifier reads the last token that is not its config's pad id."""
        return self.is_decoder and "ForSequenceClassification" in self.name

    @property
    def generates(self) -> bool:
        """Whether it continues its input, which then must end at the row's end."""
        return self.task in (Task.LANGUAGE_MODEL, Task.UNSHIFTED)

    @property
    def is_ctc(self) -> bool:
        return "ForCTC" in self.name

    @property
    def sums_its_loss(self) -> bool:
        return self.is_ctc and getattr(self.config, "ctc_loss_reduction", None) == "sum"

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
    if reason := _too_old(OLDEST_TRANSFORMERS):
        raise ValueError(f"{feature} {reason}. Upgrade it: pip install --upgrade transformers")


def _too_old(oldest: tuple[int, int]) -> str | None:
    version = sys.modules["transformers"].__version__
    if tuple(map(int, version.split(".")[:2])) >= oldest:
        return None
    return f"needs transformers {oldest[0]}.{oldest[1]} or later, and this is {version}"


def read_model(given: Any) -> ModelFacts | None:
    """`given` may be wrapped, as by PEFT, DDP or `torch.compile`. None for a user's own model."""
    if not isinstance(given, torch.nn.Module):
        raise TypeError(f"model must be a transformers model, not a {type_name(given)}.")
    model: Any = next(filter(_is_pretrained, given.modules()), None)
    if model is None:
        return None
    name = _stock_name(model)
    task = _task(model, name)
    if task is Task.BASE and not _passes_keywords(given):
        task = Task.UNKNOWN  # the user's own head is around it
    is_decoder = _is_decoder(model, task)
    needs_positions, takes_left_padding = _positions(given, model) if is_decoder else (False, False)
    if _adds_virtual_tokens(given):  # padding would come between them and the sample
        needs_positions = takes_left_padding = False
    has_soft_prompt = any(
        config.is_prompt_learning and config.peft_type not in ("PREFIX_TUNING", "CARTRIDGE")
        for config in _adapter_configs(given)
    )
    skips_first_label = task is Task.LANGUAGE_MODEL and not has_soft_prompt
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
        leak=_adapter_leak(given) or _leak(given, model, task),
        has_soft_prompt=has_soft_prompt,
        first_position=_first_position(model),
    )


def _is_pretrained(module: torch.nn.Module) -> bool:
    return inherits(type(module), "transformers", _BASE)


def _stock_name(model: Any) -> str:
    """A subclass of a stock model has its task."""
    stock = next(cls for cls in type(model).__mro__ if cls.__module__.startswith("transformers."))
    if stock.__name__.endswith(_BASE):
        return type(model).__name__
    return stock.__name__


def _positions(given: Any, model: Any) -> tuple[bool, bool]:
    """Whether a decoder needs `position_ids` after left padding, and whether it is then exact."""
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
    return int(model.config.pad_token_id) + 1 if is_offset else 0


def _adapter_configs(given: Any) -> list[Any]:
    """Those of PEFT, whether it wraps the model or was added to it."""
    found = (getattr(module, "peft_config", None) for module in given.modules())
    return [config for configs in found if isinstance(configs, dict) for config in configs.values()]


def _adds_virtual_tokens(given: Any) -> bool:
    return any(config.is_prompt_learning for config in _adapter_configs(given))


def _adapter_leak(given: Any) -> str | None:
    if _adds_virtual_tokens(given):
        return "its PEFT adapter puts virtual tokens before each row, and not before each document"
    if any(getattr(config, "alora_invocation_tokens", None) for config in _adapter_configs(given)):
        return (
            "its activated LoRA adapter is switched on once in each row, and not in each document"
        )
    return None


def _takes(model: Any, name: str) -> bool:
    return name in inspect.signature(model.forward).parameters


def _task(model: Any, name: str) -> Task:
    if "ForMultipleChoice" in name:
        return Task.MULTIPLE_CHOICE
    if any(head in name for head in _PER_SAMPLE_HEADS):
        return Task.PER_SAMPLE
    if "ForTokenClassification" in name or "ForMaskedLM" in name:
        return Task.PER_TOKEN
    if not model.can_generate() and not name.endswith("ForCausalLM"):
        return Task.BASE if model.base_model is model else Task.UNKNOWN
    return _generating_task(model.config)


def _generating_task(config: Any) -> Task:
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


def _passes_keywords(given: Any, name: str | None = None) -> bool:
    parameters = inspect.signature(given.forward).parameters.values()
    return any(p.kind is p.VAR_KEYWORD or p.name == name for p in parameters)


def _shift(model: Any) -> Shift | None:
    """None if the shift is not recognised. The model then makes the decoder's input itself."""
    config = model.config
    pad = getattr(config, "pad_token_id", None)
    start = getattr(config, "decoder_start_token_id", None)
    prepare = getattr(model, "prepare_decoder_input_ids_from_labels", None)
    if prepare is None or pad is None:
        return None if pad is None or start is None else Shift(pad, start)
    probe = torch.tensor([[pad + 1, pad + 2, pad + 3], [pad + 4, pad + 5, IGNORED]])
    try:
        wanted = prepare(labels=probe.clone())
    except (ValueError, AttributeError):  # it has no start token, and will report that itself
        return None
    shifts = (Shift(pad, int(wanted[0, 0])), Shift(pad, None))
    return next((shift for shift in shifts if torch.equal(shift(probe), wanted)), None)


def _leak(given: Any, model: Any, task: Task) -> str | None:
    config = model.config
    others = sorted(set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS)
    kernel = str(getattr(config, "_attn_implementation", None))
    inner = model.base_model
    if task in (Task.PER_SAMPLE, Task.MULTIPLE_CHOICE):
        return "it gives one result for each row"
    if others:
        return f"its {' and '.join(others)} layers may carry one document into the next"
    is_known_encoder = config.model_type in PADDING_FREE_ENCODERS and task in _PER_TOKEN_OUTPUT
    if config.model_type not in PADDING_FREE_FAMILIES and not is_known_encoder:
        return f"{config.model_type!r} is not among the families that are known to be safe"
    if not type(inner).__module__.startswith("transformers.") or task is Task.UNKNOWN:
        return "it has custom code, which cannot be checked from its config"
    if not _passes_keywords(given) or not _passes_keywords(model):
        return "its forward() takes no **kwargs, so the document boundaries would not reach it"
    is_bidirectional = getattr(config, "use_bidirectional_attention", False)
    if not is_known_encoder and (is_bidirectional or not getattr(config, "is_causal", True)):
        return "its attention is not causal"
    if kernel not in _MASKING_KERNELS and "flash" not in kernel:
        return f"its attention, {kernel!r}, is not one of transformers' own"
    reason = _too_old(_SAFE_FROM.get(config.model_type, OLDEST_TRANSFORMERS))
    return reason and f"it {reason}"
