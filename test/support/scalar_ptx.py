"""Runs the PTX of a transfer kernel, one thread at a time.

It knows only the integer, memory and barrier instructions that those kernels use. Each thread
runs until it blocks, so a missing barrier shows as a read of memory that nothing has written.
"""

import collections
import itertools
import math
import operator
import re

import numpy as np

POISON = 0xA5
_PEER_WINDOW = 1 << 24  # A cluster address is (rank + 1) windows above the local one.
_GMEM_WINDOW = 1 << 32
_ARITHMETIC = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "mad": lambda a, b, c: a * b + c,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "min": min,
    "max": max,
    "rem": operator.mod,
    "bfe": lambda a, start, width: (a >> start) & ((1 << width) - 1),
}
_NO_EFFECT = ("fence", "tcgen05.fence", "barrier.cluster.arrive")


def _parse(ptx):
    """The instructions as (guard, opcode parts, operands), and where each label points."""
    body = re.sub(r"//.*", "", ptx[ptx.index("{", ptx.index(".entry")) : ptx.index("$L__func_end")])
    program, labels = [], collections.defaultdict(list)
    for line in (line.strip() for line in body.splitlines()):
        if line.endswith(":"):
            labels[line[:-1]].append(len(program))
        elif match := re.fullmatch(r"(?:@(\S+)\s+)?([a-z][\w.:]*)\s*(.*);", line):
            operands = re.findall(r"\{[^}]*\}|[^,\s][^,]*", match[3])
            program.append((match[1], match[2].split("."), operands))
    return program, labels


def _as(value, type_):
    width = 1 if type_ == "pred" else int(type_[1:])
    value &= (1 << width) - 1
    return value - (1 << width) if type_[0] == "s" and value >> (width - 1) else value


class _Barrier:
    def __init__(self, arrivals):
        self.arrivals, self.pending, self.bytes, self.phase = arrivals, arrivals, 0, 0

    def update(self, arrivals=0, expected_bytes=0):
        self.pending -= arrivals
        self.bytes += expected_bytes
        assert self.pending >= 0, "too many arrivals"
        if self.pending == self.bytes == 0:
            self.pending, self.phase = self.arrivals, self.phase + 1


class Cluster:
    def __init__(self, kernel, arrays):
        """`arrays` are the kernel's GMEM arguments, in the order of their first use."""
        self.program, self.labels = _parse(kernel.ptx)
        self.shape = [
            int(n) for n in re.search(r"reqnctapercluster (.*)", kernel.ptx)[1].split(",")
        ]
        self.threads = int(re.search(r"maxntid (\d+)", kernel.ptx)[1])
        self.gmem = [bytearray(array.tobytes()) for array in arrays]
        self.smem = [
            bytearray([POISON]) * kernel.resources.smem_bytes for _ in range(math.prod(self.shape))
        ]
        self.barriers = {}
        self.meetings = collections.defaultdict(dict)
        self.steps = 0

    def run(self):
        ids = itertools.product(range(len(self.smem)), range(self.threads))
        running = [_Thread(self, rank, thread).run() for rank, thread in ids]
        while running:
            before = self.steps
            running = [thread for thread in running if next(thread, "done") != "done"]
            assert self.steps > before or not running, "deadlock"
        for barrier in self.barriers.values():
            assert (barrier.pending, barrier.bytes) == (barrier.arrivals, 0), "unfinished phase"

    def result(self, index, like):
        return np.frombuffer(self.gmem[index], like.dtype).reshape(like.shape)


