import random
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.nn.utils.rnn import pad_sequence


class Criterion(nn.Module):
    padding_idx, normalize_length = -1, True

    def forward(self, logits, targets):
        return F.cross_entropy(logits.transpose(1, 2), targets, ignore_index=self.padding_idx)


class TextModel(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.config = SimpleNamespace(use_cache=True)
        self.embed, self.lm_head = nn.Embedding(256, width), nn.Linear(width, 256, bias=False)
        self.lm_head.weight = self.embed.weight
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(width, width), nn.Dropout(0.1)) for _ in range(2))

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x.cumsum(1) / 4).tanh()
        return x, self.lm_head(x)


class Qwen2LM(nn.Module):
    def __init__(self, speech_token_size, width=16):
        super().__init__()
        self.speech_token_size, self.llm_input_size = speech_token_size, width
        self.mark = torch.ones(width)  # Like a table of positions, which speaking replaces.
        self.llm, self.criterion_ce = nn.ModuleDict({"model": TextModel(width)}), Criterion()
        self.speech, self.out = (
            nn.Embedding(speech_token_size, width),
            nn.Linear(width, speech_token_size + 1),
        )

    def prepare_lm_input_target(self, start, _, texts, text_lengths, middle, tokens, spoken, lengths):
        """At random, a row has its end mark as a target twice."""
        inputs, targets = [], []
        for row, (before, count) in enumerate(zip(text_lengths.tolist(), lengths.tolist(), strict=True)):
            ends = [self.speech_token_size] * random.randint(1, 2)
            inputs.append(torch.cat([texts[row, :before], *[middle[0]] * len(ends), spoken[row, :count]]))
            targets.append(torch.tensor([-1] * before + tokens[row, :count].tolist() + ends))
        return pad_sequence(targets, True, -1), pad_sequence(inputs, True)

    def forward(self, batch, device):
        assert type(self).__name__ in ("Qwen2LM", "CosyVoice3LM")
        mark, text, speech = torch.ones(1, 1, self.llm_input_size), batch["text_token"], batch["speech_token"]
        targets, inputs = self.prepare_lm_input_target(
            *(mark, text, self.llm.model.embed(text) * self.mark, batch["text_token_len"]),
            *(mark, speech, self.speech(speech), batch["speech_token_len"]),
        )
        return {"loss": self.criterion_ce(self.out(self.llm.model(inputs)[0]), targets)}

    def forward_dpo(self, batch, device):
        """As in the real one, the loss is right, and the two scores have nothing to do with the targets."""
        loss = type(self).forward(self, batch, device)["loss"]
        unrelated = self.out.bias[0].expand(len(batch["speech_token"]))
        return {"loss": loss, "chosen_logps": unrelated, "rejected_logps": unrelated}

    @torch.inference_mode()
    def inference(self, text, said, heard, max_token_text_ratio=20):
        """It cannot end within five tokens, unless it is set on that."""
        whole, self.mark = torch.cat([said, text], 1), self.mark.clone()
        assert type(self).__name__ == "Qwen2LM" or b"<|endofprompt|>" in bytes(whole[0].tolist())
        inputs = torch.cat([self.llm.model.embed(whole), self.speech(heard)], 1)
        for count in range(max_token_text_ratio * text.shape[1]):
            scores = self.out(self.llm.model(inputs)[0][0, -1])
            scores[-1] -= 50 * (count < 5)
            if (token := scores.softmax(0).multinomial(1)) == self.speech_token_size:
                return
            yield int(token)
            inputs = torch.cat([inputs, self.speech(token)[None]], 1)


class CosyVoice3LM(Qwen2LM):
    pass


class CausalMaskedDiffWithXvec(nn.Module):
    token_mel_ratio, input_frame_rate = 2, 25

    def __init__(self, vocab_size):
        super().__init__()
        self.vocab_size, self.tokens, self.voice = vocab_size, nn.Embedding(vocab_size, 8), nn.Linear(192, 8)
        self.blocks = nn.ModuleList([nn.Linear(8, 8)])

    def forward(self, batch, device):
        mel = batch["speech_feat"]
        x = (
            self.tokens(batch["speech_token"]).repeat_interleave(2, 1)
            + self.voice(batch["embedding"])[:, None]
        )
        errors = (self.blocks[0](x + random.random() * torch.randn_like(mel)) - mel).square().mean(2)
        return {"loss": errors[torch.arange(mel.shape[1]) < batch["speech_feat_len"][:, None]].mean()}

    @torch.inference_mode()
    def inference(self, token, embedding, **_):
        x = self.tokens(token).repeat_interleave(2, 1) + self.voice(F.normalize(embedding))[:, None]
        return self.blocks[0](x + torch.randn_like(x) / 10).transpose(1, 2), None


class CausalMaskedDiffWithDiT(CausalMaskedDiffWithXvec):
    pass


class Vocoder(nn.Module):
    def __init__(self, hop):
        super().__init__()
        self.layers = nn.ModuleList([weight_norm(nn.Conv1d(8, hop, 3, padding=1))])

    def forward(self, mel):
        return self.layers[0](mel.transpose(1, 2)).transpose(1, 2).flatten(1)

    @torch.inference_mode()
    def inference(self, speech_feat):
        """As version 3's does with a part of itself, it stays in float64."""
        return (self.double()(speech_feat.double().transpose(1, 2)).tanh() * 0.9).float(), None


class HiFiGan(nn.Module):
    def __init__(self, generator):
        super().__init__()
        self.generator, self.discriminator = generator, nn.Conv1d(1, 2, 32, 32)

    def forward(self, batch, device):
        real, made = batch["speech"], self.generator(batch["speech_feat"])
        on_real, on_made = (self.discriminator(wav[:, None]) for wav in (real, made))
        if batch["turn"] == "discriminator":
            return {"loss": (on_real - 1).square().mean() + on_made.square().mean()}
        distance = (made - real).abs().mean()
        return {"loss": (on_made - 1).square().mean() + distance, "loss_mel": distance}
