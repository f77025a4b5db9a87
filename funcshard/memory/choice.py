"""What a budget has decided, as users see it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from funcshard.display.report import Displayed, Report, Row, Table
from funcshard.display.tables import budget_table, format_bytes
from funcshard.memory.choose import Decision
from funcshard.memory.placement import Footprint, Home, Placement

_PLACES = {Home.WHOLE: "whole", Home.SHARDED: "sharded", Home.HOST: "host"}


@dataclass(frozen=True, kw_only=True, repr=False)
class Choice(Displayed):
    """How one rank runs a step within a budget. Sizes are in bytes."""

    memory: int
    """The budget."""
    peak: int
    """What the rank is expected to hold on its device at most."""
    parts: dict[str, int]
    """Of that peak: `weights`, `frozen`, `optimizer`, `gathered`, `step` and `other`. The `step`
    is activations and gradients, and `other` has buffers and tensors that are not the state's."""
    places: dict[str, str]
    """`"whole"`, `"sharded"` or `"host"`, for each leaf that can move."""
    offload: bool
    """Whether the optimizer's state is on the host."""
    recomputed: list[str]
    blocks: int
    """How many there are that could be."""
    microbatches: int
    _sizes: dict[tuple[str, str], int]

    @classmethod
    def of(
        cls,
        decision: Decision,
        footprint: Footprint,
        blocks: Sequence[str],
        fixed: Sequence[str],
        memory: int,
        others: int,
    ) -> "Choice":
        """The user has `fixed` some blocks to be recomputed, and `decision` is about `blocks`."""
        option = decision.option
        pairs = list(zip(footprint.parts, option.placement.homes, strict=True))
        weights = sum(part.weights(home) for part, home in pairs if part.trains)
        frozen = sum(part.weights(home) for part, home in pairs if not part.trains)
        parts = {"weights": weights, "frozen": frozen}
        parts["optimizer"] = option.held - weights - frozen - footprint.fixed
        parts["gathered"] = min(option.gathered, decision.peak - option.held)
        parts["step"] = decision.peak - option.held - parts["gathered"]
        sizes = Counter[tuple[str, str]]()
        for part, home in pairs:
            sizes["trainable" if part.trains else "frozen", _PLACES[home]] += part.full
        return cls(
            memory=memory,
            peak=decision.peak + others,
            parts=parts | {"other": footprint.fixed + others},
            places={name: _PLACES[home] for part, home in pairs for name in part.names},
            offload=option.placement.offload,
            recomputed=[*fixed, *(b for at, b in enumerate(blocks) if at not in decision.kept)],
            blocks=len(fixed) + len(blocks),
            microbatches=decision.cut.microbatches,
            _sizes=sizes,
        )

    def __repr__(self) -> str:
        return f"Choice({', '.join(self.facts())})"

    def facts(self) -> list[str]:
        facts = [f"peak {format_bytes(self.peak)} of {format_bytes(self.memory)}"]
        facts.append(f"{self.microbatches} microbatch{'es' * (self.microbatches > 1)}")
        facts.append(f"{len(self.recomputed)} of {self.blocks} blocks recomputed")
        return facts + ["optimizer on the host"] * self.offload

    def tables(self) -> list[Table]:
        roles = dict.fromkeys(role for role, _ in self._sizes)
        rows = [
            Row([role, *(format_bytes(self._sizes[role, place]) for place in _PLACES.values())])
            for role in roles
        ]
        header = ["weights", "whole", "sharded", "on the host"]
        return [Table(header, rows), budget_table(self.parts, self.memory)]

    def _report(self) -> Report:
        return Report("Choice", self.facts(), self.tables())


def described(footprint: Footprint, placement: Placement) -> list[str]:
    """Phrases for a line of the log."""
    total, phrases = sum(part.full for part in footprint.parts) or 1, []
    for home, phrase in ((Home.SHARDED, "sharded"), (Home.HOST, "on the host")):
        pairs = zip(footprint.parts, placement.homes, strict=True)
        if (share := sum(part.full for part, each in pairs if each is home) / total) >= 0.005:
            phrases.append(f"{share:.0%} of the weights {phrase}")
    return phrases + ["the optimizer on the host"] * placement.offload
