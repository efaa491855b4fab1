"""This module finds what the user has changed: in the lists of a prepared corpus, or on its page."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from pydantic import ValidationError

from lockstep.decoding import open_text
from lockstep.frontend.cache import digest

from ...core.errors import UsageError
from .corrections import Correction, Fields, Place
from .rows import LISTS, REJECTION_KEYS, ListName

MANIFEST, CORRECTIONS = "prepare.json", "corrections.jsonl"
_SAVED = "corrections?*.jsonl"  # The page adds the time to the name, and a browser may add " (1)".


class Line(NamedTuple):
    fields: Fields
    place: Place | None  # None unless it is a clip that `prepare` has cut


def read_json_lines(path: Path) -> Iterator[tuple[int, Fields]]:
    """Yield each object with its line's number. Comments are left out, as they are in training."""
    with open_text(path, UsageError) as file:
        for number, line in enumerate(file, 1):
            if not (line := line.strip()) or line.startswith(("#", "//")):
                continue
            try:
                if not isinstance(fields := json.loads(line, strict=False), dict):
                    raise ValueError("it is no object")
            except ValueError as error:
                raise UsageError(
                    f"{path}, line {number}, is not a row of JSON ({error}). Repair it; nothing was changed."
                ) from None
            yield number, fields


def as_json_lines(objects: Iterable[object]) -> str:
    text = "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in objects)
    return text.encode(errors="backslashreplace").decode()  # A path need not be Unicode.


def _read_corrections(path: Path) -> Iterator[tuple[int, Correction]]:
    for number, fields in read_json_lines(path):
        try:
            yield number, Correction.model_validate(fields)
        except ValidationError as error:
            fault = error.errors()[0]
            raise UsageError(
                f"{path}, line {number}, is no correction ({'.'.join(map(str, fault['loc']))}: "
                f"{fault['msg']}). Repair it or delete it; nothing was changed."
            ) from None


def stored_corrections(out: Path) -> list[Correction]:
    path = out / CORRECTIONS
    return [each for _, each in _read_corrections(path)] if path.exists() else []


def _saved_corrections(path: Path) -> list[Correction]:
    """Return the corrections in a file that the page has saved, each with its `origin`."""
    if not path.is_file():
        raise UsageError(
            f"{path} is no file. Give --corrections the one that the page has saved. One that has been "
            "applied is not needed again."
        )
    corrections = []
    for number, each in _read_corrections(path):
        text = each.changes.get("text", each.text)
        if not each.place or each.goes_to != "rejected" and not (isinstance(text, str) and text.strip()):
            raise UsageError(
                f"{path}, line {number}, has no {'text' if each.place else 'place'}. Repair it or delete it; "
                "nothing was changed."
            )
        corrections.append(each.model_copy(update={"origin": each.origin or digest(each.model_dump())}))
    if not corrections:
        raise UsageError(f"{path} holds no corrections. Save them again on the page.")
    return corrections


def new_corrections(out: Path, named: Sequence[Path] = ()) -> dict[Path, list[Correction]]:
    """Return what is not stored yet of the files that the page has saved, `named` or lying in `out`."""
    taken, found = {each.origin for each in stored_corrections(out)}, {}
    for path in dict.fromkeys([*named, *sorted(out.glob(_SAVED))]):
        found[path] = [each for each in _saved_corrections(path) if each.origin not in taken]
        taken |= {each.origin for each in found[path]}
    return found


def refuse_unapplied(corpora: Sequence[str], named: Sequence[Path]) -> None:
    """Refuse corrections that would be lost on corpora which are read as they are, without `prepare`."""
    prepared = [Path(each) for each in corpora if (Path(each) / MANIFEST).is_file()]
    for out in prepared:
        for path in (path for path, new in new_corrections(out, named).items() if new):
            raise UsageError(
                f"{out} does not have the corrections of {path} yet. Run the `lockstep prepare` that made it "
                "again, with that file as --corrections. Then run this command without that flag."
            )
    if named and not prepared:
        raise UsageError(
            f"--corrections is for recordings that go through `prepare`, and {', '.join(corpora)} is taken "
            "as it is. Leave that flag out, or give the --data and --prepare of the run that made the page."
        )


