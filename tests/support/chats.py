"""Chat templates with the habits of real ones, and models whose replies are known."""

from transformers import AutoTokenizer

from tests.support.checkpoints import edit_json, write_llama, write_tokenizer


def template(content="{{ m.content }}", arguments="{{ f.arguments | tojson }}"):
    return (
        "{% for m in messages %}[{{ m.role }}]" + content + "{% for call in m.tool_calls or [] %}"
        "{% set f = call.function %}({{ f.name }})" + arguments + "{% endfor %}{% endfor %}"
        "{% if add_generation_prompt %}[assistant]{% endif %}"
    )


def tool_template(call):
    """A template that takes tools, and writes each call of a function `f` like this."""
    return (
        "{% for tool in tools or [] %}{{ tool.function.description }}{% endfor %}"
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}"
        "{% for call in m.tool_calls or [] %}{% set f = call.function %}" + call + "{% endfor %}"
        "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
    )


HERMES = (
    '<tool_call>\n{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}\n</tool_call>'
)
EACH_PART = "{% for part in m.content %}{{ part.text }};{% endfor %}"
EITHER = "{% if m.content is string %}{{ m.content }}{% else %}" + EACH_PART + "{% endif %}"


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def user(content):
    return {"role": "user", "content": content}


def with_tool_call(arguments):
    call = {"id": "c", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return [
        user("Rain?"),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "No"},
    ]


def write_scripted(folder, reply, special=(), after="]", **tokenizer_fields):
    """A model whose generation config forces each token of a reply, by the few before it."""
    write_tokenizer(write_llama(folder, vocab_size=336, num_hidden_layers=1))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.save_pretrained(folder)
    edit_json(folder / "tokenizer_config.json", **tokenizer_fields)
    ids = tokenizer.encode(after + reply)
    biases = [[ids[max(0, end - 8) : end], 100.0 * min(end, 8)] for end in range(2, len(ids) + 1)]
    edit_json(folder / "generation_config.json", sequence_bias=biases)
    return folder
