import numpy as np

from tests.support.op_cases import COMPLEX, FLOATS, INDICES, case, floats, ints, refused

SQUARE = floats(2, 4, 4, dtype=np.float64)
POSITIVE = SQUARE @ SQUARE.mT + np.eye(4)
RHS = floats(2, 4, 3, dtype=np.float64)
EQUATIONS = {
    "ab,bc->ac": [(2, 3), (3, 4)],
    "abc,cde->abde": [(2, 3, 4), (4, 2, 5)],
    "aecd,abcd->acbe": [(2, 3, 4, 5), (2, 6, 4, 5)],
    "...ij,...jk->...ki": [(2, 1, 3, 4), (5, 4, 2)],
    "a...b,b->...a": [(2, 3, 4, 5), (5,)],
    "ab,cd->db": [(2, 3), (4, 5)],
    "iij,j->i": [(3, 3, 2), (2,)],
    "i,i->": [(4,), (4,)],
    ",a->a": [(), (3,)],
    "ij,jk->ik": [(2, 0), (0, 3)],
    "ijk->kj": [(2, 3, 4)],
    "ii->": [(3, 3)],
    "ij->iij": [(2, 3)],
}
BANDS = [0, 1, -2, [-1, 1], [1, 2], [-2, -1]]
ALIGNMENTS = ["LEFT_RIGHT", "RIGHT_LEFT", "LEFT_LEFT", "RIGHT_RIGHT"]


def magnitudes(*factors):
    """Each singular vector or eigenvector is only defined up to its sign."""
    return [np.abs(factor) for factor in factors]


CASES = [
    case("MatMul", floats(3, 300), floats(500, 300), transpose_b=True).within(1e-3),
    case("BatchMatMulV2", floats(2, 1, 300), floats(300, 500)).within(1e-3),
    *(case("MatMul", floats(3, 4, dtype=t), floats(4, 2, dtype=t)) for t in FLOATS + COMPLEX),
    *(case("MatMul", ints(3, 4, dtype=t), ints(4, 2, dtype=t)) for t in INDICES),
    *(
        case(name, floats(4, 3), floats(2, 4), transpose_a=True, transpose_b=True)
        for name in ["MatMul", "SparseMatMul"]
    ),
    case("MatMul", floats(2, 0), floats(0, 3)),
    refused("MatMul", floats(2, 3), floats(2, 3)),
    refused("MatMul", floats(3), floats(3, 2)),
    case("BatchMatMul", floats(2, 3, 4), floats(2, 4, 5)),
    *(
        case("BatchMatMulV2", floats(2, 1, 3, 4), floats(*s))
        for s in [(4, 2), (5, 4, 2), (0, 4, 2)]
    ),
    case("BatchMatMulV2", floats(3, 4), floats(2, 4, 2)),
    case(
        "BatchMatMulV2",
        floats(2, 4, 3, dtype=COMPLEX[0]),
        floats(2, 4, dtype=COMPLEX[0]),
        adj_x=True,
        adj_y=True,
    ),
    case("BatchMatMulV3", floats(2, 3, 4), floats(4, 2), Tout=np.float32),
    case("BatchMatMulV3", ints(2, 3, 4, dtype=np.int8), ints(4, 2, dtype=np.int8), Tout=np.int32),
    *(
        case("Einsum", [floats(*shape) for shape in shapes], equation=equation)
        for equation, shapes in EQUATIONS.items()
    ),
    *(case("Einsum", [ints(2, 3, dtype=t)] * 2, equation="ab,cb->ac") for t in FLOATS + INDICES),
    refused("Einsum", [floats(2, 3), floats(4, 2)], equation="ab,bc->ac"),
    refused("Einsum", [floats(2, 3, 4), floats(3, 2)], equation="ab,bc->ac"),
    *(
        entry
        for old in ["", "Batch"]
        for entry in [
            case(f"{old}Cholesky", POSITIVE),
            *(case(f"{old}MatrixInverse", SQUARE, adjoint=flag) for flag in [False, True]),
            case(f"{old}MatrixDeterminant", SQUARE.astype(np.float32)),
            *(case(f"{old}MatrixSolve", SQUARE, RHS, adjoint=flag) for flag in [False, True]),
            *(
                case(f"{old}MatrixTriangularSolve", SQUARE, RHS, lower=lower, adjoint=adjoint)
                for lower in [False, True]
                for adjoint in [False, True]
            ),
            case(f"{old}MatrixSolveLs", SQUARE[..., :2], RHS, 0.5),
            case(f"{old}MatrixSolveLs", SQUARE[:, :2], RHS[:, :2], 0.5),
            case(f"{old}MatrixSolveLs", SQUARE[..., :2], RHS, 0.0, fast=False),
            case(f"{old}Svd", RHS).seen_as(magnitudes),
            case(f"{old}Svd", RHS, full_matrices=True).seen_as(magnitudes),
            case(f"{old}SelfAdjointEigV2", POSITIVE).seen_as(magnitudes),
            case(f"{old}MatrixDiag", floats(2, 3)),
            case(f"{old}MatrixDiagPart", floats(2, 3, 4)),
            case(f"{old}MatrixSetDiag", floats(2, 3, 4), floats(2, 3)),
            *(
                case(f"{old}MatrixBandPart", floats(2, 4, 5), *np.int64(band))
                for band in [(0, 0), (-1, 0), (1, -1), (2, 1)]
            ),
        ]
    ),
    # Where it fails, TensorFlow leaves the upper triangle unwritten.
    case("Cholesky", np.stack([POSITIVE[0], -POSITIVE[1]])).seen_as(lambda x: [np.tril(x)]),
    refused("MatrixInverse", np.zeros((2, 2))),
    case("MatrixInverse", floats(0, 2, 2)),
    case("LogMatrixDeterminant", SQUARE),
    case("Svd", RHS, compute_uv=False).seen_as(lambda s, u, v: [s]),
    case("SelfAdjointEigV2", POSITIVE, compute_v=False).seen_as(lambda e, v: [e]),
    *(case("Qr", RHS, full_matrices=flag) for flag in [False, True]),
    case("Cross", floats(2, 3), floats(2, 3, seed=1)),
    case("Diag", ints(2, 3)),
    case("DiagPart", floats(2, 3, 2, 3)),
    case("MatrixDiagPartV2", floats(3, 4), [-1, 2], 9.0),
    case("MatrixSetDiagV2", floats(3, 4), floats(4, 3), [-1, 2]),
    case("MatrixDiagV2", floats(2, 3), [-1, 0], -1, -1, 9.0),
    *(case("MatrixDiagPartV3", floats(2, 3, 4), band, 9.0) for band in BANDS),
    *(case("MatrixDiagV3", floats(2, 2, 3), band, -1, -1, 9.0) for band in [0, -2, [1, 2]]),
    *(case("MatrixDiagV3", ints(3), 1, *size, 0) for size in [(3, 6), (-1, 4), (5, -1)]),
    *(
        entry
        for align in ALIGNMENTS
        for entry in [
            case("MatrixDiagPartV3", floats(3, 4), [-2, 2], 9.0, align=align),
            case("MatrixSetDiagV3", floats(2, 3, 4), floats(2, 5, 3), [-2, 2], align=align),
            case("MatrixDiagV3", floats(3, 3), [-1, 1], -1, -1, 9.0, align=align),
        ]
    ),
    refused("MatrixDiagPartV3", floats(3, 4), 4, 0.0),
]
