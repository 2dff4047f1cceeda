"""What clients send. Unknown keys are ignored, and null is the same as leaving a key out."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, Field, StrictInt, model_validator

from quantkit.inference.options import Options

MOST_CHOICES = 128
SAMPLING = {"temperature", "top_p", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty"}
Stop = Annotated[str, Field(max_length=256)]
Alternatives = Annotated[int, Field(ge=0, le=20)]
Length = Annotated[int, Field(ge=0)]


def _unsupported(value: Any) -> Any:
    if value:
        raise ValueError("this server does not support it")
    return value


Unsupported = Annotated[Any, AfterValidator(_unsupported)]


class Part(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {key: own for key, own in given.items() if own is not None} if isinstance(given, dict) else given


class Schema(Part):
    schema_: dict[str, Any] = Field(alias="schema")


class Format(Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None

    @model_validator(mode="after")
    def _has_schema(self) -> "Format":
        if self.type == "json_schema" and not self.json_schema:
            raise ValueError("json_schema is missing")
        return self


class StreamOptions(Part):
    include_usage: bool = False


class Asked(Part):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[int, float] = {}
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=32)] = []
    ignore_eos: bool = False
    response_format: Format = Format(type="text")
    guided_json: Unsupported = None
    guided_regex: Unsupported = None
    guided_choice: Unsupported = None

    @property
    def json_schema(self) -> dict[str, Any] | None:
        form = self.response_format
        if form.type == "json_schema" and form.json_schema:
            return form.json_schema.schema_
        return {"type": "object"} if form.type == "json_object" else None

    def options(self, new_tokens: int) -> Options:
        given: Any = self.model_dump(include={*SAMPLING, "logit_bias", "ignore_eos"})
        return given | {
            "top_p": 1e-9 if self.top_p == 0 else self.top_p,
            "top_k": None if self.top_k is None else max(self.top_k, 0),
            "seed": None if self.seed is None else self.seed % 2**64,
            "stop": list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop)),
            "json_schema": self.json_schema,
            "max_new_tokens": new_tokens,
        }


class Completion(Asked):
    prompt: str | list[str] | list[StrictInt] | list[list[StrictInt]]
    max_tokens: Length = 16
    echo: bool = False
    logprobs: Alternatives | None = None
    best_of: Literal[1] = 1
    suffix: Unsupported = None


class Text(Part):
    type: Literal["text", "input_text"]
    text: str


class Function(Part):
    name: Annotated[str, Field(pattern=r"^[\w.:-]{1,128}$")]
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}


class Tool(Part):
    type: Literal["function"] = "function"
    function: Function


class Called(Part):
    name: str
    arguments: str | dict[str, Any] = ""


class Call(Part):
    id: str = ""
    function: Called


class Message(Part):
    role: str
    content: str | list[Text] = ""
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Call] = []
    tool_call_id: str | None = None


class Chat(Asked):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: Annotated[list[Tool], Field(max_length=MOST_CHOICES)] = []
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    functions: Unsupported = None
    audio: Unsupported = None


class Tokenize(Part):
    prompt: str
    add_special_tokens: bool = True


class Detokenize(Part):
    tokens: list[Annotated[StrictInt, Field(ge=0, lt=2**32)]]
