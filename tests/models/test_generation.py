import math
from collections import Counter

import pytest
import torch
import transformers

from megapos import Architecture, generate, load_pretrained
from megapos.data.tokenizer import load_tokenizer
from megapos.models.generation import fill_masks, stream_text
from megapos.models.kinds import stock_class
from tests.models.test_huggingface import MODERN, saved
from tests.threads import one_thread  # noqa: F401


def tiny(group=None, **settings):
    torch.manual_seed(0)
    architecture = Architecture(
        **({"vocab_size": 37, "layers": 2, "hidden": 24, "context": 8, "init_std": 0.3} | settings)
    )
    return stock_class(architecture)(architecture, group=group)


def with_probabilities(*probabilities):
    """A model whose next token has these probabilities, whatever came before."""
    model = tiny(vocab_size=len(probabilities), layers=1, tied=False, zero_init=True)
    model.head.bias = torch.nn.Parameter(torch.tensor(probabilities).log())
    return model


@pytest.mark.parametrize("case", ["gpt2-untied", "llama", "qwen3"])
def test_greedy_generation_equals_transformers(tmp_path, case):
    prompt = torch.tensor([[3, 1, 4]])
    expected = saved(case, tmp_path).generate(prompt, max_new_tokens=13, do_sample=False)
    assert list(generate(load_pretrained(tmp_path), prompt, 13, temperature=0)) == expected[0, 3:].tolist()


@pytest.mark.parametrize("settings", [{}, {"position": "learned", "context": 1}, MODERN | {"kv_heads": 2}])
@pytest.mark.parametrize("prompt", [[1], list(range(8)), list(range(20))])
def test_cached_equals_uncached_within_and_beyond_the_window(settings, prompt):
    model = tiny(**settings)
    cached = list(generate(model, prompt, 30))
    assert len(cached) == 30
    assert cached == list(generate(model, prompt, 30, use_cache=False))


def test_a_full_window_keeps_its_newer_half_and_the_head_sees_one_position(monkeypatch):
    model, read, predicted = tiny(), [], []

    def spy(module, note):  # on the class, since a model with hooks gets no cache
        forward = type(module).forward
        monkeypatch.setattr(
            type(module),
            "forward",
            lambda self, x, *more, **named: note(x) or forward(self, x, *more, **named),
        )

    spy(model.embeddings, lambda ids: read.append(ids[0].tolist()))
    spy(model.head, lambda hidden: predicted.append(hidden.shape))
    new = list(generate(model, [1, 2, 3, 4, 5, 6, 7], 4))
    assert read == [[1, 2, 3, 4, 5, 6, 7], new[:1], [6, 7, *new[:2]], new[2:3]]
    assert predicted == [(1, 24)] * 4


def greedy(model, ids, count):
    ids = list(ids)
    for _ in range(count):
        ids.append(int(model(torch.tensor([ids]))[0, -1].argmax()))
    return ids[-count:]


class RunningSum(torch.nn.Module):
    def forward(self, x):
        return x.cumsum(-2)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model.blocks["0"], "mlp", RunningSum()),
        lambda model: setattr(model.blocks["0"].mlp, "forward", RunningSum().forward),
        lambda model: model.blocks["0"].mlp.register_forward_hook(lambda _, inputs, y: y.cumsum(0)),
        lambda model: model.register_forward_hook(lambda _, inputs, logits: -logits),
        lambda model: setattr(model, "predict", lambda hidden, target=None: model.head(hidden.cumsum(-2))),
    ],
    ids=["module", "patched module", "hook inside", "hook on the model", "method"],
)
def test_code_that_a_cache_would_miss_takes_effect(change):
    model = tiny(context=16, tied=False)
    change(model)
    expected = greedy(model, [1, 2], 12)
    assert expected != greedy(tiny(context=16, tied=False), [1, 2], 12)
    assert list(generate(model, [1, 2], 12, temperature=0)) == expected


def test_any_module_from_ids_to_logits_generates_and_fills_masks():
    model = torch.nn.Sequential(torch.nn.Embedding(9, 4), RunningSum(), torch.nn.Linear(4, 9))
    assert list(generate(model, [1, 2], 12, temperature=0)) == greedy(model, [1, 2], 12)
    chance, best = model(torch.tensor([[1, 8, 2]]))[0, 1].softmax(0).max(0)
    assert fill_masks(model, [1, 8, 2], 8, top_k=1) == [[(best, pytest.approx(chance.item()))]]
    with pytest.raises(ValueError, match=r"Sequential\.forward returned shape \(1, 8\), not logits"):
        next(generate(torch.nn.Sequential(model[0], torch.nn.Flatten()), [1, 2], 1))


