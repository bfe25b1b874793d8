"""A schedule is a strategy with its choices made. For a problem it gives a candidate, which is a list of steps."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

from ..analysis.problem import Cost, Estimate, Problem
from ..codegen.config import Config
from ..codegen.steps import KernelStep, Step, StepRole
from ..errors import Cause, Refusal
from ..families import configs_for
from ..targets import Target


class Search(NamedTuple):
    """What a strategy can ask of the search, for a region that it has split off."""

    schedules: Callable[[Problem], Iterable["Schedule"]]  # all that the strategies offer
    planned: Callable[[Problem], "Schedule"]  # the best of them


@dataclass(frozen=True)
class Schedule:
    """One way to run a region, as plans and tuning files hold it. Each strategy is a subclass.

    Every schedule is right at every size; only its speed varies. For example, this one has three kernels:

        SeparateNorm(parts=(SplitK(Gemm((16, 64, 128), split_k=4)),))
    """

    strategy: ClassVar[str]  # as tuning files and reports name it
    trait: ClassVar[str] = ""  # a phrase that tells its description from that of the same kernel alone
    is_rival: ClassVar[bool] = False  # it is the plain way to do the work, so it is always timed, and keeps a tie

    kernel: Config | None = None  # of the kernel that multiplies
    parts: "tuple[Schedule, ...]" = ()  # or else, of each region that the strategy splits off

    @classmethod
    def refusal(cls, problem: Problem) -> Refusal | None:
        """Why the strategy can't run the problem."""
        return None

    @classmethod
    def offers(cls, problem: Problem, search: Search) -> Iterable["Schedule"]:
        """The schedules that are worth ranking, for a problem that the strategy doesn't refuse."""
        raise NotImplementedError

    def steps(self, problem: Problem) -> Iterable[Step]:
        """All that one call does, in order."""
        raise NotImplementedError

    def is_valid(self, problem: Problem) -> bool:
        """Whether a schedule from a tuning file is right for the problem, even if the strategy no longer offers it."""
        return False

    def candidate(self, problem: Problem) -> "Candidate":
        return Candidate(self, tuple(self.steps(problem)))

    @property
    def configs(self) -> list[Config]:
        """The configs of all its kernels that multiply."""
        return [self.kernel] if self.kernel else [config for part in self.parts for config in part.configs]

    @property
    def config(self) -> Config:
        """The config of its first kernel that multiplies."""
        return self.kernel or self.parts[0].config

    @property
    def needs_alignment(self) -> bool:
        return any(config.needs_alignment for config in self.configs)

    def refinements(self, target: Target) -> list[Self]:
        """The variations that max-autotune times. There are none where several kernels multiply."""
        if self.kernel:
            return [replace(self, kernel=config) for config in self.kernel.refinements(target)]
        refined = self.parts[0].refinements(target) if len(self.parts) == 1 else []
        return [replace(self, parts=(part,)) for part in refined]

    @property
    def kind(self) -> str:
        """The word for it in reports and in kernels' names, such as "tiled" or "vendor"."""
        return self.config.kind

    def why(self, problem: Problem, cost: Cost, rivals: int) -> str:
        """Why it is the best of so many candidates."""
        return self.config.why(problem, cost, rivals)

    def describe(self, *more: str) -> str:
        inner = [self.kernel] if self.kernel else self.parts
        return " then ".join(part.describe(*more, *filter(None, [self.trait])) for part in inner) or self.strategy

    def __str__(self) -> str:
        return self.describe()


class Candidate(NamedTuple):
    schedule: Schedule
    steps: tuple[Step, ...]

    @property
    def product(self) -> KernelStep | None:
        """Its first kernel that multiplies. There is none if the library does that."""
        for step in self.steps:
            if isinstance(step, KernelStep) and step.role is StepRole.MULTIPLY:
                return step
        return None

    @property
    def estimate(self) -> Estimate:
        """The estimate of its first kernel that multiplies."""
        product = self.product
        assert product and product.estimate
        return product.estimate

    @property
    def seconds(self) -> float:
        """The sum of its steps' predicted times."""
        return sum([step.seconds for step in self.steps])


class Fused(Schedule):
    """The whole region in one kernel."""

    strategy = "fused"

    @classmethod
    def refusal(cls, problem: Problem) -> Refusal | None:
        return Refusal(Cause.STRUCTURE, "its reduction spans tiles") if problem.region.carried else None

    @classmethod
    def offers(cls, problem: Problem, search: Search) -> Iterable[Schedule]:
        return map(cls, configs_for(problem))

    def steps(self, problem: Problem) -> Iterable[Step]:
        return [KernelStep(StepRole.MULTIPLY, problem.region, self.config, estimate=self.config.estimate(problem))]

    def is_valid(self, problem: Problem) -> bool:
        return self.kernel is not None and not self.refusal(problem) and self.kernel.is_valid(problem)
