"""Edits of SPIR-V, for what Slang cannot express."""

import array
import collections
import functools
import itertools
from enum import IntEnum

_HEADER_WORDS, _ID_BOUND = 5, 3
_SPEC_ID, _WORKGROUP, _PLACEHOLDER = 1, 4, 70000
_MANY_CALLS = 8
_NON_PRIVATE, _MAKE_AVAILABLE_AND_VISIBLE = 0x20, 0x6000


class Op(IntEnum):
    SOURCE = 3
    TYPE_BOOL = 20
    TYPE_INT = 21
    TYPE_POINTER = 32
    CONSTANT_TRUE = 41
    CONSTANT = 43
    SPEC_CONSTANT = 50
    FUNCTION = 54
    FUNCTION_PARAMETER = 55
    FUNCTION_CALL = 57
    VARIABLE = 59
    LOAD = 61
    STORE = 62
    ACCESS_CHAIN = 65
    DECORATE = 71
    CONTROL_BARRIER = 224
    SELECTION_MERGE = 247
    LABEL = 248
    BRANCH = 249
    BRANCH_CONDITIONAL = 250
    SWITCH = 251
    UNREACHABLE = 255
    TYPE_MATRIX = 4456
    MATRIX_LOAD = 4457
    MATRIX_STORE = 4458


# Where each kind of access has its pointer, and its optional mask of memory operands.
_ACCESSES = {Op.LOAD: (3, 4), Op.STORE: (1, 3), Op.MATRIX_LOAD: (3, 6), Op.MATRIX_STORE: (1, 5)}


class Module:
    """An instruction is a list of its opcode and its operands."""

    def __init__(self, code: bytes) -> None:
        words, at = array.array("I", code), _HEADER_WORDS
        self._header = list(words[:at])
        self._instructions: list[list[int]] = []
        while at < len(words):
            length, opcode = divmod(words[at], 2**16)
            self._instructions.append([opcode, *words[at + 1 : at + length]])
            at += length

    def to_bytes(self) -> bytes:
        words = array.array("I", self._header)
        for opcode, *operands in self._instructions:
            words.extend([(len(operands) + 1) << 16 | opcode, *operands])
        return words.tobytes()

    def drop_source_language(self) -> None:
        """Debian 12's validator rejects a module that says it was written in Slang."""
        for source in self._all(Op.SOURCE):
            self._instructions.remove(source)

    def straighten_loops(self) -> None:
        """Slang wraps the body of a `for` in a switch with one case, as a target for `continue`.

        Drivers then cannot count the loop's turns, so they do not unroll it, and the arrays that it
        indexes leave the registers. The switch goes wherever nothing else jumps to its end.
        """
        jumps = collections.Counter(branch[1] for branch in self._all(Op.BRANCH))
        jumps.update(label for fork in self._all(Op.BRANCH_CONDITIONAL) for label in fork[2:4])
        kept: list[list[int]] = []
        for instruction in self._instructions:
            if instruction[0] == Op.SWITCH and len(instruction) == 3 and jumps[kept[-1][1]] == 1:
                kept[-1] = [Op.BRANCH, instruction[2]]  # in place of the switch's merge
            else:
                kept.append(instruction)
        self._instructions = kept

    def specialise_matrix_shapes(self) -> None:
        """Makes each literal 70000 + i in a matrix type specialisation constant i."""
        literals = {constant[2]: constant[3] for constant in self._all(Op.CONSTANT)}
        by_number = {d[3]: d[1] for d in self._all(Op.DECORATE) if d[2] == _SPEC_ID}
        for matrix in self._all(Op.TYPE_MATRIX):
            matrix[4:6] = (by_number[literals[size] - _PLACEHOLDER] for size in matrix[4:6])
        for constant in self._all(Op.SPEC_CONSTANT):  # a type can only name what precedes it
            self._instructions.remove(constant)
            self._declare(constant)

    def order_shared_memory(self) -> None:
        """Matrices need Vulkan's memory model, whose barriers pass over unmarked accesses."""
        types = {pointer[1] for pointer in self._all(Op.TYPE_POINTER) if pointer[2] == _WORKGROUP}
        makers = self._all(Op.VARIABLE, Op.ACCESS_CHAIN, Op.FUNCTION_PARAMETER)
        shared = {maker[2] for maker in makers if maker[1] in types}
        for opcode, (pointer, mask) in _ACCESSES.items():
            for access in self._all(opcode):
                if access[pointer] in shared:
                    access[mask : mask + 1] = [sum(access[mask : mask + 1]) | _NON_PRIVATE]
        constants = {constant[2]: constant for constant in self._all(Op.CONSTANT)}
        for barrier in self._all(Op.CONTROL_BARRIER):
            _, kind, _, semantics = constants[barrier[3]]
            barrier[3] = self._new_id()
            self._declare([Op.CONSTANT, kind, barrier[3], semantics | _MAKE_AVAILABLE_AND_VISIBLE])

    def scope_large_functions(self) -> None:
        """Puts the body of each function that makes many calls under `if (true)`.

        AMD's Mesa driver inlines every call of a shader with matrices, and then copies all that it
        knows of the variables at each branch, which takes it gigabytes. It forgets at a branch's
        end what it learnt inside.
        """
        starts = [at for at, each in enumerate(self._instructions) if each[0] == Op.FUNCTION]
        bodies = [self._instructions[a:b] for a, b in itertools.pairwise([*starts, None])]
        callees = {b[0][2]: [each[3] for each in b if each[0] == Op.FUNCTION_CALL] for b in bodies}

        @functools.cache
        def calls_under(function: int) -> int:
            return sum(1 + calls_under(callee) for callee in callees[function])

        true = self._new_id()
        self._instructions[starts[0] :] = [[Op.CONSTANT_TRUE, self._all(Op.TYPE_BOOL)[0][1], true]]
        for body in bodies:
            if calls_under(body[0][2]) >= _MANY_CALLS:
                first = next(at for at, each in enumerate(body) if each[0] == Op.LABEL)
                code = next(at for at in range(first + 1, len(body)) if body[at][0] != Op.VARIABLE)
                inside, after = body[first][1], self._new_id()
                body[first] = [Op.LABEL, self._new_id()]
                body[-1:-1] = [[Op.LABEL, after], [Op.UNREACHABLE]]
                body[code:code] = [
                    [Op.SELECTION_MERGE, after, 0],
                    [Op.BRANCH_CONDITIONAL, true, inside, after],
                    [Op.LABEL, inside],
                ]
            self._instructions += body

    def _new_id(self) -> int:
        self._header[_ID_BOUND] += 1
        return self._header[_ID_BOUND] - 1

    def _all(self, *opcodes: Op) -> list[list[int]]:
        return [instruction for instruction in self._instructions if instruction[0] in opcodes]

    def _declare(self, constant: list[int]) -> None:
        """Puts an integer constant right after its type."""
        (kind,) = (integer for integer in self._all(Op.TYPE_INT) if integer[1] == constant[1])
        self._instructions.insert(self._instructions.index(kind) + 1, constant)
