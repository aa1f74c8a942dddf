"""Small chat templates in the styles of the common families, and conversations to put through them."""

import json
import random

from tokenizers import AddedToken

from tests.data.families import byte_level, sentence_piece

LLAMA3 = """\
{{- bos_token -}}
<|start|>system<|text|>Today is {{ strftime_now('%d %b %Y') }}.<|eot|>
{%- for m in messages %}<|start|>{{ m.role }}<|text|>{{ '\\n\\n' + m.content | trim }}<|eot|>{% endfor %}
{%- if add_generation_prompt %}<|start|>assistant<|text|>{{ '\\n\\n' }}{% endif %}"""
# The system prompt moves into the last question, so a conversation does not begin with its earlier prompts.
MISTRAL = """\
{%- set system = messages[0].content ~ '\\n\\n' if messages[0].role == 'system' else '' %}
{%- set turns = messages[1:] if system else messages %}
{{- bos_token }}
{%- for m in turns %}
  {%- if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('Must alternate') }}{% endif %}
  {%- if m.role == 'user' %}[INST] {{ system if loop.revindex <= 2 }}{{ m.content }}[/INST]
  {%- else %} {{ m.content | trim }}{{ eos_token }}{% endif %}
{%- endfor %}"""
GEMMA = """\
{{ bos_token }}{% for m in messages %}
<|start|>{{ 'model' if m.role == 'assistant' else 'user' }}
{% if m.role == 'assistant' %}{% generation %}{{ m.content | trim }}<|eot|>{% endgeneration %}
{% else %}{{ m.content | trim }}<|eot|>{% endif %}

{% endfor %}
{% if add_generation_prompt %}<|start|>model
{% endif %}"""
# Only the last answer keeps its thoughts.
QWEN = """\
{%- if messages[0].role != 'system' %}<|start|>system{{ '\\nBe kind.' }}
  {{- tools | tojson if tools }}<|eot|>{% endif %}
{%- for m in messages %}<|start|>{{ m.role + '\\n' }}
  {{- m.content if loop.last or m.role != 'assistant' else m.content.split('</think>')[-1] }}
  {%- for call in m.tool_calls %}<call>{{ call | tojson }}{% endfor %}<|eot|>{{ '\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}<|start|>assistant{{ '\\n' }}{% endif %}"""
TEMPLATES = {"llama3": LLAMA3, "mistral": MISTRAL, "gemma": GEMMA, "qwen": QWEN, "base": None}


def write_tokenizer(folder, style):
    """Its end of turn is not its end of text, and `<|start|>` is an added token that is not special."""
    tokenizer = sentence_piece() if style in ("mistral", "gemma") else byte_level(["<s>", "</s>"])
    tokenizer.add_special_tokens(["<s>", "</s>", "<|text|>", "<|eot|>"])
    added = {"mistral": [], "qwen": ["<|start|>", "</think>"]}.get(style, ["<|start|>"])
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in added])
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>", "tokenizer_class": "PreTrainedTokenizerFast"}
    if TEMPLATES[style]:
        config["chat_template"] = TEMPLATES[style]
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return str(folder)


def turns(*texts, system=None):
    """The user and the assistant in turn."""
    messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *messages] if system else messages


def sums(count):
    """Conversations that all differ, with one or two answers of a few lengths."""
    draw = random.Random(0)
    return [
        turns(*[f"{n}+1", str(n + 1) + "!" * draw.randrange(6)] * draw.choice([1, 1, 2]))
        for n in range(count)
    ]


def write_conversations(path, conversations):
    path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in conversations))
    return path
