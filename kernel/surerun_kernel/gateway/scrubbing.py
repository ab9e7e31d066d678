"""What a backend says, made fit to pass on: without the credentials that it was shown, and of bounded size."""

import base64
import re
from collections.abc import Iterable
from html.entities import codepoint2name

_MASK = "[credential]"
_LONGEST_SPELLING = 8  # of one character, as in `&#x002F;`
_SHORTEST_FRAGMENT = 8


class Scrubber:
    def __init__(self, secrets: Iterable[str] = ()) -> None:
        forms = {form for secret in secrets if secret for form in (secret, *_inside_base64(secret))}
        longest_first = sorted(forms, key=len, reverse=True)
        self._pattern = re.compile("|".join("".join(map(_spellings, form)) for form in longest_first) or "(?!)")
        self.margin = _LONGEST_SPELLING * max(map(len, forms), default=0)
        """How far to read past a cut, in order to see a secret that straddles it."""

    def finds(self, text: str) -> bool:
        return bool(self._pattern.search(text))

    def clean(self, text: str, *, whole: bool = True) -> str:
        """Text that is not whole loses its last `margin` characters, which may be the start of a secret."""
        if not self.margin:
            return text
        end = len(text) if whole else max(len(text) - self.margin, 0)
        kept, position = [], 0
        for found in self._pattern.finditer(text):
            if found.start() >= end:
                break
            kept += [text[position : found.start()], _MASK]
            position = found.end()
        return "".join([*kept, text[position:end]])

    def result(self, text: str, limit: int, *, whole: bool = True) -> str:
        """At most `limit` bytes of the text, and a note if there was more."""
        text = self.clean(text, whole=whole)
        data = text.encode()
        if whole and len(data) <= limit:
            return text
        return (
            f"{data[:limit].decode(errors='ignore')}\n[The result was cut here, after {min(len(data), limit)} bytes.]"
        )

    def quote(self, text: str, *, whole: bool = True) -> str:
        """Short enough for an error's message."""
        return self.clean(text, whole=whole)[:2000].encode(errors="replace").decode()


def _spellings(character: str) -> str:
    """As itself, and as URLs, JSON and HTML escape it, also when one is quoted inside another."""
    if character.isalnum():
        return character
    code = ord(character)
    ways = [rf"%(?:25)?{code:02x}", rf"\\{{1,2}}u{code:04x}", rf"&#0{{0,2}}{code};", rf"&#x0{{0,2}}{code:x};"]
    if name := "apos" if character == "'" else codepoint2name.get(code):
        ways.append(f"&{name};")
    ways += [r"\+"] * (character == " ")
    backslashes = r"\\{0,3}" if character in "\"'/\\" else ""
    return f"(?i:{'|'.join(ways)}|{backslashes}{re.escape(character)})"


def _inside_base64(secret: str) -> list[str]:
    """The characters that depend on the secret alone, at each of the three offsets where it can start."""
    fragments = [
        encode(b"\0" * offset + secret.encode()).decode()[(offset * 8 + 5) // 6 : (offset + len(secret)) * 8 // 6]
        for offset in range(3)
        for encode in (base64.b64encode, base64.urlsafe_b64encode)
    ]
    return [fragment for fragment in fragments if len(fragment) >= _SHORTEST_FRAGMENT]
