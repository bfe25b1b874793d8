"""Shows what a change does to the kernels of the benchmark and of gpu-check.

    python -m tests.replay main                    # from main to the working tree
    python -m tests.replay v1 v2 --only 'gpu-check:*' --target sm_90

Each side plans every program with its own code, and records each candidate that max-autotune would time, with its
launch and its kernels. Kernels whose source and options are the same get the same machine code from Triton. Any others
are compiled, and their machine code is compared. A commit's record is kept under `build/replay`.
The status is 1 if anything that a GPU would run has changed.
"""

import argparse
import ast
import difflib
import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from fnmatch import fnmatchcase
from pathlib import Path

import triton
import triton.language as tl

from tests.programs.shipped import PROGRAMS, timed_candidates
from torch_mma_backend.codegen.parameters import Role
from torch_mma_backend.compat.compiler import assembly_of, compile_kernel
from torch_mma_backend.runtime.module import _execute
from torch_mma_backend.tools.workloads.program import NotOnTarget

CHECKOUT = Path(__file__).parents[1]
TARGETS = "sm_90", "gfx942", "gfx1100"
_DEBUG_LINES = re.compile(r"^\s*(\.loc|\.file|\.cfi|;|//|[$.]L__?(tmp|func)|\.Ltmp).*\n|\s*(//|; ).*", re.MULTILINE)


def record(pattern, targets):
    """For each range of each region: its candidates in order, by their descriptions."""
    ranges = {}
    for name in filter(lambda name: fnmatchcase(name, pattern), PROGRAMS):
        for target in targets:
            try:
                specs = PROGRAMS[name](target)
            except NotOnTarget:
                continue
            for i, spec in enumerate(specs):
                ranges |= record_region(f"{name} on {target}, region {i}", spec)
    return ranges


def record_region(name, spec):
    ranges = {}
    for variant, schedule, module in timed_candidates(spec):
        ranges.setdefault(f"{name} {variant.condition}".strip(), {})[str(schedule)] = _candidate(module, schedule)
    return ranges


def _candidate(module, schedule):
    """Its launch, then that of its fallback for misaligned calls, and the kernels of both."""
    source = module.generated.source
    functions = {node.name: ast.unparse(node) for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)}
    launch = module.generated.launches[schedule]
    launches = [launch, *([launch.fallback] if launch.fallback else [])]
    kernels = [module.namespace[kernel.name] for launch in launches for kernel in launch.kernels]
    host = "\n".join(functions[launch.name] for launch in launches)
    for i, name in enumerate([*(launch.name for launch in launches), *(loaded.kernel.name for loaded in kernels)]):
        host = re.sub(rf"\b{name}\b", f"function{i}", host)
    return {"launch": host, "kernels": [_kernel(loaded, functions) for loaded in kernels]}


def _kernel(loaded, functions):
    """All that Triton is given. The name says only which range came first in its file, so it is left out."""
    kernel = loaded.kernel
    code = functions[kernel.name].replace(kernel.name, "kernel")
    helpers = [text for name, text in functions.items() if "triton.jit" in text and re.search(rf"\b{name}\b", code)]
    roles = {role: [each.name for each in kernel.parameters if each.role is role] for role in Role}
    return {
        "source": "\n".join([*helpers, code]),
        "target": kernel.context.target.name,
        "signature": loaded.signature(False),
        "indices": roles[Role.INDEX],
        "aligned": roles[Role.POINTER] + roles[Role.STRIDE],
        "small": [] if kernel.context.always_wide else roles[Role.POINTER],
        "options": kernel.options,
    }


def machine_code(kernel):
    """A recorded kernel's PTX or AMDGCN, without what only names lines of the source."""
    imports = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n"
    function = _execute("replayed", imports + kernel["source"])["kernel"]
    constants = dict.fromkeys(kernel["indices"], tl.int32)
    compiled = compile_kernel(
        function,
        kernel["target"],
        kernel["signature"],
        constants,
        kernel["aligned"],
        kernel["small"],
        kernel["options"],
    )
    return _DEBUG_LINES.sub("", re.split(r"\.section\s+\.debug", assembly_of(compiled))[0])


def compare(before, after, show_diffs=False):
    """Yields the kind of each finding, where it is, and what there is to say of it."""
    for name in dict.fromkeys([*before, *after]):
        old = before.get(name, {})
        new = after.get(name, {})
        if list(old) != list(new):
            lines = [line for line in difflib.ndiff(list(old), list(new)) if line[0] in "+-"]
            yield "other plan" if _planned(old) != _planned(new) else "other candidates", name, "\n".join(lines)
        for schedule in (schedule for schedule in old if schedule in new):
            for kind, texts in _differences(old[schedule], new[schedule]):
                diff = difflib.unified_diff(*map(str.splitlines, texts), lineterm="") if show_diffs and texts else ()
                yield kind, f"{name}: {schedule}", "\n".join(diff)


def _planned(candidates):
    return next((schedule for schedule in candidates if "vendor" not in schedule), None)


def _differences(old, new):
    if old["launch"] != new["launch"]:
        yield "other launch", (old["launch"], new["launch"])
    for ours, theirs in zip(old["kernels"], new["kernels"], strict=False):
        if ours == theirs:
            yield "same source", ()
        elif machine_code(ours) == machine_code(theirs):
            yield "same machine code", ()
        else:
            yield "other machine code", (ours["source"], theirs["source"])


def record_of(commit, pattern, targets):
    """Runs that commit's own copy of this file, in a process of its own."""
    commit = _git("rev-parse", "--verify", "--end-of-options", f"{commit}^{{commit}}").decode().strip()
    settings = hashlib.sha256(repr((pattern, list(targets), triton.__version__)).encode()).hexdigest()[:8]
    file = CHECKOUT / "build" / "replay" / f"{commit}-{settings}.json"
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run(["tar", "-x", "-C", folder], input=_git("archive", commit), check=True)
            command = [sys.executable, "-m", "tests.replay", "--record", file, "--only", pattern, "--target", *targets]
            subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": folder}, check=True)
    return json.loads(file.read_text())


def _git(*words):
    return subprocess.run(["git", *words], cwd=CHECKOUT, stdout=subprocess.PIPE, check=True).stdout


def main(words=None):
    parser = argparse.ArgumentParser("python -m tests.replay", description=__doc__.partition("\n")[0])
    parser.add_argument("before", nargs="?", default="HEAD", help="a commit (default: HEAD)")
    parser.add_argument("after", nargs="?", help="a commit (default: the working tree)")
    parser.add_argument("--only", default="*", help="a pattern of programs, such as 'bench:llama*'")
    parser.add_argument("--target", nargs="+", default=TARGETS)
    parser.add_argument("--diff", action="store_true", help="show how each source or launch differs")
    parser.add_argument("--record", type=Path, help="only write this checkout's record to a file")
    args = parser.parse_args(words)
    if not any(fnmatchcase(name, args.only) for name in PROGRAMS):
        parser.error(f"no program matches {args.only!r}")
    if args.record:
        args.record.write_text(json.dumps(record(args.only, args.target)))
        return 0
    before = record_of(args.before, args.only, args.target)
    after = record_of(args.after, args.only, args.target) if args.after else record(args.only, args.target)
    counts = Counter()
    for kind, where, details in compare(before, after, args.diff):
        counts[kind] += 1
        if kind.startswith("other"):
            print(f"{kind}: {where}\n{details}".strip())
    print(f"{len(after)} ranges of sizes: {', '.join(f'{count} {kind}' for kind, count in counts.most_common())}")
    return int(any(kind.startswith("other") for kind in counts))


if __name__ == "__main__":
    sys.exit(main())
