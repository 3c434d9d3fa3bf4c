"""`python -m tests.support.races COUNT FOLDER FOLDER`: races between two views of one folder."""

import contextlib
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import fsio
from fsio import checkpoint, store
from fsio.conformance.races import SHAPES, number_in, race, state


class ThreadGroup:
    """One rank of a group whose ranks are threads."""

    def __init__(self, rank, barrier, board):
        self.rank, self.size, self._barrier, self._board = rank, len(board), barrier, board

    def all_gather(self, data):
        self._board[self.rank] = data
        self._barrier.wait()
        gathered = list(self._board)
        self._barrier.wait()
        return gathered


def together(work, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(work, items))


def save_as_group(uri, number):
    barrier, board, tree = threading.Barrier(2, timeout=120), [b"", b""], state(number)
    shares = [{"number": tree.pop("number")}, tree]

    def save(rank):
        checkpoint.save(uri, shares[rank], overwrite=True, group=ThreadGroup(rank, barrier, board))

    together(save, [0, 1])


def save_as_step(uri, number):
    with checkpoint.Manager(uri) as manager:
        manager.save(1, state(number), overwrite=True)


def race_with(save, uris, first):
    def attempt(number):
        with contextlib.suppress(fsio.AbortedError):
            save(uris[number - first], number)
            return [number]
        return []

    return [n for returned in together(attempt, range(first, first + len(uris))) for n in returned]


def run(count, hosts):
    """Returns how many races had each number of saves return. Every host must load one of those."""
    outcomes, kinds = Counter(), [*SHAPES, "group", "run"]
    for turn in range(count):
        generation, kind = turn // len(kinds), kinds[turn % len(kinds)]
        name, options = SHAPES.get(kind, ("model", {}))
        uris = [f"{host}/races/{kind}{generation // 5}/{name}" for host in hosts]
        if kind in SHAPES:
            is_first = generation % 5 == 0
            size = store.tuning(uris[0]).part_size + 9 if is_first else 100
            returned = race(uris, 2 * turn, size, overwrite=not is_first, **options)
        else:
            returned = race_with(save_as_group if kind == "group" else save_as_step, uris, 2 * turn)
        for uri in dict.fromkeys(uris):
            fsio.listdir(uri if kind == "run" else uri.rpartition("/")[0])  # Refreshes a mount.
            found = number_in(uri)
            assert found in returned, f"{uri} has {found} after {returned} returned"
        outcomes[len(returned)] += 1
    return outcomes


if __name__ == "__main__":
    print("Races by the number of saves that returned:", dict(run(int(sys.argv[1]), sys.argv[2:])))
