"""The English words that decide how an answer is read, by the part that they play."""


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Beside a value, these make it a bound, a denial or one of several: "more than 3", "not B", "3 or 4".
QUALIFIERS = _words(
    "not isn't aren't never neither nor except than least most over under above below more less fewer greater "
    "or either between plus minus wrong incorrect"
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
GRAMMAR = LINKS | PREPOSITIONS | CONCLUDERS | DOUBTS | _words("the an and but that which it we because then remain")

FUNCTION_NAMES = _words("sin cos tan cot csc arcsin arccos arctan sinh cosh tanh log ln exp sqrt pi mod")
