"""Words that are fading tones, a model that hears them, and files that hold them."""

import av
import torch
from torch import nn

import harken
from harken.speech.ctc import CTCRecognizer
from harken.speech.tokenizer import BYTE_LEVEL, from_parts

RATE, STEP = 16_000, 320
WORDS = ["one", "two", "three", "four", "five", "<b>R&D</b>"]
PITCHES = [400 * (index + 1) for index in range(len(WORDS))]


def silence(seconds, rate=RATE):
    return torch.zeros(round(seconds * rate))


def speak(text, rate=RATE, pause=0.2):
    """Word ``n`` begins after ``n + 1`` pauses and ``n`` words, and lasts 0.3 s."""
    times, parts = torch.arange(round(0.3 * rate)) / rate, [silence(pause, rate)]
    for word in text.split():
        tone = (2 * torch.pi * PITCHES[WORDS.index(word)] * times).sin()
        parts += [tone * (0.9 - 2.3 * times), silence(pause, rate)]
    return torch.cat(parts)


class Pitches(harken.ResizingModule):
    """Each frame's amplitude at each word's pitch, after the level below which it is a blank."""

    stride, dim = STEP, len(WORDS) + 1

    def compute(self, x, context):
        def amplitudes(samples):
            frames = nn.functional.pad(samples, (0, -len(samples) % STEP)).view(-1, STEP)
            levels = torch.fft.rfft(frames).abs()[:, [p * STEP // RATE for p in PITCHES]]
            return nn.functional.pad(
                levels * 2 / STEP / samples.abs().max().clamp(min=1e-3), (1, 0), value=0.17
            )

        return harken.pack([amplitudes(samples) for samples in x.unbind()])


def bytewise():
    """A token for each byte, in GPT-2's alphabet: printable bytes stand for themselves."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    vocabulary = {chr(code): n for n, code in enumerate([*printable, *range(256, 324)])}
    model = {"type": "BPE", "vocab": vocabulary, "merges": []}
    return from_parts(model=model, pre_tokenizer=BYTE_LEVEL, decoder=BYTE_LEVEL)


def listener():
    vocabulary = {"<blank>": 0} | {f"▁{word}": n for n, word in enumerate(WORDS, 1)}
    tokenizer = from_parts(
        model={"type": "WordLevel", "vocab": vocabulary, "unk_token": "<blank>"},
        decoder={"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"},
    )
    size = len(vocabulary)
    encoder = harken.Stack([nn.Identity()])
    encoder.dim = size
    model = CTCRecognizer(frontend=Pitches(), encoder=encoder, vocab_size=size, tokenizer=tokenizer)
    nn.init.eye_(model.head.weight).data *= 200
    nn.init.zeros_(model.head.bias)
    return model.eval()


def write(path, samples, rate=RATE, codec="pcm_s16le", *, video=False):
    """Encode ``[time]`` or ``[2, time]``; None leaves the sound out."""
    with av.open(str(path), "w") as file:
        picture = file.add_stream("mpeg4", 10, width=16, height=16) if video else None
        if samples is not None:
            channels = torch.atleast_2d(samples)
            layout = "mono" if len(channels) == 1 else "stereo"
            # With its bit reservoir, the MP3 encoder can fail to flush.
            options = {"reservoir": "0"} if codec == "libmp3lame" else {}
            sound = file.add_stream(codec, rate, options, layout=layout)
            for index, piece in enumerate(channels.split(1024, dim=1)):
                frame = av.AudioFrame.from_ndarray(piece.contiguous().numpy(), "fltp", layout)
                frame.sample_rate, frame.pts = rate, 1024 * index
                file.mux(sound.encode(frame))
            file.mux(sound.encode(None))
        if picture is not None:
            file.mux([*picture.encode(av.VideoFrame(16, 16, "yuv420p")), *picture.encode(None)])
    return path


def cut_off(path, share):
    data = path.read_bytes()
    path.write_bytes(data[: round(len(data) * share)])
    return path


FORMS = [
    ("8k.wav", 8000, "pcm_s16le"),
    ("44k.wav", 44_100, "pcm_s16le"),
    ("48k.wav", 48_000, "pcm_s16le"),
    ("8bit.wav", 16_000, "pcm_u8"),
    ("24bit.wav", 48_000, "pcm_s24le"),
    ("32bit.wav", 16_000, "pcm_s32le"),
    ("float.wav", 16_000, "pcm_f32le"),
    ("mulaw.wav", 8000, "pcm_mulaw"),
    ("a.mp3", 44_100, "libmp3lame"),
    ("a.m4a", 44_100, "aac"),
    ("a.opus", 48_000, "libopus"),
    ("a.flac", 16_000, "flac"),
    ("video.mp4", 48_000, "aac"),
]
