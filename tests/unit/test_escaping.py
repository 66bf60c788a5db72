"""Tokenising a prompt around ids that are ready-made."""

import pytest
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from vlrl.processing.escaping import IDS_PLACE, Escaper


@pytest.mark.parametrize("text", ["a <image>\nb", "<image>a<image> b", "a<image><image>"])
def test_text_after_an_image_gets_no_space_from_a_tokenizer_that_puts_one_before_a_text(text):
    """LLaVA's tokenizer is of this kind, as are the others that come from Llama 2 or Mistral 7B."""
    backend = Tokenizer(models.BPE({character: index for index, character in enumerate("▁ab\n")}, []))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    image_ids = tokenizer.convert_tokens_to_ids(["<image>"] * 3)

    escaper = Escaper(tokenizer, ["<image>"])
    ids = escaper.token_ids(text.replace("<image>", IDS_PLACE), [image_ids] * text.count("<image>"))

    assert ids == tokenizer.encode(text.replace("<image>", "<image>" * 3), add_special_tokens=False)