class _Thread:
    def __init__(self, cluster, rank, thread):
        self.cluster, self.rank, self.thread = cluster, rank, thread
        self.visits = collections.Counter()
        self.registers = {"%tid.x": thread, "%tid.y": 0, "%tid.z": 0, "__dynamic_shmem__0": 0}
        for axis, name in enumerate("xyz"):
            index = rank // math.prod(cluster.shape[:axis]) % cluster.shape[axis]
            self.registers |= {f"%cluster_ctaid.{name}": index, f"%ctaid.{name}": index}
            self.registers[f"%cluster_nctaid.{name}"] = cluster.shape[axis]

    def get(self, operand):
        if operand.startswith("!"):
            return 1 - self.get(operand[1:])
        if operand.startswith("["):
            return sum(map(self.get, operand[1:-1].split("+")))
        return (
            int(operand.rstrip("U"), 0) if re.match(r"-?\d", operand) else self.registers[operand]
        )

    def place(self, address):
        rank, offset = divmod(address, _PEER_WINDOW)
        return rank - 1 if rank else self.rank, offset

    def memory(self, address, size):
        if address >= _GMEM_WINDOW:
            data, offset = self.cluster.gmem[address // _GMEM_WINDOW - 1], address % _GMEM_WINDOW
        else:
            rank, offset = self.place(address)
            data = self.cluster.smem[rank]
        assert offset + size <= len(data), "out of bounds"
        assert offset % size == 0, "misaligned"
        return memoryview(data)[offset : offset + size]

    def load(self, address, size):
        return int.from_bytes(self.memory(address, size), "little")

    def store(self, address, size, value):
        self.memory(address, size)[:] = _as(value, f"u{8 * size}").to_bytes(size, "little")

    def barrier(self, operand):
        return self.cluster.barriers[self.place(self.get(operand))]

    def meet(self, group, count, value=None):
        """Waits for `count` threads, and returns what each brought."""
        self.visits[group] += 1
        met = self.cluster.meetings[group, self.visits[group]]
        met[self.rank, self.thread] = value
        while len(met) < count:
            yield
        return [met[key] for key in sorted(met)]

    def meet_warp(self, value):
        return self.meet((self.rank, "warp", self.thread // 32), 32, value)

    def run(self):
        cluster, counter = self.cluster, 0
        while True:
            guard, opcode, operands = cluster.program[counter]
            counter += 1
            cluster.steps += 1
            if (guard and not self.get(guard)) or ".".join(opcode).startswith(_NO_EFFECT):
                continue
            if opcode[0] == "ret":
                return
            if opcode[0] == "bra":  # Inline PTX repeats its labels, so take the nearest.
                counter = min(
                    cluster.labels[operands[0]], key=lambda at, here=counter: abs(at - here)
                )
            elif collective := getattr(self, f"sync_{opcode[0]}", None):
                yield from collective(opcode, *operands)
            elif opcode[0] in _ARITHMETIC:
                self.arithmetic(opcode, *operands)
            else:
                getattr(self, f"do_{opcode[0]}")(opcode, *operands)

    def arithmetic(self, opcode, result, *operands):
        type_ = opcode[-1]
        wide = f"{type_[0]}{2 * int(type_[1:])}" if {"wide", "hi"} & set(opcode) else type_
        types = (type_, type_, wide)
        value = _ARITHMETIC[opcode[0]](*map(_as, map(self.get, operands), types))
        self.registers[result] = _as(value >> int(type_[1:]) if "hi" in opcode else value, wide)

    def do_mov(self, opcode, result, source):
        results, sources = _items(result), _items(source)
        bits = 1 if opcode[-1] == "pred" else int(opcode[-1][1:])
        part = bits // len(sources)
        value = sum(_as(self.get(s), f"u{part}") << (i * part) for i, s in enumerate(sources))
        part = bits // len(results)
        self.registers |= {r: _as(value >> (i * part), f"u{part}") for i, r in enumerate(results)}

    def do_cvt(self, opcode, result, source):
        self.registers[result] = _as(_as(self.get(source), opcode[-1]), opcode[-2])

    def do_cvta(self, opcode, result, source):
        self.registers[result] = self.get(source)

    def do_setp(self, opcode, result, left, right, other="1"):
        compare = getattr(operator, opcode[1])
        holds = compare(_as(self.get(left), opcode[-1]), _as(self.get(right), opcode[-1]))
        self.registers[result] = (
            int(holds) | self.get(other) if "or" in opcode else holds & self.get(other)
        )

    def do_selp(self, opcode, result, yes, no, condition):
        self.registers[result] = self.get(yes if self.get(condition) else no)

    def do_prmt(self, opcode, result, low, high, selector):
        pool = _as(self.get(low), "u32") | _as(self.get(high), "u32") << 32
        picks = ((self.get(selector) >> (4 * i)) & 7 for i in range(4))
        self.registers[result] = sum(
            (pool >> (8 * p) & 255) << (8 * i) for i, p in enumerate(picks)
        )

    def do_elect(self, opcode, results, mask):
        self.registers[results.split("|")[1]] = int(self.thread % 32 == 0)

    def do_mapa(self, opcode, result, address, rank):
        assert self.get(rank) < len(self.cluster.smem), "no such block"
        self.registers[result] = self.get(address) + (self.get(rank) + 1) * _PEER_WINDOW

    def do_ld(self, opcode, results, address):
        if opcode[1].startswith("param"):
            self.registers[results] = (int(address[:-1].rpartition("_")[2]) + 1) * _GMEM_WINDOW
            return
        size = int(opcode[-1][1:]) // 8
        for i, result in enumerate(_items(results)):
            self.registers[result] = _as(self.load(self.get(address) + i * size, size), opcode[-1])

    def do_st(self, opcode, address, values, barrier=None):
        size = int(opcode[-1][1:]) // 8
        for i, value in enumerate(_items(values)):
            self.store(self.get(address) + i * size, size, self.get(value))
        if barrier:
            self.barrier(barrier).update(expected_bytes=-size)

    def do_red(self, opcode, address, value, barrier):
        old, new = (_as(v, opcode[-1]) for v in (self.load(self.get(address), 4), self.get(value)))
        self.store(self.get(address), 4, _ARITHMETIC[opcode[-2]](old, new))
        self.barrier(barrier).update(expected_bytes=-4)

    def sync_mbarrier(self, opcode, *operands):
        if opcode[1] == "init":
            self.cluster.barriers[self.place(self.get(operands[0]))] = _Barrier(
                self.get(operands[1])
            )
        elif opcode[1] == "try_wait":
            while self.barrier(operands[1]).phase % 2 == self.get(operands[2]):
                yield
            self.registers[operands[0]] = 1
        elif "expect_tx" in opcode:
            self.barrier(operands[1]).update(1, self.get(operands[2]))
        else:
            self.barrier(operands[1]).update(self.get(operands[2]) if operands[2:] else 1)

    def sync_bar(self, opcode, number, count=None):
        yield from self.meet((self.rank, self.get(number)), int(count or self.cluster.threads))

    def sync_barrier(self, opcode):
        yield from self.meet("cluster", self.cluster.threads * len(self.cluster.smem))

    def sync_shfl(self, opcode, result, value, lane, *_):
        assert "idx" in opcode
        self.registers[result] = (yield from self.meet_warp(self.get(value)))[self.get(lane)]

    def _matrix_addresses(self, opcode, address):
        """Lane 8m + r names row r of matrix m, of which lane 4r + c holds word c."""
        assert "trans" not in opcode
        rows, lane = (yield from self.meet_warp(self.get(address))), self.thread % 32
        return [rows[8 * matrix + lane // 4] + 4 * (lane % 4) for matrix in range(4)]

    def sync_ldmatrix(self, opcode, results, address):
        addresses = yield from self._matrix_addresses(opcode, address)
        self.registers |= {
            r: self.load(a, 4) for r, a in zip(_items(results), addresses, strict=False)
        }

    def sync_stmatrix(self, opcode, address, values):
        addresses = yield from self._matrix_addresses(opcode, address)
        for value, at in zip(_items(values), addresses, strict=False):
            self.store(at, 4, self.get(value))


def _items(operand):
    return [item.strip() for item in operand.strip("{}").split(",")]
