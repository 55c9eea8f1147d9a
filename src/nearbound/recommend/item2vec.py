"""Item2Vec (Barkan and Koenigstein, 2016): each user's liked items are a sentence for skip-gram.

Threads never touch the same vector, so the result does not depend on their number. Items are dealt into blocks,
and each round trains buckets of pairs that share no block, with negatives from the contexts' own block (Gemulla
and others, 2011). The blocks are dealt afresh for each stretch of the log.
"""

import numpy as np

from nearbound.recommend.interactions import Lists
from nearbound.recommend.kernels.factors import padded, parts_of
from nearbound.recommend.kernels.skipgram import (
    DRAWN_AT_ONCE,
    Shards,
    Weights,
    deal_pairs,
    draw_sentences,
    learn_bucket,
)
from nearbound.recommend.settings import Learned, Settings
from nearbound.runtime.jit import aligned_zeros, frozen
from nearbound.runtime.progress import report
from nearbound.runtime.threads import run_jobs, run_slices

# word2vec's own settings
FIRST_RATE, LAST_RATE = 0.025, 0.0001
NOISE_POWER = 0.75
THINNING = 1e-3  # items with more than about this share of the likes are skipped at random

# The usual weight, and those to try. Skip-gram learns how much likelier a context is than noise, so a score adds the
# noise's popularity back: a little under NOISE_POWER, since thinning has flattened the contexts too.
POPULARITY = (0.6, 1.2, 2.5, 5.0, 15.0, 50.0)
_MOST_BLOCKS, _SHARDS = 16, 16
_FEWEST_IN_A_BLOCK = 256  # items, so that a block is a fair sample of them
_PAIRS_IN_A_STRETCH = 2**22


def settled(settings: Settings, likes: Lists) -> Settings:
    """A small log needs more passes for as many steps."""
    return settings._replace(iterations=settings.iterations or int(np.clip(3e6 // len(likes.items), 5, 200)))


def _sentences(likes: Lists, times: np.ndarray | None, random: np.random.Generator) -> Lists:
    """The users in a random order, since their ids may follow their tastes. Each one's likes go by time."""
    if times is not None:
        likes = likes.in_order_of(times, random)
    return likes.take(random.permutation(len(likes)))


def _deal_blocks(copies: np.ndarray, count: int, random: np.random.Generator) -> tuple[np.ndarray, list[np.ndarray]]:
    """Each item's block, and each block's table of negatives. The blocks are about equally popular."""
    order = random.permutation(len(copies)).astype(np.int32)
    ends = np.cumsum(copies[order])
    blocks = np.empty(len(copies), np.int32)
    blocks[order] = dealt = (ends - 1) * count // ends[-1]
    cuts = np.concatenate([[0], ends])[np.searchsorted(dealt, np.arange(1, count))]
    return blocks, np.split(np.repeat(order, copies[order]), cuts)


class _Trainer:
    def __init__(self, likes: Lists, times: np.ndarray | None, settings: Settings, threads: int) -> None:
        self.random, self.window, self.threads = np.random.default_rng(settings.seed), settings.window, threads
        sentences, counts, self.shuffled = _sentences(likes, times, self.random), likes.popularity, times is None
        self.items, self.owners = frozen(sentences.items), frozen(sentences.owners)

        ratios = max(THINNING, 4 / likes.width) * len(likes.items) / counts  # in a small catalogue all are frequent
        self.chances = frozen(((np.sqrt(ratios) + ratios).clip(max=1) * 2**24).astype(np.int32))
        noise = counts**NOISE_POWER
        self.copies = np.rint(noise * 8 / noise.mean()).clip(min=1).astype(np.int64)
        self.block_count = min(_MOST_BLOCKS, 1 << max(0, (likes.width // _FEWEST_IN_A_BLOCK).bit_length() - 1))

        # Dealing the blocks takes time for each item, which a stretch must repay.
        pairs = max(_PAIRS_IN_A_STRETCH, min(16 * likes.width, 4 * _PAIRS_IN_A_STRETCH))
        self.stretches = -(-len(self.items) * (self.window + 1) // pairs)
        count = min(_SHARDS, -(-len(self.items) // 2**14))
        self.cuts = np.linspace(0, len(self.items), self.stretches * count + 1).astype(np.int64)
        longest = int(np.diff(self.cuts).max())
        self.words = np.empty((count, longest + 1, 4), np.int32)
        self.shards = Shards(
            np.empty((count, 2 * self.window * longest, 2), np.int32),
            np.empty((count, self.block_count**2 + 2), np.int64),
        )
        centres = padded((self.random.random((likes.width, settings.factors), np.float32) * 2 - 1) / settings.factors)
        negatives = (0,) * settings.negatives
        self.weights = Weights(parts_of(centres), negatives, centres, aligned_zeros(centres.shape, np.float32))

    def learn(self, stretch: int, rates: np.ndarray) -> None:
        """`rates` has one for each round."""
        count, shards = self.block_count, len(self.words)
        blocks, tables = _deal_blocks(self.copies, count, self.random)
        seeds = self.random.integers(2**64, size=shards + count**2, dtype=np.uint64)

        def deal(shard: int) -> None:
            run, words = slice(*self.cuts[stretch * shards + shard :][:2]), self.words[shard]
            likes = self.items[run], self.owners[run]
            kept = draw_sentences(*likes, self.chances, self.shuffled, self.window, seeds[shard], words)
            deal_pairs(words[:kept], blocks, count, self.shards.pairs[shard], self.shards.edges[shard])

        run_jobs(deal, shards, self.threads)
        for shift, rate in zip(self.random.permutation(count).tolist(), rates.tolist(), strict=True):

            def learn(block: int, shift: int = shift, rate: float = rate) -> None:
                contexts = (block + shift) % count
                bucket, noise = block * count + contexts, np.empty((DRAWN_AT_ONCE, len(self.weights.negatives)), "i4")
                learn_bucket(self.weights, self.shards, bucket, tables[contexts], rate, seeds[shards + bucket], noise)

            run_jobs(learn, count, self.threads)


def train(likes: Lists, times: np.ndarray | None, settings: Settings, threads: int) -> Learned:
    trainer = _Trainer(likes, times, settings, threads)
    total = settings.iterations * trainer.stretches
    rates = np.linspace(FIRST_RATE, LAST_RATE, total * trainer.block_count).reshape(total, -1)
    for done in range(total):
        report("Training", done, total)
        trainer.learn(done % trainer.stretches, rates[done])
    report("Training", 1, 1)
    centres, contexts = (side[:, : settings.factors] for side in trainer.weights[2:])
    del trainer
    return Learned(centres, contexts, Tastes(centres, settings, threads).of(likes))


class Tastes:
    """A user is the mean of their liked items' vectors."""

    def __init__(self, item_vectors: np.ndarray, settings: Settings, threads: int) -> None:
        self._items, self._threads = np.ascontiguousarray(item_vectors), threads

    def of(self, likes: Lists) -> np.ndarray:
        means = np.empty((len(likes), self._items.shape[1]), np.float32)

        def average(users: slice) -> None:
            strengths = likes.take(np.arange(users.start, users.stop)).matrix()
            np.divide(strengths @ self._items, strengths.sum(axis=1).clip(min=1e-30)[:, None], out=means[users])

        run_slices(average, len(likes), 4096, self._threads)
        return means

    def shares(self, likes: Lists, target: np.ndarray) -> np.ndarray:
        """What each of one user's likes adds to the score of the item whose scoring vector is `target`."""
        return self._items[likes.items] @ target.astype(np.float64) * likes.strengths / likes.strengths.sum()
