"""The vocabulary of catalog dates, and the conversion of a date text to canonical tokens.

A word that is not listed here is an error: ignoring it could turn "not 1650" or "inv. 1203" into a year.
"""

import re
from collections.abc import Callable
from datetime import date
from typing import NoReturn

from anyascii import anyascii

from fairad.data.text_normalization import is_placeholder, parse_token_set

SEPARATOR = ","
_FRACTION_DENOMINATORS = {"half": 2, "third": 3, "quarter": 4, "decade": 10}
SUBRANGES = {
    "early": (0, 1 / 3),
    "mid": (1 / 3, 2 / 3),
    "late": (2 / 3, 1),
    **{
        f"{name}_{numerator}": ((numerator - 1) / denominator, numerator / denominator)
        for name, denominator in _FRACTION_DENOMINATORS.items()
        for numerator in range(1, denominator + 1)
    },
}
"""The start and end that each token selects, as fractions of a decade, century or millennium."""

_ORDINAL_WORDS = (
    "first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth", "ninth", "tenth", "eleventh",
    "twelfth", "thirteenth", "fourteenth", "fifteenth", "sixteenth", "seventeenth", "eighteenth", "nineteenth",
    "twentieth",
)  # fmt: skip
_EVENT_WORDS = (
    "dated datable signed inscribed stamped marked made created produced executed manufactured built designed "
    "conceived begun started completed finished painted drawn engraved etched carved modeled modelled cast woven "
    "photographed taken written printed published issued released editioned exhibited copyright copyrighted "
    "annotated assembled enlarged altered revised restored repaired reworked repainted retouched reprinted "
    "republished reissued reproduced recast remade refabricated fabricated reassembled reconstructed "
    "datiert signiert entstanden gedateerd datato fechado"
)
"""Events in the production of a work. Others, such as "acquired" or "born", do not date it."""
_COPY_WORDS = "edition version state impression printing print negative copy replica reconstruction"
_WORDS_BY_TOKEN = {
    "circa": "c ca circa about around approx approximately um vers omstreeks rond hacia ~",
    "after": "post since nach seit apres depuis na dopo > >=",
    "before": "pre ante by until till vor bis avant voor < <=",
    "early": "beginning start anfang debut",
    "mid": "middle mitte milieu midden",
    "late": "end ende fin eind",
    "century": "centuries cent jahrhundert jahrhunderts jahrh jh siecle eeuw",
    "millennium": "millennia",
    "-": "to through tot",
    "or": "oder ou",
    "and": "& und et en",
    SEPARATOR: f"; : ( ) {_EVENT_WORDS} {_COPY_WORDS} date year recto verso additions exhibition installation",
    # Doubt, degree and function words do not change the years.
    "": "? probably possibly perhaps presumably likely estimated wohl vermutlich shortly slightly soon just partly "
    "originally posthumous posthumously the this in on with",
}
_CANONICAL_TOKENS = {
    **{token: token for token in (*SUBRANGES, "later", "earlier", "bc", "ad", "ah", "/")},
    **{word: token for token, words in _WORDS_BY_TOKEN.items() for word in parse_token_set(f"{token} {words}")},
}

_MONTH_WORDS = parse_token_set(
    "january february march april may june july august september october november december "
    "jan feb mar apr jun jul aug sep sept oct nov dec spring summer autumn fall winter "
    "januar februar marz mai juni juli oktober dezember januari februari maart mei augustus "
    "janvier fevrier mars avril juin juillet aout septembre octobre novembre decembre"
)
_COPY_REGEX = "|".join(_COPY_WORDS.split())
_DAY_REGEX = r"\b(?:0?[1-9]|[12]\d|3[01])(?:st|nd|rd|th|er)?\b"
_DAYS_REGEX = rf"{_DAY_REGEX}(?: ?- ?{_DAY_REGEX})?"
_MONTH_REGEX = rf"(?:{_DAYS_REGEX}(?:\.? | of |-))?\b(?:{'|'.join(sorted(_MONTH_WORDS))})\b\.?(?: {_DAYS_REGEX})?"
_ORDINAL_REGEX = rf"(?:\d\d?(?:st|nd|rd|th)|{'|'.join(_ORDINAL_WORDS)}|last)"
_UNDATED_REGEX = (
    r"(?:[ns]\.? ?d|o\.? ?j|undated|undatiert|ongedateerd|(?:no|without|unknown|uncertain) (?:date|year)|sans date"
    r"|non datee?|ohne (?:datum|jahr)|senza data|sin fecha"
    r"|(?:(?:date|year):? )?(?:unknown|uncertain|undetermined|unrecorded|not (?:dated|known|recorded|given|available)))"
)
_UNDATED_PATTERN = re.compile(rf"[(\[]?{_UNDATED_REGEX}\.?[)\]]?")
_TOKEN_PATTERN = re.compile(r"(?P<number>\d+(?:(?:th|s)\b)?)|[a-z]+(?:_\d+)?|[<>]=|\S")


