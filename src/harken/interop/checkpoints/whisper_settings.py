"""Whisper's ``generation_config.json``. A setting that changes the text is obeyed or refused."""

import re
from typing import Any

from harken.core.errors import Unsupported
from harken.interop.checkpoints.files import Settings

_NEEDED = ("decoder_start_token_id", "eos_token_id", "no_timestamps_token_id")
_OBEYED = (
    *("alignment_heads", "begin_suppress_tokens", "suppress_tokens", "lang_to_id", "task_to_id"),
    *("language", "task", "num_beams", "length_penalty", "max_new_tokens"),
)
# Each with the value that changes nothing.
_REFUSED = {
    "do_sample": False,
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "num_beam_groups": 1,
    "guidance_scale": 1,
    "condition_on_prev_tokens": False,
    **dict.fromkeys(("bad_words_ids", "force_words_ids", "sequence_bias", "penalty_alpha")),
    **dict.fromkeys(("exponential_decay_length_penalty", "stop_strings", "forced_bos_token_id")),
}
# Configurations may name a language in English.
_NAMES = """
afrikaans:af, albanian:sq, amharic:am, arabic:ar, armenian:hy, assamese:as, azerbaijani:az,
bashkir:ba, basque:eu, belarusian:be, bengali:bn, bosnian:bs, breton:br, bulgarian:bg, burmese:my,
cantonese:yue, castilian:es, catalan:ca, chinese:zh, croatian:hr, czech:cs, danish:da, dutch:nl,
english:en, estonian:et, faroese:fo, finnish:fi, flemish:nl, french:fr, galician:gl, georgian:ka,
german:de, greek:el, gujarati:gu, haitian:ht, haitian creole:ht, hausa:ha, hawaiian:haw,
hebrew:he, hindi:hi, hungarian:hu, icelandic:is, indonesian:id, italian:it, japanese:ja,
javanese:jw, kannada:kn, kazakh:kk, khmer:km, korean:ko, lao:lo, latin:la, latvian:lv,
letzeburgesch:lb, lingala:ln, lithuanian:lt, luxembourgish:lb, macedonian:mk, malagasy:mg,
malay:ms, malayalam:ml, maltese:mt, mandarin:zh, maori:mi, marathi:mr, moldavian:ro, moldovan:ro,
mongolian:mn, myanmar:my, nepali:ne, norwegian:no, nynorsk:nn, occitan:oc, panjabi:pa, pashto:ps,
persian:fa, polish:pl, portuguese:pt, punjabi:pa, pushto:ps, romanian:ro, russian:ru, sanskrit:sa,
serbian:sr, shona:sn, sindhi:sd, sinhala:si, sinhalese:si, slovak:sk, slovenian:sl, somali:so,
spanish:es, sundanese:su, swahili:sw, swedish:sv, tagalog:tl, tajik:tg, tamil:ta, tatar:tt,
telugu:te, thai:th, tibetan:bo, turkish:tr, turkmen:tk, ukrainian:uk, urdu:ur, uzbek:uz,
valencian:ca, vietnamese:vi, welsh:cy, yiddish:yi, yoruba:yo
"""


def decoding_settings(generation: Settings) -> dict[str, Any]:
    for key, neutral in _REFUSED.items():
        if generation.get(key) not in (None, neutral):
            raise Unsupported(
                f"{generation.source} has {key}={generation[key]!r}, which harken's search lacks. "
                "Remove it"
            )
    settings = {key: generation[key] for key in _NEEDED} | {k: generation.get(k) for k in _OBEYED}
    if not generation.get("is_multilingual", True):
        return settings | dict.fromkeys(("lang_to_id", "language", "task"))
    # Older configurations give the language and the task as the tokens that begin a text.
    forced = [token for _, token in generation.get("forced_decoder_ids") or ()]
    for key, table in (("language", "lang_to_id"), ("task", "task_to_id")):
        names = (name for name, token in (settings[table] or {}).items() if token in forced)
        settings[key] = settings[key] or next(names, None)
    if settings["language"] is not None:
        name = str(settings["language"]).lower().strip("<|>")
        settings["language"] = dict(re.findall(r"(\w[\w ]*):(\w+)", _NAMES)).get(name, name)
        if f"<|{settings['language']}|>" not in (settings["lang_to_id"] or ()):
            raise Unsupported(
                f"{generation.source} names a language that it has no token for: {name}"
            )
    return settings
