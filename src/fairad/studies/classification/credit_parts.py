"""Separation of the names in a creator credit from its descriptions, such as the place after "unknown"."""

import re
from dataclasses import dataclass

from fairad.data.text_normalization import UNKNOWN_VALUE_TOKENS, extract_normalized_tokens
from fairad.studies.classification.creator_vocabulary import has_firm_token

BRACKETS_PATTERN = re.compile(r"\(([^()]*)\)|\[([^\[\]]*)\]")
_CREDIT_SEPARATOR_PATTERN = re.compile(r"[;|\n](?![^()\[\]]*[)\]])")  # outside brackets
_AND_SON_PATTERN = re.compile(r" (?:and|und|&) (?:son|sohn)\b(?! of)", re.IGNORECASE)
_WORD_PATTERN = re.compile(r"not known|[^\W\d_]+", re.IGNORECASE)
_NAME_INTRODUCTION_PATTERN = re.compile(
    r"^(?:\s*(?:artist|painter|maker))?\s+(?:and|or|with|&)\s"
    r"|\b(?:(?:follower|imitator|pupil|assistant|workshop|studio|circle|manner|style|copy)s? of|attributed to"
    r"|after|by|d\Wapr[eè]s|nach|naar|(?:suiveur|entourage|atelier) de|(?:navolger|omgeving) van)"
    r"\s(?!\W*(?:ca?\W*)?\d)"
    r"|\b(?=master of\b)",
    re.IGNORECASE,
)
"""Matches where a name starts in the text after "unknown"."""


@dataclass(frozen=True)
class CreditParts:
    named_text: str
    descriptions: list[str]
    """The phrases after "unknown", and those in brackets after a firm. Most are places."""


def split_credit(credit: str) -> CreditParts:
    named_texts = []
    descriptions = []
    # Son and Sohn are surnames, so only the plural is a firm token.
    pending_texts = _CREDIT_SEPARATOR_PATTERN.split(_AND_SON_PATTERN.sub(" and sons", credit))
    while pending_texts:
        text = pending_texts.pop(0)
        masked_text = BRACKETS_PATTERN.sub(lambda match: " " * len(match[0]), text)
        if unknown_word := _find_unknown_word(masked_text):
            description = text[unknown_word.end() :]
            text = text[: unknown_word.start()]
            if introduction := _NAME_INTRODUCTION_PATTERN.search(description):
                pending_texts.insert(0, description[introduction.end() :])
                description = description[: introduction.start()]
            descriptions.append(description)
        for match in BRACKETS_PATTERN.finditer(text):
            if has_firm_token(masked_text) or _find_unknown_word(match[0]):
                descriptions.append(match[0])
                text = text.replace(match[0], " ")
        named_texts.append(text)
    phrases = [phrase for description in descriptions for phrase in re.split(r"[,()\[\]]", description)]
    return CreditParts(";".join(named_texts), phrases)


def _find_unknown_word(text: str) -> re.Match[str] | None:
    for match in _WORD_PATTERN.finditer(text):
        word = " ".join(extract_normalized_tokens(match[0]))
        if word in UNKNOWN_VALUE_TOKENS or word == "not known":
            return match
    return None
