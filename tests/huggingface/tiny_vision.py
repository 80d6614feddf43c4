"""Each vision-language family's real processor and a tiny random model, built with no download."""

import functools

import numpy as np
import PIL.Image
import tokenizers
import torch
import transformers as hf

from tests.huggingface.tiny_models import PAD

SPECIAL = [
    "<image>",
    "<video>",
    "<start>",
    "<end>",
    "<fake_token_around_image>",
    "<global-img>",
    *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)),
]
IMAGE, VIDEO, START, END = range(40, 44)
TEXT = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "pad_token_id": PAD,
    "bos_token_id": 2,
    "eos_token_id": 3,
}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
VISION |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 4, "initializer_range": 0.2}
SQUARE = {"height": 16, "width": 16}
PINPOINTS = [[16, 32], [32, 16], [32, 32]]


def tokenizer(side, **tokens):
    words = {"<unk>": 0, "<pad>": PAD} | {str(number): number for number in range(2, 40)}
    words |= {token: number for number, token in enumerate(SPECIAL, IMAGE)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="<unk>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    inner.add_special_tokens(SPECIAL)
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=inner,
        pad_token="<pad>",
        padding_side=side,
        extra_special_tokens={"image_token": "<image>", "video_token": "<video>", **tokens},
    )


def qwen(name, side):
    size = {"shortest_edge": 64, "longest_edge": 4096}
    images = hf.Qwen2VLImageProcessor(patch_size=4, size=size)
    videos = getattr(hf, "Qwen3VLVideoProcessor" if name == "Qwen3VL" else "Qwen2VLVideoProcessor")
    words = tokenizer(side, vision_start_token="<start>", vision_end_token="<end>")
    processor = getattr(hf, f"{name}Processor")(images, words, videos(patch_size=4, size=size))
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    vision = {"depth": 1, "num_heads": 2, "patch_size": 4, "initializer_range": 0.2}
    vision |= {
        "Qwen2VL": {"embed_dim": 16, "hidden_size": 32},
        "Qwen2_5_VL": {"window_size": 16, "fullatt_block_indexes": [0]},
        "Qwen3VL": {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
    }[name]
    if name != "Qwen2VL":
        vision |= {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 32}
    config = getattr(hf, f"{name}Config")(
        text_config=TEXT | {"rope_parameters": rope, "head_dim": 16},
        vision_config=vision,
        image_token_id=IMAGE,
        video_token_id=VIDEO,
        vision_start_token_id=START,
        vision_end_token_id=END,
    )
    return processor, config, "<start><image><end>"


def llava(name, side):
    extra = {"image_grid_pinpoints": PINPOINTS} if name == "LlavaNext" else {}
    images = getattr(hf, f"{name}ImageProcessor")(
        size={"shortest_edge": 16}, crop_size=SQUARE, **extra
    )
    options = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    processor = getattr(hf, f"{name}Processor")(images, tokenizer(side), patch_size=4, **options)
    config = getattr(hf, f"{name}Config")(
        vision_config=hf.CLIPVisionConfig(**VISION),
        text_config=hf.LlamaConfig(**TEXT),
        image_token_index=IMAGE,
        **extra,
    )
    return processor, config, "<image>"


def gemma(side):
    words = tokenizer(side, boi_token="<start>", eoi_token="<end>")
    processor = hf.Gemma3Processor(hf.Gemma3ImageProcessor(size=SQUARE), words, image_seq_length=4)
    config = hf.Gemma3Config(
        text_config=TEXT | {"head_dim": 16, "sliding_window": 8},
        vision_config=VISION,
        mm_tokens_per_image=4,
        image_token_index=IMAGE,
        boi_token_index=START,
        eoi_token_index=END,
    )
    return processor, config, "<start>"


def smol(name, side):
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    parts = [getattr(hf, f"{name}ImageProcessor")(**sizes), tokenizer(side)]
    parts += [hf.SmolVLMVideoProcessor()] if name == "SmolVLM" else []
    config = getattr(hf, f"{name}Config")(
        text_config=TEXT | {"model_type": "llama"},
        vision_config=VISION,
        image_token_id=IMAGE,
        pad_token_id=PAD,
    )
    return getattr(hf, f"{name}Processor")(*parts, image_seq_len=4), config, "<image>"


FAMILIES = {
    "Qwen2-VL": functools.partial(qwen, "Qwen2VL"),
    "Qwen2.5-VL": functools.partial(qwen, "Qwen2_5_VL"),
    "Qwen3-VL": functools.partial(qwen, "Qwen3VL"),
    "LLaVA": functools.partial(llava, "Llava"),
    "LLaVA-NeXT": functools.partial(llava, "LlavaNext"),
    "Gemma 3": gemma,
    "SmolVLM": functools.partial(smol, "SmolVLM"),
    "Idefics3": functools.partial(smol, "Idefics3"),
}
SIZES = [(16, 16), (40, 16), (24, 48), (33, 35)]


class Family:
    def __init__(self, name, side="right"):
        self.processor, config, self.marker = FAMILIES[name](side)
        torch.manual_seed(0)
        self.model = hf.AutoModelForImageTextToText.from_config(config).eval()
        for weight in self.model.parameters():
            if not weight.any():  # Gemma's projection starts at zero, which would hide the images
                torch.nn.init.normal_(weight, std=0.2)

    def chats(self, counts):
        """A text and a list of images for each of these counts of images."""
        random, texts, images = np.random.default_rng(0), [], []
        for number, count in enumerate(counts):
            sizes = [SIZES[(number + image) % 4] for image in range(count)]
            pixels = [random.integers(256, size=(*size, 3), dtype=np.uint8) for size in sizes]
            images.append(list(map(PIL.Image.fromarray, pixels)))
            words = " ".join(map(str, random.integers(4, 40, 2 + number)))
            texts.append(f"{4 + number} " + f"{self.marker} 7 " * count + words)
        return texts, images

    def samples(self, counts, **options):
        return [
            dict(self.processor(text=text, images=own or None, **options))
            for text, own in zip(*self.chats(counts))
        ]

    def whole_batch(self, counts):
        texts, images = self.chats(counts)
        if type(self.processor).__name__.startswith(("Qwen", "Llava")):
            images = [image for own in images for image in own]
        options = {"padding": True, "return_tensors": "pt"}
        return dict(self.processor(text=texts, images=images if any(counts) else None, **options))
