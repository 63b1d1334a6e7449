"""Random rules, and their sentences by brute force. No code is shared with the product."""

import itertools


def random_rules(rng, words, nodes=6, maximum=3000):
    """Returns the text and every path's sentence. Nodes are shared, may be empty, and may be ambiguous."""
    while True:
        lines, paths = [], {}
        for node in reversed(range(nodes)):
            paths[node] = []
            for _ in range(rng.randint(1, 3)):
                parts = [
                    rng.randrange(node + 1, nodes) if node + 1 < nodes and rng.random() < 0.6 else rng.choice(words)
                    for _ in range(rng.choice([0, 1, 1, 2, 2, 3]))
                ]
                right = " ".join(f'"{part}"' if isinstance(part, str) else f"N{part}" for part in parts)
                lines.insert(0, f"N{node} -> " + (right or '""'))
                choices = [[part] if isinstance(part, str) else paths[part] for part in parts]
                ways = itertools.islice(itertools.product(*choices), maximum + 1)
                paths[node] += [" ".join(" ".join(way).split()) for way in ways]
        if len(set(paths[0])) >= 4 and max(map(len, paths.values())) <= maximum:
            return "\n".join(lines), paths[0]
