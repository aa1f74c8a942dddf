"""Chat: supervised fine-tuning on conversations, in which only the assistant's turns are predicted."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from megapos.data.chat_template import ChatTemplate
from megapos.data.conversations import Conversations
from megapos.data.packing import Packing
from megapos.data.tokenizer import Tokenizer
from megapos.models.generation import generate
from megapos.tasks.chat_data import ChatData, PackedConversations, left_out_notes, open_conversations, usable
from megapos.tasks.evaluation import Evaluation, TokenEvaluation
from megapos.tasks.task import DataRequest, EvaluationRequest, Task, TaskData

EPOCHS, FEWEST_STEPS = 3, 10
BATCHES = (8, 16, 32, 64)  # rows in a step; each divides over 1, 2, 4 or 8 data ranks
STEPS_AN_EPOCH = 250  # a larger batch is taken only if an epoch keeps this many
CONTEXT_UNIT = 64
LONG_CONTEXT = 2048  # the longest 1% of the conversations cannot push the context beyond this
LITTLE_PADDING = 0.03
SHOWN_CHARACTERS = 300  # of a sample's question


class Chat(Task):
    sample_flops = 3e9

    def open_data(self, request: DataRequest) -> TaskData:
        return ChatData(request)

    def open_evaluation(self, request: EvaluationRequest) -> Evaluation:
        """Named files are measured alone, without those that were trained on."""
        config, context = request.config, request.architecture.context
        if request.recorded is not None or config.val is None:
            return super().open_evaluation(request)
        conversations = Conversations(config, "val", ChatTemplate(request.tokenizer))
        packed = PackedConversations(conversations, usable(conversations, context), context)
        samples = min(packed.packing.rows, config.val_samples or packed.packing.rows)
        notes = list(left_out_notes(conversations, context))
        return TokenEvaluation(partial(packed.spread_batch, samples), samples, [], request.tokenizer, notes)

    def tokenizer_to_keep(self, tokenizer: Tokenizer) -> Tokenizer:
        return ChatTemplate(tokenizer).tokenizer_with_template()

    def usual_settings(self, request: Callable[[], DataRequest], given: Mapping[str, Any]) -> dict[str, Any]:
        opened = request()
        context = given.get("model.context") or _usual_context(opened, given)
        data = ChatData(replace(opened, architecture=replace(opened.architecture, context=context)))
        rows = data.train.packing.rows
        usual_batch = max((size for size in BATCHES if size * STEPS_AN_EPOCH <= rows), default=BATCHES[0])
        batch = given.get("train.global_batch", usual_batch)
        steps = given.get("train.steps", max(math.ceil(EPOCHS * rows / batch), FEWEST_STEPS))
        usual: dict[str, Any] = {
            "model.context": context,
            "model.dropout": 0.0,
            "train.global_batch": batch,
            "train.steps": steps,
            "train.eval_every": min(max(math.ceil(steps / (2 * EPOCHS)), FEWEST_STEPS), 400),
            "optim.warmup": min(math.ceil(steps / 20), 100),
        }
        if given.get("model.init_from"):  # a new model has the learning rate of pretraining
            hidden = opened.architecture.hidden
            learning_rate = 0.012 / math.sqrt(hidden) if given.get("lora.rank") else 0.1 / hidden
            usual["optim.lr"] = float(f"{min(learning_rate, 3e-3):.2g}")
        return usual

    def sample(self, model: nn.Module, request: DataRequest, max_tokens: int) -> str:
        """The likeliest answers to a few prompts of the validation split."""
        data, tokenizer, shown = ChatData(request), request.tokenizer, []
        for messages in data.validation_prompts:
            answer = generate(
                model,
                data.template.encode_prompt(messages),
                max_tokens,
                temperature=0,
                stop_id=(data.template.end_of_turn_id, tokenizer.end_of_text_id),
                vocab_size=tokenizer.vocab_size,
            )
            question = " ".join(messages[-1]["content"].split())[:SHOWN_CHARACTERS]
            shown.append(f"> {question}\n{tokenizer.decode(answer).strip()}")
        return "\n\n".join(shown)


def _usual_context(request: DataRequest, given: Mapping[str, Any]) -> int:
    """The shortest that holds the conversations and packs them well, since attention's cost grows with it."""
    lengths = open_conversations(request, ChatTemplate(request.tokenizer)).lengths
    needed = min(int(lengths.max()), max(int(np.percentile(lengths, 99)), LONG_CONTEXT))
    shortest = math.ceil(needed / CONTEXT_UNIT) * CONTEXT_UNIT
    candidates = [shortest + step * CONTEXT_UNIT * math.ceil(shortest / 512) for step in range(17)]
    if given.get("model.init_from") or given.get("model.max_positions"):
        candidates = sorted({min(context, request.architecture.max_positions) for context in candidates})
    paddings = {}
    for context in candidates:
        paddings[context] = Packing(np.minimum(lengths, context), context).padding
        if paddings[context] < LITTLE_PADDING:
            break
    return min(paddings, key=paddings.__getitem__)
