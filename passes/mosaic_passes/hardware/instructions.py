"""The PTX instructions that only some targets have, by the ISA's "Target ISA Notes"."""

import functools
import re

from mosaic_passes.hardware.targets import Feature, Target, lacks

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_OPCODE = re.compile(r"(?<![\w%$.])[a-z]\w*(?:\.[\w:]+)*")
# Each is looked for in one opcode. An earlier one says more about it than a later one.
_OPCODES = {
    Feature.LAUNCH_CONTROL: r"^clusterlaunchcontrol\.",
    Feature.TMEM_LOAD_REDUCE: r"^tcgen05\.ld\.red\.",
    Feature.MULTIMEM: r"^multimem\.",
    Feature.TMA: r"^cp\.(reduce\.)?async\.bulk|^fence\.proxy\.(async|tensormap)|\.tensormap\b"
    r"|^mbarrier.*\.(expect|complete)[._]tx|^mbarrier\.try[._]wait|^elect\.sync",
    Feature.CLUSTERS: r"^(barrier\.)?cluster\.|^mapa\.|^(st|red)\.async|[.:]cluster\b",
    Feature.SETMAXNREG: r"^setmaxnreg\.",
    Feature.STMATRIX: r"^stmatrix\b",
    Feature.DEPENDENT_LAUNCH: r"^griddepcontrol\b",
    Feature.FP4: r"^cvt\..*\.(e2m1|ue8m0|e2m3|e3m2)x2",
    Feature.FP8: r"^(cvt|mma)\..*\.(e4m3|e5m2)",
    Feature.WIDE_F64_MMA: r"^mma\..*\.m16n8k.*\.f64",
    Feature.WIDE_ATOMICS: r"^(red|atom)\..*\.(v[248]\.|bf16)",
    Feature.INTEGER_PAIRS: r"^(add|min|max)\..*[su]16x2",
    Feature.BF16_MATH: r"^(add|sub|mul|tanh|ex2)\..*\.bf16",
}


def without_comments(ptx: str) -> str:
    return _COMMENT.sub("", ptx)


@functools.lru_cache(maxsize=1024)
def unmet_needs(ptx: str, target: Target | None) -> tuple[tuple[Feature, str], ...]:
    """Each feature that `target` lacks and an instruction in `ptx` needs, with its opcode."""
    return tuple(
        (feature, opcode)
        for opcode in _OPCODE.findall(without_comments(ptx))
        for feature, pattern in _OPCODES.items()
        if lacks(target, feature) and re.search(pattern, opcode)
    )
