"""Skip-gram with negative sampling (Mikolov and others, 2013), on pairs sorted into buckets.

Items are dealt into blocks, and a bucket holds the pairs from one block of centres to one block of contexts.
"""

from typing import Any, NamedTuple

import numpy as np

from nearbound.recommend.kernels.factors import LANES, load, plus, prefetch, products, store
from nearbound.runtime.jit import inner, kernel
from nearbound.runtime.lanes import F32, Code, Pointer, Value, emitted, lane_totals

DRAWN_AT_ONCE = 256  # pairs
_AHEAD = 2  # pairs between a prefetch and its use


class Shards(NamedTuple):
    """The pairs of one stretch of training. Each shard comes from its own run of likes."""

    pairs: np.ndarray  # (shards, room, 2) int32: centre and context, bucket by bucket
    edges: np.ndarray  # (shards, buckets + 2) int64: where each bucket starts


class Weights(NamedTuple):
    parts: tuple
    negatives: tuple  # as long as there are negatives for a pair
    centres: np.ndarray  # (items, width) float32
    contexts: np.ndarray  # (items, width) float32


@inner
def _next(state: Any) -> Any:
    """Knuth's 64-bit linear congruential generator."""
    return state * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)


@inner
def _below(state: Any, limit: int) -> Any:
    return np.int64((state >> np.uint64(32)) * np.uint64(limit) >> np.uint64(32))


@kernel
def draw_sentences(items: Any, owners: Any, chances: Any, shuffled: bool, window: int, state: Any, words: Any) -> int:
    """Thin out frequent items, and fill `words` with each kept item and the ends of its window. Returns the count."""
    count = like = 0
    while like < len(items):
        first, owner = count, owners[like]
        while like < len(items) and owners[like] == owner:
            state = _next(state)
            words[count, 0] = items[like]
            count += _below(state, 1 << 24) < chances[items[like]]
            like += 1
        for place in range(first, count):
            if shuffled:
                state = _next(state)
                other = place + _below(state, count - place)
                words[place, 0], words[other, 0] = words[other, 0], words[place, 0]
            state = _next(state)
            reach = 1 + _below(state, window)
            words[place, 1], words[place, 2] = max(first, place - reach), min(count, place + reach + 1)
    return count


@kernel
def deal_pairs(words: Any, blocks: Any, block_count: int, pairs: Any, edges: Any) -> None:
    """Sort the pairs into their buckets by counting."""
    for bucket in range(len(edges)):
        edges[bucket] = 0
    for place in range(len(words)):
        words[place, 3] = blocks[words[place, 0]]
    for place in range(len(words)):
        line = words[place, 3] * block_count + 2
        for other in range(words[place, 1], words[place, 2]):
            edges[line + words[other, 3]] += other != place
    for bucket in range(1, len(edges)):
        edges[bucket] += edges[bucket - 1]
    for place in range(len(words)):
        centre, line = words[place, 0], words[place, 3] * block_count + 1
        for near in range(words[place, 1], words[place, 2] - 1):
            other = near + (near >= place)
            at = edges[line + words[other, 3]]
            pairs[at, 0], pairs[at, 1] = centre, words[other, 0]
            edges[line + words[other, 3]] = at + 1


def _sigmoid(x: Value) -> Value:
    """Within 0.001, by Padé's approximation of tanh, up to where that reaches 1."""
    half = (x * 0.5).at_most(3.64).at_least(-3.64)
    square = half * half
    above = half * (square + 105).times_plus(square, 945)
    return (above / square.times_plus(15, 420).times_plus(square, 945)).times_plus(0.5, 0.5)


@emitted()
def _learn(code: Code, weights: Any, pairs: Pointer, noise: Pointer, rate: Value) -> None:
    """One step of gradient descent for each pair, with its line of `noise` as the negatives."""
    parts, count = weights.parts, len(weights.negatives) + 1
    lanes = 1 << (count - 1).bit_length()
    labels = code.counting(F32, lanes).equals(0).to(F32)

    def targets(pair: Value) -> list[Value]:
        return [pairs.row(pair)[1], *(noise.row(pair)[n] for n in range(count - 1))]

    with code.loop(0, pairs.shape[0]) as pair:
        later = (pair + _AHEAD).at_most(pairs.shape[0] - 1)
        prefetch(weights.centres.row(pairs.row(later)[0]), parts)
        for target in targets(later):
            prefetch(weights.contexts.row(target), parts)

        own, items = pairs.row(pair)[0], targets(pair)
        place = weights.centres.row(own)
        centre, rows = load(place, parts), [weights.contexts.row(item) for item in items]
        sums = [products(centre, load(row, parts)) for row in rows]
        scores = lane_totals(sums + [code.constant(0, F32, LANES)] * (lanes - count))
        steps, moved = (labels - _sigmoid(scores)) * rate.to(F32), centre
        for n, row in enumerate(rows):
            # Neither item of a pair is its negative. In a small catalogue the centre would push its partners away.
            step = (items[n].equals(items[0]) | items[n].equals(own)).choose(0, steps[n]) if n else steps[n]
            context = load(row, parts)
            moved = plus(moved, step, context)
            store(row, plus(context, step, centre))
        store(place, moved)


@kernel
def learn_bucket(weights: Any, shards: Any, bucket: int, table: Any, rate: float, state: Any, noise: Any) -> None:
    """`table` lists the items of the bucket's block of contexts, each as often as it should be a negative."""
    for shard in range(len(shards.edges)):
        stop = shards.edges[shard, bucket + 1]
        for start in range(shards.edges[shard, bucket], stop, DRAWN_AT_ONCE):
            pairs = shards.pairs[shard][start : min(stop, start + DRAWN_AT_ONCE)]
            for pair in range(len(pairs)):
                for negative in range(len(weights.negatives)):
                    state = _next(state)
                    noise[pair, negative] = table[_below(state, len(table))]
            _learn(weights, pairs, noise, rate)
