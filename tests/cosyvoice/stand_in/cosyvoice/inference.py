"""Networks with the members by which the real ones of version 2 or 3 speak. Each takes one row at a time."""

import math
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn

from .qwen import Qwen2Encoder


def ras_sampling(scores, written, sampling, top_p=0.8, top_k=25, win_size=10, tau_r=0.1):
    chances, tokens = scores.softmax(0).sort(descending=True)
    count = next(n for n in range(1, top_k + 1) if n == top_k or chances[:n].sum() >= top_p)
    token = int(tokens[chances[:count].multinomial(1, replacement=True)])
    if written[-win_size:].count(token) < win_size * tau_r:
        return token
    return int(scores.index_fill(0, torch.tensor(token), -math.inf).softmax(0).multinomial(1))


def plain_sampling(scores, written, sampling):
    return int(scores.softmax(0).multinomial(1))


class Qwen2LM(nn.Module):
    def __init__(self, size, path, sampling):
        super().__init__()
        self.llm, self.speech_token_size, self.sampling = Qwen2Encoder(path), size, sampling
        self.speech_embedding, self.llm_decoder = nn.Embedding(size, 16), nn.Linear(16, size + 2)
        self.stop_token_ids = [size, size + 1]

    def sampling_ids(self, scores, written, sampling, ignore_eos):
        if ignore_eos:
            scores[self.speech_token_size] = -math.inf
        return self.sampling(scores, written, sampling)

    @torch.inference_mode()
    def inference(self, text, said, heard, max_token_text_ratio=20):
        words = self.llm.model.model.embed_tokens(torch.cat([said, text], 1))
        inputs, count = torch.cat([words, self.speech_embedding(heard)], 1), text.shape[1]
        yield from self.inference_wrapper(inputs, 25, 2 * count, max_token_text_ratio * count, "")

    def inference_wrapper(self, inputs, sampling, fewest, most, uuid):
        written = []
        while len(written) < most:
            scores = self.llm_decoder(self.llm.model.model(inputs_embeds=inputs)[0][0, -1]).log_softmax(0)
            token = self.sampling_ids(scores, written, sampling, len(written) < fewest)
            if token in self.stop_token_ids:
                return
            yield token
            written.append(token)
            inputs = torch.cat([inputs, self.speech_embedding.weight[token][None, None]], 1)


class DiT(nn.Module):
    """It has no blocks."""

    static_chunk_size, transformer_blocks = 50, ()
    rotary_embed = SimpleNamespace(forward_from_seq_len=lambda size: [torch.zeros(size, 2)])

    def __init__(self):
        super().__init__()
        self.mix, self.proj_out = nn.Linear(32, 8), nn.Linear(8, 8)

    def time_embed(self, time):
        return time[:, None, None]

    def input_embed(self, x, known, encoded, voice):
        return self.mix(torch.cat([x, known, encoded, voice[:, None].expand_as(x)], 2))

    def norm_out(self, x, time):
        return (x + time).tanh()


class CausalMaskedDiffWithDiT(nn.Module):
    token_mel_ratio, input_frame_rate, output_size = 2, 25, 8
    silent_tokens = range(1, 30)

    def __init__(self, size, steps=10):
        super().__init__()
        self.input_embedding, self.spk_embed_affine_layer = nn.Embedding(size, 8), nn.Linear(192, 8)
        self.ahead, self.decoder, self.steps = nn.Conv1d(8, 8, 3), nn.ModuleDict({"estimator": DiT()}), steps
        noise = torch.randn(1, 8, 1000, generator=torch.Generator().manual_seed(0))
        vars(self.decoder).update(rand_noise=noise, t_scheduler="cosine", inference_cfg_rate=0.7)

    def pre_lookahead_layer(self, x):
        return self.ahead(F.pad(x.mT, (0, 2))).mT

    @torch.inference_mode()
    def inference(self, token, prompt_token, prompt_feat, embedding, **_):
        encoded = self.pre_lookahead_layer(self.input_embedding(torch.cat([prompt_token, token], 1)))
        encoded, net = encoded.repeat_interleave(2, 1), self.decoder.estimator
        known = F.pad(prompt_feat, (0, 0, 0, encoded.shape[1] - prompt_feat.shape[1]))
        given = known, encoded, self.spk_embed_affine_layer(F.normalize(embedding))
        x = self.decoder.rand_noise.mT[:, : encoded.shape[1]]
        times = 1 - torch.linspace(0, torch.pi / 2, self.steps + 1).cos()
        for time, step in zip(times, times.diff(), strict=False):
            guided, free = (
                net.proj_out(net.norm_out(net.input_embed(x, *(each * kept for each in given)), time))
                for kept in (1, 0)
            )
            x = x + step * (1.7 * guided - 0.7 * free)
        return x[:, prompt_feat.shape[1] :].mT, None


class Source(nn.Module):
    def forward(self, pitch):
        return pitch.sin() + torch.randn_like(pitch) / 10, None, None


class HiFTGenerator(nn.Module):
    def __init__(self, hop):
        super().__init__()
        self.conv_pre, self.up = (
            nn.Conv1d(8, 4, 3, padding=1),
            nn.ConvTranspose1d(4, 1, 2 * hop, hop, hop // 2),
        )
        self.m_source, self.conv_post = Source(), nn.Conv1d(18, 18, 3, padding=1)

    def _stft(self, wave):
        spectrum = torch.stft(wave, 16, 4, window=torch.hann_window(16), return_complex=True)
        return spectrum.real, spectrum.imag

    def _istft(self, magnitude, phase):
        return torch.istft(torch.polar(magnitude, phase), 16, 4, window=torch.hann_window(16))

    @torch.inference_mode()
    def inference(self, speech_feat):
        source = self.m_source(self.up(self.conv_pre(speech_feat)).mT)[0]
        x = self.conv_post(torch.cat(self._stft(source[..., 0]), 1))
        return self._istft(x[:, :9].sigmoid(), x[:, 9:]).tanh() * 0.9, None
