"""The page of `prepare` in a real browser, and what becomes of the files that it saves."""

import json
import shutil

import pytest

from lockstep.frontend.corpus.corpus import Corpus
from lockstep.tools.core.errors import UsageError
from lockstep.tools.preparation.recordings.edits import refuse_unapplied
from tests.browser import chromium
from tests.tools.prepared import edit, kept, lists, record, run, texts
from tests.tools.review_page import DOWN, END, ENTER, ESCAPE, UP, Page, until

pytestmark = pytest.mark.slow

TEXTS = ["Good morning.", "Hello world.", "[music]", "One two."]
ODD = "</script><img src=x onerror=alert(1)> {{ 1 }} &amp; مرحبا"


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """a.flac has three kept clips and a rejected one. b.flac has one clip of four phrases."""
    home = tmp_path_factory.mktemp("first")
    record(home / "in/a.flac", texts=TEXTS)
    record(home / "in/b.flac", 1, texts=["Good morning", "hello world", "thank you", "one two."], pause=0.3)
    run(home / "out", home / "in")
    return home


@pytest.fixture
def home(first, tmp_path):
    """The recordings stay where they are."""
    shutil.copytree(first / "out", tmp_path / "the #1 corpus")
    return tmp_path / "the #1 corpus", first / "in"


@pytest.fixture(scope="module")
def browser():
    with chromium() as found:
        yield found


@pytest.fixture
def page(browser, home, tmp_path):
    yield (opened := Page(browser, home[0], tmp_path / "Downloads"))
    opened.value("localStorage.clear()")
    assert not browser.get_log("browser")


def saved(out, path, *decisions, **more):
    """Write a file as the page does. A decision is a clip's text, a time in seconds, and its new text."""
    lines = json.loads((out / "prepare.json").read_text())["lists"].values()
    places = {fields["text"]: place for own in lines for fields, place in own}
    with open(path, "w") as file:
        for old, second, new in decisions:
            line = {"place": places[old], "text": old, "goes_to": "kept" if new else "rejected"}
            line |= {"changes": {"text": new or old}, "time": f"2026-01-01T00:00:0{second}.000Z"}
            print(json.dumps(line | more), file=file)
    return path


def test_two_rounds_of_review_from_the_keyboard(page, home, capsys):
    out, source = home
    assert sorted(page.texts[:4]) == sorted(texts(lists(out))) and page.states == [""] * 4 + ["left out"]
    page.go_to("Good morning.")
    page.retype(ODD + ENTER)
    until(lambda: page.value("document.querySelector('audio').currentTime") > 0)
    page.go_to("Hello world.")
    page.press("d", END, ENTER)
    assert "has no text" in page.shows("message")
    page.retype("Thank you.")
    page.browser.refresh()  # in the middle of typing
    assert page.shows("progress") == "3 decided, 3 not saved" and page.texts[-1] == "Thank you."
    one = page.save()
    assert texts(run(out, source, corrections=(one,)))[:3] == [ODD, "Thank you.", "One two."]
    assert f"New corrections in {one}: 3." in capsys.readouterr().out

    page.browser.refresh()
    assert page.states == ["", "", "kept", "kept", "dropped"] and ODD in page.texts
    assert not page.shows("progress") and not page.value("localStorage.length + document.images.length")
    page.go_to(ODD)
    page.retype("Good evening." + ESCAPE)
    page.press(END, ENTER)
    found = run(out, source, corrections=(page.save(), one))
    assert texts(found)[:3] == ["Good evening.", "Hello world.", "Thank you."] and not found["rejected"]
    assert not Corpus.load(out).skipped


def test_an_input_method_keeps_its_keys_and_any_layout_has_ours(page):
    def key(key, code, number):
        page.command(
            "Input.dispatchKeyEvent", type="rawKeyDown", key=key, code=code, windowsVirtualKeyCode=number
        )

    page.retype("")
    page.command("Input.imeSetComposition", text="ni hao", selectionStart=6, selectionEnd=6)
    key("Enter", "Enter", 13)
    page.command("Input.insertText", text="你好")
    key("Enter", "Enter", 229)
    assert page.value("document.activeElement.value") == "你好"
    page.press(ENTER)
    page.retype("שלום, עולם!")
    assert page.value("getComputedStyle(document.activeElement).direction") == "rtl"
    page.press(ENTER)
    key("ג", "KeyD", 68)
    assert page.states[:3] == ["corrected", "corrected", "dropped"]
    lines = map(json.loads, page.save().read_text().splitlines())
    assert [line["changes"]["text"] for line in lines][:2] == ["你好", "שלום, עולם!"]


