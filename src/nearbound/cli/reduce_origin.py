"""How a file became the rows that a reducer was fitted on. It is saved too, so later files are read alike."""

import json
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from nearbound.cli.inputs import Recipe
from nearbound.files.scaling import Scale
from nearbound.files.template import Template

if TYPE_CHECKING:
    from nearbound.text.terms.weights import Vocabulary


@dataclass(frozen=True)
class Origin:
    template: Template | None = None  # of a file of vectors
    scale: Scale | None = None  # of an index that was built with --scale
    vocabulary: "Vocabulary | None" = None

    @classmethod
    def of_index(cls, index: Any) -> "Origin":
        recipe = Recipe.of(index)
        return cls(recipe.template, recipe.scale)

    @classmethod
    def of_reducer(cls, reducer: Any) -> "Origin":
        kept, vocabulary = vars(reducer), None
        if "terms_" in kept:
            from nearbound.text.terms.weights import Vocabulary

            terms = json.loads(kept["terms_"].tobytes())
            vocabulary = Vocabulary(terms, *(kept[f"term_{name}_"] for name in ("keys", "held", "texts", "metric")))
        template = Template(**json.loads(kept["table_"])) if "table_" in kept else None
        return cls(template, Scale(*kept["scale_"].tolist()) if "scale_" in kept else None, vocabulary)

    def keep_in(self, reducer: Any) -> None:
        if self.template:
            reducer.table_ = json.dumps(asdict(self.template))
        if self.scale:
            reducer.scale_ = np.array([self.scale.mean, self.scale.deviation])
        if words := self.vocabulary:
            reducer.terms_ = np.frombuffer(json.dumps(words.terms).encode(), np.uint8)  # too long for the header
            reducer.term_keys_, reducer.term_held_ = words.keys, words.held
            reducer.term_texts_, reducer.term_metric_ = words.texts, words.metric