def find_edits(
    out: Path, written: Mapping[ListName, list[Line]]
) -> tuple[list[Correction], dict[ListName, list[Line]]]:
    """Compare the lists with what was `written`. Return the user's edits, and the lists as they are now.

    A list that is missing counts as not edited. So does a row that is deleted from the rejected ones.
    """
    now: dict[ListName, list[Line]] = {name: [] for name in LISTS}
    new: list[tuple[ListName, int, Fields]] = []
    gone: list[tuple[ListName, Line]] = []
    for name in LISTS:
        if not (path := out / f"{name}.jsonl").exists():
            now[name] = written[name]
            continue
        waiting = {_content(line.fields): line for line in written[name]}
        for number, fields in read_json_lines(path):
            if (line := waiting.pop(_content(fields), None)) is None:
                new.append((name, number, fields))
            else:
                now[name].append(line)
        gone += [(name, line) for line in waiting.values()]
    # A row may have been copied out of the rejected ones, and not moved.
    earlier: list[tuple[ListName, Line]] = [("rejected", line) for line in now["rejected"]]
    earlier += gone
    origins = _origins([fields for _, _, fields in new], [each for each in earlier if each[1].place])
    taken = {str(line.fields.get("utt")) for line in now["train"] + now["cv"]}
    edits, matched = [], {line.place for _, line in origins.values()}
    for name, line in gone:
        if name != "rejected" and line.place is None:
            edits.append(Correction(place=None, goes_to="rejected", changes=line.fields))
        elif name != "rejected" and line.place not in matched:
            edits.append(_correction(line, name, line.fields, "rejected"))
    for at, (name, number, fields) in enumerate(new):
        if name != "rejected" and isinstance(utt := fields.get("utt"), str):
            if utt in taken:
                raise UsageError(
                    f"{out / name}.jsonl, line {number}, has the id {utt} of another row. Delete one of the "
                    "two, or give it another id; nothing was changed."
                )
            taken.add(utt)
        if at in origins:
            origin, line = origins[at]
            edits.append(_correction(line, origin, fields, name))
        elif name != "rejected":
            edits.append(Correction(place=None, goes_to=name, changes=fields))
        now[name].append(Line(fields, origins[at][1].place if at in origins else None))
    return edits, now


def _content(fields: Fields) -> str:
    return json.dumps(fields, sort_keys=True)


def _origins(new: list[Fields], earlier: list[tuple[ListName, Line]]) -> dict[int, tuple[ListName, Line]]:
    """Find the line that each new one was made of, by its id or else by its audio. Each is used once."""
    origins: dict[int, tuple[ListName, Line]] = {}
    for key in ("utt", "audio"):
        used = {line.place for _, line in origins.values()}
        free = {str(each[1].fields.get(key)): each for each in earlier if each[1].place not in used}
        for at, fields in reversed(list(enumerate(new))):
            if at not in origins and key in fields and (found := free.pop(str(fields[key]), None)):
                origins[at] = found
    return origins


def changes_between(before: Fields, after: Fields) -> Fields:
    keys = [key for key in before | after if key not in REJECTION_KEYS]
    return {key: after.get(key) for key in keys if before.get(key) != after.get(key)}


def _correction(line: Line, origin: ListName, fields: Fields, name: ListName) -> Correction:
    return Correction(
        place=line.place,
        text=str(line.fields.get("text", "")),
        speaker=str(line.fields.get("speaker", "")),
        goes_to=name if name != origin else None if name == "rejected" else "kept",
        changes=changes_between(line.fields, fields),
    )
