import pytest
from transformers import AutoTokenizer

from quantkit import QuantkitError
from quantkit.formats.files import Files
from quantkit.formats.tokenizer import Tokenizer
from tests.tiny import TEMPLATE, edit_json, write_json

CHAT = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Où?", "parameters": {}}}]
WITH_TOOLS = "{{ tools | tojson(indent=1) }}" + TEMPLATE


def rendered(folder, template):
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    tokenizer = Tokenizer(Files(folder))
    return tokenizer.decode(tokenizer.encode_chat(CHAT, reply=True))


@pytest.mark.parametrize("place", ["config", "files"])
def test_tools_take_the_template_that_is_named_for_them_as_in_transformers(tiny, copy_of, place):
    model = copy_of(tiny)
    if place == "config":
        named = [{"name": "default", "template": TEMPLATE}, {"name": "tool_use", "template": WITH_TOOLS}]
        edit_json(model / "tokenizer_config.json", chat_template=named)
    else:
        (model / "additional_chat_templates").mkdir()
        (model / "additional_chat_templates" / "tool_use.jinja").write_text(WITH_TOOLS, encoding="utf-8")
        (model / "chat_template.jinja").write_text(TEMPLATE, encoding="utf-8")
    ours, theirs = Tokenizer(Files(model)), AutoTokenizer.from_pretrained(model)
    for tools in (None, TOOLS):
        expected = theirs.apply_chat_template(CHAT, tools, add_generation_prompt=True, tokenize=False)
        assert ours.decode(ours.encode_chat(CHAT, reply=True, tools=tools)) == expected


def test_a_template_that_only_the_processor_has_is_used(tiny, copy_of):
    edit_json((model := copy_of(tiny)) / "tokenizer_config.json", chat_template=None)
    write_json(model / "chat_template.json", {"chat_template": TEMPLATE})
    assert Tokenizer(Files(model)).chat_template == TEMPLATE


def test_a_template_keeps_state_and_makes_dicts(tiny, copy_of):
    template = (
        "{% set s = namespace(n=1) %}{% for m in messages %}{% set s.n = s.n + 1 %}{% endfor %}"
        "{{ dict(n=s.n) | tojson }}{{ dict.fromkeys('a', 0) | tojson }}"
    )
    assert rendered(copy_of(tiny), template) == '{"n": 2}{"a": 0}'


@pytest.mark.parametrize(
    "template", ["{{ ''.__class__.__mro__ }}", "{{ dict.clear(messages[0]) }}x", "{{ 1 | tojson(default=range) }}"]
)
def test_a_template_stays_in_its_sandbox(tiny, copy_of, template):
    with pytest.raises(QuantkitError, match="chat template"):
        rendered(copy_of(tiny), template)


def test_a_template_cannot_give_an_object_special_methods(tiny, copy_of):
    assert rendered(copy_of(tiny), "{{ namespace(__html__=1) is escaped }}") == "False"


@pytest.mark.parametrize("template", ["{{ 1 | dictsort }}", "{{ 1 / 0 }}", "{{ 'a' | truncate(-1) }}"])
def test_whatever_a_template_raises_is_explained(tiny, copy_of, template):
    with pytest.raises(QuantkitError, match="chat template"):
        rendered(copy_of(tiny), template)
