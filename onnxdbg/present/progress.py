"""What long work shows while it goes on: its activity, and the faults that it has confirmed so far."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Sequence
from functools import partial
from html import escape

from onnxdbg.base.phrases import count, printable
from onnxdbg.base.records import Finding
from onnxdbg.present.summary import title

QUIET_SECONDS = 1.5
REFRESH_SECONDS = 0.3
MOST_FAULTS = 12  # under a cell


class Progress:
    """A context manager that shows nothing until the work turns out to be long, and clears up after itself."""

    def __init__(self, enabled: bool, *, lists_faults: bool = True) -> None:
        self._enabled, self._lists_faults = enabled, lists_faults
        self._began = time.monotonic()
        self._due = self._began + QUIET_SECONDS
        self._thread = threading.current_thread()
        self._display: _Cell | _Terminal | None = None
        self._faults: dict[object, Finding] = {}
        self._state: tuple[str, float | None] = ("searching", None)

    def show(self, activity: str, conversions: int) -> None:
        """For a search, which cannot know how much is left, and so gets no bar."""
        seconds = time.monotonic() - self._began
        self._update(f"{printable(activity):.70} ({count(conversions, 'conversion')}, {seconds:.0f} s)", None)

    def advance(self, share: float, text: str) -> None:
        """For work that knows which share of it is done."""
        self._update(text, min(share, 1))

    def found(self, finding: Finding) -> None:
        if not self._lists_faults:
            return
        self._faults.setdefault(finding.repeat_key or title(finding), finding)
        self._due = min(self._due, self._began + QUIET_SECONDS)
        self._update(*self._state)

    def finished(self, line: str, html: str) -> None:
        """A row of a table: its text, and the HTML of all rows so far."""
        if self._enabled:
            self._display = self._display or (_Cell() if in_kernel() else _Terminal())
            self._display.add_row(line, html)
            self._due = 0
            self._update(*self._state)

    def close(self, interrupted: bool = False) -> None:
        """An interrupted search returns no report, so its faults stay on show."""
        if self._display is not None:
            self._display.close(list(self._faults.values()) if interrupted else None)

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, *_: object) -> None:
        if isinstance(error, KeyboardInterrupt):
            # IPython prints these lines in place of a traceback. A lambda could not be pickled.
            vars(error)["_render_traceback_"] = partial(list, ["KeyboardInterrupt: onnxdbg was stopped."])
        self.close(interrupted=kind is not None)

    def _update(self, text: str, share: float | None) -> None:
        self._state, now = (text, share), time.monotonic()
        if not self._enabled or now < self._due or threading.current_thread() is not self._thread:
            return
        self._due = now + REFRESH_SECONDS
        self._display = self._display or (_Cell() if in_kernel() else _Terminal())
        self._display.draw(f"onnxdbg: {text}", share, list(self._faults.values()))


class _Cell:
    """One output that is rewritten in place. A widget would leave an error behind in the saved notebook."""

    def __init__(self) -> None:
        from IPython.display import display

        self._handle = display({"text/plain": ""}, raw=True, display_id=True)
        self._table = ""

    def add_row(self, line: str, html: str) -> None:
        self._table = html

    def draw(self, text: str, share: float | None, faults: Sequence[Finding]) -> None:
        bar = "" if share is None else f'<progress value="{share:.3f}"></progress> '
        lines = [f'{bar}<span style="opacity:0.7">{escape(text)}</span>']
        lines += [f"<b>✕ {escape(title(f))}</b> {escape(_first_line(f))}" for f in faults[:MOST_FAULTS]]
        if len(faults) > MOST_FAULTS:
            lines.append(f"and {count(len(faults) - MOST_FAULTS, 'more fault')}")
        classes = "onnxdbg-progress tex2jax_ignore mathjax_ignore"
        markup = (
            f'<div class="{classes}" style="overflow-wrap:anywhere">{"<br>".join(lines)}{self._table}</div>'
        )
        plain = "\n".join([text, *map(_fault_line, faults[:MOST_FAULTS])])
        self._handle.update({"text/html": markup, "text/plain": plain}, raw=True)

    def close(self, kept: Sequence[Finding] | None) -> None:
        if kept:
            self.draw("onnxdbg: the search was stopped. It had confirmed these faults:", None, kept)
        elif kept is not None and self._table:
            self.draw("onnxdbg: the comparison was stopped. It had finished these rows:", None, [])
        else:
            self._handle.update({"text/plain": ""}, raw=True)


class _Terminal:
    """A line on standard error, if that is a terminal, with each fault printed above it."""

    def __init__(self) -> None:
        from tqdm import tqdm

        hidden = not (sys.stderr and sys.stderr.isatty())
        self._bar = tqdm(total=1, leave=False, disable=hidden, bar_format="{desc}", dynamic_ncols=True)
        self._printed = 0

    def add_row(self, line: str, html: str) -> None:
        if sys.stderr:  # a log gets these too, since a whole table can take many minutes
            self._bar.write(f"onnxdbg: {line}", sys.stderr)

    def draw(self, text: str, share: float | None, faults: Sequence[Finding]) -> None:
        if self._bar.disable:
            return
        for finding in faults[self._printed :]:
            self._bar.write(f"onnxdbg: found {_fault_line(finding)}", sys.stderr)
        self._printed = len(faults)
        self._bar.n, self._bar.bar_format = share or 0, "{desc}" if share is None else "{bar} {desc}"
        self._bar.set_description_str(text)

    def close(self, kept: Sequence[Finding] | None) -> None:
        self._bar.close()


def in_kernel() -> bool:
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


def _first_line(finding: Finding) -> str:
    return finding.message.partition("\n")[0][:300]


def _fault_line(finding: Finding) -> str:
    return printable(f"{title(finding)}. {_first_line(finding)}")
