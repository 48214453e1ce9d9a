"""What a reply commits to: the answer that it marks as final, and what it names without denying or hedging."""

import re

MENTION = "\ue000"  # a private-use character, which stands for an accepted answer in a reply

_MAX_BRACE_DEPTH = 6
# The text between a pair of braces, in which further braces are balanced.
BRACED_CONTENT = r"(?:[^{}]|\{" * _MAX_BRACE_DEPTH + r"[^{}]*+" + r"\})*+" * _MAX_BRACE_DEPTH
_BOXED = rf"\\(?:boxed|fbox)\s*\{{(?P<boxed>{BRACED_CONTENT})\}}"
_THINKING_START = re.compile(r"<think(?:ing)?>|\[THINK\]", re.I)
_THINKING_END = re.compile(r"</think(?:ing)?>|\[/THINK\]", re.I)
_ANSWER_ELEMENT = re.compile(r"\s*<answer>(.*)</answer>\s*", re.S)
_WORKED = re.compile(rf"(?:^|\s)#### *(?P<last>[^\s#][^\n#]*+)\s*\Z|{_BOXED}")
_FINAL = re.compile(
    rf"""{_BOXED}
      | (?: (?<!\#)\#{{4}}(?=[^\n]*+\s*\Z) | (?-i:\nA:)(?=[^\n]*+\s*\Z)
          | \b(?<!wrong\ )(?<!incorrect\ )answer["*]*\s*[:=]
          | \b(?: (?<!wrong\ )(?<!incorrect\ )(?<!th(?:is|at)\ )(?<!your\ )answer
                | (?:correct|right|best|closest|likely|accurate|appropriate|final|my)\ (?:option|choice) )
            (?:\ (?:choice|to\ (?:the|this|your)\ question|here))?\ (?:is|(?:would|should|must|will)\ be)\b
          | \b(?:correct|final)\ (?:option|choice)\**:
          | \bI(?:'d|'ll|\ would|\ will)?\ (?:choose|pick|select|go\ with|take(?=\ (?:option\ )?(?-i:\(?[A-Z]\b)))\b
          | 答案(?:[是为為]|(?=[:\uff1a])) )
        (?!\ (?:correct|right|wrong|incorrect|based)\b) [\s:\uff1a*]* (?=(?P<said>[^\n]+))""",
    re.VERBOSE | re.I,
)
_TEXT_COMMAND = re.compile(r"\\(?:text|textbf|mbox|mathrm|mathbf)\s*\{([^{}]*)\}")
# A capitalised word of up to three letters may be an abbreviation: "St. Paul", "Rep. Tate".
_SENTENCE_END = re.compile(r"(?<!\b[A-Zv])(?<!\b[A-Z][a-z])(?<!\b[A-Z][a-z]{2})(?<!\bvs)[.!?] +(?=[A-Z])|\n")

# Between a negation and what it denies, or between the items of a list, there are only a few plain words.
_NEW_CLAUSE = r"(?:is|was|are|were|has|had|but|so|and|or|because|which|that|who|only|just|until)\b"
_GAP = r"""[ "'*$£€¥₹#°%!]*"""
_DENIED_BEFORE = re.compile(
    rf"""(?: (?: \b(?:not|NOT|cannot|never|neither|nor|no\ longer|rather\ than|instead\ of|other\ than) | n't
               | [Aa]nything\ but | (?:^|[.,;:]\ )(?:Not|Never|Neither) )\b
             (?:\ (?:think|believe)(?:\ that)?(?:\ \w+){{1,2}}?(?:\ is|\ was|'s))?
             (?:\ (?!{_NEW_CLAUSE})[a-z]+){{0,3}} (?:{_GAP}(?:The|THE|An?))?
           | \b[Nn]on- | 不[是在] | [并並]非 ){_GAP}\(?\Z""",
    re.VERBOSE,
)
_DENIED_AFTER = re.compile(
    rf"""\)?{_GAP}(?: (?:is|was)(?:\ (?:wrong|incorrect)|(?:\ not|n't)\ (?:the|it|correct|right))\b
                    | (?:では|じゃ)(?:な|ありません) )""",
    re.VERBOSE,
)
_ITEM = rf"(?:{_GAP}(?!{_NEW_CLAUSE}|not\b)[\w{MENTION}]++(?:[-.']\w+)*+){{0,3}}+{_GAP}"
_OR = r"(?:(?<![\w'])or(?= )(?! (?:so|more|less|not|equivalently|in other words|for short)\b)|或者?|[还還]是|または)"
_OR_AFTER = re.compile(rf"(?:{_ITEM}(?:[,)]{_ITEM})*[.(?]? ?)?{_OR}|か(?!ら|も)\w", re.I)
_OR_BEFORE = re.compile(rf"(?:{_OR}(?:{_GAP}(?!{_NEW_CLAUSE})[^\W\d]+\b){{0,2}}{_GAP}\(?|\wか)\Z", re.I)
_SAME_TWICE = re.compile(rf"{MENTION}(?:{_GAP}[,(]? ?{_OR}(?: (?:an?|the))?{_GAP}{MENTION})+", re.I)
_MARKS = 5  # the most that are read, since a model that loops can write thousands
_NEARBY = 80  # characters in which a negation or an "or" can bear on a mention


def final_answer(solution: str) -> str:
    """The result of a worked solution that ends in `#### 24` or holds `\\boxed{24}`. Any other text is kept."""
    results = [found["last"] or found["boxed"] for found in _WORKED.finditer(solution)]
    return results[-1].strip() if results else solution


def remove_thinking(reply: str) -> str | None:
    """Return the text after the last `</think>`, or None if a `<think>` block is unclosed or nothing follows it.

    The opening tag is optional, because some chat templates put it in the prompt.
    """
    *thinking_blocks, answer = _THINKING_END.split(reply)
    if _THINKING_START.search(answer):
        return None
    if not thinking_blocks:
        return reply
    if answer_element := _ANSWER_ELEMENT.fullmatch(answer):
        answer = answer_element[1]
    return answer.strip() or None


def unwrap_text_commands(text: str) -> str:
    """Replace `\\text{east}` by "east"."""
    return _TEXT_COMMAND.sub(r"\1", text)


def marked_answers(reply: str) -> list[str]:
    """What follows each "the answer is", "Answer:", `####` or `\\boxed`, the last first."""
    marked = _FINAL.finditer(unwrap_text_commands(reply))
    return [(found["boxed"] or found["said"] or "").strip() for found in list(marked)[::-1][:_MARKS]]


def sentences(text: str) -> list[str]:
    return [sentence.strip() for sentence in _SENTENCE_END.split(text) if sentence.strip()] or [""]


def asserts(masked: str) -> bool:
    """Whether some MENTION is neither denied ("not Lima") nor one of several guesses ("Lima or Quito")."""
    masked = _SAME_TWICE.sub(MENTION, masked)
    for mention in re.finditer(MENTION, masked):
        start, end = mention.span()
        before, after = masked[max(0, start - _NEARBY) : start], masked[end : end + _NEARBY]
        denied = _DENIED_BEFORE.search(before) or _DENIED_AFTER.match(after)
        if not (denied or _OR_BEFORE.search(before) or _OR_AFTER.match(after)):
            return True
    return False
