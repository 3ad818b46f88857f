"""Entity resolution for creator credits, such as "Rubens, Peter Paul" and "Workshop of P. P. Rubens".

Ambiguous names are merged: a false match costs a little data, whereas a missed match leaks between partitions.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from fairad.data.text_normalization import UNKNOWN_VALUE_TOKENS, extract_normalized_tokens, is_placeholder
from fairad.leakage.groups import find_connected_components
from fairad.studies.classification.creator_vocabulary import (
    FIRM_TOKENS,
    GEOGRAPHIC_TOKENS,
    MASTER_TOKENS,
    PARTICLE_TOKENS,
    PROPRIETOR_TOKENS,
    QUALIFIER_TOKENS,
    SURNAME_FIRM_TOKENS,
    TRADE_TOKENS,
    has_firm_token,
)
from fairad.studies.classification.credit_parts import BRACKETS_PATTERN, split_credit

_MAX_GIVEN_NAME_MATCHES = 3
"""A one-word name that occurs in more names than this, other than as the surname, matches only surnames."""
_MAX_FIRM_NAME_MATCHES = 3
"""A one-word firm name that matches more names than this, as "Smith Brothers" may, matches only itself."""
_MIN_PHONETIC_TOKEN_LENGTH = 4
_MIN_SURNAME_LENGTH = 3

_ALTERNATIVE_SEPARATOR_PATTERN = re.compile(r"[;|/\n]| (?:or|with) ", re.IGNORECASE)
_PARTNER_SEPARATOR_PATTERN = re.compile(r" (?:and|et|und|\+) | & |&(?=co\b)", re.IGNORECASE)
_ATTRIBUTION_PATTERN = re.compile(r"\b(possibly|probably|perhaps|school of)\b", re.IGNORECASE)
_LIFE_DATES_PATTERN = re.compile(
    r"\b[bdc]\. ?\d{3,4}\b|\b\d{3,4}\s*[-–—]\s*(?:ca?\. ?)?\d{2,4}\b|\b\d\d?(?:st|nd|rd|th)\b"
)
_SPELLING_VARIANT_PATTERN = re.compile(r"([a-z])\1+|([aou])e|(g)h|c(k)")


@dataclass(frozen=True)
class _PersonName:
    tokens: tuple[str, ...]
    """Given names first."""
    is_firm: bool = False

    @property
    def text(self) -> str:
        return " ".join(self.tokens)

    @cached_property
    def phonetic_tokens(self) -> tuple[str, ...]:
        """The tokens in a canonical spelling, without particles other than the last token."""
        return tuple(
            _normalize_spelling(token)
            for token in self.tokens
            if token not in PARTICLE_TOKENS or token == self.tokens[-1]
        )

    @property
    def initial_and_surname(self) -> tuple[str, str] | None:
        """A key that is equal for Pieter Paul Rubens and Peter Paul Rubens. None if this is not a personal name."""
        surname = self.phonetic_tokens[-1]
        is_personal_name = len(self.phonetic_tokens) > 1 and not MASTER_TOKENS & set(self.tokens) and surname.isalpha()
        if self.is_firm or not is_personal_name or len(surname) < _MIN_SURNAME_LENGTH:
            return None
        return self.phonetic_tokens[0][0], surname

    @property
    def surname_tokens(self) -> tuple[str, ...]:
        """The last token with its particles, so that "Ravenna" is not the surname of Marco da Ravenna."""
        start_index = len(self.tokens) - 1
        while start_index and self.tokens[start_index - 1] in PARTICLE_TOKENS:
            start_index -= 1
        return self.tokens[start_index:]

    def is_abbreviation_of(self, other: _PersonName) -> bool:
        """Return whether each token is in `other`, or is the initial of one of its remaining tokens."""
        remaining_tokens = set(other.phonetic_tokens) - set(self.phonetic_tokens)
        initials = {token[0] for token in remaining_tokens if token.isalpha()}
        return all(token in other.phonetic_tokens or token in initials for token in self.phonetic_tokens)


def resolve_creator_names(credits: Iterable[str]) -> dict[str, set[str]]:
    """Map each credit to the canonical names of the people in it. The set is empty for an anonymous credit."""
    names_by_credit = _parse_credits(set(credits))
    # A component is represented by its smallest id, so this order makes the longest name the canonical one.
    names = sorted(set().union(*names_by_credit.values()), key=lambda name: (-len(name.tokens), name.text))
    ids = {name: f"{index:09}" for index, name in enumerate(names)}
    abbreviation_links = [(ids[name], pair) for pair in _find_abbreviation_pairs(names) for name in pair]
    surname_links = [(ids[name], name.initial_and_surname) for name in names]
    component_ids = find_connected_components(list(ids.values()), abbreviation_links, surname_links)
    canonical_names = {
        name: names[int(component_id)].text for name, component_id in zip(names, component_ids, strict=True)
    }
    return {
        credit: {canonical_names[name] for name in credit_names} for credit, credit_names in names_by_credit.items()
    }


def _normalize_spelling(token: str) -> str:
    """Map spelling variants, such as Dürer and Duerer or Brueghel and Bruegel, to one string."""
    if not token.isalpha() or len(token) < _MIN_PHONETIC_TOKEN_LENGTH:
        return token
    return _SPELLING_VARIANT_PATTERN.sub(r"\1\2\3\4", token.replace("y", "i"))


def _find_abbreviation_pairs(names: list[_PersonName]) -> Iterator[tuple[_PersonName, _PersonName]]:
    """Pair each name with every name that contains all its tokens, in any order."""
    names_by_token = defaultdict(list)
    for name in names:
        for token in set(name.phonetic_tokens):
            names_by_token[token].append(name)
    for name in names:
        tokens = name.phonetic_tokens
        non_initial_tokens = [token for token in tokens if len(token) > 1 or not token.isalpha()] or tokens
        candidates = min((names_by_token[token] for token in non_initial_tokens), key=len)
        matches = [candidate for candidate in candidates if name.is_abbreviation_of(candidate)]
        surname_matches = [match for match in matches if match.phonetic_tokens[-1] == tokens[-1]]
        if len(tokens) == 1 and len(matches) - len(surname_matches) > _MAX_GIVEN_NAME_MATCHES:
            matches = surname_matches
        other_matches = {match.tokens for match in matches if match.phonetic_tokens != tokens}
        if name.is_firm and len(tokens) == 1 and len(other_matches) > _MAX_FIRM_NAME_MATCHES:
            matches = [match for match in matches if match.phonetic_tokens == tokens]
        for match in matches:
            yield name, match


def _parse_credits(credits: set[str]) -> dict[str, set[_PersonName]]:
    """Return the names in each credit. A description counts only where it names a person from another credit."""
    parts_by_credit = {credit: split_credit(credit) for credit in credits}
    names_by_credit = {credit: set(_parse_credit(parts.named_text)) for credit, parts in parts_by_credit.items()}
    people_by_key: defaultdict[tuple[str, ...] | None, set[_PersonName]] = defaultdict(set)
    for name in set().union(*names_by_credit.values()):
        if name.initial_and_surname:
            people_by_key[name.initial_and_surname].add(name)
        if not name.is_firm:
            people_by_key[name.surname_tokens].add(name)
    for credit, parts in parts_by_credit.items():
        for description in parts.descriptions:
            for name in _parse_credit(description):
                # A lone word is a place, unless it is attributed: "possibly Rubens".
                surname_key = name.tokens if _ATTRIBUTION_PATTERN.search(description) else None
                names_by_credit[credit] |= people_by_key[name.initial_and_surname or surname_key]
    return names_by_credit


def _parse_credit(credit: str) -> Iterator[_PersonName]:
    if is_placeholder(credit):
        return
    people = []
    for text in _ALTERNATIVE_SEPARATOR_PATTERN.split(BRACKETS_PATTERN.sub(" ", credit)):
        partners = _PARTNER_SEPARATOR_PATTERN.split(text)
        if has_firm_token(text):
            yield from _parse_firm(partners)
        else:
            people += partners
    candidates_by_person = [list(_iter_name_candidates(person)) for person in people]
    for candidates, next_candidates in pairwise([*candidates_by_person, []]):
        yield from map(_PersonName, candidates)
        # A lone given name shares the next person's surname: "Henri and Charles Beaubrun".
        if candidates and next_candidates and len(candidates[0]) == 1 and len(next_candidates[0]) > 1:
            yield _PersonName((*candidates[0], next_candidates[0][-1]))

    # Brackets may contain an alias, as in "El Greco (Domenikos Theotokopoulos)", or "(Paris 1804-1889 Rome)".
    for match in BRACKETS_PATTERN.finditer(credit):
        bracketed_text = (match[1] or match[2] or "").partition(",")[0]
        if re.search(r"\d| or |\bactive\b", bracketed_text):
            continue
        tokens = _extract_name_tokens(bracketed_text)
        if len(tokens) > 1:
            yield _PersonName(tokens, is_firm=has_firm_token(bracketed_text))


def _parse_firm(partners: list[str]) -> Iterator[_PersonName]:
    """Yield the name of a firm or family as a whole, and each partner who has a full name.

    One word of a longer name, such as the last of "Smith Lock and Safe Company", is not a name.
    """
    text = " ".join(partners)
    raw_tokens = extract_normalized_tokens(text)
    # After the firm word, a comma starts an address or dates: "Tiffany & Co., New York".
    phrases = text.split(",")
    last_index = max(index for index, phrase in enumerate(phrases) if has_firm_token(phrase))
    if phrases[0].strip().casefold() in SURNAME_FIRM_TOKENS:  # "Press, Mary"
        last_index = max(last_index, 1)
    name_text = " ".join(reversed(phrases[: last_index + 1]))  # given names first: "Pratt, Oswin and Brother"
    tokens = _extract_name_tokens(name_text)
    if set(tokens) - TRADE_TOKENS - PARTICLE_TOKENS - GEOGRAPHIC_TOKENS:
        yield _PersonName(tokens, is_firm=True)
    elif PROPRIETOR_TOKENS & set(raw_tokens) and raw_tokens[0] in GEOGRAPHIC_TOKENS:
        # A surname, as in "West & Co.". By itself it would match every name that contains it.
        yield _PersonName((*(token for token in raw_tokens if token not in FIRM_TOKENS), "company"), is_firm=True)

    for partner in partners:
        is_person = not (FIRM_TOKENS | TRADE_TOKENS) & set(extract_normalized_tokens(partner.partition(",")[0]))
        for partner_tokens in _iter_name_candidates(partner):
            if is_person and _is_full_name(partner_tokens):
                yield _PersonName(partner_tokens)


def _iter_name_candidates(person: str) -> Iterator[tuple[str, ...]]:
    """Yield the tokens of each name that `person` may contain.

    A comma may separate a surname from the given names, a name from a description, or two people.
    """
    first_text, *suffix_texts = person.split(",")
    first_tokens = _extract_name_tokens(first_text)
    suffixes = [_extract_name_tokens(text, is_suffix=True) for text in suffix_texts]
    suffixes = [tokens for tokens in suffixes if tokens]
    if not first_tokens and suffixes:
        raw_tokens = extract_normalized_tokens(first_text)
        if len(raw_tokens) == 1 and raw_tokens[0] in GEOGRAPHIC_TOKENS:  # a surname, as in "West, Benjamin"
            first_tokens = tuple(raw_tokens)

    if suffixes:
        yield (*suffixes[0], *first_tokens)
    if _is_full_name(first_tokens):
        yield first_tokens
        yield from filter(_is_full_name, suffixes)
    elif first_tokens and not suffixes:
        yield first_tokens


def _is_full_name(tokens: tuple[str, ...]) -> bool:
    return len(set(tokens) - PARTICLE_TOKENS) > 1


def _extract_name_tokens(text: str, is_suffix: bool = False) -> tuple[str, ...]:
    """Return the tokens that identify a person: none for a description such as "North Italian School".

    `is_suffix` means that `text` follows a comma, where numbers are dates and not part of a name.
    """
    tokens = extract_normalized_tokens(text)
    if not MASTER_TOKENS & set(tokens):  # in "Master of 1416", the year is the name
        undated_tokens = extract_normalized_tokens(_LIFE_DATES_PATTERN.sub(" ", text))
        if undated_tokens or is_suffix:
            tokens = undated_tokens
    name_tokens = [token for token in tokens if token not in QUALIFIER_TOKENS]
    if is_suffix:
        name_tokens = [token for token in name_tokens if not re.search(r"\d", token)]
    if len(name_tokens) > 2 and name_tokens[-1] == "i":  # "Abraham Janssens I"
        name_tokens.pop()

    generic_tokens = GEOGRAPHIC_TOKENS | PARTICLE_TOKENS | MASTER_TOKENS
    is_description = all(token in generic_tokens for token in name_tokens if not token.isdigit())
    has_number = any(token.isdigit() for token in name_tokens)
    is_numbered_name = has_number and not set(tokens) & (GEOGRAPHIC_TOKENS | UNKNOWN_VALUE_TOKENS)
    if is_description and not is_numbered_name:
        return ()
    # The region describes the follower in "Neapolitan Follower of Giotto", but names "American Bank Note Company".
    if (set(tokens) - FIRM_TOKENS) & QUALIFIER_TOKENS and not set(tokens) & PROPRIETOR_TOKENS:
        while name_tokens[0] in GEOGRAPHIC_TOKENS and set(name_tokens) - GEOGRAPHIC_TOKENS:
            del name_tokens[0]
    return tuple(name_tokens)
