"""What a request asks beyond the tensors' automata: regexes, counts, formats, word lists and kept spans.

It is matched on the host. A text may go on only while a completion is known that keeps every rule in the tokens left.
"""