def test_undoing_overrules_a_file_that_was_saved(page, home):
    before = lists(home[0])
    page.press("d")
    page.retype("Wrong." + ESCAPE)
    one = page.save()
    page.press("u", UP, "u", DOWN, DOWN, "d", UP, "u")
    assert page.shows("progress") == "2 decided, 2 not saved"
    assert run(*home, corrections=(page.save(), one)) == before


def test_work_on_the_page_outlasts_a_new_cut_and_a_move(page, home, tmp_path):
    out, source = home[0], shutil.copytree(home[1], tmp_path / "moved")
    page.go_to("Good morning hello world thank you one two.")
    page.press("e", " Three.", ENTER)
    run(out, source, max_seconds=3)
    page.browser.refresh()
    assert "cut in another way" in page.shows("strays")
    assert texts(run(out, source, max_seconds=3, corrections=(page.save(),)))[-1].endswith("two. Three.")


def test_a_full_storage_is_reported_and_the_work_can_still_be_saved(page):
    page.browser.execute_script(
        "for (let size = 1 << 23; size; size >>= 1) try { localStorage[size] = 'x'.repeat(size) } catch {}"
    )
    page.press("d")
    assert "a reload would lose it" in page.shows("no-storage")
    assert not page.value("dispatchEvent(new Event('beforeunload', {cancelable: true}))")
    assert json.loads(page.save().read_text())["goes_to"] == "rejected"
    assert page.value("dispatchEvent(new Event('beforeunload', {cancelable: true}))")


def test_a_file_is_taken_once_and_in_the_order_of_its_decisions(home, tmp_path, capsys):
    out, source = home
    early = saved(out, tmp_path / "early.jsonl", ("Good morning.", 1, "Early."), ("Hello world.", 2, "Hi."))
    saved(out, out / "corrections (1).jsonl", ("Good morning.", 3, "Late."))
    with pytest.raises(UsageError, match=r"does not have the corrections of .*\(1\)"):
        refuse_unapplied([str(out)], [])
    assert texts(run(out, source))[:2] == ["Late.", "Hello world."]
    assert texts(found := run(out, source, corrections=(early,)))[:2] == ["Late.", "Hi."]
    edit(out, kept(found)[1]["utt"], text="In the list.")
    assert texts(run(out, source, speaker="eve", corrections=(early,)))[:2] == ["Late.", "In the list."]
    run(out, source, speaker="eve", corrections=(early,))
    assert "prepared already" in (printed := capsys.readouterr().out) and "two texts" not in printed
    early.write_text(early.read_text().replace("Hi.", "By hand."))
    assert texts(run(out, source, corrections=(early,)))[:2] == ["Late.", "In the list."]
    assert "'In the list.' goes over 'By hand.'" in capsys.readouterr().out
    refuse_unapplied([str(out)], [early])
    assert len(Corpus.load(out)) == len(lists(out)["train"])
    with pytest.raises(UsageError, match="is taken as it is"):
        refuse_unapplied([str(source)], [early])


def test_a_file_serves_a_new_folder_and_a_recording_that_has_moved(home, tmp_path):
    path = saved(home[0], tmp_path / "saved.jsonl", ("Good morning.", 1, "Mine."), ("Hello world.", 2, None))
    shutil.copytree(home[0] / ".work", tmp_path / "new/.work")
    source = shutil.copytree(home[1], tmp_path / "moved")
    assert texts(run(tmp_path / "new", source, corrections=(path,)))[:2] == ["Mine.", "One two."]


@pytest.mark.parametrize(
    ("more", "length", "message"),
    [
        ({"place": ["/other.mp3", "0123", 1, 2]}, None, "belongs to another corpus: it corrects /other.mp3"),
        ({"changes": {"text": " "}}, None, "line 1, has no text"),
        ({"changes": {"text": 7}}, None, "line 1, has no text"),
        ({"place": None}, None, "line 1, has no place"),
        ({"goes_to": "bin"}, None, "line 1, is no correction"),
        ({}, -9, "line 1, is not a row of JSON"),
        ({}, 0, "holds no corrections"),
    ],
)
def test_a_bad_file_is_refused_and_changes_nothing(home, tmp_path, more, length, message):
    out, source = home
    good = saved(out, tmp_path / "good.jsonl", ("One two.", 1, "Mine."))
    bad = saved(out, tmp_path / "bad.jsonl", ("Good morning.", 2, "Mine."), **more)
    bad.write_text(bad.read_text()[:length])
    before = {path: path.read_bytes() for path in out.glob("[!.]*.*")}
    with pytest.raises(UsageError, match=f"bad.jsonl.*{message}"):
        run(out, source, corrections=(good, bad))
    assert {path: path.read_bytes() for path in out.glob("[!.]*.*")} == before
