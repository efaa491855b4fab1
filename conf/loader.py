"""This module reads recipes: YAML as editors save it, `extends`, and `section.key=value` overrides."""

import difflib
import re
from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from lockstep.decoding import open_text

FOLDER = Path(__file__).resolve().parent
FORMAT_VERSION = 1
#: Any other file in this folder is the user's own.
BUNDLED = (
    *("demo", "digits", "finetune", "flow_base", "flow_large", "gpt_char"),
    *("mel_regression", "sentences", "speech_lm", "vocoder", "vocos"),
    *("codec_lm", "codec_lm_orpheus", "codec_lm_small", "grpo", "qwen3_tts", "qwen3_tts_small"),
)
MAX_BYTES = 1 << 20

Key = tuple[str, ...]

#: A section with another value under this key is another thing, and inherits nothing.
_KINDS: dict[Key, str] = {("model",): "name", ("dataset",): "name", ("mel",): "preset", ("text",): "kind"}


class RecipeError(Exception):
    """A recipe or an override is wrong. The message says where."""


@dataclass
class Settings:
    """Settings hold a recipe's values before validation, and the place where each was written."""

    values: dict[str, Any] = field(default_factory=dict)
    places: dict[Key, str] = field(default_factory=dict)
    #: For each key that a file has set, that file's folder.
    folders: dict[Key, Path] = field(default_factory=dict)
    #: The topmost bundled recipe among the layers, and the values of the user's own files above it.
    bundled: str | None = None
    own: dict[Key, Any] = field(default_factory=dict)

    def overlaid(self, top: "Settings") -> "Settings":
        values = _merge(self.values, top.values, ())
        folders = {key: folder for key, folder in self.folders.items() if key not in top.places}
        places, bundled = self.places | top.places, top.bundled or self.bundled
        return Settings(values, places, folders | top.folders, bundled, self.own | top.own)

    def place_of(self, key: Key) -> str:
        return next(
            (self.places[key[:n]] for n in range(len(key), -1, -1) if key[:n] in self.places), "recipe"
        )


def leaves(values: Mapping[str, Any], prefix: Key = ()) -> dict[Key, Any]:
    """Return nested values by their full keys. A list and an empty section count as one value."""
    found: dict[Key, Any] = {}
    for name, value in values.items():
        key = (*prefix, name)
        found |= leaves(value, key) if isinstance(value, Mapping) and value else {key: value}
    return found


def nested(values: Mapping[Key, Any]) -> dict[str, Any]:
    """Return the reverse of `leaves`. Of two values for one key, the later counts."""
    root: dict[str, Any] = {}
    for key, value in values.items():
        section = root
        for part in key[:-1]:
            if not isinstance(section.get(part), dict):
                section[part] = {}
            section = section[part]
        section[key[-1]] = deepcopy(value)
    return root


def _merge(base: Any, top: Any, key: Key) -> Any:
    if not (isinstance(base, Mapping) and isinstance(top, Mapping)):
        return top
    kind = _KINDS.get(key)
    if kind in top and kind in base and top[kind] != base[kind]:
        return top
    if top.get("batches_per_step") is not None and "accum_grad" not in top:
        # An inherited accum_grad would win otherwise.
        base = {name: value for name, value in base.items() if name != "accum_grad"}
    return {**base, **{name: _merge(base.get(name), value, (*key, name)) for name, value in top.items()}}


class _Loader(yaml.SafeLoader):
    """This safe loader reads numbers as people mean them: 1e-5 is one, 010 is ten, and 1:30 is text."""


_TAG = "tag:yaml.org,2002:"
_Loader.yaml_implicit_resolvers = {
    first: [
        pair for pair in pairs if pair[0].removeprefix(_TAG) not in ("int", "float", "timestamp", "value")
    ]
    for first, pairs in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver(f"{_TAG}int", re.compile(r"[-+]?\d+(_\d+)*$"), list("-+0123456789"))
_Loader.add_implicit_resolver(
    f"{_TAG}float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"), list("-+.0123456789")
)
_Loader.add_implicit_resolver(f"{_TAG}null", re.compile(r"None$"), ["N"])
_Loader.add_constructor(f"{_TAG}int", lambda _, node: int(node.value))


def nearest(word: str, choices: Iterable[str]) -> str | None:
    by_lower = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word.lower(), by_lower, n=1, cutoff=0.6)
    return by_lower[matches[0]] if matches else None


def find_recipe(name: str | Path, beside: Path = Path()) -> Path:
    """Return the path of a file, or else of a bundled recipe such as `digits` or `conf/digits.yaml`."""
    given = Path(name).expanduser()
    bundled = FOLDER / f"{given.name.removesuffix('.yaml')}.yaml"
    for path in (beside / given, *([bundled] if str(given.parent) in (".", "conf") else [])):
        if path.is_file():
            return path
    raise RecipeError(
        f"There is no recipe {beside / given}. Give a YAML file or one of: {', '.join(BUNDLED)}."
    )


