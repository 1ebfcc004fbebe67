"""Finds each request's parent. Every path from a root to a leaf is then an episode."""

import bisect
import collections
import zlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Literal

import numpy as np

from tbgae_jax._src.data.history import count_shared_prefix
from tbgae_jax._src.data.responses import Request

OnRepeatedPrompt = Literal["raise", "retry", "continue"]
type Parents = dict[int, int | None]
"""The parent of each request that is kept, by index and in order. A root has None."""


class _AgentHistory:
    """One agent's requests so far, indexed so that a search reads each id of a prompt once."""

    def __init__(self) -> None:
        self.previous: int | None = None
        self.sampled_prompts: dict[bytes, int] = {}
        self._lengths: list[int] = []
        self._by_checksum: dict[tuple[int, int], list[int]] = {}

    def add_request(self, index: int, request: Request) -> None:
        length = len(request.prompt) + len(request.completion)
        checksum = zlib.crc32(request.completion.data, zlib.crc32(request.prompt.data))
        self._by_checksum.setdefault((length, checksum), []).append(index)
        at = bisect.bisect_left(self._lengths, length)
        if self._lengths[at : at + 1] != [length]:
            self._lengths.insert(at, length)
        if request.is_sampled:
            self.sampled_prompts[request.prompt.tobytes()] = index
        self.previous = index

    def find_prefixes(self, prompt: np.ndarray, shared: int) -> Iterator[int]:
        """The requests longer than `shared` whose checksum is a prefix's, the longest first."""
        low, high = (bisect.bisect_right(self._lengths, x) for x in (shared, len(prompt)))
        matches, checksum, start = [], 0, 0
        for length in self._lengths[low:high]:
            checksum, start = zlib.crc32(prompt[start:length].data, checksum), length
            matches.append(self._by_checksum.get((length, checksum), []))
        return (index for indices in reversed(matches) for index in reversed(indices))


class _TreeBuilder:
    """Adds requests in order. A later one may detach or remove earlier ones."""

    def __init__(self, requests: Sequence[Request], on_repeated_prompt: OnRepeatedPrompt) -> None:
        self.parents: Parents = {}
        self._requests, self._on_repeated_prompt = requests, on_repeated_prompt
        self._histories: dict[Hashable, _AgentHistory] = collections.defaultdict(_AgentHistory)
        self._children: dict[int | None, list[int]] = collections.defaultdict(list)
        self._extended: set[int] = set()

    def add_request(self, index: int) -> None:
        request = self._requests[index]
        history = self._histories[request.agent_id]
        parent = (
            self._read_parent(index) if request.has_parent_index else self._infer_parent(request)
        )
        if parent is not None and self._extends(request, parent):
            self._extended.add(parent)
        self.parents[index] = parent
        self._children[parent].append(index)
        history.add_request(index, request)

    def _read_parent(self, index: int) -> int | None:
        name, parent = self._requests[index].name, self._requests[index].parent_index
        if parent is None:
            return None
        if (
            isinstance(parent, bool)
            or not isinstance(parent, int | np.integer)
            or not 0 <= parent < index
        ):
            raise ValueError(
                f"{name}'s parent_index is {parent!r}; expected the index of an earlier request, "
                "or None for a root."
            )
        if parent not in self.parents:
            raise ValueError(f"{name}'s parent_index is {parent}, which a retry has replaced.")
        return int(parent)

    def _infer_parent(self, request: Request) -> int | None:
        history = self._histories[request.agent_id]
        repeated = history.sampled_prompts.get(request.prompt.tobytes(), -1)
        if repeated in self.parents and self._on_repeated_prompt == "raise":
            raise ValueError(
                f"{request.name} repeats the prompt of request {repeated}. Pass "
                "on_repeated_prompt='retry' to leave that request out, or 'continue' to keep it as "
                "a finished turn. For branches, give each request a parent_index."
            )
        if repeated in self.parents and self._on_repeated_prompt == "retry":
            return self._remove_subtree(repeated)
        if (previous := history.previous) is None:
            return None
        is_open = previous in self.parents and self._requests[previous].outcome is None
        if is_open and repeated in self.parents:
            return previous
        shared = count_shared_prefix(get_tokens(self._requests[previous]), request.prompt)
        for older in history.find_prefixes(request.prompt, shared if is_open else 0):
            # After a branch has ended, the next may start from any request.
            is_free = older not in self._extended or not is_open
            if is_free and older in self.parents and self._extends(request, older):
                self._detach_sub_agents(older)
                return older
        return previous if is_open else None

    def _extends(self, request: Request, index: int) -> bool:
        tokens = get_tokens(self._requests[index])
        return np.array_equal(request.prompt[: len(tokens)], tokens)

    def _detach_sub_agents(self, resumed: int) -> None:
        """A request that only seemed to continue `resumed`, with a new history, becomes a root."""
        if resumed not in self._extended:
            for child in self._get_children(resumed):
                if not self._requests[child].has_parent_index:
                    self.parents[child] = None

    def _remove_subtree(self, root: int) -> int | None:
        """Removes a retried request with all that followed from it, and returns its parent."""
        parent, pending = self.parents[root], [root]
        while pending:
            pending += self._get_children(index := pending.pop())
            del self.parents[index]
        return parent

    def _get_children(self, index: int) -> list[int]:
        return [x for x in self._children[index] if self.parents.get(x) == index]


def get_tokens(request: Request) -> np.ndarray:
    """The prompt and the completion."""
    return np.concatenate([request.prompt, request.completion])


def find_parents(requests: Sequence[Request], on_repeated_prompt: OnRepeatedPrompt) -> Parents:
    """Applies the rules that `collate_rollouts` documents."""
    builder = _TreeBuilder(requests, on_repeated_prompt)
    for index in range(len(requests)):
        builder.add_request(index)
    for index, parent in builder.parents.items():
        if parent is not None and requests[parent].outcome is not None:
            raise ValueError(
                f"{requests[index].name} continues request {parent}, whose outcome ends a branch. "
                "Give that request a reward instead, or give this one another parent_index."
            )
    return builder.parents


def find_paths(parents: Parents) -> list[list[int]]:
    """Each path from a root to a leaf, in the order of the leaves."""
    paths = [[index] for index in sorted(parents.keys() - set(parents.values()))]
    for path in paths:
        while (parent := parents[path[-1]]) is not None:
            path.append(parent)
    return [path[::-1] for path in paths]
