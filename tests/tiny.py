"""Tiny, seeded, randomly initialised checkpoints that need no download."""

import string
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

ENCODERS = ("bert", "roberta", "distilbert", "modernbert", "deberta-v2")
CAUSAL = ("llama", "qwen2", "qwen3", "mistral", "gpt2", "gemma3_text", "phi3")
FAMILIES = (*ENCODERS, *CAUSAL)
OTHERS = ("mixtral", "albert", "gemma2")
POSITIONS = 256

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
HEADERS = (
    "{{ bos_token }}{% for m in messages %}"
    "{{ '<|start_header_id|>' + m.role + '<|end_header_id|>\\n\\n' + m.content | trim + '<|eot_id|>' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\\n\\n' }}{% endif %}"
)
INST = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('Roles must alternate') }}"
    "{% elif m.role == 'user' %}{{ '[INST] ' + m.content + ' [/INST]' }}"
    "{% else %}{{ ' ' + m.content + eos_token }}{% endif %}{% endfor %}"
)
REASONING = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}"
    "{{ '<think>\\n\\n</think>\\n\\n' if loop.last and m.role == 'assistant' }}{{ m.content }}<|im_end|>{{ '\\n' }}"
    "{% endfor %}{{ '<|im_start|>assistant\\n<think>\\n' if add_generation_prompt }}\n"
)
DATED = HEADERS.replace(
    "{{ bos_token }}", "{{ bos_token }}today is {{ strftime_now('%d %b %Y') if strftime_now is defined }}<|eot_id|>"
)

# Whole tokens in every vocabulary; other words are spelt out.
_COMMON = """
    the a an and of to in on for with no not yes is was has at since after today days old year man woman patient
    pain chest fever cough rash mild severe breath blood head back sore well good bad routine urgent note review
    what why how rest fluids call doctor user assistant system one two three four five six seven eight nine ten
"""
WORDS = tuple(_COMMON.split())


def save_model(folder: Path, family: str, **changes: Any) -> Path:
    """Write a base checkpoint and its tokenizer into `folder`, and return `folder`. `changes` go to its config."""
    words = tokenizer(family)
    masked = family in (*ENCODERS, "xlm-roberta", "albert")
    auto = transformers.AutoModelForMaskedLM if masked else transformers.AutoModelForCausalLM
    text = "gemma3_text" if family == "gemma3" else family
    config = transformers.AutoConfig.for_model(
        text,
        vocab_size=len(words),
        initializer_range=0.1,
        pad_token_id=words.pad_token_id,
        bos_token_id=words.bos_token_id,
        eos_token_id=words.eos_token_id,
        **_shape(text) | changes,
    )
    if family == "gemma3":
        # The tower is deeper than the language model, so that it shows if its layers are counted.
        tower = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2}
        tower |= {"image_size": 8, "patch_size": 4}
        config = transformers.Gemma3Config(text_config=config, vision_config=tower, mm_tokens_per_image=4)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        auto.from_config(config).save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


def _shape(family: str) -> dict[str, Any]:
    common = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "max_position_embeddings": POSITIONS,
    }
    grouped = common | {"num_key_value_heads": 2, "head_dim": 8}
    shapes: dict[str, dict[str, Any]] = {
        "bert": common,
        # RoBERTa counts positions from its padding id plus one.
        "roberta": common | {"max_position_embeddings": POSITIONS + 2, "type_vocab_size": 1},
        "xlm-roberta": common | {"max_position_embeddings": POSITIONS + 2, "type_vocab_size": 1},
        "distilbert": {"dim": 32, "hidden_dim": 64, "n_layers": 3, "n_heads": 4, "max_position_embeddings": POSITIONS},
        "llama": grouped | {"tie_word_embeddings": True},
        "qwen2": common | {"num_key_value_heads": 2},
        "qwen3": grouped,
        "mistral": grouped | {"sliding_window": 16},
        "gpt2": {"n_embd": 32, "n_layer": 3, "n_head": 4, "n_positions": POSITIONS},
        "mixtral": grouped | {"num_local_experts": 4, "num_experts_per_tok": 2},
        "deberta-v2": common
        | {
            "pooler_hidden_size": 32,
            "relative_attention": True,
            "position_buckets": 32,
            "pos_att_type": ["p2c", "c2p"],
            "share_att_key": True,
            "norm_rel_ebd": "layer_norm",
            "position_biased_input": False,
        },
        "modernbert": common
        | {"local_attention": 16, "classifier_pooling": "mean", "cls_token_id": 0, "sep_token_id": 2},
        "gemma3_text": grouped | {"sliding_window": 16, "sliding_window_pattern": 2, "query_pre_attn_scalar": 12},
        "phi3": common | {"num_key_value_heads": 2, "sliding_window": 16, "partial_rotary_factor": 0.75},
        "gpt_neox": common,
        "cohere": grouped | {"logit_scale": 0.25},
        "albert": common | {"embedding_size": 16},
        "gemma2": grouped | {"sliding_window": 16, "query_pre_attn_scalar": 8, "final_logit_softcapping": 3.0},
    }
    return shapes[family]


