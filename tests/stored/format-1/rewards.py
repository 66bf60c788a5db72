def letters(sample):
    return sum(map(ord, sample.response)) % 5
