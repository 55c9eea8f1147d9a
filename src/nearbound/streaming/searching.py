"""Builds the codes and lists of values that lie in a draft."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from nearbound.files.container import Draft
from nearbound.index.snapshot import Settings
from nearbound.methods import planner
from nearbound.methods.kmeans import assign_encoded, encode_centres
from nearbound.methods.lists import Lists, fit_frame, routing_geometry
from nearbound.methods.partitions import Partitions
from nearbound.methods.plain import PlainScan
from nearbound.methods.planner import EXACT_METHODS, MOST_SAMPLES, Planner, hold_out, without_hubs
from nearbound.methods.routing import usual_contrast
from nearbound.methods.scan import Scan
from nearbound.runtime.jit import frozen
from nearbound.runtime.progress import report
from nearbound.stores.codes import Codes
from nearbound.stores.encoded import encode
from nearbound.stores.levels import choose_levels
from nearbound.stores.product_frame import ProductFrame
from nearbound.stores.values import Values
from nearbound.streaming.budget import FEWEST_SAMPLED, Budget, Scratch
from nearbound.streaming.calibrating import Truths, fingerprints
from nearbound.streaming.centres import LABELLED, fit_many
from nearbound.streaming.intake import WrittenValues
from nearbound.streaming.layout import Layout

_LISTS_FOR_A_ROOT = 4.0  # of the number of rows
_SAMPLED_FOR_A_LIST, _FEWEST_FOR_A_LIST = 48, 16
_SAMPLE_SHARE = 0.4  # of the memory
_NORM_BYTES = 34  # for each row, while an area metric's bound is made


def _approximates(settings: Settings) -> bool:
    return settings.recall < 1 and settings.method not in EXACT_METHODS and settings.metric.is_local


def _has_codes(settings: Settings) -> bool:
    return settings.metric.geometry is not None and settings.method != "plain"


def require_room(settings: Settings, count: int, dim: int, row_bytes: int, budget: Budget) -> int:
    """Refuse a build that cannot keep to its memory. Returns the bytes of disk that searching will take at most."""
    if count < FEWEST_SAMPLED or budget.holds(count, dim, row_bytes):
        budget.require_memory(count * (row_bytes + 2 * dim), f"An index of {dim:,} dimensions")
        return count * (2 * dim + 400)
    if settings.method in ("graph", "forest"):
        raise ValueError(
            f"A {settings.method} of {count:,} rows cannot be built within the memory given. "
            'Allow more, or use method="auto".'
        )
    if not (_approximates(settings) or _has_codes(settings)):
        return 0
    budget.require_memory(int(FEWEST_SAMPLED * (row_bytes + 48) / _SAMPLE_SHARE), f"An index of {dim:,} dimensions")
    if settings.metric.uses_norms:
        budget.require_memory(2 * count * _NORM_BYTES, f"An index of {count:,} rows under {settings.metric.name}")
    return int(1.02 * count * (dim + 110 if _has_codes(settings) else 25))


@dataclass
class _Fit:
    """All that a sample decides."""

    routing: ProductFrame
    frame: Any  # of the rows' codes, or None
    centres: Codes
    usual_contrast: float
    labeller: Any
    spare_rows: np.ndarray
    truths: Truths | None  # None for an exact index


def _fitted(values: WrittenValues, settings: Settings, samples: Values | None, budget: Budget, threads: int) -> _Fit:
    count, metric, random = len(values), settings.metric, np.random.default_rng(settings.seed)
    wanted = int(math.sqrt(count) * (_LISTS_FOR_A_ROOT if _approximates(settings) else 0.5))
    most = budget.rows(_SAMPLE_SHARE, values.region.row_bytes + 48, _SAMPLED_FOR_A_LIST * wanted + 2 * MOST_SAMPLES)
    report("Sampling", 0, 0)
    # A random row of each stretch: drawing without repeats would take memory for all of the rows.
    edges = np.linspace(0, count, min(count, max(most, FEWEST_SAMPLED)) + 1).astype(np.int64)
    picks = random.integers(edges[:-1], edges[1:])
    sample = values.pick(picks)
    spare, training = np.split(random.permutation(len(sample)), [min(2 * MOST_SAMPLES, len(sample) // 8)])

    routing = fit_frame(sample, routing_geometry(metric))
    lists = budget.rows(0.25, 40 * values.dim, min(wanted, len(training) // _FEWEST_FOR_A_LIST, count // 48))
    centres, labeller = fit_many(routing._replace(products=False), sample, training, lists, budget, threads)
    codes, trial = encode_centres(routing, centres), encode(routing, sample, spare[:512], as_queries=True)
    usual = usual_contrast(routing, trial, assign_encoded(codes, trial).costs - trial.offsets)

    frame: Any = None
    if _has_codes(settings):
        assert metric.geometry is not None
        frame = routing if metric.geometry is routing_geometry(metric) else fit_frame(sample, metric.geometry)
    truths = None
    if _approximates(settings) and samples is not None:
        truths = Truths(samples, np.empty(0), metric, count, budget)
    elif _approximates(settings):
        prints = fingerprints(routing, sample, threads)
        held = hold_out(without_hubs(spare, sample, metric), prints)[0]
        truths = Truths(sample[held], prints[held], metric, count, budget) if len(held) >= 8 else None
    if truths is None and isinstance(frame, ProductFrame):
        order = np.argsort(labeller.label(sample)["label"])
        frame = choose_levels(frame, sample, order, math.inf, random, threads)
    return _Fit(routing, frame, codes, usual, labeller, picks[spare], truths)


def planned(
    values: WrittenValues,
    settings: Settings,
    samples: Values | None,
    draft: Draft,
    scratch: Scratch,
    budget: Budget,
    threads: int,
) -> Planner:
    """What `planner.build` makes, with its large arrays in the draft. There is a graph only if that build fits."""
    count, row_bytes, metric = len(values), values.region.row_bytes, settings.metric
    if count < FEWEST_SAMPLED or budget.holds(count, values.dim, row_bytes):
        _, recall, method, _, seed, forest = settings
        built = planner.build(values.read(0, count), metric, recall, method, threads, seed, trees=forest)
        return built if samples is None else built.calibrated(samples, threads)
    plain = PlainScan(values, metric)
    if not (_approximates(settings) or _has_codes(settings)):
        return Planner(plain)
    fit = _fitted(values, settings, samples, budget, threads)
    if fit.truths is None and fit.frame is None:
        return Planner(plain)

    step, labelled = budget.rows(0.3, 2 * row_bytes + 2 * values.dim + 200), scratch.region(count, LABELLED)
    sizes = np.zeros(len(fit.centres.rows), np.int64)
    for first in range(0, count, step):
        report("Grouping rows", first, count)
        labelled.write(first, labels := fit.labeller.label(values.read(first, first + step)))
        sizes += np.bincount(labels["label"], minlength=len(sizes))
    fit.labeller = None

    layout = Layout(draft, scratch, budget, fit.frame, sizes, metric.uses_norms and fit.frame is not None)
    for first, labels in labelled.pieces(step):
        report("Encoding", first, count)
        layout.add(first, some := values.read(first, first + step), labels, threads)
        if fit.truths:
            fit.truths.see(first, some, fit.routing, fit.frame, threads)
        del some
    codes = layout.finish(threads)

    centres = fit.centres._replace(biases=frozen(np.where(sizes > 0, fit.centres.biases, np.float32(np.nan))))
    rows = layout.rows.mapped
    lists = Lists(
        centres, fit.usual_contrast, frozen(layout.starts), frozen(sizes.astype(np.int32)), rows, layout.allowed.mapped
    )
    exact = plain if codes is None else Scan(plain, codes, metric.bound(layout.norms, fit.frame.unit), lists)
    if fit.truths is None:
        return Planner(exact)
    uncalibrated = Planner(exact, (Partitions(exact, lists),), settings.method == "partitions", {}, fit.spare_rows)
    return fit.truths.calibrated(uncalibrated, values, labelled, fit.frame, threads)
