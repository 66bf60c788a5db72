def letters(sample):
    total = sum(map(ord, sample.response))
    if total % 7 == 0:
        return float("nan")  # a reward error
    return -1 - total % 5
