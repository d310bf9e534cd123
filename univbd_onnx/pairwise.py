def passes(k):
    return 0


def passes_for_few(k):
    return 0