def tokenizer(family: str) -> Any:
    """A new tokenizer with the special tokens and habits of the family's published ones."""
    limit: dict[str, Any] = {"model_max_length": POSITIONS}
    if family in ("bert", "distilbert", "deberta-v2", "albert"):
        letters = string.ascii_lowercase + string.digits
        pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *string.punctuation, *WORDS]
        kind = transformers.DistilBertTokenizer if family == "distilbert" else transformers.BertTokenizer
        return kind(vocab=_numbered(pieces + [f"##{letter}" for letter in letters]), **limit)
    if family in ("roberta", "modernbert"):
        return transformers.RobertaTokenizer(**_byte_pairs("<s>", "<pad>", "</s>", "<unk>", "<mask>"), **limit)
    if family == "xlm-roberta":
        specials = [(token, 0.0) for token in ("<s>", "<pad>", "</s>", "<unk>", "<mask>")]
        letters = [(letter, -9.0) for letter in "▁" + string.ascii_letters + string.punctuation]
        return transformers.XLMRobertaTokenizer(vocab=specials + letters + [(f"▁{w}", -5.0) for w in WORDS], **limit)
    if family == "gpt2":
        return transformers.GPT2Tokenizer(**_byte_pairs("<|endoftext|>"), **limit)
    if family in ("qwen2", "qwen3"):
        return transformers.Qwen2Tokenizer(
            **_byte_pairs("<|endoftext|>", "<|im_start|>", "<|im_end|>"),
            eos_token="<|im_end|>",
            extra_special_tokens=["<|im_start|>"],
            chat_template=CHATML,
            **limit,
        )
    if family == "llama":
        return causal_tokenizer(CHATML, "<|im_start|>", eos="<|im_end|>", pad="<|im_end|>")
    if family in ("gemma2", "gemma3_text", "gemma3"):
        return causal_tokenizer(HEADERS, "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", pad="<pad>")
    return causal_tokenizer(INST, metaspace=True)


def causal_tokenizer(
    template: str | None, *markers: str, eos: str = "</s>", pad: str | None = None, metaspace: bool = False
) -> Any:
    """A tokenizer that starts every text with `<s>`. With `metaspace`, it marks spaces as SentencePiece does."""
    specials = ["<unk>", "<s>", eos, *markers, *([pad] if pad else [])]
    if metaspace:
        pairs = _pairs([*specials, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *string.ascii_letters], "▁")
        backend = Tokenizer(models.BPE(**pairs, unk_token="<unk>", byte_fallback=True))
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        backend.decoder = decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(left=1)]
        )
    else:
        backend = Tokenizer(models.BPE(**_byte_pairs(*specials)))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(specials)
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A", pair="<s> $A <s>:1 $B:1", special_tokens=[("<s>", 1)]
    )
    return transformers.TokenizersBackend(
        tokenizer_object=backend,
        unk_token="<unk>",
        bos_token="<s>",
        eos_token=eos,
        pad_token=pad,
        chat_template=template,
        model_max_length=POSITIONS,
    )


def _byte_pairs(*specials: str) -> dict[str, Any]:
    return _pairs([*specials, *sorted(pre_tokenizers.ByteLevel.alphabet())], "Ġ")


def _pairs(alphabet: list[str], space: str) -> dict[str, Any]:
    """Merges that build each word from the left. They are listed, since a trainer breaks ties at random."""
    merges: dict[tuple[str, str], None] = {}
    for word in [space + word for word in WORDS] + list(WORDS):
        for done, longer in pairwise(word[:end] for end in range(1, len(word) + 1)):
            merges[done, longer[-1]] = None
    return {"vocab": _numbered(alphabet + [left + right for left, right in merges]), "merges": list(merges)}


def _numbered(pieces: list[str]) -> dict[str, int]:
    return {piece: number for number, piece in enumerate(dict.fromkeys(pieces))}
