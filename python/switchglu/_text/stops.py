"""Strings to find in text that comes in pieces."""

from collections.abc import Sequence

MAX_STOPS = 16
MAX_STOP_LENGTH = 256


class Stops:
    """Passes text on up to the stop that ends first, however the text is cut into pieces."""

    def __init__(self, stops: Sequence[str]) -> None:
        if len(stops) > MAX_STOPS:
            raise ValueError(f"stop has {len(stops)} strings: expected at most {MAX_STOPS}")
        for stop in stops:
            if not 1 <= len(stop) <= MAX_STOP_LENGTH:
                raise ValueError(
                    f"a stop string has {len(stop)} characters: expected 1 to {MAX_STOP_LENGTH}"
                )
        self._stops = stops
        self._held = ""
        self.rest: str | None = None  # What came after the stop, once there was one.

    def add(self, piece: str) -> str:
        """Holds back an ending that may be the start of a stop."""
        if self.rest is not None:
            self.rest += piece
            return ""
        text = self._held + piece
        spans = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if spans:
            end, start = min(spans)
            self._held, self.rest = "", text[end:]
        else:
            start = next(at for at in range(len(text) + 1) if self._may_start(text[at:]))
            self._held = text[start:]
        return text[:start]

    def skip(self, token: str) -> str:
        """Takes a control token that has no text. Only a stop that ends with all of it matches."""
        text = self._held + token
        ends_here = any(stop.endswith(token) and text.endswith(stop) for stop in self._stops)
        if self.rest is not None or not ends_here:
            return ""
        length = max(len(stop) for stop in self._stops if text.endswith(stop))
        self._held, self.rest = "", ""
        return text[:-length]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _may_start(self, ending: str) -> bool:
        return not ending or any(stop.startswith(ending) for stop in self._stops)
