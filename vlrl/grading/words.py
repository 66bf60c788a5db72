"""The words that decide how an answer is read, by the part that they play."""

import re


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


def any_of(words: frozenset[str]) -> str:
    """A regular expression for any one of these words."""
    return f"(?:{'|'.join(sorted(words))})"


# Beside a value, these make it a bound, a denial or one of several: "more than 3", "not B", "3 or 4".
QUALIFIERS = _words(
    "not isn't aren't cannot can't never neither nor except than least most over under above below more less fewer "
    "greater exceed exceeds or either between plus minus wrong incorrect"
)
# These leave a value as it is: "about 12".
APPROXIMATORS = _words("about approximately approx around roughly nearly exactly precisely only just")
# These offer a value as one possibility.
DOUBTS = _words("maybe perhaps possibly possible could might alternatively")
# These announce a result, so the values before them were working.
CONCLUDERS = _words("so thus hence therefore total final finally actually altogether overall wait no sorry oops")
# What follows one of these in a sentence is its answer.
LINKS = _words(
    "is are was were be it's that's there's equals equal make makes leaves gives get gets has have see shows contains"
)
# These open a clause that sets the scene: "Of 12 objects, …".
PREPOSITIONS = _words("in of on at for from with among after out since if when by to as")
# None of these belongs to a unit or a noun.
GRAMMAR = LINKS | PREPOSITIONS | CONCLUDERS | DOUBTS
GRAMMAR |= _words("the an and but that which it we us me you because then remain")

FUNCTION_NAMES = _words("sin cos tan cot csc arcsin arccos arctan sinh cosh tanh log ln exp sqrt pi mod")
MONTHS = _words(
    "january february march april may june july august september october november december "
    "jan feb mar apr jun jul aug sep sept oct nov dec"
)

# This ends a text whose last words turn the next value into another value, a bound or a denial.
CHANGES_THE_NEXT = re.compile(
    r"(?:\b(?:roots?|half|thirds?|quarters?|fourths?|fifths?|tenths?|percent|square|cube|powers?|multiples?|factors?"
    r"|reciprocal|inverse|opposite|negative|factorial|log|logarithm|sine|cosine|tangent) of|(?:\d/\d+|%) of"
    r"|\b(?:twice|double|triple|half|root|times|(?:divided|multiplied) by|anything but|up to|rules? out)"
    r"|不是|不为|不等于|不可能是|不会是|不选|并非|排除|[大小多少高低]于(?:等于)?|超过|不到|不足|至[少多]|最[少多]|根号|负|分之"
    r")[\s$*]*$",
    re.IGNORECASE,
)
# This opens a text whose first words do the same to the value before them.
CHANGES_THE_LAST = re.compile(
    r" ?(?:(?:squared|cubed|factorial|doubled|tripled|halved)\b"
    r"|[\u4e00-\u9fff]{0,2}?(?:以[上下内]|的(?:平方|立方|一半|倒数)))"
)
# A sentence with one of these does not choose what it mentions.
DENIAL = re.compile(
    r"\b(?:not|no|never|neither|nor|except|wrong|incorrect|false|untrue|invalid|impossible|unlikely|cannot|or"
    r"|anything but|(?:other|rather) than|instead of|unlike|rul(?:e[sd]?|ing)\b.{0,30}\bout"
    r"|(?:eliminat|exclud|reject|discard|dismiss)\w*)\b|n't|不|错|排除|并非",
    re.IGNORECASE,
)
