"""Patterns, grammars and schemas that could crash or hang the process. Each gets a result or a clear refusal."""

import pytest

from neurologic_fast import LimitError, Regex
from neurologic_fast.constraints.spec.spans import find_spans


@pytest.mark.parametrize("last", ["{...props}", "style={{a: 1}}", "a=b"])
def test_a_tag_with_many_attributes_is_kept_whole(last):
    tag = "<svg " + " ".join(f'a{n}="1"' for n in range(200)) + f" {last}>"
    assert find_spans(tag, True, False) == [(0, len(tag))]
    assert (0, len(tag)) not in find_spans(tag.replace(">", "?<"), True, False)


def test_a_callers_regex_never_backtracks(tiny):
    assert tiny.generate("a" * 40 + " aab", keep=[Regex("(a+)+b")], max_new_tokens=8).text.count("aab") == 1
    opening = "the old man runs to the old stone bridge by the red river and the park. "
    out = tiny.generate("the", [Regex(r"(\w+ ?)+!")], starts_with=opening * 2, max_new_tokens=100)
    assert out.satisfied and out.text[out.matches[0][1] - 1] == "!"
    with pytest.raises(LimitError, match="steps"):
        find_spans("a" * 4000, [Regex("(?:.?){4000}b")], False)


@pytest.mark.parametrize("group", ["()", "(b{0})", "(|)"])
def test_repeats_of_nothing_count_towards_the_size_of_a_regex(tiny, group):
    with pytest.raises(LimitError, match="size of the regex"):
        tiny.generate("the", [Regex(f"a(({group}{{20000}}){{20000}}){{20000}}")])
