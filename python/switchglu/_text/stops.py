"""Strings to find in text that comes in pieces."""

from collections.abc import Collection, Sequence

from .marks import any_of

MAX_STOPS = 16
MAX_STOP_LENGTH = 256
_FIRST_SURROGATE = 0xD800


class Stops:
    """Passes text on up to the stop that ends first, however the text is cut into pieces.

    A stop may also spell `textless` tokens. Each of those is then matched as a lone surrogate,
    which no decoded text holds, so that a stop matches either all of the token or none of it.
    """

    def __init__(self, stops: Sequence[str], textless: Collection[str] = ()) -> None:
        if len(stops) > MAX_STOPS:
            raise ValueError(f"stop has {len(stops)} strings: expected at most {MAX_STOPS}")
        for stop in stops:
            if not 1 <= len(stop) <= MAX_STOP_LENGTH:
                raise ValueError(
                    f"a stop string has {len(stop)} characters: expected 1 to {MAX_STOP_LENGTH}"
                )
        spelled = {token for token in textless if any(token in stop for stop in stops)}
        self._symbols = {token: chr(code) for code, token in enumerate(spelled, _FIRST_SURROGATE)}
        self._hide_symbols = dict.fromkeys(map(ord, self._symbols.values()))
        tokens = any_of(spelled)
        self._stops = {*stops, *(tokens.sub(lambda m: self._symbols[m[0]], s) for s in stops)}
        self._held = ""
        self.is_found = False

    def add(self, piece: str) -> str:
        """Holds back an ending that may be the start of a stop."""
        if self.is_found:
            return ""
        text = self._held + piece
        spans = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if spans:
            _, start = min(spans)
            self._held, self.is_found = "", True
        else:
            start = next(at for at in range(len(text) + 1) if self._may_start(text[at:]))
            self._held = text[start:]
        return text[:start].translate(self._hide_symbols)

    def add_textless(self, token: str) -> str:
        return self.add(self._symbols.get(token, ""))

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held.translate(self._hide_symbols)

    def _may_start(self, ending: str) -> bool:
        return not ending or any(stop.startswith(ending) for stop in self._stops)
