"""The row statistics that a graph's prologues have asked for. Until a region numbers its own, ops name them here."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from torch.fx import Node

from ...ir.indexing import Access
from ...ir.program import Memory, Program, map_memory
from ...ir.region import Region, Statistic


class Statistics:
    def __init__(self) -> None:
        self._found: list[Statistic] = []
        self._numbers: dict[Statistic, int] = {}
        # How a reduction's result follows from statistics, by where its rows lie in b and m.
        self.results: dict[tuple[Node, Access], Program] = {}

    def __getitem__(self, number: int) -> Statistic:
        return self._found[number]

    def number(self, statistic: Statistic) -> int:
        """Equal statistics have one number, so the operands of Q, K and V are equal too."""
        if statistic not in self._numbers:
            self._numbers[statistic] = len(self._found)
            self._found.append(statistic)
        return self._numbers[statistic]

    def used_by(self, programs: Iterable[Program]) -> list[int]:
        """Those that the programs read, and those that these read, each after what it needs."""
        direct = {op.index or 0 for program in programs for op in program if op.kind == "statistic"}
        return sorted({*direct, *self.used_by(self[each].program for each in direct)}) if direct else []

    def programs_of(self, programs: Iterable[Program]) -> list[Program]:
        """The programs, followed by those of the statistics that they need."""
        programs = list(programs)
        return programs + [self[each].program for each in self.used_by(programs)]

    def tensors(self, programs: Iterable[Program]) -> list[str]:
        """The names of all that the programs and their statistics read."""
        memories = (op.memory for program in self.programs_of(programs) for op in program)
        return [memory.tensor for memory in memories if memory and memory.tensor]

    def numbered_in(self, region: Region, rename: Callable[[Memory], Memory]) -> Region:
        """The region with the statistics that it reads as its own, whose tensors `rename` gives the region's names."""
        used = self.used_by(region.programs)

        def renumber(program: Program) -> Program:
            return tuple(
                replace(op, index=used.index(op.index or 0)) if op.kind == "statistic" else op for op in program
            )

        own = (replace(self[each], program=renumber(map_memory(self[each].program, rename))) for each in used)
        sections = (
            replace(
                section,
                products=tuple(replace(each, lhs=renumber(each.lhs)) for each in section.products),
                epilogue=renumber(section.epilogue),
            )
            for section in region.sections
        )
        return replace(region, sections=tuple(sections), statistics=tuple(own))
