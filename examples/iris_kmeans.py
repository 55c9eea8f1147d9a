"""Euclidean and spherical k-means on the length and width of Iris petals. Usage: iris_kmeans.py [PLOT.png]"""

import sys
from itertools import combinations

import numpy as np
from sklearn.datasets import load_iris

import nearbound
from nearbound import plots
from nearbound.cluster import purity

iris = load_iris()
petals, species, NAMES = iris.data[:, 2:], iris.target, "ABCD"


def study(axes, k, spherical):
    model = nearbound.KMeans(k, "cosine" if spherical else "euclidean", n_init=30).fit(petals)
    means = np.array([petals[model.labels_ == cluster].mean(axis=0) for cluster in range(k)])
    order = np.argsort(means[:, 0])  # from the shortest petals to the longest
    centres, labels, means = model.cluster_centers_[order], np.argsort(order)[model.labels_], means[order]
    counts = [np.bincount(species[labels == cluster], minlength=3) for cluster in range(k)]
    centimetres = nearbound.pairwise(means, metric="euclidean")
    degrees = nearbound.pairwise(centres, metric="angular") * 180
    pairs = sorted(combinations(range(k), 2), key=lambda pair: (degrees if spherical else centimetres)[pair])
    closest = " and ".join(f"{NAMES[n]} (mostly {iris.target_names[counts[n].argmax()]})" for n in pairs[0])
    title = f"{'Spherical' if spherical else 'Euclidean'}, k = {k}"

    print(f"{title}: purity {purity(species, labels):.2f}; closest: {closest}")
    for name, own in zip(NAMES, counts, strict=False):
        print(f"  {name}:", ", ".join(f"{n} {kind}" for n, kind in zip(own, iris.target_names, strict=True) if n))
    print(" ", "; ".join(f"{NAMES[a]}-{NAMES[b]} {centimetres[a, b]:.1f} cm, {degrees[a, b]:.1f}°" for a, b in pairs))

    colours = np.array(plots.colours(k))
    for kind, marker in enumerate("o^s"):
        axes.scatter(*petals[species == kind].T, c=colours[labels[species == kind]], marker=marker, s=20, lw=0)
        axes.scatter([], [], c="grey", marker=marker, s=20, lw=0, label=iris.target_names[kind])
    for cluster in range(k):
        ring = {"boxstyle": "circle,pad=0.15", "facecolor": "white", "alpha": 0.8}
        axes.text(*means[cluster], NAMES[cluster], ha="center", va="center", bbox=ring)
        if spherical:  # a centre is a direction
            axes.axline((0, 0), centres[cluster], color=colours[cluster], ls="-" if cluster in pairs[0] else ":")
    if not spherical:
        axes.plot(*centres[list(pairs[0])].T, color="black")
    axes.set(xlim=(0, 7.2), ylim=(0, 2.7), title=f"{title}\nclosest: {closest}")


with plots.figure(10, 7) as figure:
    panels = figure.subplots(2, 2, sharex=True, sharey=True)
    for k, line in zip((3, 4), panels, strict=True):
        for spherical, axes in enumerate(line):
            study(axes, k, spherical)
    figure.supxlabel("petal length (cm)")
    figure.supylabel("petal width (cm)")
    panels[0, 0].legend(frameon=False)
    plots.save(figure, sys.argv[1] if sys.argv[1:] else "iris.png")
