import random

import pytest


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """Short documents of made-up words, so that packing and the validation split have edges to get wrong."""
    draw = random.Random(0)
    words = ["".join(draw.choices("abcdefgh", k=draw.randint(1, 6))) for _ in range(40)]
    path = tmp_path_factory.mktemp("corpus") / "words.jsonl"
    texts = (" ".join(draw.choices(words, k=draw.randint(1, 8))) for _ in range(300))
    path.write_text("".join(f'{{"text": "{text}"}}\n' for text in texts))
    return path


@pytest.fixture
def tiny(corpus):
    """Overrides for a run that takes a moment: an odd vocabulary, dropout, and a clip that always bites."""
    return [
        f"data.train={corpus}",
        f"data.cache_dir={corpus.parent / 'cache'}",
        *"model.layers=3 model.hidden=24 model.context=13 model.vocab_size=259 model.dropout=0.1".split(),
        *"train.steps=4 train.global_batch=12 train.log_every=1 train.sample_tokens=0".split(),
        *"train.device=cpu train.precision=fp32 optim.clip=0.05 optim.warmup=2 launch.timeout=120".split(),
        *"optim.lr=3e-3 model.init_std=0.02 parallel.tensor=1 log.tensorboard=false".split(),
    ]