@pytest.mark.parametrize("size", [2, 3])
def test_every_rank_gets_the_tokens_of_one_process(ranks, size):
    def sample(group):
        return list(generate(tiny(group), [1, 2], 20, top_k=20, top_p=0.9, seed=5))

    assert ranks(size, sample) == [sample(None)] * size


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [2, 4, 1, 3]),
        ({"temperature": 0.5}, [4, 16, 1, 9]),
        ({"temperature": 1e-300}, [0, 1, 0, 0]),
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_k": 99, "top_p": 1.0}, [2, 4, 1, 3]),
        ({"top_p": 0.75}, [2, 4, 0, 3]),
        ({"top_p": 1e-9}, [0, 1, 0, 0]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4, 0, 3]),
        ({"vocab_size": 3}, [2, 4, 1, 0]),
    ],
)
def test_tokens_are_drawn_with_the_right_probabilities(options, weights):
    counts = Counter(generate(with_probabilities(0.2, 0.4, 0.1, 0.3), [0], 500, **options))
    for token, weight in enumerate(weights):
        chance = weight / sum(weights)
        assert abs(counts[token] - 500 * chance) <= 3 * math.sqrt(500 * chance * (1 - chance))


def test_the_seed_alone_decides_and_the_stop_token_ends_the_text():
    model = tiny()
    state = torch.get_rng_state()
    tokens = list(generate(model, [1], 20, seed=1))
    assert torch.equal(torch.get_rng_state(), state)
    assert tokens != list(generate(model, [1], 20, seed=2))
    assert list(generate(model, [1], 20, seed=1, stop_id=tokens[9])) == tokens[: tokens.index(tokens[9])]


def test_the_first_of_several_stop_ids_ends_the_text_and_is_told():
    model = tiny()
    unstopped = generate(model, [1], 20, seed=1, stop_id=[])
    assert unstopped.stop_reason is None
    tokens = list(unstopped)
    assert (len(tokens), unstopped.stop_reason, unstopped.stopped_by) == (20, "length", None)
    _, earlier, later, *_ = dict.fromkeys(tokens)
    stopped = generate(model, [1], 20, seed=1, stop_id=(later, earlier))
    assert (list(stopped), list(stopped)) == (tokens[: tokens.index(earlier)], [])
    assert (stopped.stop_reason, stopped.stopped_by) == ("stop_id", earlier)


def test_a_training_model_generates_without_dropout_and_stays_in_training():
    model = tiny(dropout=0.5)
    tokens = generate(model, [1], 10)
    first = next(tokens)
    assert torch.is_grad_enabled()
    assert all(module.training for module in model.modules())
    assert [first, *tokens] == list(generate(tiny().eval(), [1], 10))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt_ids": []}, "1 or more ids"),
        ({"prompt_ids": torch.ones(2, 3).long()}, r"one sequence.*\(2, 3\)"),
        ({"prompt_ids": [37]}, "id 37 is outside"),
        ({"max_new_tokens": -1}, "max_new_tokens=-1"),
        ({"temperature": math.nan}, "temperature=nan"),
        ({"top_k": 0}, "top_k=0"),
        ({"top_p": 90}, "top_p=90"),
    ],
)
def test_bad_arguments_fail_before_the_first_token_is_asked_for(options, message):
    with pytest.raises(ValueError, match=message):
        generate(tiny(), **({"prompt_ids": [1], "max_new_tokens": 1} | options))


def test_a_diverged_model_or_one_of_the_other_kind_is_refused():
    with pytest.raises(ValueError, match="not finite"):
        next(generate(with_probabilities(0.5, math.nan), [0], 1))
    with pytest.raises(ValueError, match="needs a GPT"):
        generate(tiny(kind="bert"), [1], 1)
    with pytest.raises(ValueError, match="needs a BERT"):
        fill_masks(tiny(), [1], 1)


def test_masks_are_filled_as_transformers_fills_them(ranks, tmp_path):
    ids = [5, 36, 7, 36, 9]
    chances, guesses = saved("bert", tmp_path)(torch.tensor([ids])).logits[0, [1, 3]].softmax(-1).topk(3)
    for filled in ranks(
        2, lambda group: fill_masks(load_pretrained(tmp_path, group=group), ids, 36, top_k=3)
    ):
        torch.testing.assert_close(torch.tensor(filled), torch.stack([guesses, chances], -1))


def test_streamed_text_comes_in_whole_characters():
    tokenizer = load_tokenizer("bytes")
    assert list(stream_text(tokenizer, tokenizer.encode("é"), "a 東🙂".encode())) == ["a", " ", "東", "🙂"]
    assert "".join(stream_text(tokenizer, [97], b"b\xffc")) == "b\N{REPLACEMENT CHARACTER}c"


def test_a_prompt_may_spell_special_tokens(tmp_path):
    tokenizer = load_tokenizer("bytes")
    tokenizer.save(tmp_path)
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path)("a[MASK]").input_ids
    assert tokenizer.encode_prompt("a[MASK]") == expected == [97, 257]