def is_undated(cell: str) -> bool:
    return is_placeholder(cell) or bool(_UNDATED_PATTERN.fullmatch(transliterate_date(cell)))


def transliterate_date(cell: str) -> str:
    """Return `cell` in lowercase ASCII, with single spaces."""
    text = cell.replace("©", " copyright ")  # its transliteration, "(c)", would mean circa
    text = re.sub(r"(?<=\d) ?(年|년|\u0433{1,2}\b)", " ", text)  # "year" in Chinese, Korean and Russian
    return " ".join(anyascii(text).casefold().split())


def tokenize_date(text: str) -> list[str]:
    """Convert the result of `transliterate_date` to numbers (`1650`, `1650s`, `17th`) and canonical tokens.

    Raises:
        ValueError: `text` has a word that is not in the vocabulary, or an invalid calendar date.
    """
    for pattern, replacement in _PHRASE_RULES:
        text = pattern.sub(replacement, text)
    tokens = []
    for match in _TOKEN_PATTERN.finditer(text):
        token = match["number"] or _CANONICAL_TOKENS.get(match[0])
        if token is None:
            _reject_phrase(match)
        if token:
            tokens.append(token)
    return tokens


def _extract_year(match: re.Match[str]) -> str:
    """Validate a numeric calendar date and return its year."""
    if match[1]:
        year, month, day = map(int, match.groups()[:3])
    else:  # day and month may be in either order
        year = int(match[6])
        month, day = sorted(map(int, match.groups()[3:5]))
    try:
        date(year, month or 1, day or 1)  # databases write an unknown month or day as 00
    except ValueError as error:
        raise ValueError("which is not a valid calendar date") from error
    return f"{year:04}"


def _reject_phrase(match: re.Match[str]) -> NoReturn:
    raise ValueError(f"in which '{match[0]}' is not understood")


def _parse_ordinal(word: str) -> int:
    return _ORDINAL_WORDS.index(word) + 1 if word in _ORDINAL_WORDS else int(word[:-2])


def _format_fraction_tokens(match: re.Match[str]) -> str:
    """Return `half_2` for "second half", and `quarter_1 - quarter_2` for "first or second quarter"."""
    *ordinals, name = filter(None, match.groups())
    numerators = [_FRACTION_DENOMINATORS[name] if word == "last" else _parse_ordinal(word) for word in ordinals]
    if numerators[-1] > _FRACTION_DENOMINATORS[name]:
        _reject_phrase(match)
    if numerators[0] > numerators[-1]:  # a century, as in "17th-first half of the 18th century"
        return f"{ordinals[0]} - {name}_{numerators[-1]}"
    return " - ".join(f"{name}_{numerator}" for numerator in numerators)


