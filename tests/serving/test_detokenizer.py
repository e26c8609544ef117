"""Streamed text against the tokenizers library's text for the whole sequence."""

import random
from itertools import groupby

import pytest
from text_models import CORPUS, LAYOUTS, byte_fallback, byte_level, save_tokenizer

from mpkc.runtime.text.detokenizer import Vocabulary
from mpkc.runtime.text.tokenizer import Tokenizer


def random_tokens(reference, rng):
    """Slices of real text give parts of characters. Single ids give stray bytes, special tokens and unknown ids."""
    text = reference.encode(" ".join(CORPUS)).ids
    tokens = []
    for _ in range(rng.randrange(8)):
        start = rng.randrange(len(text))
        tokens += text[start : start + rng.randrange(8)]
        tokens += [rng.randrange(reference.get_vocab_size() + 9) for _ in range(rng.randrange(3))]
    return tokens


def whole_text(reference, tokens, layout):
    if layout is not byte_fallback:
        return reference.decode(tokens)
    # The library replaces a whole run of byte tokens for one invalid byte. A stream has shown its valid start by then.
    pieces = [reference.id_to_token(token) for token in tokens if 3 <= token < reference.get_vocab_size()]
    text = ""
    for is_bytes, run in groupby(pieces, lambda piece: piece.startswith("<0x")):
        if is_bytes:
            text += bytes(int(piece[1:-1], 16) for piece in run).decode(errors="replace")
        else:
            text += "".join(run).replace("▁", " ")
    text = text.removeprefix(" ")
    assert "\ufffd" in text or text == reference.decode(tokens)
    return text


@pytest.mark.parametrize("layout", LAYOUTS)
def test_streamed_text_is_the_text_of_the_whole_answer(layout, tmp_path):
    reference = layout()
    tokenizer = Tokenizer.from_folder(save_tokenizer(tmp_path, reference))
    rng = random.Random(0)
    for _ in range(1000):
        tokens = [token for _ in range(rng.choice([1, 1, 8])) for token in random_tokens(reference, rng)]
        split = rng.randrange(len(tokens) + 1)
        prompt, answer = tokens[:split], tokens[split:]
        stream = tokenizer.detokenizer(prompt)
        streamed = "".join(stream.decode([token]) for token in answer) + stream.decode([], final=True)
        before, after = whole_text(reference, prompt, layout), whole_text(reference, tokens, layout)
        # The answer may complete a character that the prompt began, and then gets all of it.
        shown = before if after.startswith(before) else before.removesuffix("\ufffd")
        assert shown + streamed == after, (prompt, answer)
        assert tokenizer.decode(answer, prompt) == streamed


@pytest.mark.parametrize("layout", [byte_fallback, byte_level])
def test_a_character_is_shown_as_soon_as_it_is_whole(layout, tmp_path):
    tokenizer = Tokenizer.from_folder(save_tokenizer(tmp_path, layout()))
    stream = tokenizer.detokenizer()
    for character in "a語語\ufffd":
        *parts, last = tokenizer.encode(character)
        assert (stream.decode(parts), stream.decode([last])) == ("", character)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_work_for_a_token_does_not_grow_with_the_length(layout, tmp_path, monkeypatch):
    reference = layout()
    tokenizer = Tokenizer.from_folder(save_tokenizer(tmp_path, reference))
    lengths = []
    join = Vocabulary.join

    def counting_join(vocabulary, pieces):
        lengths.append(len(pieces))
        return join(vocabulary, pieces)

    monkeypatch.setattr(Vocabulary, "join", counting_join)
    for token in range(0, reference.get_vocab_size() + 9, 7):
        lengths.clear()
        tokenizer.decode([token] * 100, prompt=[token] * 100)
        assert max(lengths, default=0) <= 20
        assert len(lengths) <= 2 * 101
