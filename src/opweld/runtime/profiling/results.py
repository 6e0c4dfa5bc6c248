"""A profile as users get it: a table, and a page."""

import html
import os

from rich import box
from rich.console import Group
from rich.table import Column, Table
from rich.text import Text

from opweld.process.files import replacing
from opweld.runtime.profiling.page import render_page
from opweld.runtime.profiling.records import Measurements
from opweld.runtime.profiling.units import duration, quantity, share
from opweld.runtime.report import plain_text, short_places


class Profile(Measurements):
    def html(self) -> str:
        """One page that needs no other file, and has no script."""
        return render_page(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the page."""
        with replacing(path) as file:
            file.write(self.html().encode(errors="replace"))

    def _repr_html_(self) -> str:
        # In a frame, so that the page's styles and the notebook's leave each other alone.
        page = html.escape(render_page(self, framed=True))
        return f'<iframe sandbox srcdoc="{page}" style="width:100%;height:720px;border:0"></iframe>'

    def __rich__(self) -> Group:
        if not any(module for kernel in self.kernels for module in kernel.modules):
            return Group(self._kernel_table())
        numbers = (Column(name, justify="right") for name in ("Time", "Share"))
        table = Table("Module", *numbers, box=box.SIMPLE_HEAD)
        for name, seconds in self.modules.items():
            table.add_row(Text(name), duration(seconds), share(seconds / self.seconds))
        return Group(self._kernel_table(), table)

    def _kernel_table(self) -> Table:
        caption = (
            f"{duration(self.seconds)} in {len(self.kernels)} kernels; threads: {self.threads}, "
            f"bandwidth: {quantity(self.bandwidth, 'B/s')}, peak: {quantity(self.peak, 'FLOP/s')}"
        )
        names = "Time", "Predicted", "Share", "Bytes", "Of bandwidth", "FLOPs", "Of peak"
        numbers = [Column(name, justify="right", no_wrap=True) for name in names]
        columns = [Column("Kernel", overflow="fold"), *numbers, Column("Ops"), Column("Where")]
        table = Table(*columns, caption=caption, box=box.SIMPLE_HEAD, collapse_padding=True)
        for kernel in self.kernels:
            cells = (
                *(
                    kernel.name,
                    duration(kernel.seconds),
                    duration(kernel.predicted_seconds) if kernel.code else "",
                ),
                share(kernel.seconds / self.seconds),
                *(quantity(kernel.bytes, "B"), share(kernel.bandwidth_share)),
                *(quantity(kernel.flops), share(kernel.peak_share)),
                *(kernel.summary, short_places(kernel.sources)),
            )
            # Text, not str, which rich would read as markup.
            table.add_row(*map(Text, cells))
        return table

    def __repr__(self) -> str:
        return plain_text(self, width=140)