_PHRASE_REPLACEMENTS: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    # Calendar dates are reduced to their year.
    (r"(?<=\d)(t|,? )\d\d?:\d\d(:\d\d(\.\d+)?)?( ?([ap]m|z|utc|gmt))?( ?[+-](0\d|1[0-4])(:?(00|30|45))?\b)?", ""),
    (r"^(mon|tues?|wed(nes)?|thu(rs)?|fri|sat(ur)?|sun)(day)?\b|^\+(?=\d{4}-)", ""),
    (r"\b(?:(\d{4})[-/.](\d\d?)[-/.](\d\d?)|(\d\d?)[-/.](\d\d?)[-/.](\d{4}))(?!\d)", _extract_year),
    (r"(?<![\d/.-])(0?[1-9]|1[0-2])[/.](?=(1[5-9]|20)\d\d\b)|^(0[1-9]|1[0-2])-(?=\d{4}$)", ""),
    (rf"(\b(early|mid|late)[ -])?{_MONTH_REGEX}( ?(-|/|to|or|and) ?{_MONTH_REGEX})*(,| of|-(?=\d{{4}}$))?", " "),
    # Eras.
    (r"(?<![a-z])(b\.? ?c\.?( ?e\.?)?|v\.? ?chr\.?|av\.? ?j\.?-?c\.?|a\.c\.)(?![a-z])", " bc "),
    (r"(?<![a-z])(a\.? ?d\.?|c\.? ?e\.?|n\.? ?chr\.?|apr?\.? ?j\.?-?c\.?|d\.c\.)(?![a-z])", " ad "),
    (r"(?<![a-z])a\.?h\.?(?![a-z])", " ah "),
    # Library notation: [186-] is the 1860s, and 18xx the 19th century.
    (
        r"\b(\d{2,3})[-?]{1,3}\]|\b(1\d|20)(?:xx|uu|--|\?\?)(?!\w)|\b(1\d\d|20\d)(?:[xu]\b|-$)",
        lambda match: f"{match[1] or match[2] or match[3]:0<4}s",
    ),
    # 186? may be a decade or an uncertain year, and the number in "edition 250" is a count.
    (rf"(?<![\d\[])(1\d\d|20\d)\?(?! *(bc|ad))|\b({_COPY_REGEX}) \d{{1,3}}\b", _reject_phrase),
    # "n.d. [ca. 1650]" is the cataloger's estimate.
    (rf"^[(\[]?{_UNDATED_REGEX}\.? ?(?=[,;()\[\]])", ""),
    # Punctuation. A period between digits, as in 1962.279, remains and is an error.
    (r"(?<=\d)\[(\d\d?)\??\]|\[(\d\d?)\](?=\d)", r"\1\2"),
    (r"(?<=\d)'(?=s\b)|(?<=\d),(?=\d{3}\b)|\((?=\?\))|(?<=\(\?)\)|(?<=\bre)-|(?<=-)-", ""),
    (r"\b(\d\d?)(\.|e|eme|de|ste)(?= ?(jahrh|jh|siecle|eeuw))", r"\1th"),
    (r"(?<!\d)\.|\.(?!\d)|[\[\]]", " "),
    (r"(?<=\w)-(?=centur|half|quarter)|(?<=\bpre)-|(?<=\bpost)-|(?<=\bca)-", " "),
    (r" +", " "),
    # Remarks that contain no date of the work.
    (r"\bby the artist\b|\boriginal(?= \d{4})", SEPARATOR),
    (rf"\b{_ORDINAL_REGEX} (?=(published|printed|exhibited|issued|cast|{_COPY_REGEX})\b)", " "),
    (rf"(^|(?<=[,;(])) ?{_ORDINAL_REGEX} century style\b", SEPARATOR),
    (rf"\b{_ORDINAL_REGEX} dynasty|\bdynasty \d\d?(-\d\d?)?\b", SEPARATOR),
    (r"(^|(?<=[,;(])) ?((early|late|northern|southern|eastern|western) )?[a-z]+ (dynasty|period) ?(?=[,(]|$)", " "),
    # Ordinals and their units.
    (
        rf"\b(?:({_ORDINAL_REGEX}) ?(?:-|/|to|or|and) ?)?({_ORDINAL_REGEX}) ({'|'.join(_FRACTION_DENOMINATORS)})s?\b"
        r"(?! century)",
        _format_fraction_tokens,
    ),
    (r"\btwenty.first\b", "21th"),
    (rf"\b({'|'.join(_ORDINAL_WORDS)}|\d\d?(st|nd|rd))\b", lambda match: f"{_parse_ordinal(match[1])}th"),
    (r"(?<=\dth) ?c\b", " century"),
    (r"\b(later|earlier)(?= \d+th)", lambda match: "late" if match[1] == "later" else "early"),
    (r"\b(early|mid|late|beginning|start|middle|end|anfang|mitte|ende|debut|milieu|fin|\w+_\d+) (of|des|du)\b", r"\1"),
    # Bounds.
    (r"\bnot? (before|earlier than)\b|\bterminus post quem\b", "after"),
    (r"\bnot? (after|later than)\b|\bterminus ante quem\b|\bprior to\b", "before"),
    (r"\b(later than|(in|on) or after)\b", "after"),
    (r"\b(earlier than|(in|on) or before)\b", "before"),
    (r"\b(from|between|von|zwischen|entre|tussen)\b(?=.*\d.*(-|\b(to|and|until|bis|und|et|en)\b).*\d)", " "),
]
_PHRASE_RULES = [(re.compile(pattern), replacement) for pattern, replacement in _PHRASE_REPLACEMENTS]
