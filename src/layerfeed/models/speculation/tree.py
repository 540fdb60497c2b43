"""A tree of guessed tokens."""

from dataclasses import dataclass, field


@dataclass(eq=False)
class Node:
    """A guess, and the probability that the text passes through it. The root is the last token."""

    token: int
    parent: "Node | None" = None
    probability: float = 1.0
    depth: int = 0
    children: dict[int, "Node"] = field(default_factory=dict)

    def add(self, token: int, probability: float) -> "Node":
        """Make a child. Its `probability` is given as that after this node."""
        child = Node(token, self, self.probability * probability, self.depth + 1)
        self.children[token] = child
        return child

    def lineage(self) -> list["Node"]:
        """Itself, and then its ancestors."""
        nodes = [self]
        while parent := nodes[-1].parent:
            nodes.append(parent)
        return nodes
