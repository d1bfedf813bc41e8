"""What `mosaic_passes.analysis.slots` tells from the IR, for a kernel that has only a jaxpr."""

import collections
import enum
from collections.abc import Iterator
from typing import Any

import jax
from jax._src import core as jax_core

# For each copy, the number of its operand in SMEM, and its parameters that describe the transforms.
_COPIES = {"copy_gmem_to_smem": 1, "copy_smem_to_gmem": 0}
_TREES = "src_transforms_treedef", "dst_transforms_treedef"


class _Course(enum.IntEnum):
    """How a value changes while the kernel runs."""

    FIXED = 0
    COUNTS = 1
    CYCLES = 2


def staged_refs(jaxpr: Any) -> set[Any]:
    """The variables of `run_scoped` whose first dimension counts the stages of a pipeline."""
    uses = collections.defaultdict(list)
    for ref, use in _copies(jaxpr, {}, {}):
        uses[ref].append(use)
    return {ref for ref, found in uses.items() if _are_stages(found)}


def _are_stages(uses: list[Any]) -> bool:
    fixed = [use for use in uses if isinstance(use, tuple)]
    cycles = any(use is _Course.CYCLES for use in uses)
    return None not in uses and (cycles or len(set(fixed)) < len(fixed))


def _copies(jaxpr: Any, refs: dict[Any, Any], courses: dict[Any, _Course]) -> Iterator[Any]:
    """Each copy's ref, and how it indexes that. `refs` leads from a variable to its origin."""

    def course(atom: Any) -> _Course:
        return courses.get(atom, _Course.FIXED) if isinstance(atom, jax_core.Var) else _Course.FIXED

    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, equation.invars
        if name in _COPIES:
            ref, index = operands[_COPIES[name]], _first_index(equation, _COPIES[name])
            if isinstance(index, jax_core.Var):
                use: Any = course(index)
            else:
                use = None if index is None else (name, str(getattr(index, "val", index)))
            yield refs.get(ref, ref), use
        results = list(map(course, operands))
        for inner in jax_core.jaxprs_in_params(equation.params):
            taken = inner.constvars if name == "run_scoped" else [*inner.constvars, *inner.invars]
            for variable, atom in zip(reversed(taken), reversed(operands), strict=False):
                courses[variable] = course(atom)
                if isinstance(atom, jax_core.Var):
                    refs[variable] = refs.get(atom, atom)
            for variable in inner.invars[_fixed_operands(equation) :] * (name in ("scan", "while")):
                courses[variable] = max(course(variable), _Course.COUNTS)
            yield from _copies(inner, refs, courses)
            results += map(course, inner.outvars)
        most = max(results, default=_Course.FIXED)
        wraps = most and name in ("rem", "and")
        courses.update(dict.fromkeys(equation.outvars, _Course.CYCLES if wraps else most))


def _fixed_operands(loop: Any) -> int:
    """They come before those that the body hands to its next step."""
    body = loop.params.get("body_jaxpr") or loop.params.get("jaxpr")
    return len(body.invars) - len(body.outvars) if body else 0


def _first_index(copy: Any, side: int) -> Any:
    """None unless the copy takes one entry of its buffer's first dimension."""
    trees = [copy.params[name] for name in _TREES]
    before = len(copy.invars) - sum(
        tree.num_leaves for name, tree in copy.params.items() if name.endswith("_treedef") and tree
    )
    first = before - bool(copy.params.get("has_user_predicate")) + side * trees[0].num_leaves
    transforms = jax.tree.unflatten(trees[side], copy.invars[first:][: trees[side].num_leaves])
    indices = next((each.indices for each in transforms if hasattr(each, "indices")), None)
    return indices[0] if indices and not hasattr(indices[0], "size") else None
