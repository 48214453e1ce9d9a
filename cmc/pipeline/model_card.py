"""The adapter's model card. Its code holds the prompts as CMC renders them, so it applies no chat template itself."""

import itertools
import json
import re
from importlib import resources

import jinja2

from cmc.api import Model
from cmc.files import get_display_name
from cmc.models.checkpoint import weight_files
from cmc.models.fingerprint import hash_file
from cmc.report.blocks import estimate, show
from cmc.report.findings_calibration import against_the_control
from cmc.results.tuning import Tuning
from cmc.study.distilling import RANK
from cmc.study.elicit import Interview
from cmc.study.questions import Question
from cmc.study.settings import Settings


def render_model_card(model: Model, settings: Settings, result: Tuning) -> str:
    interview = Interview.of(model.tokenizer, settings)
    answer_close = interview.prompts.answer_close
    checkpoint = model.checkpoint
    weight_hashes = {}
    if checkpoint.is_local:
        weight_hashes = {name: hash_file(checkpoint.folder / name) for name in weight_files(checkpoint.folder)}
    environment = jinja2.Environment(undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    environment.filters |= {
        "repr": repr,
        "json": json.dumps,
        "code": _format_code_span,
        "figure": lambda row, key: show(estimate(row, key), ".3f"),
    }
    template = (resources.files("cmc.data") / "model_card.md").read_text("utf-8")
    return environment.from_string(template).render(
        model=get_display_name(model.name),
        is_local=checkpoint.is_local,
        revision=checkpoint.revision,
        weight_hashes=weight_hashes,
        settings=settings,
        data=get_display_name(settings.dataset) if settings.dataset else None,
        prompts=interview.prompts,
        layouts=_render_layouts(interview),
        answer_pattern=rf"\s*(?:\\.|[^\\\n{re.escape(answer_close[:1])}])*",
        answer_is_json=answer_close.startswith('"'),
        max_answer_tokens=interview.max_answer_tokens,
        stop_tokens=sorted(model.tokenizer.stop_tokens),
        result=result,
        control=against_the_control(result),
        rank=RANK,
    )


def _render_layouts(interview: Interview) -> dict[tuple[bool, bool], list[str]]:
    """Return the answer prompt and the confidence prompt, with placeholders, by (has_choices, has_passage)."""
    prompts = interview.prompts
    layouts = {}
    for has_choices, has_passage in itertools.product((False, True), repeat=2):
        question = Question(
            "{question}", (), ("{choices}",) if has_choices else (), context="{passage}" if has_passage else ""
        )
        texts = (
            interview.tokenizer.render_chat(prompts.first_turn(question), prompts.answer_prefill),
            interview.tokenizer.render_chat(prompts.second_turn(question, "{answer}"), prompts.confidence_prefill),
        )
        layouts[has_choices, has_passage] = [text.replace("A. {choices}", "{choices}") for text in texts]
    return layouts


def _format_code_span(text: str) -> str:
    """Return a Markdown code span, in which `text` is literal. Its delimiter is longer than any backtick run inside."""
    single_line = " ".join(text.splitlines())
    longest_run = max(map(len, re.findall("`+", single_line)), default=0)
    delimiter = "`" * (longest_run + 1)
    padding = " " if longest_run else ""
    return f"{delimiter}{padding}{single_line}{padding}{delimiter}"
