"""From a request to the choices that will answer it."""

from functools import partial
from typing import Any

from quantkit.errors import QuantkitError
from quantkit.inference.model import Model
from quantkit.server.choices import ChatChoice, Choice, TextChoice
from quantkit.server.conversation import calls_grammar, offered, prompt_of
from quantkit.server.requests import MOST_CHOICES, Chat, Completion


def _spelling(model: Model, token: int) -> bytes:
    """The table is made on first use, which only logprobs and schemas need."""
    return model.grammars.spelling(token)


def chat_choices(model: Model, chat: Chat) -> list[Choice]:
    prompt, grammar = prompt_of(chat, model.tokenizer), calls_grammar(chat)
    limit = chat.max_completion_tokens or chat.max_tokens or model.checkpoint.context
    options = chat.options(limit) | ({"json_schema": None} if grammar else {})
    functions, choices = {own.name: own.parameters for own in offered(chat)}, list[Choice]()
    for index in range(chat.n):
        job = model.job(prompt, options, index, model.batcher.most_tokens)
        job.alternatives = chat.top_logprobs if chat.logprobs else None
        if grammar:
            job.sampler.constraint = model.constraint(grammar, prompt)
        most = MOST_CHOICES if chat.parallel_tool_calls else 1
        choices.append(ChatChoice(index, job, partial(_spelling, model), model.opens_thought(prompt), functions, most))
    return choices


def text_choices(model: Model, asked: Completion) -> list[Choice]:
    given: Any = asked.prompt
    prompts = [given] if isinstance(given, str) or not given or isinstance(given[0], int) else given
    if len(prompts) * asked.n > MOST_CHOICES:
        raise QuantkitError(f"A request may have up to {MOST_CHOICES} choices: prompts times n.")
    options, choices = asked.options(max(asked.max_tokens, 1)) | {"raw": True}, list[Choice]()
    for prompt in prompts:
        for number in range(asked.n):
            job = model.job(prompt, options, number, model.batcher.most_tokens)
            job.alternatives, job.scores_prompt = asked.logprobs, asked.echo and asked.logprobs is not None
            echo = "" if not asked.echo else prompt if isinstance(prompt, str) else model.tokenizer.decode(prompt)
            choices.append(TextChoice(len(choices), job, partial(_spelling, model), echo, not asked.max_tokens))
    return choices
