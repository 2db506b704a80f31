"""Our edits: unified diffs that have no context and only add lines, so that they hold none of vLLM's code."""

import re

_HUNK = re.compile(rb"^@@ -(\d+),0 \+\d+(?:,\d+)? @@.*\n((?:\+.*\n)+)", re.MULTILINE)


def insert(stock: bytes, diff: bytes) -> bytes:
    """`stock` with the diff's lines added. The caller's hash check catches a diff that is anything more."""
    lines = stock.splitlines(keepends=True)
    for after, added in reversed(_HUNK.findall(diff.replace(b"\r\n", b"\n"))):
        lines[int(after) : int(after)] = [line[1:] for line in added.splitlines(keepends=True)]
    return b"".join(lines)
