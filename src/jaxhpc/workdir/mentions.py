"""What a task's frozen files and arguments say about the paths that it will use."""

import os
import re
from collections.abc import Iterable
from functools import cached_property

_HOME_FOLDER = re.compile(rb"~/|\$\{?HOME\b|\bhome\(\)")
_WORDS_APART = bytes(byte if byte > 127 or chr(byte).isalnum() else ord(" ") for byte in range(256))
_ABSOLUTE_PATH = re.compile(rb"""/(?<=[\s"'=]/)(?!dev/|proc/)[\w.-]+/[\w./+-]+""")
_NAME_OF_AN_OUTPUT = re.compile(
    rb"""(?i)(?<![a-z])(out|outputs?|results?|ckpts?|checkpoints?|save|(out|work|log|model|run|exp)_?dir)(?![a-z])"""
    rb"""[\w-]*["']?[\s=:,]+(default=|Path\()?f?["']?$"""
)


class Mentions:
    def __init__(self, texts: Iterable[bytes]) -> None:
        self._text = b"\n".join(texts)

    def may_name(self, folder: str) -> bool:
        """Says whether the work may use this folder's absolute path."""
        return os.fsencode(folder) in self._text or bool(_HOME_FOLDER.search(self._text))

    def has_word(self, name: str) -> bool:
        """Says whether the work may name a file or folder that is so called."""
        words = os.fsencode(name).translate(_WORDS_APART).split()
        return bool(words) and self._words.issuperset(words)

    @cached_property
    def _words(self) -> set[bytes]:
        variables = (value for value in os.environb.values() if b"../" in value)
        return set(b" ".join([self._text, *variables]).translate(_WORDS_APART).split())

    def absolute_outputs(self) -> list[str]:
        """Lists the paths that are given under a name such as `--workdir` or `ckpt_dir`."""
        text, paths = self._text, []
        for found in _ABSOLUTE_PATH.finditer(text):
            if _NAME_OF_AN_OUTPUT.search(text[max(0, found.start() - 60) : found.start()]):
                paths.append(os.path.realpath(os.fsdecode(found[0])))
        return paths