def read_recipe(name: str | Path, instead: str | None = None) -> Settings:
    """Read a recipe with all that it extends. `instead` replaces the bundled recipe among those."""
    return _read(find_recipe(name), (), instead)


def _read(path: Path, children: tuple[Path, ...], instead: str | None) -> Settings:
    is_bundled = path.resolve().parent == FOLDER and path.stem in BUNDLED
    own = _parse(path.with_stem(instead) if instead and is_bundled else path)
    version = own.values.pop("format_version", FORMAT_VERSION)
    if str(version) != str(FORMAT_VERSION):
        place = own.place_of(("format_version",))
        raise RecipeError(f"{place}: this Lockstep reads format_version {FORMAT_VERSION}, not {version!r}.")
    name = own.values.pop("extends", None)
    if is_bundled:
        own.bundled = path.stem
    else:
        own.own = leaves(own.values)
    if name is None:
        return own
    place = own.place_of(("extends",))
    try:
        parent = find_recipe(str(name), path.parent)
    except RecipeError as error:
        raise RecipeError(f"{place}: {error}") from None
    if parent.resolve() in (*children, path.resolve()):
        raise RecipeError(f"{place}: `extends` leads back to {parent}. Name another recipe.")
    return _read(parent, (*children, path.resolve()), instead).overlaid(own)


def text_of(path: Path) -> str:
    with open_text(path, RecipeError, prose=False) as file:
        text = file.read(MAX_BYTES + 1).replace("\xa0", " ").rstrip("\x1a\0")
    if len(text) > MAX_BYTES:
        raise RecipeError(f"{path} is over 1 MB, so it is no recipe. Check --config.")
    # YAML forbids tabs in most places where editors put them.
    width = min(map(len, re.findall(r"^ +(?=[^\s#])", text, re.MULTILINE)), default=4)
    return "\n".join(line.expandtabs(width) for line in text.split("\n"))


def _parse(path: Path) -> Settings:
    settings = Settings(places={(): str(path)})
    try:
        loader = _Loader(text_of(path))
        root = loader.get_single_node()
        if not isinstance(root, yaml.MappingNode):
            raise RecipeError(
                f"{path} holds no `key: value` lines. For an example, see {FOLDER / 'demo.yaml'}."
            )
        _note_places(root, (), path, settings)
        values = loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        tagged = "constructor for the tag" in (error.problem or "")
        advice = (
            "Recipes hold plain values, and no tags. A CosyVoice YAML runs code, so it is read only with "
            "--model llm, flow or hifigan."
            if tagged
            else "Check indentation, colons and quotes."
        )
        raise RecipeError(f"{path}{line}: {error.problem}. {advice}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise RecipeError(f"{path} is not valid YAML: {error}") from None
    # A section whose keys have all been commented out changes nothing.
    settings.values = {key: value for key, value in values.items() if value is not None}
    return settings


def _note_places(node: yaml.Node, key: Key, path: Path, settings: Settings) -> None:
    if len(settings.places) > 10_000:
        raise RecipeError(f"{path} expands to over 10,000 keys. Check its anchors.")
    children = []
    if isinstance(node, yaml.MappingNode):
        children = [(str(name.value), name, value) for name, value in node.value]
    elif isinstance(node, yaml.SequenceNode):
        children = [(str(number), value, value) for number, value in enumerate(node.value)]
    for name, start, value in children:
        child, place = (*key, name), f"{path}:{start.start_mark.line + 1}"
        if child in settings.places:
            raise RecipeError(f"{place}: {'.'.join(child)} is set at {settings.places[child]} too. Keep one.")
        settings.places[child], settings.folders[child] = place, path.parent
        _note_places(value, child, path, settings)


def parse_overrides(overrides: Iterable[str]) -> Settings:
    """Parse `key=value`, with values in YAML. The later one counts, but `a={b: 1}` keeps `a.c=2`."""
    settings, values = Settings(), dict[Key, Any]()
    for override in overrides:
        name, equals, text = override.partition("=")
        key = tuple(name.strip().split("."))
        if not equals or not all(key):
            raise RecipeError(f"Cannot read '{override}'. An override looks like train_conf.max_epoch=5.")
        values.pop(key, None)
        try:
            values[key] = yaml.load(text, _Loader)
        except (yaml.YAMLError, ValueError):
            raise RecipeError(
                f"The value in '{override}' is not YAML. Close its brackets or quote it."
            ) from None
    for key, value in values.items():
        section = settings.values
        for depth, part in enumerate(key[:-1], 1):
            if not isinstance(section.get(part), dict):
                section[part] = {}
            section = section[part]
            settings.places.setdefault(key[:depth], "command line")
        section[key[-1]] = _merge(section.get(key[-1]), value, key)
        settings.places[key] = "command line"
    return settings
