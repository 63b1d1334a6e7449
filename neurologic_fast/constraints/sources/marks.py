"""Quotation marks."""

# For each mark that opens a quote, those that close it. The usual one is first.
CLOSERS = {
    '"': '"”',
    "“": '”"',
    "”": '”"',
    "„": '“”"',
    "«": "»",
    "»": "«",
    "「": "」",
    "『": "』",
    "'": "'’",
    "‘": "’'",
}
SINGLE = ("'", "‘")  # before a letter or digit, their closers are apostrophes
WEAK_OPENERS = (*SINGLE, "»")  # they open one only at the start of a word
BEFORE_QUOTE = "([{*_:—–"  # a word may start after these, as after white space
OWN_MARKS = ",.，。"  # the sentence's, which may stand inside the quotation marks


def nests(opener: str, char: str, after_space: bool) -> bool:
    """Whether ``char`` opens a quote inside the one that ``opener`` has opened."""
    if opener in '"“”':
        return char == "“" or (char == '"' and after_space)
    return char == opener and opener not in SINGLE
