"""Seeded changes to valid files, for fuzzing their readers."""

import copy

VALUES = [None, True, False, 0, -1, 1, 2, 3, 4, 0.5, 10**6, 10**13 + 1, 10**400, float("nan"), float("inf")]
VALUES += ["", "x", "2", "../x", "a\0b", [], [1], ["x"], {}, {"x": 1}, {"x": {}}]


def mutate_bytes(content, generator):
    """Flip a bit, cut the end off, drop a stretch or repeat one."""
    at, length = generator.randrange(len(content)), generator.randint(1, 20)
    before, after = content[:at], content[at:]
    flipped = bytes([after[0] ^ 1 << generator.randrange(8)])
    return generator.choice(
        [before + flipped + after[1:], before, before + after[length:], before + after[:length] + after]
    )


def mutate_object(content, generator):
    """Remove one key of a JSON object at any depth, rename it, or give it another value."""
    content = holder = copy.deepcopy(content)
    key = generator.choice(list(holder))
    while isinstance(holder[key], dict) and holder[key] and generator.random() < 0.8:
        holder = holder[key]
        key = generator.choice(list(holder))
    value, action = holder.pop(key), generator.random()
    if action < 0.7:
        holder[key] = generator.choice(VALUES)
    elif action < 0.8:
        holder[generator.choice([text for text in VALUES if isinstance(text, str)])] = value
    return content
