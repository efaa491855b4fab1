"""New tags and a new language id, as the package reads them from an export."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from lockstep.tools.families.qwen3_tts.folder import CODE_TABLE, TEXT_TABLE
from tests.qwen3_tts import parts
from tests.qwen3_tts.test_family import assert_same_sound, prepared

pytestmark = pytest.mark.slow


def with_texts(root, folder, tag, language):
    shutil.copytree(root / "clips", folder / "clips")
    rows = map(json.loads, (path := folder / "clips/all.jsonl").read_text().splitlines())
    rows = [row | {"text": f"{tag}{row['text']}", "language": language} for row in rows]
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return folder


def test_each_fine_tune_adds_a_tag_and_a_language_under_lora(root, tmp_path):
    source, tags = root / "base", []
    for tag, code, name in (("[laugh]", "fi", "Finnish"), ("<sigh>", "ceb", "Cebuano")):
        folder, tags = with_texts(root, tmp_path / code, tag, code), [*tags, tag]
        words = ["--pretrained", source, f'model.new_tokens=["{tag}"]', "train_conf.lora.rank=2"]
        outs = []
        for rate in ("1e-20", "0.01"):
            more = ["train_conf.max_steps=3", f"train_conf.optim_conf.lr={rate}"]
            parts.fit(folder, folder / rate, *words, *more, source=None)
            outs.append(parts.exported(folder / rate, folder / f"out {rate}"))
        before, tts = parts.package(source), parts.package(outs[1])
        known, tokenizer = before.processor.tokenizer.get_vocab(), tts.processor.tokenizer
        assert tokenizer.get_vocab() == known | {tag: len(known)}
        assert tokenizer.encode("".join(tags)) == tokenizer.convert_tokens_to_ids(tags)
        old, new = (each.model.config.talker_config.codec_language_id for each in (before, tts))
        row = new[name.lower()]
        assert new == old | {name.lower(): row} and row not in old.values()

        start, end = (load_file(out / "model.safetensors") for out in outs)
        torch.testing.assert_close(start[CODE_TABLE][row], start[CODE_TABLE][list(old.values())].mean(0))
        assert start[TEXT_TABLE][len(known)].abs().max() > 0.01
        for key, number in ((TEXT_TABLE, len(known)), (CODE_TABLE, row)):
            assert (end[key] - start[key])[number].abs().max() > 1e-3

        family, model = parts.opened(folder / "0.01", "synthesis.temperature=0")
        (speech,) = family.speak_many(model, [prepared(family, f"{tag}hello", speaker="alto", language=code)])
        limit = family.most_frames(f"{tag}hello")
        wavs, _ = tts.generate_custom_voice(f"{tag}hello", "alto", name, max_new_tokens=limit, **parts.GREEDY)
        assert_same_sound(speech, wavs[0])
        source = outs[1]
