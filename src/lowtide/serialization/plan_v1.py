"""The schema of a version 1 plan file. Field names are the JSON keys, and converters rely on their order.

Existing files must keep loading: never rename, reorder or remove a field, and give a new one a default.
"""

from collections.abc import Mapping, Sequence
from typing import Literal

from msgspec import Struct

Vector = list[int | float]  # read as int64
Matrix = list[Vector]
Edge = tuple[int, int]


class Flow(Struct):
    producer: list[int] = []
    reads: list[Sequence[int]] = []
    writes: list[Sequence[int]] = []


class Graph(Struct):
    flow: Flow
    stages: list[list[int]]
    stage_op: list[int]
    size: list[int]
    device: list[int]
    born: list[int]
    died: list[int]
    overwritten: list[bool]
    pinned: list[bool]
    seconds: list[float]
    workspace: list[int]
    load: Matrix
    doubt: Matrix
    fetched: frozenset[int] = frozenset()
    functions: Mapping[int, int] = {}
    kernel_seconds: Sequence[float] = ()


class Node(Struct):
    name: str
    number: int
    sizes: list[tuple[str, int]]  # device, bytes
    accumulates: bool
    workspace: int | None
    edges: list[Edge] = []


class Gradients(Struct):
    live: tuple[bool, ...]
    skipped: set[int]
    stages: Sequence[int]
    numbers: Vector
    before: Matrix
    during: Matrix
    doubt: Matrix
    gained: Matrix
    seeds: Vector
    again: frozenset[int]
    left: Vector
    measured_events: Sequence[int] = ()


class Turn(Struct):
    peak: Vector
    residue: Vector
    doubt: Vector


class Origins(Struct):
    lines: list[tuple[str, int] | None]
    types: dict[int, str]
    stuck: dict[int, str]


class Tiling(Struct):
    deferred: set[str] = set()
    choices: dict[str, int] = {}
    eager_gradients: set[str] = set()
    saved_per_row: int = 0
    head_module: str = ""
    notes: list[str] = []
    spared: int = 0
    all_forced: bool = False


class Link(Struct):
    rate: float
    cost: float
    capacity: int
    scarce: bool = False


class Conditions(Struct):
    limit: Vector | None
    absent: Vector
    slack: Vector
    pardon: Vector
    followers: int
    gathered: int = 0
    reducing: int = 0


class Plan(Struct):
    holds: dict[int, Literal["keep", "offload"]] = {}
    due: Mapping[int, int] = {}
    fetches: Sequence[tuple[int, int]] = ()
    again: frozenset[int] = frozenset()
    lasting: frozenset[int] = frozenset()


class Solution(Struct):
    plan: Plan
    curve: Matrix
    replayed: list[int]
    seconds: float


class Profile(Struct):
    devices: list[str]
    shapes: tuple[tuple[int, ...], ...]
    anchors: dict[str, tuple[int, int]]  # by parameter name
    operators: list[str]
    modules: list[str | None]
    nbytes: list[int]
    needs: list[list[int]]
    dynamic: bool
    forward_stages: list[list[int]]
    graph: Graph  # with the measured times
    nodes: list[Node]
    roots: list[Edge]
    stashed: set[int]
    gradients: Gradients
    turn: Turn
    origins: Origins
    tiling: Tiling
    link: Link | None
    plans: list[tuple[Conditions, Solution]]


class Library(Struct):
    profiles: list[Profile]
    varies: bool
    needs_guard: bool
    counts_matter: bool
    overshoot: list[int]  # in the order of the profiles' devices


class Offload(Struct):
    tier: str | None = None
    folder: str | None = None
    host_limit: int | None = None


class Content(Struct):
    """The value of the file's "plan" key."""

    outline: list[str]
    budget: str
    offload: Offload
    exact: bool
    followers: int
    libraries: dict[str, Library]  # by call signature hash
