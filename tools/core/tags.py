"""`model.new_tokens` lists tags such as [laugh], each of which becomes one token with a row of its own."""

from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Annotated, Any

import torch
from pydantic import BaseModel, BeforeValidator, SerializerFunctionWrapHandler, model_serializer
from torch import Tensor

from lockstep.frontend.corpus.corpus import Corpus
from lockstep.frontend.corpus.stats import count_tags
from lockstep.frontend.text.markup import MODEL_TAG, without_markup
from lockstep.frontend.text.vocabulary import Vocabulary, clean_text

from .data import OWN_STATE
from .errors import UsageError

if TYPE_CHECKING:
    from .family import Family
    from .recipe import Recipe

#: New rows lie around the mean of the old ones, with this share of their spread.
_SPREAD = 0.5
_SAMPLE = 10_000  # So many old rows tell those.


def new_tokens_override(tags: Iterable[str]) -> str:
    """Return the override for these tags, quoted for a shell."""
    return "'model.new_tokens=[{}]'".format(", ".join(f'"{tag}"' for tag in tags))


def _checked(tags: object) -> list[str]:
    if not (isinstance(tags, list) and all(isinstance(tag, str) for tag in tags)):
        raise ValueError(f"it takes a list of tags in quotes, as in {new_tokens_override(['[laugh]'])}")
    for tag in tags:
        if not MODEL_TAG.fullmatch(clean_text(tag)):
            raise ValueError(
                f"{tag!r:.80} is no tag. A tag is up to 30 letters, digits and spaces in square brackets, "
                "and starts with a letter. The form <laugh> takes only the small letters a to z, and "
                "<|laugh|> one word. Write it so in your texts too, as in " + new_tokens_override(["[laugh]"])
            )
        if without_markup(tag) != tag:
            raise ValueError(f"{tag} would be taken for HTML or Markdown. Give the tag another name")
    return list(dict.fromkeys(map(clean_text, tags)))


class NewTokens(BaseModel):
    """The settings of a family that can learn tags derive from this class."""

    new_tokens: Annotated[list[str], BeforeValidator(_checked)] = []

    @model_serializer(mode="wrap")
    def _without_an_empty_list(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """A run is identified by its settings, and those of a run without tags do not have the key."""
        return {key: value for key, value in serialize(self).items() if key != "new_tokens" or value}


def stored_tags(state: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the tags that a family with a tokenizer has noted in a data state, in the order of their ids."""
    return tuple(state.get(OWN_STATE, {}).get("tags", ()))


def tags_of(recipe: "Recipe", state: Mapping[str, Any]) -> tuple[tuple[str, ...], list[str]]:
    """Return the `stored_tags` followed by the recipe's others, and those others alone."""
    new = [tag for tag in recipe.new_tokens if tag not in stored_tags(state)]
    return (*stored_tags(state), *new), new


def known_tags(family: "Family", source: Mapping[str, Any]) -> list[str]:
    """Return the tags of the family's published model, and of the checkpoint whose YAML is `source`."""
    listed = source.get("recipe", {}).get("model", {}).get("new_tokens", ())
    symbols = Vocabulary.from_dict(source["vocabulary"]).normalizer.tags if "vocabulary" in source else ()
    published = filter(MODEL_TAG.fullmatch, family.published_tokens())
    return sorted({*listed, *symbols, *stored_tags(source), *published})


def added_tags(family: "Family", source: Mapping[str, Any]) -> list[str]:
    """Return the recipe's tags, less the `known_tags`."""
    known = known_tags(family, source) if family.recipe.new_tokens else []
    return [tag for tag in family.recipe.new_tokens if tag not in known]


def refuse_unused(tags: Collection[str], corpus: Corpus) -> None:
    """Refuse new tags that no text has. Their rows would stay random."""
    if tags and (unused := [*{*tags} - (found := count_tags(corpus)).keys()]):
        others = f" Its texts have {', '.join(list(found)[:10])}." if found else ""
        raise UsageError(
            f"No text of {', '.join(corpus.sources)} has {', '.join(sorted(unused))} of model.new_tokens."
            f"{others} Write each tag there as it is listed, or take it off the list."
        )


def add_tags(tokenizer: Any, tags: Iterable[str]) -> list[str]:
    """Give a tokenizer of transformers each tag as one token, and return those that have got a new id."""
    new = []
    for tag in tags:
        before = len(tokenizer)
        tokenizer.add_tokens([tag], special_tokens=True)
        new += [tag] * (len(tokenizer) > before)
    return new


def new_rows(table: Tensor, count: int, seed: int) -> Tensor:
    """Return `count` seeded rows that are like those of `table`. Rows of zeros have never been in use."""
    old = table.detach()[:: 1 + len(table) // _SAMPLE].float()
    used = old.flatten(1).any(1) if old.ndim > 1 else old.bool()
    old = old[used] if used.sum() > 1 else table.detach().float()
    noise = torch.randn(count, *table.shape[1:], generator=torch.Generator().manual_seed(seed % 2**64))
    return old.mean(0) + _SPREAD * old.std(0) * noise
