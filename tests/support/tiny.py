"""Build tiny seeded models, a tokenizer and prompts for the tests."""

import copy
import functools
import random
import string
import zlib
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

VOCABULARY_SIZE = 320
EOS, PAD, IM_START, IM_END = SPECIAL_TOKENS = (
    "<|endoftext|>",
    "<|pad|>",
    "<|im_start|>",
    "<|im_end|>",
)
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

_COMMON = {
    "vocab_size": VOCABULARY_SIZE,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": 1,
    # With the stock 0.02, a model this small repeats one token whatever the prompt.
    "initializer_range": 0.1,
}
_DECODER = _COMMON | {
    "num_hidden_layers": 3,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
FAMILIES = {
    "llama": transformers.LlamaConfig(**_DECODER, tie_word_embeddings=True),
    "qwen2": transformers.Qwen2Config(**_DECODER, tie_word_embeddings=False),
    "qwen3": transformers.Qwen3Config(**_DECODER, head_dim=16, tie_word_embeddings=True),
    "mistral": transformers.MistralConfig(**_DECODER, tie_word_embeddings=False),
    "gemma": transformers.Gemma2Config(**_DECODER, head_dim=16, query_pre_attn_scalar=16),
    "phi3": transformers.Phi3Config(**_DECODER, original_max_position_embeddings=512),
    "gpt2": transformers.GPT2Config(**_COMMON, n_layer=3, n_embd=64, n_head=4, n_positions=512),
    "mixtral": transformers.MixtralConfig(**_DECODER, num_local_experts=4, num_experts_per_tok=2),
}

_ALPHABETS = {
    "math": string.digits + "+-*=",
    "code": "()[]{};:_.<>#",
    "qa": "aeiostnrhl",
    "chat": "ABCDEFGHIJKL",
}


@dataclass
class TinyPool:
    base: str
    experts: dict[str, str]
    prompts: dict[str, list[str]]


def _alphabet(name):
    spare = "bcdfgjkmpquvwxyzMNOPQRSTUVWXYZ!$%&/?@^~"
    return _ALPHABETS.get(name) or random.Random(name).sample(spare, 6)


def gibberish(name, count=40, seed=0):
    """Return short texts of random words, in a character set that belongs to `name`."""
    alphabet, rng = _alphabet(name), random.Random(f"{name} {seed}")

    def word():
        return "".join(rng.choices(alphabet, k=rng.randint(3, 6)))

    return [" ".join(word() for _ in range(rng.randint(4, 7))) for _ in range(count)]


def prompts(name, count=40, seed=0):
    """Return gibberish in which words of letters recur, since a merge redacts the others."""
    if not any(map(str.isalpha, _alphabet(name))):
        return gibberish(name, count, seed)
    words, rng = " ".join(gibberish(name, 5)).split()[:20], random.Random(f"{name} {seed}")
    return [" ".join(rng.choices(words, k=rng.randint(4, 7))) for _ in range(count)]


@functools.cache
def _trained_bpe():
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY_SIZE,
        special_tokens=list(SPECIAL_TOKENS),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator(gibberish("qa", 200) + gibberish("chat", 200), trainer)
    return bpe.to_str()


def tokenizer():
    """Return a fresh byte-level BPE tokenizer of exactly VOCABULARY_SIZE tokens, with ChatML."""
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_trained_bpe()),
        eos_token=EOS,
        pad_token=PAD,
        chat_template=CHATML,
        model_input_names=["input_ids", "attention_mask"],
    )


def base_model(family="llama", seed=0, **config_changes):
    """Return a random model in fp32. Its norms and biases are random too, so none is a no-op."""
    config = copy.deepcopy(FAMILIES[family])
    config.update(config_changes)
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.05 * torch.randn_like(parameter)
    return model.eval()


def fine_tuned(model, name, strength=0.2):
    """Return a copy with every tensor moved by `strength` of its norm, at rank 4 plus noise."""
    model = copy.deepcopy(model)
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))

    def normal(*shape):
        return torch.randn(*shape, generator=generator)

    with torch.no_grad():
        for parameter in model.parameters():
            change = normal(*parameter.shape)
            if parameter.ndim > 1:
                *stack, rows, columns = parameter.shape
                change = 0.2 * change + normal(*stack, rows, 4) @ normal(*stack, 4, columns)
            parameter += change * (strength * parameter.norm() / change.norm())
    return model


def save(model, folder, with_tokenizer=None, dtype=None, **save_options):
    """Save a model and a tokenizer as a user would, and return the folder's path."""
    if dtype is not None:
        model = copy.deepcopy(model).to(dtype)
    model.save_pretrained(folder, **save_options)
    (tokenizer() if with_tokenizer is None else with_tokenizer).save_pretrained(folder)
    return str(folder)


def make_pool(
    folder, family="llama", names=("math", "code", "qa"), dtype=torch.float32, layers=None
):
    """Save a base, and a fine-tune for each name, under `folder`. Fewer layers merge sooner."""
    base = base_model(family, num_hidden_layers=layers) if layers else base_model(family)
    return TinyPool(
        base=save(base, Path(folder, "base"), dtype=dtype),
        experts={
            name: save(fine_tuned(base, name), Path(folder, name), dtype=dtype) for name in names
        },
        prompts={name: prompts(name) for name in names},
    )
