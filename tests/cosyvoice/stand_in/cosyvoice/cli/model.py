import torch
import torch.nn.functional as F

NONE = torch.zeros(1, 0, dtype=torch.int32)


class CosyVoice2Model:
    def __init__(self, llm, flow, hift):
        self.llm, self.flow, self.hift, self.tts_speech_token_dict = llm, flow, hift, {}
        self.silent_tokens = getattr(flow, "silent_tokens", ())
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.stream = torch.cuda.Stream(self.device) if torch.cuda.is_available() else None

    def llm_job(self, text, prompt_text, prompt_tokens, embedding, key):
        """As version 3 does with silent tokens, it shortens a run of low ones."""
        run = 0
        for token in self.llm.inference(text=text, said=prompt_text, heard=prompt_tokens):
            run = run + 1 if token in self.silent_tokens else 0
            self.tts_speech_token_dict[key] += [token] * (run <= 2)

    def tts(self, flow_embedding, text=NONE, source_speech_token=NONE, speed=1.0, **more):
        if not (tokens := source_speech_token).numel():
            self.tts_speech_token_dict["own"] = []
            prompt = (more.get(key, NONE) for key in ("prompt_text", "llm_prompt_speech_token"))
            self.llm_job(text, *prompt, None, "own")
            tokens = torch.tensor([self.tts_speech_token_dict["own"]])  # If it is empty, the flow fails.
        mel, _ = self.flow.inference(
            token=tokens,
            prompt_token=more.get("flow_prompt_speech_token", NONE),
            prompt_feat=more.get("prompt_speech_feat", torch.zeros(1, 0, 8)),
            embedding=flow_embedding,
        )
        yield {
            "tts_speech": self.hift.inference(F.interpolate(mel, int(mel.shape[2] / speed), mode="linear"))[0]
        }
        if torch.cuda.is_available():
            torch.cuda.current_stream().synchronize()


CosyVoiceModel = CosyVoice3Model = CosyVoice2Model
