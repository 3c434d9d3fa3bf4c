"""The paths that an HDF5 file's links make. They form a graph, which need not be a tree."""

from fsio.checkpoint.schema.policy import Policy

Links = dict[str, int | str]
"""A group's names, each with an address, or the path that a soft link holds."""

_MOST_SOFT_LINKS = 16  # In one lookup, as in libhdf5.
_BYTES_PER_PATH = 1024


class _CycleError(Exception):
    """Soft links lead to each other without end."""


class Paths:
    """Every path from the root. A soft link that leads nowhere is left out."""

    def __init__(self, root: int, groups: dict[int, Links], policy: Policy, file_size: int) -> None:
        self.groups: list[str] = []
        """The paths of the groups, each ending in a slash. The root's is empty."""
        self.others: dict[str, int] = {}
        """The address at each other path."""
        self.cycles: list[str] = []
        """The links that lead back to themselves, or to a group that they are in."""
        self._root = root
        self._links = groups
        self._policy = policy
        self._file_size = file_size
        self._cost = 0
        self._hops = 0
        self._visit(root, "", set())

    def _visit(self, group: int, path: str, ancestors: set[int]) -> None:
        if len(ancestors) > self._policy.max_depth:
            raise self._policy.exceeded("max_depth", "the nesting of groups")
        self.groups.append(path)
        links = self._links[group]
        # Groups that are linked twice double their paths with each level.
        self._cost += len(links) * (_BYTES_PER_PATH + len(path)) + sum(map(len, links))
        self._policy.check_expansion(self._cost, self._file_size // 16, "the paths of its links")
        ancestors.add(group)
        for name, link in links.items():
            self._hops = 0
            try:
                address = link if isinstance(link, int) else self._follow(group, link)
            except _CycleError:
                address = group
            if address in ancestors:
                self.cycles.append(path + name)
            elif address in self._links:
                self._visit(address, f"{path}{name}/", ancestors)
            elif address is not None:
                self.others[path + name] = address
        ancestors.remove(group)

    def _follow(self, group: int, path: str) -> int | None:
        self._hops += 1
        self._cost += 64 * len(path)
        self._policy.check_expansion(self._cost, self._file_size // 16, "the paths of its links")
        if self._hops > _MOST_SOFT_LINKS:
            raise _CycleError
        here: int | None = self._root if path.startswith("/") else group
        for name in path.split("/"):
            if here is not None and name not in ("", "."):
                link = self._links.get(here, {}).get(name)
                here = self._follow(here, link) if isinstance(link, str) else link
        return here
