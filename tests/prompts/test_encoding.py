"""An example becomes the token ids that the model would see in use."""

import pytest
import tiny
from tokenizers import processors

from mediator_hf.prompts import Example, encode
from mediator_hf.runtime.errors import DataError

USER, REPLY = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}


@pytest.fixture
def tokenizer():
    """Return a tokenizer that opens every text with a special token, as Llama's does."""
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{tiny.PAD} $A", special_tokens=[(tiny.PAD, tokenizer.pad_token_id)]
    )
    return tokenizer


def test_only_a_plain_prompt_gets_the_opening_token(tokenizer):
    encoded = encode(Example("1+1", " 2"), tokenizer, None, tokenizer.eos_token_id)
    assert tokenizer.decode(encoded.prompt) == f"{tiny.PAD}1+1"
    assert tokenizer.decode(encoded.response) == f" 2{tiny.EOS}"
    assert encode(Example("1+1"), tokenizer, None, 0).response == []


def test_a_conversation_is_cut_at_its_last_user_turn(tokenizer):
    example = Example(messages=(USER, REPLY, USER, REPLY | {"content": "Bye"}))
    encoded = encode(example, tokenizer, None, None)
    seen = tokenizer.apply_chat_template([USER, REPLY, USER], add_generation_prompt=True)
    assert encoded.prompt == seen["input_ids"]
    assert tokenizer.decode(encoded.response) == "Bye"
    other = encode(example, tokenizer, "{{ messages[-1].content }}>", None)
    assert tokenizer.decode(other.prompt) == "Hi>"


def test_a_missing_or_refusing_chat_template_is_explained(tokenizer):
    example = Example(messages=(USER,))
    with pytest.raises(DataError, match="roles must alternate"):
        encode(example, tokenizer, "{{ raise_exception('roles must alternate') }}", None)
    tokenizer.chat_template = None
    with pytest.raises(DataError, match="no chat template"):
        encode(example, tokenizer, None, None)
