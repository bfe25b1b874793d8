"""Makes a failing case as small as it can while it fails in the same way."""

import re
from dataclasses import fields, replace

from tests.fuzzer.check import Setup, check, kind_of

_MOST_TRIES = 60


def shrink(case, fault, check=check):
    """Returns the smallest case that it found, and that one's fault."""
    tried = {case}
    while len(tried) < _MOST_TRIES:
        for smaller in (smaller for smaller in _smaller(case) if smaller not in tried):
            tried.add(smaller)
            if kind_of(found := check(smaller).fault) == kind_of(fault):
                case = smaller
                fault = found
                break
        else:
            break
    return case, fault


def _smaller(case):
    step = case.step
    for i in reversed(range(len(case.calls)) if len(case.calls) > 1 else ()):
        yield replace(case, calls=_without(case.calls, i))
    for i in reversed(range(len(step.lines))):
        yield replace(case, step=_tidied(step, _without(step.lines, i), step.results))
    for i in range(len(step.results)):
        yield replace(case, step=_tidied(step, step.lines, _without(step.results, i)))
    for field in fields(Setup):
        if getattr(case.setup, field.name) != field.default:
            yield replace(case, setup=replace(case.setup, **{field.name: field.default}))
    for i, call in enumerate(case.calls):
        for plainer in replace(call, sharing="none"), replace(call, changed=()):
            yield replace(case, calls=(*case.calls[:i], plainer, *case.calls[i + 1 :]))


def _without(items, position):
    return (*items[:position], *items[position + 1 :])


def _tidied(step, lines, results):
    """Without the lines and results that use a name which is gone, and without the arguments that nothing uses."""
    known = {argument.name for argument in step.arguments}
    kept = []
    for line in lines:
        assigned = {name for names in re.findall(r"^\s*([\w, ]+) = ", line, re.M) for name in names.split(", ")}
        if _names(line) <= known | assigned:
            known |= assigned
            kept.append(line)
    results = tuple(name for name in results if name in known)
    used = _names(" ".join([*kept, *results]))
    return replace(
        step,
        arguments=tuple(argument for argument in step.arguments if argument.name in used),
        lines=tuple(kept),
        results=results,
    )


def _names(text):
    return set(re.findall(r"(?<![\w.])(?:h|out|old|start|end|data|weight|state|slots|labels|bounds|codes)\d+\b", text))
